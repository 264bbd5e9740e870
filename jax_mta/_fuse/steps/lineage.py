"""Follows each array of a step back to the arguments, gradients and activations that it is from."""

import enum
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from jax.extend.core import JaxprEqn, Var

from jax_mta._fuse.marks import Mark
from jax_mta._fuse.steps import equations
from jax_mta._fuse.steps.equations import Kind, is_array
from jax_mta._ir.jaxprs import Atom
from jax_mta._launch.primitive import is_our_call


class Provenance(enum.Flag):
    NONE = 0  # A scalar, a result of a reduction, or an array that is made of those alone.
    ARGUMENT = enum.auto()
    GRADIENT = enum.auto()
    ACTIVATION = enum.auto()  # Any other result of work that is not elementwise.


MIXED = Provenance.ARGUMENT | Provenance.GRADIENT  # As an update or a moment is.


class Lineage(NamedTuple):
    """What an array is computed from by elementwise work."""

    origins: Provenance = Provenance.NONE
    base: Var | None = None  # The array that it is computed from, if there is only one.
    # Whether all of those are in memory anyway. Otherwise XLA can do the work while it makes them.
    is_from_memory: bool = True


class Lineages:
    """Also finds the `kinds` of the equations that could be a part of the optimizer."""

    def __init__(
        self,
        eqns: Sequence[JaxprEqn],
        inputs: Mapping[Var, Lineage],
        compiler_problem: Callable[[], str | None],
        *,
        differentiates: bool,
    ) -> None:
        # Without a backward pass, whatever the function computes may be meant as a gradient.
        self._default = Provenance.ACTIVATION if differentiates else Provenance.GRADIENT
        self._known = {var: x._replace(base=var) for var, x in inputs.items() if is_array(var)}
        self.kinds: dict[JaxprEqn, Kind] = {}
        for eqn in eqns:
            arrays = [each for each in map(self.of, eqn.invars) if each.origins]
            # Of the model, only a gradient's upcast is taken, as a kernel does that for free.
            is_eligible = (
                not equations.is_model(eqn)
                or is_our_call(eqn)
                or (bool(arrays) and equations.is_upcast(eqn) and equations.is_backward(eqn))
            )
            kind = equations.kind_of(eqn) if is_eligible else Kind.PINNED
            # Only a generated kernel can skip the work of the branch that is not taken.
            is_a_branch = kind is not Kind.PINNED and eqn.primitive.name == "cond"
            if is_a_branch and arrays and compiler_problem():
                kind = Kind.PINNED
            if kind is not Kind.PINNED and not _joins_gradients(eqn, kind, arrays):
                self.kinds[eqn] = kind
            if eqn in self.kinds and (kind is not Kind.OTHER or not arrays):
                self._propagate(eqn, kind, arrays)
            elif equations.only_moves(eqn):
                for atom, var in zip(eqn.invars, eqn.outvars, strict=True):
                    self._start(eqn, [self.of(atom)], [var])
            else:
                self._start(eqn, arrays, eqn.outvars)

    def of(self, atom: Atom) -> Lineage:
        return self._known.get(atom, _SCALAR) if isinstance(atom, Var) else _SCALAR

    def arrays(self, atoms: Sequence[Atom]) -> list[Var]:
        return [atom for atom in atoms if isinstance(atom, Var) and atom in self._known]

    def _propagate(self, eqn: JaxprEqn, kind: Kind, arrays: Sequence[Lineage]) -> None:
        if not arrays or kind is Kind.REDUCTION:
            return
        origins = Provenance.NONE
        for each in {each.origins for each in arrays}:
            origins |= each
        bases, is_from_memory = {x.base for x in arrays}, all(x.is_from_memory for x in arrays)
        is_simple = len(bases) == len(eqn.outvars) == 1 and not is_our_call(eqn)
        base = bases.pop() if is_simple else None
        for var in filter(is_array, eqn.outvars[: len(eqn.outvars) - equations.gives_sums(eqn)]):
            own_base = base or (var if kind is Kind.CONCATENATION else None)
            self._known[var] = Lineage(origins, own_base, is_from_memory)

    def _start(self, eqn: JaxprEqn, arrays: Sequence[Lineage], results: Sequence[Var]) -> None:
        """Starts a new lineage at each result of an equation that stays with XLA."""
        origins = set() if equations.is_model(eqn) else {each.origins for each in arrays}
        origin, base = self._default, None
        # A gradient stays one through a collective, or through the products of Muon.
        if equations.is_backward(eqn) or (origins and origins <= {Provenance.GRADIENT, MIXED}):
            origin = Provenance.GRADIENT
        # An argument stays one through a transfer from the host.
        elif len(arrays) == 1 and origins == {Provenance.ARGUMENT}:
            origin, base = Provenance.ARGUMENT, arrays[0].base
        is_stored = bool(eqn.effects) or eqn.primitive.name in ("scan", "while", "shard_map")
        if equations.only_moves(eqn):
            is_stored = arrays[0].is_from_memory
        self._known |= {x: Lineage(origin, base or x, is_stored) for x in results if is_array(x)}


_SCALAR = Lineage()


def _joins_gradients(eqn: JaxprEqn, kind: Kind, arrays: Sequence[Lineage]) -> bool:
    """XLA adds two gradients inside the kernel that makes one of them, and stores only the sum."""
    if kind is not Kind.FUSABLE or len(eqn.outvars) > 1 or is_our_call(eqn):
        return False
    bases = {each.base for each in arrays}
    return (
        len(bases) > 1
        and None not in bases
        and all(each.origins is Provenance.GRADIENT for each in arrays)
        and not all(each.is_from_memory for each in arrays)
        and not equations.mark_of(eqn) & (Mark.UPDATE | Mark.MAP)
    )
