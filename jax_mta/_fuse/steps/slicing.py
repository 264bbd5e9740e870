"""Finds the optimizer among the equations of a step.

Its core is our own calls, what `fuse(tx)` has marked, and under the decorator the work that mixes
an argument with a gradient. The arrays that the core works on are the *leaves*. Whatever else is
computed from leaves alone joins it, if that gives new state or a logged reduction. An environment,
a sampler or an evaluation has other arrays in it, and so stays as it is.
"""

import collections
from collections.abc import Iterable

from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Var, jaxprs_in_params

from jax_mta._base.dtypes import DTYPE_CODES
from jax_mta._fuse.kernels import scalars
from jax_mta._fuse.marks import Mark
from jax_mta._fuse.steps import equations
from jax_mta._fuse.steps.equations import Kind, shape_of, size_of
from jax_mta._fuse.steps.lineage import MIXED, Lineages, Provenance
from jax_mta._fuse.steps.scope import Scope
from jax_mta._ir.intrinsics import INTRINSICS
from jax_mta._ir.jaxprs import avals, variables
from jax_mta._ir.operations import is_barrier
from jax_mta._launch.primitive import is_our_call


def applies_updates(eqn: JaxprEqn) -> bool:
    return "apply_update" in source_info_util.summarize(eqn.source_info)


class OptimizerSlice:
    def __init__(self, scope: Scope) -> None:
        self._scope, self._all = scope, scope.jaxpr.eqns
        self.differentiates = scope.differentiates or any(map(equations.is_backward, self._all))
        inputs = {var: argument.lineage for var, argument in scope.arguments.items()}
        self.lineages = Lineages(
            self._all, inputs, scope.compiler_problem, differentiates=self.differentiates
        )
        self._kinds = self.lineages.kinds
        self._producers = {var: eqn for eqn in self._all for var in eqn.outvars}
        self._results = self._before_moves(variables(scope.jaxpr.outvars))

        contents = {eqn: found for eqn in self._kinds if (found := equations.content_in(eqn))}
        self._marks = {eqn: equations.mark_of(eqn) for eqn in self._all}
        # An equation that may join is taken whole or not at all, so marks within it count too.
        self._marks |= {eqn: self._marks[eqn] | each.marks for eqn, each in contents.items()}
        if scope.mark:
            self._marks = {eqn: own | scope.mark for eqn, own in self._marks.items()}

        self.core = {x for x in self._kinds if self._marks[x] not in (Mark.NONE, Mark.STEP)}
        self.core.update(eqn for eqn, each in contents.items() if each.has_call)
        self.eqns = set(self.core)  # The optimizer's. Empty if the scope has none.
        self._has_stored_formats = any(eqn.primitive in INTRINSICS for eqn in self.core)
        self.reduced: set[Var] = set()  # Its reductions' results, and the scalars made from them.
        self._leaves: set[Var] = set()
        self._sizes: set[int] = set()  # Those of the core's leaves.
        self._feeds_model: set[Var] = set()
        self._derived: dict[JaxprEqn, None] = {}  # Those that work on leaves alone, in order.

        seeds = [eqn for eqn, each in contents.items() if each.has_built_in]
        seeds += (eqn for eqn in self.core if Mark.UPDATE in self._marks[eqn])
        seeds += self._unmarked_optimizers(has_ours=bool(seeds))
        self.has_optimizer = bool(seeds)
        if seeds:
            self._grow(seeds)
        self._add_scalars()
        self._drop_outer_views()

    def mark(self, eqn: JaxprEqn) -> Mark:
        return self._marks[eqn]

    def _before_moves(self, arrays: Iterable[Var]) -> set[Var]:
        found = set(arrays)
        for eqn in filter(equations.only_moves, reversed(self._all)):
            pairs = zip(eqn.invars, eqn.outvars, strict=True)
            found.update(variables(old for old, new in pairs if new in found))
        return found

    def _unmarked_optimizers(self, *, has_ours: bool) -> list[JaxprEqn]:
        """The last equations of those that the decorator asks for, or that stand beside ours."""
        fusable = [x for x, kind in self._kinds.items() if kind is Kind.FUSABLE]
        arrays = ((eqn, var) for eqn in fusable for var in self.lineages.arrays(eqn.outvars))
        origins = {eqn: self.lineages.of(var).origins for eqn, var in arrays}
        decorated = {eqn for eqn in self._all if Mark.STEP in self.mark(eqn)}
        if not decorated:
            last = (x for x in origins if has_ours and not self._results.isdisjoint(x.outvars))
            real = (x for x in last if avals(x.outvars)[0].dtype in DTYPE_CODES)
            return [x for x in real if origins[x] is MIXED and applies_updates(x)]

        read = (x for eqn in self._all if eqn not in decorated for x in variables(eqn.invars))
        results = self._results | self._before_moves(read)
        own = [eqn for eqn in origins if eqn in decorated and Provenance.ARGUMENT in origins[eqn]]
        if not self._scope.differentiates and not any(map(equations.is_backward, decorated)):
            return [eqn for eqn in own if not results.isdisjoint(eqn.outvars)]
        found = [
            eqn
            for eqn in own
            if origins[eqn] is MIXED
            or (MIXED in origins[eqn] and not results.isdisjoint(eqn.outvars))
        ]
        # A loop over microbatches updates nothing that the model reads. It is better left to XLA,
        # which adds each gradient to the accumulator in the kernel that makes it.
        if self._scope.is_loop:
            model = (x for x in self._all if equations.is_model(x) or equations.is_backward(x))
            state = self._same_leaves(found) & self._scope.arguments.keys()
            return [] if state.isdisjoint(self._ancestors(model)) else found
        return found

    def _ancestors(self, eqns: Iterable[JaxprEqn]) -> set[Var]:
        chosen, found = set(eqns), set[Var]()
        for eqn in reversed(self._all):
            if eqn in chosen or not found.isdisjoint(eqn.outvars):
                found.update(variables(eqn.invars))
        return found

    def _same_leaves(self, eqns: Iterable[JaxprEqn]) -> set[Var]:
        """Their arrays, and the equally large ones that elementwise work makes those from."""
        arrays = self.lineages.arrays
        pending = [var for eqn in eqns for var in arrays([*eqn.invars, *eqn.outvars])]
        found = set(pending)
        while pending:
            eqn = self._producers.get(var := pending.pop())
            if eqn and equations.only_moves(eqn):
                sources = arrays([eqn.invars[eqn.outvars.index(var)]])
            elif eqn and self._kinds.get(eqn) is Kind.FUSABLE and not is_our_call(eqn):
                sources = [each for each in arrays(eqn.invars) if size_of(each) == size_of(var)]
            else:
                continue
            pending += (each for each in sources if each not in found)
            found.update(sources)
        return found

    def _grow(self, seeds: list[JaxprEqn]) -> None:
        self._leaves = self._same_leaves(seeds)
        shapes, self._sizes = set(map(shape_of, self._leaves)), set(map(size_of, self._leaves))
        self._feeds_model = self._ancestors(filter(equations.is_backward, self._all))
        self._spread()
        wanted, joined = [*self.core, *seeds], set[Var]()
        for eqn in (eqn for eqn in self._derived if eqn in self._kinds):
            arrays, kind = self.lineages.arrays(eqn.invars), self._kinds[eqn]
            if kind is Kind.CONCATENATION or not joined.isdisjoint(arrays):
                joined.update(eqn.outvars)
            if kind is Kind.REDUCTION:
                is_wanted = all(size_of(var) in self._sizes or var in joined for var in arrays)
                is_wanted &= self._may_reduce(eqn)
            else:
                is_wanted = kind is Kind.FUSABLE and any(
                    shape_of(var) in shapes
                    and (var in self._results or self.lineages.of(var).origins is MIXED)
                    for var in eqn.outvars
                )
            wanted += [eqn] * is_wanted
        # Adafactor returns a zero for each leaf, and XLA would take a kernel for each of them.
        constants = [x for x in self._kinds if not any(variables(x.invars)) and x.outvars]
        zeros = [
            x for x in constants if x.outvars[0] in self._results and size_of(x.outvars[0]) == 1
        ]
        self._add(wanted + zeros * (len(zeros) >= scalars.MANY))

    def _spread(self, *, with_others: bool = False) -> None:
        """Finds what is computed from leaves, and from nothing but further state or gradients.

        `with_others` also takes any operation that gives an array of a leaf's size.
        """
        for eqn in self._all:
            arrays, kind = self.lineages.arrays(eqn.invars), self._kinds.get(eqn, Kind.PINNED)
            own = [size_of(var) for var in arrays if var in self._leaves]
            if not own or (kind is Kind.PINNED and equations.is_model(eqn)):
                continue
            others, results = [var for var in arrays if var not in self._leaves], eqn.outvars
            if kind in (Kind.OTHER, Kind.PINNED):
                is_a_leaf = with_others and any(size_of(var) in own for var in results)
                if (others and not is_a_leaf) or equations.is_backward(eqn):
                    continue
                results = [var for var in results if size_of(var) in own or kind is Kind.OTHER]
            elif any(
                Provenance.ACTIVATION in self.lineages.of(var).origins
                or (size_of(var) > max(own) and kind is not Kind.CONCATENATION)
                for var in others
            ):
                continue
            self._derived[eqn] = None
            self._leaves.update(self.lineages.arrays(results))

    def _may_reduce(self, eqn: JaxprEqn) -> bool:
        """A norm of the parameters that the model needs has to come long before the optimizer."""
        origins = [self.lineages.of(var).origins for var in self.lineages.arrays(eqn.invars)]
        has_gradient = any(Provenance.GRADIENT in each for each in origins)
        return has_gradient or self._feeds_model.isdisjoint(eqn.outvars)

    def _may_join(self, eqn: JaxprEqn) -> bool:
        """Whether to take an equation whose result the optimizer needs."""
        lineages = list(map(self.lineages.of, self.lineages.arrays(eqn.invars)))
        if not lineages or self._kinds[eqn] in (Kind.FUSABLE, Kind.CONCATENATION):
            return True
        if self._kinds[eqn] is Kind.OTHER:
            # The others are tables of settings, such as Muon's coefficients.
            are_settings = all(x.origins is Provenance.ARGUMENT for x in lineages)
            is_small = self._sizes.isdisjoint(map(size_of, (*eqn.invars, *eqn.outvars)))
            return eqn in self._derived or (are_settings and is_small and not is_barrier(eqn))
        # Such are frozen parameters and their gradients, in a norm with the others.
        are_leaves = all(x.base and Provenance.ACTIVATION not in x.origins for x in lineages)
        return (eqn in self._derived or are_leaves) and self._may_reduce(eqn)

    def _add(self, eqns: Iterable[JaxprEqn]) -> None:
        """Adds these equations, and those that they depend on and that may join."""
        pending = list(eqns)
        self.eqns.update(pending)
        while pending:
            for var in variables((reader := pending.pop()).invars):
                eqn = self._producers.get(var)
                # Our stored formats need real arrays, even for a state that is all zeros.
                is_uniform = equations.is_array(var) and not self.lineages.of(var).origins
                if is_uniform and self._has_stored_formats and reader in self.core:
                    continue
                if eqn and eqn in self._kinds and eqn not in self.eqns and self._may_join(eqn):
                    self.eqns.add(eqn)
                    pending.append(eqn)

    def _add_scalars(self) -> None:
        """Adds what follows from the reductions, so that the leaves' sums are added up at once."""
        followers = []
        for eqn in self._kinds:
            has_arrays = bool(self.lineages.arrays(eqn.invars))
            if not has_arrays and not self.reduced.isdisjoint(variables(eqn.invars)):
                # An array that is made from them, such as noise of that size, is no log.
                largest = max(map(size_of, eqn.invars))
                is_a_log = all(size_of(var) <= largest * len(eqn.invars) for var in eqn.outvars)
                followers += [eqn] * (is_a_log and self.has_optimizer)
            elif not has_arrays or eqn not in self.eqns:
                continue
            self.reduced.update(var for var in eqn.outvars if not self.lineages.of(var).origins)
        count = len(self.eqns)
        self._add(followers)
        if len(self.eqns) > count:
            self._add_scalars()

    def _drop_outer_views(self) -> None:
        """A reshape at the edge, as pmap makes of every array, would hide whose buffer it is."""
        views = [x for x in self._all if x in self.eqns and equations.changes_the_view(x)]
        uses = collections.Counter(var for eqn in self.eqns for var in variables(eqn.invars))
        for eqn in views:
            sources = variables(eqn.invars)
            if all(self._producers.get(x) not in self.eqns and uses[x] == 1 for x in sources):
                self.eqns.remove(eqn)
        for eqn in reversed(views):
            if eqn in self.eqns and not uses[eqn.outvars[0]]:
                self.eqns.remove(eqn)
                uses.subtract(variables(eqn.invars))

    def work_before(self) -> list[JaxprEqn]:
        """The work that leads to the slice, but not by way of a backward pass."""
        needed = self._ancestors(self.eqns) - self._feeds_model
        return [eqn for eqn in self._all if not needed.isdisjoint(eqn.outvars)]

    def work_beside(self) -> list[JaxprEqn]:
        """The work on leaves that leads to new state, and is not in the slice."""
        for eqn in (eqn for eqn in self._all if eqn.primitive.name not in ("scan", "while")):
            if eqn not in self.eqns and self._holds_an_optimizer(eqn):
                shapes = set(map(shape_of, eqn.invars))
                self._leaves.update(
                    x for x in self.lineages.arrays(eqn.outvars) if shape_of(x) in shapes
                )
        self._spread(with_others=True)
        needed, found = self._results & self._leaves, []
        for eqn in reversed(self._all):
            if eqn in self.eqns or (eqn in self._derived and not needed.isdisjoint(eqn.outvars)):
                needed.update(variables(eqn.invars))
                is_free = eqn.effects or equations.only_moves(eqn) or equations.is_a_view(eqn)
                found += [eqn] * (eqn not in self.eqns and not is_free)
        return [eqn for eqn in found[::-1] if not self._holds_an_optimizer(eqn)]

    def _holds_an_optimizer(self, eqn: JaxprEqn) -> bool:
        bodies = list(jaxprs_in_params(eqn.params))
        is_marked = bool(bodies) and Mark.UPDATE in self.mark(eqn) and eqn.primitive.name == "cond"
        return is_marked or equations.content_of(*bodies).has_optimizer
