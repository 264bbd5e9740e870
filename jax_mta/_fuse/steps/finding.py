"""Finds the optimizer among the equations of a step.

It starts from the arrays that take an argument's place, or that mix an argument with a gradient.
From there it goes back through elementwise work and whole-leaf reductions, and stops at the model.
Then it adds the reductions that are only logged, and the scalars that follow from them.
"""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from jax.extend.core import Jaxpr, JaxprEqn, Var

from jax_mta._fuse.steps import equations
from jax_mta._fuse.steps.equations import Kind
from jax_mta._fuse.steps.lineage import Lineages, Source

Path = tuple[Hashable, ...]

_MIXED = Source.ARGUMENT | Source.GRADIENT


class Argument(NamedTuple):
    """What is known of an input of a step, or of a body within it."""

    name: str = ""
    tree: Hashable = None  # Which of the function's arguments it is a leaf of.
    path: Path = ()  # Within that tree.
    source: Source = Source.ARGUMENT


class Scope(NamedTuple):
    """A step, or a body within it, such as a loop's."""

    jaxpr: Jaxpr
    arguments: Mapping[Var, Argument]
    result_paths: Mapping[Any, Path]  # By variable.
    differentiates: bool
    is_loop: bool = False


def variables(atoms: Iterable[Any]) -> Iterator[Var]:
    return (atom for atom in atoms if isinstance(atom, Var))


class Finder:
    """`taken` has the optimizer's equations. `reduced` has what follows from their reductions."""

    def __init__(self, scope: Scope) -> None:
        self._scope, self._eqns = scope, scope.jaxpr.eqns
        sources = {var: argument.source for var, argument in scope.arguments.items()}
        self.lineages = Lineages(self._eqns, sources, scope.differentiates)
        self._candidates = dict(self.lineages.candidates)
        self._producers = {var: eqn for eqn in self._eqns for var in eqn.outvars}
        self.taken: set[JaxprEqn] = set()
        self.reduced: set[Var] = set()

        roots = self._roots()
        self._take(roots)
        state = self._arguments_read_by(self.taken)
        if not self._is_an_optimizer(roots, state):
            self.taken.clear()
            return
        self._take_reductions({scope.arguments[var].tree for var in state})
        self._take_scalars()

    def _roots(self) -> list[Var]:
        """It also gives up the ravels that are needed as arrays, and not only by reductions."""
        results = set(variables(self._scope.jaxpr.outvars))
        needed, roots = set(results), []
        for eqn in reversed(self._eqns):
            if equations.only_moves(eqn):
                pairs = zip(eqn.invars, eqn.outvars, strict=True)
                results.update(variables(old for old, new in pairs if new in results))
            own = [var for var in eqn.outvars if var in needed and self.lineages.of(var).sources]
            if own and self._candidates.get(eqn) is Kind.JOIN:
                del self._candidates[eqn]
            if own or eqn not in self._candidates:
                needed.update(variables(eqn.invars))
            if self._candidates.get(eqn) is Kind.FUSABLE:
                roots += [var for var in own if self._is_root(var, var in results)]
        return roots

    def _is_root(self, var: Var, is_result: bool) -> bool:
        sources = self.lineages.of(var).sources
        return sources is _MIXED or (
            is_result and (sources is Source.ARGUMENT or sources & _MIXED == _MIXED)
        )

    def _take(self, wanted: Iterable[Var]) -> None:
        """Takes what these need, up to the nearest reductions."""
        pending = list(wanted)
        while pending:
            eqn = self._producers.get(pending.pop())
            if eqn in self._candidates and eqn not in self.taken:
                assert eqn
                if not self.lineages.is_reduction(eqn):
                    self.taken.add(eqn)
                    pending += variables(eqn.invars)

    def _arguments_read_by(self, eqns: Iterable[JaxprEqn]) -> set[Var]:
        singles = {self.lineages.of(atom).single for eqn in eqns for atom in eqn.invars}
        return {var for var in self._scope.arguments if var in singles}

    def _is_an_optimizer(self, roots: Iterable[Var], state: set[Var]) -> bool:
        if not self._scope.differentiates:
            return bool(state)
        if not any(Source.GRADIENT in self.lineages.of(var).sources for var in roots):
            return False
        # A loop over microbatches touches no parameter. XLA adds each gradient where it is made.
        model = (eqn for eqn in self._eqns if equations.is_model(eqn) or equations.is_backward(eqn))
        return not self._scope.is_loop or not state.isdisjoint(self._arguments_behind(model))

    def _arguments_behind(self, eqns: Iterable[JaxprEqn]) -> set[Var]:
        return self._ancestors(eqns) & self._scope.arguments.keys()

    def _ancestors(self, eqns: Iterable[JaxprEqn]) -> set[Var]:
        chosen, found = set(eqns), set[Var]()
        for eqn in reversed(self._eqns):
            if eqn in chosen or not found.isdisjoint(eqn.outvars):
                found.update(variables(eqn.invars))
        return found

    def _take_reductions(self, state_trees: set[Hashable]) -> None:
        """Those of the optimizer's arrays, of other gradients, and of frozen parameters."""
        arguments, lineage = self._scope.arguments, self.lineages.of
        shapes = {getattr(var.aval, "shape", None) for var in arguments}
        known = {var for eqn in self.taken for var in variables((*eqn.invars, *eqn.outvars))}
        before_model = self._ancestors(filter(equations.is_backward, self._eqns))

        def is_leaf(var: Var) -> bool:
            sources, single = lineage(var)
            if sources is Source.ARGUMENT and single in arguments:
                return arguments[single].tree in state_trees  # type: ignore[index]
            return sources is Source.GRADIENT and var.aval.shape in shapes  # type: ignore[attr-defined]

        for eqn in self._eqns:  # In order, so that each array is judged after its operands.
            if eqn not in self._candidates:
                continue
            arrays = [var for var in variables(eqn.invars) if lineage(var).sources]
            if not arrays or not all(var in known or is_leaf(var) for var in arrays):
                continue
            if not self.lineages.is_reduction(eqn):
                known.update(eqn.outvars)
            elif before_model.isdisjoint(eqn.outvars) or any(
                Source.GRADIENT in lineage(var).sources for var in arrays
            ):
                self.taken.add(eqn)
                self._take(variables(eqn.invars))

    def _take_scalars(self) -> None:
        for eqn in self._eqns:
            has_arrays = any(self.lineages.of(atom).sources for atom in eqn.invars)
            follows = not has_arrays and not self.reduced.isdisjoint(variables(eqn.invars))
            if follows and eqn in self._candidates:
                self.taken.add(eqn)
            if eqn in self.taken and (has_arrays or follows):
                self.reduced.update(var for var in eqn.outvars if not self.lineages.of(var).sources)
