"""A *window* is a leaf's array inside a shared buffer, or one with a value for each block or row.

A *block* is 32 elements that are adjacent in row-major order. In int8 they share a scale.
"""

import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jax_mta._base import sharding
from jax_mta._base.sharding import Shape, Spec
from jax_mta._base.slots import Access

BLOCK = 32  # As in ffi/core/dtype.h.


class Window(NamedTuple):
    buffer: Any  # Its number among the call's buffers, or its node in a graph.
    dtype: np.dtype
    offset: int | None  # None if the array is all of the buffer, in the buffer's own shape.
    per_block: bool = False
    access: int = Access.FULL  # If it lacks axes, the buffer has them with one element.

    def read(self, buffer: jax.Array, shape: Shape, spec: Spec) -> jax.Array:
        if self.offset is not None:
            buffer = cut_out(buffer, self.offset, blocks_shape(shape) if self.per_block else shape)
        if self.access != Access.FULL:
            split = PartitionSpec(*spec) if any(spec) else None
            return jnp.broadcast_to(buffer, shape, out_sharding=split)
        return spread(buffer, shape, spec) if self.per_block else buffer

    def write(self, buffer: jax.Array, array: jax.Array) -> jax.Array:
        array = first_of_blocks(array) if self.per_block else array
        if self.offset is None:
            return array
        return jax.lax.dynamic_update_slice(buffer, array.ravel(), (self.offset,))


def cut_out(buffer: jax.Array, offset: int, shape: Shape) -> jax.Array:
    return jax.lax.slice(buffer, (offset,), (offset + math.prod(shape),)).reshape(shape)


def _merged_axis(shape: Shape) -> int:
    return max((a for a in range(len(shape)) if math.prod(shape[a:]) % BLOCK == 0), default=0)


def blocks_shape(shape: Shape) -> Shape:
    """The shape with an element for each block. It merges the fewest last axes that make whole
    blocks and keeps the rank, so it can take any sharding of the leaf that splits no block."""
    axis = _merged_axis(shape)
    return (*shape[:axis], -(-math.prod(shape[axis:]) // BLOCK), *[1] * len(shape[axis + 1 :]))


def cuts_a_block(shape: Shape, axis: int, shards: int) -> bool:
    return shards > 1 and math.prod(shape[axis:]) // shards % BLOCK != 0


def blocks_spec(shape: Shape, spec: Spec, sizes: Mapping[Hashable, int]) -> PartitionSpec:
    """The leaf's `spec` for its blocks, without the merged axes if a shard cuts a block."""
    shards = enumerate(sharding.shard_counts(spec, sizes))
    kept = _merged_axis(shape) if any(cuts_a_block(shape, *each) for each in shards) else len(shape)
    return PartitionSpec(*tuple(spec)[:kept])


def spread(blocks: jax.Array, shape: Shape, spec: Spec) -> jax.Array:
    """Each element gets its block's value."""

    def function(blocks: jax.Array) -> jax.Array:
        return jnp.repeat(blocks.ravel(), BLOCK)[: math.prod(shape)].reshape(shape)

    return _regrouped(function, blocks, PartitionSpec(*spec))


def first_of_blocks(array: jax.Array) -> jax.Array:
    return _fold_blocks(lambda rows: rows[:, 0], array)


def block_max(array: jax.Array) -> jax.Array:
    """Gives each element the maximum of its block. The elements must not be negative."""
    largest = _fold_blocks(lambda rows: rows.max(1), array)
    return spread(largest, array.shape, jax.typeof(array).sharding.spec)


def _fold_blocks(fold: Callable[[jax.Array], jax.Array], array: jax.Array) -> jax.Array:
    def function(array: jax.Array) -> jax.Array:
        rows = jnp.pad(array.ravel(), (0, -array.size % BLOCK)).reshape(-1, BLOCK)
        return fold(rows).reshape(blocks_shape(array.shape))

    placed = jax.typeof(array).sharding
    return _regrouped(function, array, blocks_spec(array.shape, placed.spec, placed.mesh.shape))


def _regrouped(function: Callable, array: jax.Array, spec: PartitionSpec) -> jax.Array:
    """Runs `function` on Auto axes, as Explicit ones allow few reshapes of a split array."""
    mesh = jax.typeof(array).sharding.mesh
    if not mesh.explicit_axes:
        return function(array)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(function, out_sharding=NamedSharding(mesh, spec))(array)


def broadcast_spec(shape: Shape, spec: Spec) -> PartitionSpec:
    """A leaf's `spec` for an operand of this shape, which has one element along some axes."""
    return PartitionSpec(*(x if size > 1 else None for x, size in zip(spec, shape, strict=False)))
