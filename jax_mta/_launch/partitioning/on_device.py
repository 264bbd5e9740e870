"""What one device runs of a split call: the kernel on its shards, and an all-reduce of the sums."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jax_mta._base.sharding import Shape
from jax_mta._launch import positions
from jax_mta._launch.custom_call import launch
from jax_mta._launch.partitioning import collectives, placement, tiling
from jax_mta._launch.partitioning.call import SplitCall, Totals
from jax_mta._launch.partitioning.partitioner import Split
from jax_mta._launch.partitioning.tiling import Tiling
from jax_mta._launch.sums import Grouping, Sums, masked, over_devices

_PER_LEAF_ATTRIBUTES = "flags", "slots", "scalar_sets", "result_dtypes"


class OnDevice:
    """`shapes` and `tilings` are those of the kernel's operands, as whole arrays."""

    def __init__(
        self, call: SplitCall, shapes: Sequence[Shape], tilings: Sequence[Tiling], devices: int
    ) -> None:
        self._call, self._devices = call, devices
        self._shapes = [shapes[first] for first in call.firsts]
        self._tilings = [tilings[first] for first in call.firsts]
        self._is_split = any(tiling.shard_count(x[call.batch_rank :]) > 1 for x in self._tilings)

    def __call__(self, *local: jax.Array) -> list[jax.Array]:
        call, totals, device = self._call, self._call.totals, local[-1][0]
        operands = list(local[: len(call.owners)])
        after = local[len(operands) : call.ties.start]
        if call.position_words:
            operands[0] = self._with_positions(operands[0], device)
        if not totals or not self._is_split:
            return self._launch(operands, after, [], per_leaf=bool(totals and totals.per_leaf))

        groups = np.zeros(self._devices, np.int64)
        if not call.peers:
            groups = tiling.groups_holding_all(self._tilings, call.batch_rank, self._devices)
        corners, rows = self._rows_that_count(groups)
        *values, sums, done = self._launch(operands, after, corners, per_leaf=True)
        peers = call.peers or [np.flatnonzero(groups == x).tolist() for x in np.unique(groups)]
        all_reduce = functools.partial(_all_reduce, tuple(map(tuple, peers)))
        own = _selected(sums, rows, device, totals)
        sums = over_devices(own, totals.maxima, all_reduce, total=not totals.per_leaf)
        return [*values[: len(call.results) + len(call.axis_sums())], sums, done]

    def _with_positions(self, table: jax.Array, device: jax.Array) -> jax.Array:
        call, rank = self._call, self._call.batch_rank
        sets = call.attributes["scalar_sets"]
        leaves = {sets[i]: (self._shapes[i][rank:], self._tilings[i][rank:]) for i in call.numbered}
        return positions.appended(
            table, leaves, call.position_words, lambda held: jnp.array(held, np.uint32)[device]
        )

    def _rows_that_count(self, groups: np.ndarray) -> tuple[list[tuple[int, Shape]], np.ndarray]:
        """Returns corners, and for each device and leaf which row of sums to take, or -1 for none.

        A padded shard's sums would have the padding in them. So its *corner*, the part that is the
        array's own, becomes a further leaf, of which only the sums are used.
        """
        rank, count = self._call.batch_rank, len(self._shapes)
        first_holders = functools.cache(functools.partial(tiling.first_holders, groups=groups))
        corners: list[tuple[int, Shape]] = []
        rows = np.empty((self._devices, count), np.int32)
        for leaf, (shape, cuts) in enumerate(zip(self._shapes, self._tilings, strict=True)):
            rows[:, leaf], shape = leaf, shape[rank:]
            if any(size % cut.shards for size, cut in zip(shape, cuts[rank:], strict=True)):
                unpadded = tiling.unpadded_shapes(shape, cuts[rank:], self._devices)
                row_of = {tiling.shard_shape(shape, cuts[rank:]): leaf}
                for corner in sorted(set(filter(all, unpadded)) - row_of.keys()):
                    row_of[corner] = count + len(corners)
                    corners.append((leaf, corner))
                rows[:, leaf] = [row_of.get(each, -1) for each in unpadded]
            rows[~first_holders(cuts), leaf] = -1
        return corners, rows

    def _launch(
        self,
        operands: Sequence[jax.Array],
        after: Sequence[jax.Array],
        corners: Sequence[tuple[int, Shape]],
        *,
        per_leaf: bool,
    ) -> list[jax.Array]:
        call, attributes = self._call, dict(self._call.attributes)
        results = [jax.ShapeDtypeStruct(operands[i].shape, dtype) for i, dtype in call.results]
        leaves, further = [operands[first] for first in call.firsts], []
        for leaf, corner in corners:
            index = (..., *map(slice, corner))
            further += [x[index] for x, of in zip(operands, call.owners, strict=True) if of == leaf]
            leaves.append(further[-1])
            dtypes = [dtype for like, dtype in call.results if call.owners[like] == leaf]
            results += [jax.ShapeDtypeStruct(further[-1].shape, dtype) for dtype in dtypes]
            for name in attributes.keys() & _PER_LEAF_ATTRIBUTES:
                attributes[name] = [*attributes[name], attributes[name][leaf]]
        sums = None
        if totals := call.totals:
            grouping = Grouping.PER_LEAF if per_leaf else Grouping.TOTAL
            sums = Sums(totals.terms, np.dtype(totals.math), grouping, totals.chunk, leaves)
        arrays, aliases = [*operands, *further], dict(call.aliases)
        arguments = call.op, arrays, results, attributes, call.batch_rank, sums, aliases, after
        if not call.tiled:
            return launch(*arguments)
        values = call.tiled.launch([leaf.shape for leaf in leaves], *arguments)
        places = slice(len(results), len(results) + len(call.axis_sums()))
        values[places] = call.tiled.over_devices(values[places], self._holders, _all_reduce)
        return values

    def _holders(self, leaf: int, axes: range) -> collectives.Groups:
        """Groups of devices that each have all shards along these axes, and one of the others."""
        cuts = self._tilings[leaf]
        summed = tuple(cuts[axis] for axis in axes)
        if tiling.shard_count(summed) == 1:
            return ()
        others = (cut for axis, cut in enumerate(cuts, -len(cuts)) if axis not in axes)
        grid = tiling.to_grid((*others, *summed), self._devices)
        by_group = grid.reshape(-1, tiling.shard_count(summed), grid.shape[-1]).swapaxes(1, 2)
        return tuple(sorted(map(tuple, np.sort(by_group.reshape(-1, by_group.shape[-1])).tolist())))


def _all_reduce(groups: collectives.Groups, array: jax.Array, *, is_max: bool) -> jax.Array:
    return collectives.all_reduce(array, groups, is_max=is_max)


def _selected(sums: jax.Array, rows: np.ndarray, device: jax.Array, totals: Totals) -> jax.Array:
    """This device's `rows` of the sums. A row of -1 gives values that change no total."""
    if (rows == np.arange(rows.shape[1])).all():
        return sums
    # Most leaves are split alike, and there may be thousands of devices.
    counts, kinds = np.unique(rows >= 0, axis=1, return_inverse=True)
    is_counted = jnp.asarray(counts)[device][kinds.ravel()]
    if sums.shape[-2] > rows.shape[1]:
        sums = jnp.take(sums, jnp.asarray(rows)[device], axis=-2, mode="clip")
    return masked(sums, is_counted, totals.maxima)


def split(
    text: bytes, shapes: Sequence[Shape], given: Sequence[Tiling], expected: Sequence[Tiling]
) -> Split:
    call, operands = SplitCall.decode(text), list(given)
    (devices,), count = shapes[-1], len(call.owners)
    wanted = expected[: len(call.results)]
    operands[:count] = placement.place(call, shapes[:count], given[call.ties], wanted)
    operands[-1] = (tiling.Cut(devices, tuple(range(devices))),)
    results = [operands[like] for like, _ in call.results]
    for leaf, own, each in call.axis_sums():
        results.append(own.kept(each, operands[call.firsts[leaf]], tiling.Cut()))
    results += [operands[0][: call.batch_rank] + tiling.whole(2)] * bool(call.totals) + [()]
    return Split(OnDevice(call, shapes, operands, devices), call.platform, operands, results)
