"""Launches a call that takes each leaf as a stack of matrices, in tiles. See ffi/core/tiles.h.

Each tile gives partial sums of its rows and columns. A second call adds those up, as the columns
of matrices that are one tile high. The tiles depend on the shapes alone, and so do the sums' bits.
"""

import collections
import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jax_mta._base.sharding import Shape
from jax_mta._base.slots import Access, input_slot, slot_mask
from jax_mta._launch import custom_call
from jax_mta._launch.custom_call import AUXILIARY, Attributes
from jax_mta._launch.sums import Sums, over_devices
from jax_mta._native.backends import BACKENDS, GENERATED

MAX_WHOLE_ROW = 8192  # As kMaxTileWidth.
_ROW_PART = BACKENDS["cpu"].native.ROW_PART
_SWEEP = BACKENDS["cpu"].native.ELEMENTWISE_CHUNK  # What a thread block covers at once.
_LEAST_WIDTH, _LEAST_WIDTH_OF_BLOCKS = 8, 64
# Fewer do not pay for finding the tile, and more leave a GPU idle at the end of a launch.
_GPU_ELEMENTS = 1 << 14
_ROWS_OF_COLUMN_SUMS = 32  # With fewer, the partial sums would be much of the traffic.
_HOST_WIDTH, _HOST_ELEMENTS = 4096, 1 << 15


class AxisSum(NamedTuple):
    array: int
    access: int  # ROW_SUMS or COLUMN_SUMS.
    is_max: bool
    dtype: str


class TiledLeaf(NamedTuple):
    """One leaf of a tiled call, as plain data. Its axes count from the last."""

    rows: int  # The first axis of a matrix's rows, and that of its columns.
    columns: int
    takes_whole_rows: bool
    has_blocks: bool
    sums: Sequence[AxisSum]

    @classmethod
    def from_json(cls, fields: Sequence[Any]) -> Self:
        return cls(*fields)._replace(sums=[AxisSum(*each) for each in fields[-1]])

    def sides(self, shape: Shape, batch_rank: int) -> tuple[int, int, int]:
        """How many matrices a member of the batch has, and their rows and columns."""
        parts = (
            shape[batch_rank : self.rows],
            shape[self.rows : self.columns],
            shape[self.columns :],
        )
        count, rows, columns = map(math.prod, parts)
        return count, rows, columns

    def summed(self, of: AxisSum) -> range:
        is_of_rows = of.access == Access.ROW_SUMS
        return range(self.columns, 0) if is_of_rows else range(self.rows, self.columns)

    def kept(self, of: AxisSum, by_axis: Sequence[Any], dropped: object = 1) -> tuple[Any, ...]:
        """The shape or the sharding of a sum, from the leaf's. It keeps the rank."""
        pairs = enumerate(by_axis, -len(by_axis))
        return tuple(dropped if axis in self.summed(of) else x for axis, x in pairs)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _tile(leaf: TiledLeaf, rows: int, columns: int, *, on_host: bool) -> tuple[int, int]:
    width = max(_power_of_two(columns), _LEAST_WIDTH_OF_BLOCKS if leaf.has_blocks else _LEAST_WIDTH)
    if not leaf.takes_whole_rows:  # A thread block is as wide as it takes to keep its threads busy.
        most = _HOST_WIDTH if on_host else max(_ROW_PART, _SWEEP // _power_of_two(rows))
        width = min(width, most)
    wanted = _HOST_ELEMENTS if on_host else _GPU_ELEMENTS
    has_columns = any(each.access == Access.COLUMN_SUMS for each in leaf.sums)
    return max(wanted // width, _ROWS_OF_COLUMN_SUMS * has_columns, 1), width


class Tiled(NamedTuple):
    """What a tiled call has besides. `adder` has the code for the second call, and its flags."""

    leaves: Sequence[TiledLeaf]
    on_host: bool
    adder: Attributes

    @classmethod
    def from_json(cls, fields: Sequence[Any]) -> Self:
        return cls(list(map(TiledLeaf.from_json, fields[0])), *fields[1:])

    def sums(self) -> list[tuple[int, TiledLeaf, AxisSum]]:
        return [(i, leaf, each) for i, leaf in enumerate(self.leaves) for each in leaf.sums]

    def launch(
        self,
        shapes: Sequence[Shape],
        op: str,
        operands: Sequence[jax.Array],
        results: Sequence[jax.ShapeDtypeStruct],
        attributes: Attributes,
        batch_rank: int,
        sums: Sums | None,
        aliases: Mapping[int, int],
        after: Sequence[jax.Array],
    ) -> list[jax.Array]:
        """As `custom_call.launch`, for leaves of these shapes. The axes' sums follow `results`."""
        batch, tiles, counts, entries, partials = shapes[0][:batch_rank], [], [], [], []
        for index, (leaf, shape) in enumerate(zip(self.leaves, shapes, strict=True)):
            count, rows, columns = leaf.sides(shape, batch_rank)
            height, width = _tile(leaf, rows, columns, on_host=self.on_host)
            tiles += [rows, columns, height, width]
            down, across, parts = (
                -(-size // part)
                for size, part in (
                    (rows, height),
                    (columns, width),
                    (columns, min(width, _ROW_PART)),
                )
            )
            counts.append(jax.ShapeDtypeStruct((*batch, count, down, across), np.float32))
            for each in leaf.sums:
                own = (parts, rows) if each.access == Access.ROW_SUMS else (down, columns)
                partials.append(jax.ShapeDtypeStruct((math.prod(batch) * count, *own), each.dtype))
                entries += [index, each.array, each.access]
        attributes = attributes | {"tiles": tiles, "axis_sums": entries}
        sums = sums and sums._replace(chunk=1, leaves=counts)
        types = [*results, *partials]
        values = custom_call.launch(
            op, operands, types, attributes, batch_rank, sums, aliases, after
        )
        places = slice(len(results), len(types))
        added = self._added_up(operands[0].dtype, values[places])
        pairs = zip(self.sums(), added, strict=True)
        values[places] = [x.reshape(leaf.kept(of, shapes[i])) for (i, leaf, of), x in pairs]
        return values

    def _added_up(self, math: np.dtype, partials: Sequence[jax.Array]) -> list[jax.Array]:
        todo = {i: x for i, x in enumerate(partials) if x.shape[1] > 1}
        if not todo:
            return list(partials)
        sums, tiles = self.sums(), []
        for _, parts, length in (each.shape for each in todo.values()):
            most = _HOST_WIDTH if self.on_host else min(_SWEEP, 2 * _SWEEP // _power_of_two(parts))
            tiles += [parts, length, parts, max(_LEAST_WIDTH, min(_power_of_two(length), most))]
        attributes = self.adder | {
            "flags": [self.adder["flags"][adder_kind(sums[i][2])] for i in todo],
            "slots": [slot_mask([input_slot(0)])] * len(todo),
            "scalar_sets": [0] * len(todo),
            "tiles": tiles,
            AUXILIARY: 1,
            "axis_sums": [x for leaf in range(len(todo)) for x in (leaf, 0, Access.COLUMN_SUMS)],
        }
        types = [jax.ShapeDtypeStruct(x.shape[::2], x.dtype) for x in todo.values()]
        operands = [jnp.zeros(1, math), *todo.values()]
        added = dict(
            zip(todo, custom_call.launch(GENERATED, operands, types, attributes, 0), strict=False)
        )
        return [added.get(index, each) for index, each in enumerate(partials)]

    def over_devices(
        self,
        sums: Sequence[jax.Array],
        holders: Callable[[int, range], Hashable],
        all_reduce: Callable[..., jax.Array],
    ) -> list[jax.Array]:
        """Completes the sums whose axes are split. Those with equal `holders` share a collective.

        `holders(leaf, axes)` is false if the axes are whole, and goes to `all_reduce` otherwise.
        """
        groups, results = collections.defaultdict(list), list(sums)
        for number, (index, leaf, each) in enumerate(self.sums()):
            if own := holders(index, leaf.summed(each)):
                groups[own, each.is_max, each.dtype].append(number)
        for (own, is_max, _), numbers in groups.items():
            joined = jnp.concatenate([sums[number].reshape(-1, 1) for number in numbers])
            joined = over_devices(joined, is_max, functools.partial(all_reduce, own), total=False)
            parts = jnp.split(joined, np.cumsum([sums[number].size for number in numbers[:-1]]))
            for number, part in zip(numbers, parts, strict=True):
                results[number] = part.reshape(sums[number].shape)
        return results


def adder_kind(of: AxisSum) -> str:
    return f"{'max' if of.is_max else 'add'} {of.dtype}"
