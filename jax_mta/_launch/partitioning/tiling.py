"""Which shard of an array each device holds. XLA gives a partitioner that, and no mesh."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from jax_mta._base.sharding import Shape


class Cut(NamedTuple):
    """How one axis of an array is split."""

    shards: int = 1
    held: tuple[int, ...] = ()  # For each device, the number of its shard. Empty if there is one.


Tiling = tuple[Cut, ...]


def from_grid(grid: np.ndarray, rank: int) -> Tiling:
    """`grid` has the devices' numbers by shard. Its axes after `rank` are those of replicas."""
    places = np.unravel_index(np.argsort(grid, axis=None), grid.shape)
    pairs = zip(grid.shape[:rank], places, strict=False)
    return tuple(
        Cut(shards, tuple(held.tolist())) if shards > 1 else Cut() for shards, held in pairs
    )


def to_grid(tiling: Tiling, devices: int) -> np.ndarray:
    """The last axis has the devices that hold the same shard."""
    order = np.argsort(_tile_numbers(tiling, devices), kind="stable")
    return order.reshape(*(cut.shards for cut in tiling), -1)


def whole(rank: int) -> Tiling:
    return (Cut(),) * rank


def shard_count(tiling: Tiling) -> int:
    return math.prod(cut.shards for cut in tiling)


def shard_shape(shape: Shape, tiling: Tiling) -> Shape:
    """Where the shards do not divide an axis, XLA pads the last ones."""
    return tuple(-(-size // cut.shards) for size, cut in zip(shape, tiling, strict=True))


def unpadded_shapes(shape: Shape, tiling: Tiling, devices: int) -> list[Shape]:
    """For each device, how much of its shard is the array's own."""
    rows = zip(shape, shard_shape(shape, tiling), tiling, strict=True)
    sizes = [np.clip(size - step * _held(cut, devices), 0, step) for size, step, cut in rows]
    return list(map(tuple, np.reshape(sizes, (len(shape), devices)).T.tolist()))


def groups_holding_all(tilings: Iterable[Tiling], batch_rank: int, devices: int) -> np.ndarray:
    """Numbers the smallest groups of devices that each hold all of every array, for some members.

    On a mesh, a group is the devices along the axes that any array is split over.
    """
    copies = []
    for tiling in set(tilings):
        member_tiles = shard_count(tiling[batch_rank:])
        by_tile = to_grid(tiling, devices).reshape(
            shard_count(tiling[:batch_rank]), member_tiles, -1
        )
        copies.append(by_tile.swapaxes(1, 2).reshape(-1, member_tiles))
    groups, before = np.arange(devices), np.full(devices, -1)
    while (groups != before).any():
        before = groups.copy()
        for holders in copies:
            groups[holders] = groups[holders].min(axis=1, keepdims=True)
    return groups


def first_holders(tiling: Tiling, groups: Sequence[int] | np.ndarray) -> np.ndarray:
    """For each device, whether it is the first in its group that holds its shard."""
    pairs = np.stack([groups, _tile_numbers(tiling, len(groups))], axis=1)
    return np.isin(np.arange(len(groups)), np.unique(pairs, axis=0, return_index=True)[1])


def _held(cut: Cut, devices: int) -> np.ndarray:
    return np.array(cut.held or [0] * devices)


def _tile_numbers(tiling: Tiling, devices: int) -> np.ndarray:
    numbers = np.zeros(devices, np.int64)
    for cut in tiling:
        numbers = numbers * cut.shards + _held(cut, devices)
    return numbers
