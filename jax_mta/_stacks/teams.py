"""Moves a stack between the shards that devices hold, and whole matrices that they share out."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import mlir

from jax_mta._base.sharding import Axes, Shape
from jax_mta._launch.custom_call import device_count
from jax_mta._launch.partitioning import call, collectives, tiling
from jax_mta._launch.partitioning.collectives import Groups
from jax_mta._launch.partitioning.tiling import Cut, Tiling


class Devices(NamedTuple):
    """All devices of the program. Inside a shard_map, XLA splits the arrays over only some."""

    peers: Sequence[Sequence[int]]  # The groups that XLA splits over.
    values: Sequence[int]  # Two groups have equal entries here if their arrays are equal.

    @classmethod
    def of(cls, ctx: mlir.LoweringRuleContext, invariant: Axes) -> "Devices":
        """The arrays are known to be the same along the `invariant` axes of a shard_map."""
        if not (peers := call.peers(ctx)):
            return cls([list(range(device_count(ctx)))], [0])
        context = ctx.module_context.axis_context
        assert isinstance(context, mlir.SPMDAxisContext)
        manual = {x: size for x, size in context.mesh.shape.items() if x in context.manual_axes}
        shape = [1 if axis in invariant else size for axis, size in manual.items()]
        values = np.broadcast_to(np.arange(np.prod(shape)).reshape(shape), list(manual.values()))
        return cls(peers, values.ravel().tolist())

    @property
    def total(self) -> int:
        return np.size(self.peers)

    def extended(self, cuts: Tiling) -> Tiling:
        """Extends a tiling over peers to all devices, with a first cut for the arrays' values."""
        group, peer = np.divmod(np.argsort(self.peers, axis=None), len(self.peers[0]))
        first = Cut(max(self.values) + 1, tuple(np.take(self.values, group).tolist()))
        rest = (Cut(x.shards, tuple(np.take(x.held, peer).tolist())) if x.held else x for x in cuts)
        return first, *rest


class Team(NamedTuple):
    """The devices that hold shards or copies of the same matrices, and so share their work."""

    holders: Groups  # Each of these groups has every shard once.
    replicas: Groups  # In each of these, all devices have the same shard.

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.replicas[0]), len(self.holders[0])

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def own(self, by_matrix: jax.Array | np.ndarray) -> jax.Array:
        """The entries of the matrices that this device works on."""
        return _part(_part(jnp.asarray(by_matrix), self.replicas), self.holders)

    def collect(self, shards: jax.Array, *, is_whole: bool) -> jax.Array:
        """From this device's shard of each matrix to each holder's shards of its own matrices."""
        if is_whole:
            return self.own(shards)[None]
        by_owner = _part(shards, self.replicas).reshape(len(self.holders[0]), -1, shards.shape[-1])
        return collectives.all_to_all(by_owner, self.holders)

    def hand_back(self, by_holder: jax.Array, *, is_whole: bool) -> jax.Array:
        """The inverse of `collect`."""
        exchange = collectives.all_gather if is_whole else collectives.all_to_all
        shards = exchange(by_holder, self.holders).reshape(-1, by_holder.shape[-1])
        return collectives.all_gather(shards, self.replicas)


def _places(groups: Groups) -> np.ndarray:
    """Each device's place in its group."""
    return np.argsort(groups, axis=None).astype(np.int32) % len(groups[0])


def _part(array: jax.Array, groups: Groups) -> jax.Array:
    if len(groups[0]) == 1:
        return array
    parts = array.reshape(len(groups[0]), -1, *array.shape[1:])
    return jax.lax.dynamic_index_in_dim(parts, collectives.own(_places(groups)), keepdims=False)


class Mosaic(NamedTuple):
    """How an array's shards make up its matrices."""

    shard: Shape  # Without the batch's axes.
    counts: Shape  # How many shards each of those axes has.
    axes: tuple[int, ...]  # In the order in which the matrix has them.
    # For each device and each shard, the place of the shard's holder in the device's group.
    places: tuple[tuple[int, ...], ...]

    @classmethod
    @functools.lru_cache(maxsize=256)
    def of(
        cls, shard: Shape, cuts: Tiling, axes: tuple[int, ...], devices: int
    ) -> tuple[Team, Self]:
        """`cuts` has the batch's axes too."""
        counts = tuple(cut.shards for cut in cuts[len(cuts) - len(shard) :])
        grid = tiling.to_grid(cuts, devices)
        grid = grid.reshape(-1, math.prod(counts), grid.shape[-1])
        by_tile = grid.swapaxes(1, 2).reshape(-1, math.prod(counts))
        # Sorted, so that leaves with the same devices in another order make the same team.
        team = Team(_sorted_groups(np.sort(by_tile)), _sorted_groups(grid))
        group_of = np.argsort(by_tile, axis=None) // by_tile.shape[1]
        places = _places(team.holders)[by_tile[group_of]]
        places = places[:1] if (places == places[0]).all() else places
        return team, cls(shard, counts, axes, tuple(map(tuple, places.tolist())))

    @property
    def is_whole(self) -> bool:
        return math.prod(self.counts) == 1

    def _interleaved(self) -> list[int]:
        """From the axes (shards..., matrix, shard...) to those of the stack."""
        rank = len(self.shard)
        return [rank, *(each for axis in self.axes for each in (axis, rank + 1 + axis))]

    def join(self, by_holder: jax.Array, matrix: Shape) -> jax.Array:
        by_tile = _permuted(by_holder, np.array(self.places))
        parts = by_tile.reshape(*self.counts, -1, *self.shard)
        return _transposed(parts, self._interleaved()).reshape(-1, *matrix)

    def cut(self, stack: jax.Array) -> jax.Array:
        shape, order = (*self.counts, len(stack), *self.shard), self._interleaved()
        parts = _transposed(stack.reshape([shape[axis] for axis in order]), np.argsort(order))
        by_tile = parts.reshape(math.prod(self.counts), len(stack), -1)
        return _permuted(by_tile, np.argsort(self.places))


def _sorted_groups(grid: np.ndarray) -> Groups:
    return tuple(sorted(map(tuple, grid.reshape(-1, grid.shape[-1]).tolist())))


def _permuted(array: jax.Array, orders: np.ndarray) -> jax.Array:
    """`orders` has a row for each device, or one for all."""
    if (orders == np.arange(len(array))).all():
        return array
    order = orders[0] if len(orders) == 1 else collectives.own(orders)
    return jnp.take(array, order, axis=0, mode="clip", unique_indices=True)


def _transposed(array: jax.Array, order: Sequence[int] | np.ndarray) -> jax.Array:
    """Is a reshape if it moves only axes of one element, as the last pass can look through that."""
    moved = [axis for axis in order if array.shape[axis] > 1]
    is_free = moved == sorted(moved)
    return array.reshape([array.shape[x] for x in order]) if is_free else array.transpose(order)
