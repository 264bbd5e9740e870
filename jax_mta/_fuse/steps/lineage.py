"""Follows each array of a step back to the arguments, gradients and activations that it is from."""

import enum
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jax.extend.core import JaxprEqn, Var

from jax_mta._fuse.jaxprs import Atom
from jax_mta._fuse.steps import equations
from jax_mta._fuse.steps.equations import Kind, is_array


class Provenance(enum.Flag):
    NONE = 0  # A scalar, or an array that is made of scalars alone.
    ARGUMENT = enum.auto()
    GRADIENT = enum.auto()
    ACTIVATION = enum.auto()  # Any other result of work that is not elementwise.


MIXED = Provenance.ARGUMENT | Provenance.GRADIENT  # As an update or a moment is.


class Lineage(NamedTuple):
    """What an array is computed from by elementwise work."""

    origins: Provenance = Provenance.NONE
    base: Var | None = None  # The array that it is computed from, if there is only one.


class Lineages:
    """Also finds the `candidates`: the equations that could be a part of the optimizer."""

    def __init__(
        self, eqns: Sequence[JaxprEqn], inputs: Mapping[Var, Provenance], *, differentiates: bool
    ) -> None:
        # Without a backward pass, whatever the function computes may be meant as a gradient.
        self._default = Provenance.ACTIVATION if differentiates else Provenance.GRADIENT
        self._known = {var: Lineage(origin, var) for var, origin in inputs.items() if is_array(var)}
        self.candidates: dict[JaxprEqn, Kind] = {}
        classify = equations.Classifier()
        for eqn in eqns:
            arrays = [each for each in map(self.of, eqn.invars) if each.origins]
            # Of the model, only a gradient's upcast is taken, as a kernel does that for free.
            is_eligible = not equations.is_model(eqn) or (
                bool(arrays) and equations.is_upcast(eqn) and equations.is_backward(eqn)
            )
            kind = classify(eqn) if is_eligible else Kind.PINNED
            if _is_candidate(eqn, kind, arrays):
                self.candidates[eqn] = kind
                self._propagate(eqn, kind, arrays)
            elif equations.only_moves(eqn):
                for atom, var in zip(eqn.invars, eqn.outvars, strict=True):
                    self._start(eqn, [self.of(atom)], [var])
            else:
                self._start(eqn, arrays, eqn.outvars)

    def of(self, atom: Atom) -> Lineage:
        return self._known.get(atom, Lineage()) if isinstance(atom, Var) else Lineage()

    def is_reduction(self, eqn: JaxprEqn) -> bool:
        """Whether a candidate takes arrays and gives only scalars."""
        takes_arrays = any(self.of(atom).origins for atom in eqn.invars)
        return takes_arrays and not any(self.of(var).origins for var in eqn.outvars)

    def _propagate(self, eqn: JaxprEqn, kind: Kind, arrays: Sequence[Lineage]) -> None:
        if not arrays:
            return
        origins = Provenance.NONE
        for each in arrays:
            origins |= each.origins
        bases = {each.base for each in arrays}
        base = bases.pop() if len(bases) == 1 and len(eqn.outvars) == 1 else None
        has_sums = getattr(eqn.params.get("call"), "norms", False)  # They are its last result.
        for var in filter(is_array, eqn.outvars[: -1 if has_sums else None]):
            self._known[var] = Lineage(
                origins, base or (var if kind is Kind.CONCATENATION else None)
            )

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
        self._known.update((var, Lineage(origin, base or var)) for var in results if is_array(var))


def _is_candidate(eqn: JaxprEqn, kind: Kind, arrays: Sequence[Lineage]) -> bool:
    if kind is Kind.OTHER:
        return not arrays
    # XLA adds two gradients inside the kernel that makes one of them, and stores only the sum.
    bases = {each.base for each in arrays}
    joins_gradients = len(bases) > 1 and all(each.origins is Provenance.GRADIENT for each in arrays)
    if kind is Kind.FUSABLE and joins_gradients and None not in bases:
        return len(eqn.outvars) > 1 or equations.is_ours(eqn)
    return kind is not Kind.PINNED
