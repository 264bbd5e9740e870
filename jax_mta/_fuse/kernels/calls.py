"""Traces a group of passes as one call of a generated kernel."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jax_mta._base import sharding
from jax_mta._base.dtypes import ResultType
from jax_mta._base.sharding import Axes
from jax_mta._base.slots import array_of, input_slot, is_output, output_slot
from jax_mta._base.windows import Window, broadcast_spec
from jax_mta._fuse.graph import Graph, Node
from jax_mta._fuse.kernels.buffers import StateBuffers
from jax_mta._fuse.kernels.generated import GeneratedCall, GeneratedOp
from jax_mta._fuse.kernels.values import Element, Values, before_broadcast
from jax_mta._fuse.plan.passes import Pass
from jax_mta._fuse.plan.regions import Region
from jax_mta._fuse.plan.variants import GroupMember, PassGroup
from jax_mta._fuse.reading.storage import Write
from jax_mta._ir import source
from jax_mta._ir.operations import FOLDS
from jax_mta._launch import elementwise, primitive
from jax_mta._launch.elementwise import LeafSpec
from jax_mta._launch.tiles import AxisSum, TiledLeaf


def _scalar_set(member: GroupMember) -> tuple[tuple[Node, ...], Region | None]:
    """Leaves with equal scalars share a row of the table, unless it also holds a shard's offset."""
    return member.scalars, member.pass_.region if member.variant.positional else None


def _matrices(member: GroupMember) -> TiledLeaf | None:
    pass_, view = member.pass_, member.pass_.region.view
    if not (view and member.variant.access):
        return None
    sums = tuple(
        AxisSum(array, int(new.access), new.detail == "max", new.dtype.name)
        for array, (_, new) in enumerate(pass_.arrays())
        if new and new in pass_.reductions
    )
    starts = (start - len(view.shape) for start in (view.rows, view.columns))
    facts = member.variant.takes_whole_rows, pass_.region.has_blocks
    return TiledLeaf(next(starts), next(starts), *facts, sums)


class GroupCall:
    def __init__(self, group: PassGroup, values: Values, buffers: StateBuffers) -> None:
        self._group, self._values, self._buffers = group, values, buffers
        self._operands: list[jax.Array] = []
        self._results: list[Node] = []
        self._shared: dict[Node, tuple[int, jax.Array]] = {}  # Each buffer's index and operand.
        self._window_writes: dict[Write, int] = {}  # With the index of the buffer.

    def run(self, graph: Graph, *, in_a_step: bool) -> None:
        """Binds the call, and enters its results in the values."""
        group, members = self._group, self._group.members
        variants = {v: n for n, v in enumerate(dict.fromkeys(m.variant for m in members))}
        sets = {s: n for n, s in enumerate(dict.fromkeys(map(_scalar_set, members)))}
        arity = source.Arity(
            arrays=max(len(variant.results) for variant in variants),
            scalars=max(1, *(len(own) for own, _ in sets)),
            sums=max(len(variant.sums) for variant in variants),
            maxima=max(len(variant.maxima) for variant in variants),
        )
        zero = graph.constant(0, group.math)
        padded = [node for own, _ in sets for node in (*own, *[zero] * (arity.scalars - len(own)))]
        table = jnp.asarray(self._values.vector(padded, group.batch))
        table = sharding.on_current_mesh(table.reshape(*group.batch, len(sets), arity.scalars))
        varying = sharding.varying_axes([table])
        specs = tuple(
            self._add(
                m.pass_, variants[m.variant], sets[_scalar_set(m)], arity.arrays, varying
            )._replace(matrices=_matrices(m))
            for m in members
        )

        written = sorted(set(self._window_writes.values()))
        shared = [operand for _, operand in self._shared.values()]
        call = GeneratedCall(
            GeneratedOp(tuple(variants), arity, in_a_step),
            group.math,
            specs,
            per_leaf=(True,) * (1 + len(shared)),
            norms=arity.terms > 0,
            batch_rank=len(group.batch),
            buffers=tuple(map(set(written).__contains__, range(len(shared)))),
        )
        self._record(primitive.bind(call, table, *shared, *self._operands), written, arity)

    def _split_as_the_batch(self, array: jax.Array) -> jax.Array:
        """A device needs the same members of all of a call's operands."""
        spec, rank = tuple(jax.typeof(array).sharding.spec), len(self._group.batch)
        if spec[:rank] == self._group.batch_spec:
            return array
        return jax.sharding.reshard(array, jax.P(*self._group.batch_spec, *spec[rank:]))

    def _add(self, pass_: Pass, flags: int, scalar_set: int, width: int, varying: Axes) -> LeafSpec:
        """Adds one leaf with `width` arrays. Each slot is an operand, a result, or a window."""
        pairs, region = pass_.arrays(), pass_.region
        reads, writes = map(list, zip(*pairs, *[(None, None)] * (width - len(pairs)), strict=True))
        windows: dict[int, tuple[Node, Window]] = {}
        vectors: dict[int, Node] = {}
        for array, (read, new) in enumerate(pairs):
            if read and read.op == "broadcast":
                vectors[input_slot(array)], reads[array] = read, None
            elif read and (window := self._buffers.readable.get(read)):
                windows[input_slot(array)], reads[array] = (read, window), None
            if new in pass_.reductions:
                writes[array] = None
            elif new and (window := self._buffers.writable(new, region)):
                windows[output_slot(array)], writes[array] = (new, window), None
        if not any(reads):  # The kernel takes the leaf's shape from an operand, so it needs one.
            slot = next(slot for slot in windows if not is_output(slot))
            reads[array_of(slot)], _ = windows.pop(slot)

        spec, arrays = elementwise.Member.of(
            flags,
            [self._values.get(node) if node else None for node in reads],
            [ResultType(node.dtype) if node else None for node in writes],
            scalar_set=scalar_set,
            sharding=region.sharding,
            name=region.name,
        )
        first, *others = (array for array in arrays if array is not None)
        # A broadcast's operand may be split, or may vary, where the arrays do not.
        splits = pass_.writes[:1] * any(node.op == "split" for node in region.nodes)
        for node in (*splits, *vectors.values()):
            varying |= node.varying
            if any(node.spec):
                entries = zip(jax.typeof(first).sharding.spec, node.spec, strict=True)
                first = jax.sharding.reshard(first, jax.P(*(a or b for a, b in entries)))
        self._operands += map(self._split_as_the_batch, sharding.align([first, *others], varying))
        self._results += filter(None, writes)

        numbered = [(slot, self._add_vector(node)) for slot, node in vectors.items()]
        for slot, (node, window) in windows.items():
            if window.buffer not in self._shared:
                operand = self._buffers.operand(window, self._operands[-1], len(region.batch))
                self._shared[window.buffer] = len(self._shared), self._split_as_the_batch(operand)
            index = self._shared[window.buffer][0]
            numbered.append((slot, window._replace(buffer=index)))
            if is_output(slot) and (old := region.outputs[node]):
                self._window_writes[Write(node, old)] = index
        return spec._replace(windows=tuple(numbered))

    def _add_vector(self, node: Node) -> Window:
        """Adds the operand of a broadcast, split as the last leaf is."""
        vector, like = (
            before_broadcast(node, self._values.get(node.args[0])),
            jax.typeof(self._operands[-1]),
        )
        if like.sharding.mesh.explicit_axes:
            vector = jax.sharding.reshard(vector, broadcast_spec(vector.shape, like.sharding.spec))
        self._shared[node] = len(self._shared), sharding.vary(vector, like.manual_axis_type.varying)
        return Window(self._shared[node][0], node.dtype, None, access=node.access)

    def _record(
        self, results: Sequence[jax.Array], written: list[int], arity: source.Arity
    ) -> None:
        """The results are the leaves' arrays, the `written` buffers, and then all kinds of sums."""
        values = self._values
        for node, value in zip(self._results, results, strict=False):
            (values.copies if node.is_source else values.known)[node] = value
        buffers = dict(zip(written, results[len(self._results) :], strict=False))
        for write, index in self._window_writes.items():
            self._buffers.record(write, buffers[index])

        axis_sums = (node for member in self._group.members for node in member.pass_.axis_sums)
        for node, value in zip(
            axis_sums, results[len(self._results) + len(written) :], strict=False
        ):
            values.known[node] = value.reshape(node.shape)

        @functools.cache
        def sums(fold: str, dtype: np.dtype, rank: int) -> jax.Array:
            """All leaves' terms in a vector, for a reduction that keeps `rank` leading axes."""
            table = results[-1].reshape(*self._group.batch, -1)
            axes = tuple(range(rank, table.ndim - 1))
            return (FOLDS[fold](table, axes) if axes else table).astype(dtype)

        for row, member in enumerate(self._group.members):
            added, maxima = map(member.pass_.folded_by, ("add", "max"))
            for column, node in (*enumerate(added), *enumerate(maxima, arity.sums)):
                fold = node.detail if node.batch != self._group.batch else ""
                vector = sums(fold, node.dtype, len(node.batch))
                values.elements[node] = Element(vector, row * arity.terms + column)
