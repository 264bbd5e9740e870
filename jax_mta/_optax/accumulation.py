"""Adds gradients to their accumulators, and clears those after a step."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_mta._base import sharding
from jax_mta._base.dtypes import ResultType, math_dtype, promoted, widen
from jax_mta._base.eligibility import reference_reason
from jax_mta._base.reporting import Name
from jax_mta._launch import elementwise, reduction
from jax_mta._launch.elementwise import ElementwiseCall, LeafSpec, Member
from jax_mta._optax import deferred
from jax_mta._optax.grouping import Group

_MEAN = 1  # As in ffi/ops/accumulate.h.

_NARROWER = "the accumulator is narrower than the gradient, and the optimizer gets the wider mean"


@dataclasses.dataclass(frozen=True)
class _Accumulate:
    """Its arrays are the accumulator and the gradient."""

    name = "accumulate"
    is_step = calls_libm = mostly_skips = False
    reads_inputs = True
    gradient = 1

    def evaluate(self, scalars: Sequence[Any], spec: LeafSpec, arrays: list[Any]) -> list[Any]:
        (grad_scale, skip, count), (total, grad) = scalars, arrays
        grad = grad * grad_scale
        new = total + ((grad - total) / count if spec.flags & _MEAN else grad)
        return [jnp.where(skip != 0, total, new), None]

    def needs(self, spec: LeafSpec, array: int) -> bool:
        return True


@dataclasses.dataclass(frozen=True)
class _Clear:
    name = "clear"
    is_step = calls_libm = False
    reads_inputs = mostly_skips = True
    gradient = 0

    def evaluate(self, scalars: Sequence[Any], spec: LeafSpec, arrays: list[Any]) -> list[Any]:
        return [jnp.where(scalars[0] != 0, arrays[0], 0)]

    def needs(self, spec: LeafSpec, array: int) -> bool:
        return True


@dataclasses.dataclass(frozen=True, repr=False)
class _Call(ElementwiseCall):
    """Its first array is an accumulator, which it replaces."""

    @property
    def frees_gradients(self) -> bool:
        return True

    def roles(self, spec: LeafSpec) -> tuple[Sequence[int], Sequence[int]]:
        return [0], range(1, len(spec.given))

    def terms(self, spec: LeafSpec, arrays: Sequence[Any], results: Sequence[Any]) -> list[Any]:
        stored = widen(spec.types[0].cast(results[0]), self.math)
        return [term(stored) for term in reduction.SUM_SQUARES.terms]


class Accumulation:
    """One micro-step's work on the accumulators. The mappings go by the leaves' numbers."""

    def __init__(
        self, grads: dict[int, jax.Array], totals: dict[int, jax.Array], names: Sequence[Name]
    ) -> None:
        self._grads, self._old = grads, totals
        self._groups: dict[Group, dict[int, Member]] = collections.defaultdict(dict)
        self._added: dict[int, jax.Array] = {}
        for index, grad in grads.items():
            group, member = _describe(grad, totals[index], names[index])
            self._groups[group][index] = member

    def add(self, count: Any, skip: jax.Array | None) -> dict[int, jax.Array]:
        """Returns the new totals in the gradients' dtypes: means of `count`, or sums if it is None.

        Our optimizers read the accumulators behind them, and their norm comes from this pass.
        """
        for_optimizer = {}
        for group, members in self._groups.items():
            scalars = group.grad_scale(), group.skip(skip), 1 if count is None else count
            flags = 0 if count is None else _MEAN
            own = [Member(spec._replace(flags=flags), arrays) for spec, arrays in members.values()]
            results, sums = _run(_Accumulate(), group, scalars, own, norms=True)
            for row, (index, (total, _)) in enumerate(zip(members, results, strict=True)):
                grad, self._added[index] = self._grads[index], total
                for_optimizer[index] = jnp.array(total, grad.dtype)
                deferred.note_accumulated(for_optimizer[index], grad, total, (sums, row))
        return for_optimizer

    def clear_unless(self, idle: jax.Array) -> dict[int, jax.Array]:
        """Returns the accumulators for the next micro-step."""
        new = {}
        for group, members in self._groups.items():
            own = [
                Member.of(
                    0,
                    [self._added[index]],
                    [ResultType(self._old[index].dtype)],
                    sharding=spec.sharding,
                    name=spec.name,
                )
                for index, (spec, _) in members.items()
            ]
            results, _ = _run(_Clear(), group, [group.skip(idle)], own)
            for index, (total,) in zip(members, results, strict=True):
                deferred.note_frozen(total, self._old[index], group.skips)
                new[index] = total
        return new


def _run(
    op: Any, group: Group, scalars: Sequence[Any], members: Sequence[Member], norms: bool = False
) -> tuple[list[list[Any]], Any]:
    return elementwise.run(op, group.math, scalars, members, group.reference_reason, norms, _Call)


def _describe(grad: jax.Array, total: jax.Array, name: Name) -> tuple[Group, Member]:
    origin = deferred.origin(grad)
    arrays = total, origin.raw
    with jax.numpy_dtype_promotion("standard"):
        result = ResultType(promoted(total, grad).dtype)
    reason = reference_reason(list(map(jax.typeof, arrays)))
    reason = reason or (_NARROWER if result.dtype != total.dtype else None)
    told = origin.state_sharding or sharding.of_concrete(arrays)
    varying = sharding.varying_axes([*arrays, *origin.factors, *origin.skips])
    math = math_dtype([result.dtype, origin.raw.dtype])
    group = Group(math, origin.factors, origin.skips, told and told.mesh, varying, reason)
    return group, Member.of(0, arrays, [result, None], sharding=told, name=name)
