"""How a kernel returns its sums, and how those of several devices are combined.

An array of sums has an axis for the leaves, and then one for the terms. The last terms may be
maxima, and `maxima` says how many.
"""

import enum
import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_mta._base.sharding import Axes


class Grouping(enum.IntEnum):
    """As in ffi/call/frame.h."""

    TOTAL = 0  # One array, with the sums over all leaves.
    PER_LEAF = 1  # One array, with the sums of each leaf.
    APART = 2  # For each leaf, an array with its finished result.
    PARTIAL = 3  # Only the workspace, with the sums of each chunk.


class Sums(NamedTuple):
    terms: int
    math: np.dtype
    grouping: Grouping
    chunk: int  # How many elements go into each partial sum.
    leaves: Sequence[jax.Array | jax.ShapeDtypeStruct]

    def chunks(self, rows: int) -> int:
        """How many there are in each of a batch's `rows`. The kernel sees sizes, not shapes."""
        return sum(-(-(leaf.size // rows) // self.chunk) for leaf in self.leaves)


def over_mesh(sums: jax.Array, splits: Sequence[Axes], maxima: int, *, total: bool) -> jax.Array:
    """`over_devices` inside a shard_map. `splits` has the mesh axes that split each leaf."""
    axes = tuple(sorted(frozenset().union(*splits), key=str))
    if not axes:
        return sums
    # Of the devices that hold the same part of a leaf, only the first counts.
    for axis in axes:
        split = np.array([axis in own for own in splits])
        if not split.all():
            sums = masked(sums, split | (jax.lax.axis_index(axis) == 0), maxima)
    return over_devices(sums, maxima, functools.partial(over_mesh_axes, axes), total=total)


def over_mesh_axes(axes: Iterable[Hashable], array: jax.Array, *, is_max: bool) -> jax.Array:
    return (jax.lax.pmax if is_max else jax.lax.psum)(array, tuple(sorted(axes, key=str)))


def masked(sums: jax.Array, is_counted: jax.Array, maxima: int) -> jax.Array:
    """Gives the leaves that are not counted the values that change no sum and no maximum."""
    neutral = np.array([0] * (sums.shape[-1] - maxima) + [-np.inf] * maxima, sums.dtype)
    flags, others = (jnp.broadcast_to(x, sums.shape) for x in (is_counted[:, None], neutral))
    return jnp.where(flags, sums, others)


def over_devices(
    sums: jax.Array, maxima: int, all_reduce: Callable[..., jax.Array], *, total: bool
) -> jax.Array:
    """Combines the sums by `all_reduce(array, is_max=...)`. A `total` combines the leaves too."""
    if 0 < maxima < sums.shape[-1]:
        parts = zip(jnp.split(sums, [sums.shape[-1] - maxima], -1), (0, maxima), strict=True)
        return jnp.concatenate([over_devices(*x, all_reduce, total=total) for x in parts], -1)
    if total:
        sums = (jnp.max if maxima else jnp.sum)(sums, axis=-2, keepdims=True)
    if not maxima:
        return all_reduce(sums, is_max=False)
    # A collective's maximum may drop a NaN.
    with_flags = jnp.stack([sums, jnp.isnan(sums).astype(sums.dtype)])
    largest, has_nan = all_reduce(with_flags, is_max=True)
    return jnp.where(has_nan > 0, jnp.nan, largest)
