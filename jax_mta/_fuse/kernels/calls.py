"""Traces a group of pieces as one call of a generated op."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_mta._base import sharding
from jax_mta._base.dtypes import ResultType
from jax_mta._fuse.graph import Graph, Node
from jax_mta._fuse.kernels.generated import GeneratedCall, GeneratedOp
from jax_mta._fuse.plan.passes import Piece
from jax_mta._fuse.plan.variants import Group, GroupMember
from jax_mta._fuse.storage import Buffers
from jax_mta._fuse.values import Lane, Values
from jax_mta._ir import source
from jax_mta._launch import elementwise, primitive
from jax_mta._launch.elementwise import LeafSpec


def _set_of(member: GroupMember) -> tuple[Any, ...]:
    """Leaves with the same scalars share a set, unless each needs room for its shard's place."""
    return member.scalars, member.variant.positional and member.piece.region


class GroupCall:
    def __init__(self, group: Group, values: Values, buffers: Buffers) -> None:
        self._group, self._values, self._buffers = group, values, buffers
        self._arrays: list[Any] = []
        self._results: list[Node] = []
        self._shared: dict[Node, tuple[int, Any]] = {}  # Each buffer's number and operand.
        self._window_writes: list[tuple[Node, Node, int]] = []  # New, old, and the buffer.

    def run(self, graph: Graph, in_a_step: bool) -> None:
        group, members = self._group, self._group.members
        numbers = {v: n for n, v in enumerate(dict.fromkeys(m.variant for m in members))}
        sets = {s: n for n, s in enumerate(dict.fromkeys(map(_set_of, members)))}
        shape = source.Shape(
            arrays=max(len(variant.results) for variant in numbers),
            scalars=max(1, *(len(own) for own, _ in sets)),
            sums=max(len(variant.sums) for variant in numbers),
            maxima=max(len(variant.maxima) for variant in numbers),
        )
        zero = graph.constant(0, group.math)
        padded = [node for own, _ in sets for node in (*own, *[zero] * (shape.scalars - len(own)))]
        table = jnp.asarray(self._values.vector(padded)).reshape(len(sets), shape.scalars)
        table = sharding.on_current_mesh(table)
        varying = sharding.varying_axes([table])
        specs = tuple(
            self._add(m.piece, numbers[m.variant], sets[_set_of(m)], shape.arrays, varying)
            for m in members
        )

        written = sorted({number for *_, number in self._window_writes})
        shared = [operand for _, operand in self._shared.values()]
        call = GeneratedCall(
            GeneratedOp(tuple(numbers), shape, in_a_step),
            group.math,
            specs,
            per_leaf=(True,) * (1 + len(shared)),
            norms=shape.terms > 0,
            buffers=tuple(map(set(written).__contains__, range(len(shared)))),
        )
        self._record(primitive.bind(call, table, *shared, *self._arrays), written, shape)

    def _add(self, piece: Piece, flags: int, scalar_set: int, width: int, varying: Any) -> LeafSpec:
        pairs, region, buffers = piece.arrays(), piece.region, self._buffers
        pairs += [(None, None)] * (width - len(pairs))
        windows: dict[int, Any] = {}
        for array, (read, new) in enumerate(pairs):
            windows[2 * array] = buffers.to_read(read)
            windows[2 * array + 1] = new and buffers.to_write(
                new, region.sinks[new], region.replaced
            )
        reads = [array for array, (read, _) in enumerate(pairs) if read]
        if all(windows[2 * array] for array in reads):  # An operand has to give the leaf's shape.
            windows[2 * reads[0]] = None

        owns = [None if windows[2 * a] else read for a, (read, _) in enumerate(pairs)]
        news = [None if windows[2 * a + 1] else new for a, (_, new) in enumerate(pairs)]
        spec, arrays = elementwise.Member.of(
            flags,
            [node and self._values.of(node) for node in owns],
            [node and ResultType(node.dtype) for node in news],
            scalar_set=scalar_set,
            sharding=region.sharding,
            name=region.name,
        )
        first, *others = (array for array in arrays if array is not None)
        if piece.writes and any(node.op == "split" for node in region.nodes):
            entries = zip(jax.typeof(first).sharding.spec, piece.writes[0].spec, strict=True)
            first = jax.sharding.reshard(first, jax.P(*(a or b for a, b in entries)))
        self._arrays += sharding.align([first, *others], varying)
        self._results += filter(None, news)

        numbered = []
        for slot, window in windows.items():
            if window:
                if window.buffer not in self._shared:
                    operand = buffers.operand(window, like=self._arrays[-1])
                    self._shared[window.buffer] = len(self._shared), operand
                number = self._shared[window.buffer][0]
                numbered.append((slot, window._replace(buffer=number)))
                if slot % 2 and (new := pairs[slot // 2][1]) and (old := region.sinks[new]):
                    self._window_writes.append((new, old, number))
        return spec._replace(windows=tuple(numbered))

    def _record(self, results: Sequence[Any], written: Sequence[int], shape: source.Shape) -> None:
        values = self._values
        for node, value in zip(self._results, results, strict=False):
            (values.copies if node.is_source else values.known)[node] = value
        buffers = dict(zip(written, results[len(self._results) :], strict=False))
        for new, old, number in self._window_writes:
            self._buffers.wrote(new, old, buffers[number])

        sums: dict[Any, Any] = {}
        for row, member in enumerate(self._group.members):
            added, maxima = map(member.piece.folded_by, ("add", "max"))
            for column, node in (*enumerate(added), *enumerate(maxima, shape.sums)):
                if node.dtype not in sums:
                    sums[node.dtype] = results[-1].reshape(-1).astype(node.dtype)
                values.lanes[node] = Lane(sums[node.dtype], row * shape.terms + column)
