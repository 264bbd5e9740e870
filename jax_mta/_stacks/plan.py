"""Divides a call's matrices into stacks."""

import collections
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jax_mta._base.sharding import Shape
from jax_mta._launch.partitioning import tiling
from jax_mta._launch.partitioning.tiling import Tiling
from jax_mta._stacks.layout import Item
from jax_mta._stacks.teams import Devices, Mosaic, Team

# A device holds at most this many elements of any array of a stack, unless one matrix is larger.
# Smaller stacks would leave a GPU idle at the end of each product.
MAX_STACK_ELEMENTS = 1 << 28


class Placed(NamedTuple):
    """An item, and how the devices hold its inputs and outputs."""

    item: Item
    batch: Shape
    tilings: Sequence[Tiling]

    @classmethod
    def whole(cls, item: Item, batch: Shape) -> "Placed":
        return cls(item, batch, [tiling.whole(len(batch) + len(x.sizes)) for x in item.forms])

    def shard_shape(self, array: int) -> Shape:
        return tiling.shard_shape((*self.batch, *self.item.forms[array].sizes), self.tilings[array])

    def team(self, array: int, devices: Devices) -> Team:
        return self._mosaic(array, devices)[0]

    def mosaics(self, devices: Devices) -> tuple[Mosaic, ...]:
        return tuple(self._mosaic(array, devices)[1] for array in range(len(self.tilings)))

    def _mosaic(self, array: int, devices: Devices) -> tuple[Team, Mosaic]:
        shard, cuts = self.shard_shape(array)[len(self.batch) :], self.tilings[array]
        return Mosaic.of(shard, devices.extended(cuts), self.item.forms[array].order, devices.total)


class Piece(NamedTuple):
    """Adjacent matrices of one item."""

    item: int
    start: int
    stop: int
    mosaics: tuple[Mosaic, ...]  # For each of its arrays.

    @property
    def size(self) -> int:
        return self.stop - self.start


class Stack(NamedTuple):
    team: Team
    shapes: tuple[Shape, ...]  # Of the function's inputs and outputs, for one matrix.
    pieces: Sequence[Piece]

    @property
    def size(self) -> int:
        return sum(piece.size for piece in self.pieces)

    @property
    def share(self) -> int:
        """How many matrices each device takes. If the team does not divide them, some repeat."""
        return _ceil_div(self.size, self.team.size)


def _ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def stacks(
    items: Sequence[Placed], devices: Devices, scratch: int, *, may_transpose: bool
) -> Iterator[Stack]:
    """`scratch` is the size of the largest array that the function makes for one matrix."""
    matrices = collections.defaultdict[tuple, list](list)
    for number, placed in enumerate(items):
        item, rank = placed.item, len(placed.batch)
        team, shape = placed.team(item.lead, devices), item.inputs[item.lead].shape
        # A team is divided more evenly if tall and wide matrices share its stacks.
        if may_transpose and team.size > 1 and shape[0] > shape[1]:
            placed = placed._replace(item=item.transposed())
        mosaics, shapes = placed.mosaics(devices), tuple(x.shape for x in placed.item.forms)
        members = range(math.prod(placed.shard_shape(0)[:rank]))
        key = team, shapes, tuple(each.is_whole for each in mosaics)
        matrices[key] += [(number, mosaics, member) for member in members]
    for (team, shapes, _), own in matrices.items():
        # As few stacks as the bound allows, and of nearly equal size.
        largest = max(scratch, *map(math.prod, shapes))
        per_device = _ceil_div(len(own), team.size)
        at_most = max(1, MAX_STACK_ELEMENTS // (largest * len(team.replicas[0])))
        step = team.size * _ceil_div(per_device, _ceil_div(per_device, at_most))
        for first in range(0, len(own), step):
            pieces = []
            for _, run in itertools.groupby(own[first : first + step], lambda x: x[0]):
                (number, mosaics, start), *rest = run
                pieces.append(Piece(number, start, start + 1 + len(rest), mosaics))
            yield Stack(team, shapes, pieces)
