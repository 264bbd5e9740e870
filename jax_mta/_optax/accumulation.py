"""The two kernel calls of MultiSteps: one adds gradients to accumulators, and one clears those."""

import collections
import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jax_mta._base import sharding
from jax_mta._base.dtypes import HALF_DTYPES, ResultType, dtype_of, math_dtype, promoted, widen
from jax_mta._base.eligibility import reference_reason
from jax_mta._base.reporting import Name
from jax_mta._base.trees import FlatTree, PyTree
from jax_mta._launch import elementwise, reduction
from jax_mta._launch.elementwise import ElementwiseCall, LeafSpec, Member, Op
from jax_mta._optax import deferred
from jax_mta._optax.formats import rounding
from jax_mta._optax.grouping import LeafGroup

Arrays = Sequence[jax.Array]

_MEAN = 1  # A flag, as in ffi/ops/accumulate.h.
# So many gradients are added up as in Optax. Later ones could be rounded away in a half type.
_ROUNDED_TO_NEAREST = 16
_ROLE = "state.acc_grads"
_NARROWER = "the accumulator is narrower than the gradient, and the optimizer gets the wider mean"


class _Accumulate(Op):
    name, gradient = "accumulate", 1

    def evaluate(self, scalars: Arrays, spec: LeafSpec, arrays: Arrays) -> list[jax.Array | None]:
        (grad_scale, skip, count, threshold), (total, grad) = scalars, arrays
        grad = grad * grad_scale
        new = total + ((grad - total) / count if spec.flags & _MEAN else grad)
        return [jnp.where(skip != 0, total, _rounded(spec.types[0].dtype, threshold, new)), None]


def _rounded(dtype: np.dtype, threshold: jax.Array, total: jax.Array) -> jax.Array:
    if dtype not in HALF_DTYPES or jnp.iscomplexobj(total):
        return total
    return jnp.where(threshold < 0, total, rounding.round_at(dtype, threshold, total))


class _Clear(Op):
    name, gradient, mostly_skips = "clear", 0, True

    def evaluate(self, scalars: Arrays, spec: LeafSpec, arrays: Arrays) -> list[jax.Array]:
        (skip,), (total,) = scalars, arrays
        return [jnp.where(skip != 0, total, 0)]


_ACCUMULATE, _CLEAR = _Accumulate(), _Clear()


@dataclasses.dataclass(frozen=True, repr=False)
class _AccumulatorCall(ElementwiseCall):
    """A call that replaces each leaf's first array, the accumulator, and may take its norm."""

    frees_gradients = True

    @property
    def sums(self) -> int:
        return 2 * self.norms

    def roles(self, spec: LeafSpec) -> tuple[Sequence[int], Sequence[int]]:
        return [0], range(1, len(spec.given))

    def terms(self, spec: LeafSpec, arrays: Arrays, results: Arrays) -> list[jax.Array]:
        stored = widen(spec.types[0].cast(results[0]), self.math)
        return [term(stored) for term in reduction.SUM_SQUARES.terms]


class Accumulation:
    """One micro-step's work on the accumulators: `add`, and then `clear_unless`."""

    def __init__(self, grads: FlatTree, totals: PyTree) -> None:
        self._structure, self._grads = grads.structure, grads.arrays()
        self._old_totals = grads.flatten_up_to(_ROLE, totals)
        self._totals: dict[int, jax.Array] = {}  # Here and below, by the leaf's index.
        self._groups: dict[LeafGroup, dict[int, Member]] = collections.defaultdict(dict)
        for index, (grad, name) in enumerate(zip(self._grads, grads.names(), strict=True)):
            if grad is not None:
                total = self._old_totals[index] = grads.array(index, _ROLE, self._old_totals[index])
                grads.check_shapes(index, updates=grad, **{_ROLE: total})
                group, member = _describe(grad, total, name)
                self._groups[group][index] = member
            elif self._old_totals[index] is not None:
                raise ValueError(
                    f"{grads.describe(index)} has an accumulator, but its gradient is None"
                )

    def add(self, count: jax.Array, skip: jax.Array | None, *, mean: bool) -> PyTree:
        """Returns the new totals in the gradients' dtypes: the means or sums of `count` of them.

        Their notes let our optimizers read the accumulators, and take the norm from this pass.
        """
        flags, self._threshold = _MEAN * mean, jnp.asarray(-1)
        if any(dtype_of(total) in HALF_DTYPES for total in self._old_totals):
            threshold = rounding.threshold(count).astype(np.int32)
            self._threshold = jnp.where(count > _ROUNDED_TO_NEAREST, threshold, -1)
        narrowed: list[jax.Array | None] = [None] * len(self._grads)
        for group, members in self._groups.items():
            scalars = group.grad_scale(), group.skip(skip), count, self._threshold
            reason = group.reference_reason
            own = [Member(spec._replace(flags=flags), arrays) for spec, arrays in members.values()]
            results, sums = elementwise.run(
                _ACCUMULATE, group.math, scalars, own, reason, norms=True, kind=_AccumulatorCall
            )
            for row, (index, (total, _)) in enumerate(zip(members, results, strict=True)):
                grad, self._totals[index] = self._grads[index], total
                narrowed[index] = jnp.array(total, grad.dtype)
                declared = deferred.origin(grad).state_sharding
                origin = deferred.Origin(total, skips=group.skips, sums=sums, row=row)
                origin = origin._replace(sharding=declared, state_sharding=declared)
                deferred.note(narrowed[index], origin)
        return self._structure.unflatten(narrowed)

    def clear_unless(self, skip: jax.Array) -> PyTree:
        """Returns the accumulators for the next micro-step: zeros, unless `skip` is set."""
        totals = list(self._old_totals)
        for group, members in self._groups.items():
            own = []
            for index, (spec, _) in members.items():
                arrays, types = [self._totals[index]], [ResultType(totals[index].dtype)]
                if arrays[0].dtype != types[0].dtype:
                    wide = widen(arrays[0], group.math)
                    arrays = [_rounded(types[0].dtype, self._threshold, wide)]
                own.append(Member.of(0, arrays, types, sharding=spec.sharding, name=spec.name))
            results, _ = elementwise.run(
                _CLEAR,
                group.math,
                [group.skip(skip)],
                own,
                group.reference_reason,
                kind=_AccumulatorCall,
            )
            for index, (total,) in zip(members, results, strict=True):
                deferred.note_frozen(total, self._old_totals[index], group.skips)
                totals[index] = total
        return self._structure.unflatten(totals)


def _describe(grad: jax.Array, total: jax.Array, name: Name) -> tuple[LeafGroup, Member]:
    origin = deferred.origin(grad)
    arrays = total, origin.raw
    with jax.numpy_dtype_promotion("standard"):
        result = ResultType(promoted(total, grad).dtype)
    reason = reference_reason(list(map(jax.typeof, arrays)))
    reason = reason or (_NARROWER if result.dtype != total.dtype else None)
    declared = origin.state_sharding or sharding.of_concrete(arrays)
    mesh = declared.mesh if declared else None
    varying = sharding.varying_axes([*arrays, *origin.factors, *origin.skips])
    math = math_dtype([result.dtype, origin.raw.dtype])
    group = LeafGroup(math, origin.factors, origin.skips, mesh, varying, reason)
    return group, Member.of(0, arrays, [result, None], sharding=declared, name=name)
