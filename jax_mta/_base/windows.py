"""A leaf's array that is no operand of its own: a part of a flat buffer, or a byte for each run.

A *run* is 32 elements that are adjacent in row-major order.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from jax_mta._base import sharding

RUN = 32  # As in ffi/core/dtype.h.


class Window(NamedTuple):
    buffer: Any  # Its number among the call's buffers, or its node in a graph.
    dtype: Any
    offset: int | None  # None if the array is all of the buffer, in the buffer's own shape.
    per_run: bool = False

    def read(self, buffer: jax.Array, shape: tuple[int, ...], spec: Any) -> jax.Array:
        if self.offset is not None:
            buffer = cut_out(buffer, self.offset, runs_shape(shape) if self.per_run else shape)
        return spread(buffer, shape, spec) if self.per_run else buffer

    def write(self, buffer: jax.Array, array: jax.Array) -> jax.Array:
        array = first_of_runs(array) if self.per_run else array
        if self.offset is None:
            return array
        return jax.lax.dynamic_update_slice(buffer, array.ravel(), (self.offset,))


def cut_out(buffer: jax.Array, offset: int, shape: tuple[int, ...]) -> jax.Array:
    return jax.lax.slice(buffer, (offset,), (offset + math.prod(shape),)).reshape(shape)


def _merged_axis(shape: tuple[int, ...]) -> int:
    return max((a for a in range(len(shape)) if math.prod(shape[a:]) % RUN == 0), default=0)


def runs_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Merges the fewest last axes that make whole runs, and keeps the rank.

    So it takes any sharding of the leaf that splits no run.
    """
    axis = _merged_axis(shape)
    return (*shape[:axis], -(-math.prod(shape[axis:]) // RUN), *[1] * len(shape[axis + 1 :]))


def cuts_a_run(shape: tuple[int, ...], axis: int, shards: int) -> bool:
    return shards > 1 and math.prod(shape[axis:]) // shards % RUN != 0


def splits_a_run(shape: tuple[int, ...], spec: Any, sizes: Mapping[Any, int]) -> bool:
    shards = sharding.shard_counts(spec, sizes)
    return any(cuts_a_run(shape, axis, count) for axis, count in enumerate(shards))


def runs_spec(shape: tuple[int, ...], spec: Any, sizes: Mapping[Any, int]) -> PartitionSpec:
    kept = _merged_axis(shape) if splits_a_run(shape, spec, sizes) else len(shape)
    return PartitionSpec(*tuple(spec)[:kept])


def spread(runs: jax.Array, shape: tuple[int, ...], spec: Any) -> jax.Array:
    """Each element gets its run's value."""

    def function(runs: jax.Array) -> jax.Array:
        return jnp.repeat(runs.ravel(), RUN)[: math.prod(shape)].reshape(shape)

    return _regrouped(function, runs, PartitionSpec(*spec))


def first_of_runs(array: jax.Array) -> jax.Array:
    return _fold_runs(lambda rows: rows[:, 0], array)


def run_max(array: jax.Array) -> jax.Array:
    """Of values that are not negative, in the array's own shape."""
    largest = _fold_runs(lambda rows: rows.max(1), array)
    return spread(largest, array.shape, jax.typeof(array).sharding.spec)


def _fold_runs(fold: Callable[[jax.Array], jax.Array], array: jax.Array) -> jax.Array:
    def function(array: jax.Array) -> jax.Array:
        rows = jnp.pad(array.ravel(), (0, -array.size % RUN)).reshape(-1, RUN)
        return fold(rows).reshape(runs_shape(array.shape))

    placed = jax.typeof(array).sharding
    return _regrouped(function, array, runs_spec(array.shape, placed.spec, placed.mesh.shape))


def _regrouped(function: Any, array: jax.Array, spec: PartitionSpec) -> jax.Array:
    """Explicit axes allow few reshapes of a split array, so XLA finds the way."""
    mesh = jax.typeof(array).sharding.mesh
    if not mesh.explicit_axes:
        return function(array)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(function, out_sharding=NamedSharding(mesh, spec))(array)
