"""Divides the products and factorizations of a step into *components*, usually one for each leaf.

A component has those that depend on each other, and the work between them. What needs several
components, such as a global norm, starts a new *level*. So those of one level are independent.
"""

import collections
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import NamedTuple

from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from jax_mta._fuse.matrices.costs import has_matrix, long_axes
from jax_mta._fuse.steps import equations
from jax_mta._fuse.steps.equations import Kind
from jax_mta._ir import jaxprs
from jax_mta._ir.jaxprs import variables


class Component(NamedTuple):
    level: int
    function: Jaxpr  # Its variables are the step's.


class Components:
    """`heavy` are the equations with products. Others can be taken along if they `may_join`."""

    def __init__(
        self, jaxpr: Jaxpr, heavy: Collection[JaxprEqn], may_join: Callable[[JaxprEqn], bool]
    ) -> None:
        self._jaxpr, self._heavy, self._may_join = jaxpr, heavy, may_join
        self._places = {eqn: place for place, eqn in enumerate(jaxpr.eqns)}
        self._producers = {var: eqn for eqn in jaxpr.eqns for var in eqn.outvars}
        # None stands for the step's caller.
        self._readers = collections.defaultdict[Var, set[JaxprEqn | None]](set)
        for reader, atoms in (*((x, x.invars) for x in jaxpr.eqns), (None, jaxpr.outvars)):
            for var in variables(atoms):
                self._readers[var].add(reader)
        self._levels: dict[JaxprEqn, int] = {}
        self._parents: dict[JaxprEqn, JaxprEqn] = {}  # Towards the first of a component.
        self._taken: set[JaxprEqn] = set()
        self._meanings: dict[Hashable, Var] = {}

    def __iter__(self) -> Iterator[Component]:
        self._connect()
        members = collections.defaultdict[JaxprEqn, list[JaxprEqn]](list)
        for eqn in self._parents:
            members[self._root(eqn)].append(eqn)
        cores = {root: self._without_tail(own) for root, own in members.items()}
        self._taken.update(*cores.values())
        for root, core in cores.items():
            yield Component(self._levels[root], self._function(self._with_head(core)))

    def meaning(self, atom: jaxprs.Atom, depth: int = 16) -> Hashable:
        """Is equal for values that are computed alike, as a step's count is for each leaf."""
        if isinstance(atom, Literal):
            return jaxprs.value_of(atom)
        eqn = self._producers.get(atom)
        if not (depth and eqn and self._may_join(eqn)):
            return atom
        if atom not in self._meanings:
            operands = (self.meaning(each, depth - 1) for each in eqn.invars)
            params = jaxprs.structural_key([*eqn.params.items()])
            key = eqn.primitive, eqn.ctx, params, eqn.outvars.index(atom), *operands
            self._meanings[atom] = self._meanings.setdefault(key, atom)
        return self._meanings[atom]

    def _sources(self, eqn: JaxprEqn) -> list[JaxprEqn]:
        return [self._producers[var] for var in variables(eqn.invars) if var in self._producers]

    def _root(self, eqn: JaxprEqn) -> JaxprEqn:
        while (parent := self._parents[eqn]) is not eqn:
            self._parents[eqn] = eqn = self._parents[parent]
        return eqn

    def _connect(self) -> None:
        last_effect: list[JaxprEqn] = []
        for eqn in self._jaxpr.eqns:
            sources = self._sources(eqn) + last_effect * bool(eqn.effects)
            last_effect = [eqn] if eqn.effects else last_effect
            level = max(map(self._levels.__getitem__, sources), default=0)
            own = (x for x in sources if x in self._parents and self._levels[x] == level)
            roots = list(dict.fromkeys(map(self._root, own)))
            mixes = len(roots) > 1 and (
                eqn.primitive.name in ("concatenate", "stack")
                or not any(long_axes(var) for var in eqn.outvars)
            )
            if eqn in self._heavy or (roots and not mixes and self._may_join(eqn)):
                self._parents |= dict.fromkeys([*roots, eqn], roots[0] if roots else eqn)
            self._levels[eqn] = level + (bool(roots) and eqn not in self._parents)

    def _without_tail(self, members: Sequence[JaxprEqn]) -> set[JaxprEqn]:
        """Elementwise work and sums at the end are better off in the kernels that follow."""
        ends = {eqn for eqn in members if eqn in self._heavy or _rearranges(eqn)}
        inner = self._leading_to(ends, members)
        for eqn in members:
            matrices = {var for var in variables(eqn.invars) if long_axes(var) > 1}
            if inner.issuperset(map(self._producers.get, matrices)):
                inner.add(eqn)
                ends.update([eqn] * (len(matrices) > 1))  # One result is fewer bytes than two.
        return self._leading_to(ends, members)

    def _leading_to(self, ends: set[JaxprEqn], members: Sequence[JaxprEqn]) -> set[JaxprEqn]:
        found = set(ends)
        for eqn in reversed(members):
            if any(not found.isdisjoint(self._readers[var]) for var in eqn.outvars):
                found.add(eqn)
        return found

    def _with_head(self, core: set[JaxprEqn]) -> list[JaxprEqn]:
        """Adds what only leads to the core, but for the elementwise work that comes first."""
        head = self._only_for(core)
        kept = set(core)
        for eqn in sorted(head, key=self._places.__getitem__):
            is_a_sum = has_matrix(eqn) and equations.kind_of(eqn) is Kind.REDUCTION
            if is_a_sum or _rearranges(eqn) or not kept.isdisjoint(self._sources(eqn)):
                kept.add(eqn)
        self._taken |= kept
        return sorted(kept, key=self._places.__getitem__)

    def _only_for(self, eqns: set[JaxprEqn]) -> set[JaxprEqn]:
        """The equations whose results only these read, directly or through each other."""
        found: set[JaxprEqn | None] = set(eqns)
        pending = [source for eqn in eqns for source in self._sources(eqn)]
        while pending:
            eqn = pending.pop()
            if eqn in found or eqn in self._taken or not self._may_join(eqn):
                continue
            if all(self._readers[var] <= found for var in eqn.outvars):
                found.add(eqn)
                pending += self._sources(eqn)
        return {eqn for eqn in found if eqn and eqn not in eqns}

    def _function(self, eqns: list[JaxprEqn]) -> Jaxpr:
        own: set[JaxprEqn | None] = set(eqns)
        read = (var for eqn in eqns for var in variables(eqn.invars))
        inputs = dict.fromkeys(
            var for var in read if not (var in self._producers and self._producers[var] in own)
        )
        outputs = [var for eqn in eqns for var in eqn.outvars if not self._readers[var] <= own]
        return jaxprs.build(self._jaxpr, inputs, outputs, eqns)


def _rearranges(eqn: JaxprEqn) -> bool:
    """Whether it is work on a matrix that no kernel has, such as a transpose."""
    is_other = equations.kind_of(eqn) is Kind.OTHER or equations.changes_the_view(eqn)
    return has_matrix(eqn) and (is_other or eqn.primitive.name == "reshard")
