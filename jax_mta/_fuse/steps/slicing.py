"""Finds the optimizer among the equations of a step, as a backward slice.

It starts from the arrays that take an argument's place, or that mix an argument with a gradient.
From there it goes back through elementwise work and whole-leaf reductions, and stops at the model.
Then it adds the reductions that are only logged, and the scalars that follow from them.
"""

from collections.abc import Hashable, Iterable

from jax.extend.core import JaxprEqn, Var

from jax_mta._fuse.jaxprs import variables
from jax_mta._fuse.steps import equations
from jax_mta._fuse.steps.equations import Kind
from jax_mta._fuse.steps.lineage import MIXED, Lineages, Provenance
from jax_mta._fuse.steps.scope import Scope


class OptimizerSlice:
    def __init__(self, scope: Scope) -> None:
        self._scope, self._all = scope, scope.jaxpr.eqns
        origins = {var: argument.origins for var, argument in scope.arguments.items()}
        self.lineages = Lineages(self._all, origins, differentiates=scope.differentiates)
        self._candidates = dict(self.lineages.candidates)
        self._producers = {var: eqn for eqn in self._all for var in eqn.outvars}
        self.eqns: set[JaxprEqn] = set()  # The optimizer's. Empty if the scope has none.
        self.reduced: set[Var] = set()  # Its reductions' results, and the scalars made from them.

        roots = self._roots()
        self._add_producers(roots)
        bases = {self.lineages.of(atom).base for eqn in self.eqns for atom in eqn.invars}
        state = {var for var in scope.arguments if var in bases}
        if not self._is_an_optimizer(roots, state):
            self.eqns.clear()
            return
        self._add_reductions({scope.arguments[var].tree for var in state})
        self._add_scalars()

    def _roots(self) -> list[Var]:
        """Where the slice starts. This also rules out concatenations that are used as arrays."""
        results = set(variables(self._scope.jaxpr.outvars))
        needed, roots = set(results), []
        for eqn in reversed(self._all):
            if equations.only_moves(eqn):
                pairs = zip(eqn.invars, eqn.outvars, strict=True)
                results.update(variables(old for old, new in pairs if new in results))
            own = [var for var in eqn.outvars if var in needed and self.lineages.of(var).origins]
            if own and self._candidates.get(eqn) is Kind.CONCATENATION:
                del self._candidates[eqn]
            if own or eqn not in self._candidates:
                needed.update(variables(eqn.invars))
            if self._candidates.get(eqn) is Kind.FUSABLE:
                roots += [var for var in own if self._is_root(var, results)]
        return roots

    def _is_root(self, var: Var, results: set[Var]) -> bool:
        origins = self.lineages.of(var).origins
        is_new_state = var in results and (MIXED in origins or origins is Provenance.ARGUMENT)
        return is_new_state or origins is MIXED

    def _add_producers(self, wanted: Iterable[Var]) -> None:
        """Adds the candidates that these variables depend on, back to the nearest reductions."""
        pending = list(wanted)
        while pending:
            eqn = self._producers.get(pending.pop())
            is_new = eqn in self._candidates and eqn not in self.eqns
            if eqn and is_new and not self.lineages.is_reduction(eqn):
                self.eqns.add(eqn)
                pending += variables(eqn.invars)

    def _is_an_optimizer(self, roots: Iterable[Var], state: set[Var]) -> bool:
        if not self._scope.differentiates:
            return bool(state)
        if not any(Provenance.GRADIENT in self.lineages.of(var).origins for var in roots):
            return False
        # A loop over microbatches updates nothing that the model reads. It is better left to XLA,
        # which adds each gradient to the accumulator in the kernel that makes it.
        model = (eqn for eqn in self._all if equations.is_model(eqn) or equations.is_backward(eqn))
        return not self._scope.is_loop or not state.isdisjoint(self._ancestors(model))

    def _ancestors(self, eqns: Iterable[JaxprEqn]) -> set[Var]:
        chosen, found = set(eqns), set[Var]()
        for eqn in reversed(self._all):
            if eqn in chosen or not found.isdisjoint(eqn.outvars):
                found.update(variables(eqn.invars))
        return found

    def _add_reductions(self, state_trees: set[Hashable]) -> None:
        """Adds those of the optimizer's arrays, of other gradients, and of frozen parameters."""
        arguments, lineage = self._scope.arguments, self.lineages.of
        shapes = set(map(equations.shape_of, arguments))
        known = {var for eqn in self.eqns for var in variables((*eqn.invars, *eqn.outvars))}
        feeds_model = self._ancestors(filter(equations.is_backward, self._all))

        def is_leaf(var: Var) -> bool:
            origins, base = lineage(var)
            if origins is Provenance.ARGUMENT and base and base in arguments:
                return arguments[base].tree in state_trees
            return origins is Provenance.GRADIENT and equations.shape_of(var) in shapes

        for eqn in self._candidates:  # In order, so that each array is judged after its operands.
            arrays = [var for var in variables(eqn.invars) if lineage(var).origins]
            if not arrays or not all(var in known or is_leaf(var) for var in arrays):
                continue
            if not self.lineages.is_reduction(eqn):
                known.update(eqn.outvars)
            elif feeds_model.isdisjoint(eqn.outvars) or any(
                Provenance.GRADIENT in lineage(var).origins for var in arrays
            ):
                self.eqns.add(eqn)
                self._add_producers(variables(eqn.invars))

    def _add_scalars(self) -> None:
        for eqn in self._candidates:
            has_arrays = any(self.lineages.of(atom).origins for atom in eqn.invars)
            if not has_arrays and not self.reduced.isdisjoint(variables(eqn.invars)):
                self.eqns.add(eqn)
            elif not has_arrays or eqn not in self.eqns:
                continue
            self.reduced.update(var for var in eqn.outvars if not self.lineages.of(var).origins)
