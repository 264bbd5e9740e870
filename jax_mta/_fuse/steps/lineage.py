"""Follows each array of a step back to the arguments, gradients and activations that it is from."""

import enum
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn, Literal, Var

from jax_mta._fuse.steps import equations
from jax_mta._fuse.steps.equations import Kind, is_array


class Source(enum.Flag):
    NONE = 0  # A scalar, or what is made of scalars alone.
    ARGUMENT = enum.auto()
    GRADIENT = enum.auto()
    ACTIVATION = enum.auto()  # Any other result of work that is not elementwise.


class Lineage(NamedTuple):
    """What elementwise work has made an array from."""

    sources: Source = Source.NONE
    single: Var | None = None  # The array, if there is only one.


class Lineages:
    """`candidates` has the equations that could be a part of the optimizer, with their kinds.

    Without a backward pass, whatever the function computes may be meant as a gradient.
    """

    def __init__(
        self, eqns: Sequence[JaxprEqn], inputs: Mapping[Var, Source], differentiates: bool
    ) -> None:
        self._other = Source.ACTIVATION if differentiates else Source.GRADIENT
        self._known = {var: Lineage(source, var) for var, source in inputs.items() if is_array(var)}
        self.candidates: dict[JaxprEqn, Kind] = {}
        classify = equations.Classifier()
        for eqn in eqns:
            arrays = [each for each in map(self.of, eqn.invars) if each.sources]
            if equations.is_model(eqn):
                # A kernel reads a gradient in its narrow dtype for free.
                is_taken = equations.is_upcast(eqn) and equations.is_backward(eqn) and arrays
                kind = classify(eqn) if is_taken else Kind.FOREIGN
            else:
                kind = classify(eqn)
            if _is_candidate(eqn, kind, arrays):
                self.candidates[eqn] = kind
                self._follow(eqn, kind, arrays)
            else:
                self._start(eqn, arrays)

    def of(self, atom: Any) -> Lineage:
        return Lineage() if type(atom) is Literal else self._known.get(atom, Lineage())

    def is_reduction(self, eqn: JaxprEqn) -> bool:
        """For a candidate."""
        has_arrays = (any(self.of(x).sources for x in xs) for xs in (eqn.invars, eqn.outvars))
        return next(has_arrays) and not next(has_arrays)

    def _follow(self, eqn: JaxprEqn, kind: Kind, arrays: Sequence[Lineage]) -> None:
        if not arrays:
            return
        sources = Source.NONE
        for each in arrays:
            sources |= each.sources
        singles = {each.single for each in arrays}
        single = singles.pop() if len(singles) == 1 and len(eqn.outvars) == 1 else None
        has_sums = getattr(eqn.params.get("call"), "norms", False)  # They are its last result.
        for var in filter(is_array, eqn.outvars[: -1 if has_sums else None]):
            self._known[var] = Lineage(sources, var if kind is Kind.JOIN and not single else single)

    def _start(self, eqn: JaxprEqn, arrays: Sequence[Lineage]) -> None:
        """The results of an equation that stays with XLA are new sources."""
        if equations.only_moves(eqn):
            operands = [[self.of(atom)] for atom in eqn.invars]
        else:
            operands = [list(arrays)] * len(eqn.outvars)
        for var, own in zip(eqn.outvars, operands, strict=True):
            if is_array(var):
                self._known[var] = self._new_source(eqn, var, own)

    def _new_source(self, eqn: JaxprEqn, var: Var, arrays: Sequence[Lineage]) -> Lineage:
        if equations.is_backward(eqn):
            return Lineage(Source.GRADIENT, var)
        sources = {each.sources for each in arrays}
        if arrays and not equations.is_model(eqn):
            # As by a collective, or by the products of Muon.
            if sources <= {Source.GRADIENT, Source.GRADIENT | Source.ARGUMENT}:
                return Lineage(Source.GRADIENT, var)
            # As by a transfer from the host.
            if len(arrays) == 1 and sources == {Source.ARGUMENT}:
                return Lineage(Source.ARGUMENT, arrays[0].single or var)
        return Lineage(self._other, var)


def _is_candidate(eqn: JaxprEqn, kind: Kind, arrays: Sequence[Lineage]) -> bool:
    if kind is Kind.PLAIN:
        return not arrays
    # XLA adds two gradients inside the kernel that makes one of them, and keeps only the sum.
    singles = {each.single for each in arrays}
    joins_gradients = len(singles) > 1 and all(each.sources is Source.GRADIENT for each in arrays)
    if kind is Kind.FUSABLE and joins_gradients and None not in singles:
        return len(eqn.outvars) > 1 or equations.is_ours(eqn)
    return kind is not Kind.FOREIGN
