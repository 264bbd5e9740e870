"""One custom call of an elementwise op: its operands, results and aliases, and their shardings."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.mlir import ir
from jax.sharding import PartitionSpec

from jax_mta._base import sharding, windows
from jax_mta._base.dtypes import DTYPE_CODES
from jax_mta._base.slots import Access, input_slot, is_output, output_slot, slot_mask
from jax_mta._launch import positions
from jax_mta._launch.custom_call import Attributes, Operand, Target, device_count, emit_jax, launch
from jax_mta._launch.dataflow import bypass, ordering
from jax_mta._launch.elementwise_types import CallSpec, PlacedLeaf
from jax_mta._launch.partitioning.call import SplitCall, Totals
from jax_mta._launch.sums import Grouping, Sums, over_mesh, over_mesh_axes
from jax_mta._launch.tiles import Tiled

IN_PLACE = 1 << 4  # The flag kInPlace of ffi/core/op.h.


def stack_scalars(call: CallSpec, target: Target, scalars: Sequence[Operand]) -> Operand:
    def stack(*values: jax.Array) -> list[jax.Array]:
        columns = [x if own else x[..., None] for x, own in zip(values, call.per_leaf, strict=True)]
        # On a GPU, XLA's concatenate would load the scalars one after another, each in a branch.
        table = columns[0][..., None]
        for index, column in enumerate(columns[1:], 1):
            table = jnp.where(jnp.arange(len(columns)) == index, column[..., None], table)
        return [table]

    avals = [scalar.aval for scalar in scalars]
    sets = max(x.shape[-1] if own else 1 for x, own in zip(avals, call.per_leaf, strict=True))
    aval = sharding.reduced(avals, call.batch_rank, call.math, (sets, len(scalars)))
    return Operand(emit_jax(target.ctx, stack, scalars)[0], aval)


def split_as_the_batch(call: CallSpec, target: Target, table: Operand, leaf: PlacedLeaf) -> Operand:
    """A device needs the scalars of those members of a batch that it has of the leaves."""
    if not target.mesh or not call.batch_rank:
        return table
    spec = PartitionSpec(*leaf.partition[: call.batch_rank], None, None)
    placed = jax.NamedSharding(target.mesh, spec)
    (value,) = emit_jax(target.ctx, lambda x: [jax.sharding.reshard(x, placed)], [table])
    return Operand(value, table.aval.update(sharding=placed))


def built_in_attributes(call: CallSpec, leaves: Sequence[PlacedLeaf]) -> Attributes:
    def flags(leaf: PlacedLeaf) -> int:
        replaced, wanted = call.roles(leaf.spec)[0], enumerate(leaf.spec.wanted)
        is_in_place = all(i in replaced and leaf.aliases[i] == i for i, is_so in wanted if is_so)
        return leaf.spec.flags | (IN_PLACE if call.op.mostly_skips and is_in_place else 0)

    dtypes = [DTYPE_CODES[leaf.spec.types[0].dtype] for leaf in leaves]
    return {"flags": list(map(flags, leaves)), "result_dtypes": dtypes}


def pointers(leaves: Sequence[PlacedLeaf]) -> int:
    """How many pointers the planner will store for each leaf. An array in place needs only one."""
    count, windows_of = (
        2 * bool(leaves[0].spec.matrices),
        [dict(leaf.spec.windows) for leaf in leaves],
    )
    for array in range(len(leaves[0].operands)):
        is_read = is_written = is_apart = False
        for leaf, by_slot in zip(leaves, windows_of, strict=True):
            source, sink = by_slot.get(input_slot(array)), by_slot.get(output_slot(array))
            is_read |= leaf.spec.given[array] or bool(source)
            is_written |= leaf.spec.wanted[array] or bool(sink)
            has_own = leaf.spec.given[array] or leaf.spec.wanted[array]
            if leaf.spec.matrices and any(x.array == array for x in leaf.spec.matrices.sums):
                is_written = is_apart = True
            is_apart |= source != sink or (has_own and leaf.aliases[array] != array)
        count += is_read + (is_written and is_apart)
    return count


def set_results(leaves: Sequence[PlacedLeaf], values: Sequence[ir.Value]) -> None:
    remaining = iter(values)
    for leaf in leaves:
        leaf.results = [next(remaining) for wanted in leaf.spec.wanted if wanted]
    for leaf in leaves:
        leaf.axis_sums = [next(remaining) for _ in getattr(leaf.spec.matrices, "sums", ())]


class CustomCall:
    """`buffers` are those that the leaves have windows into. `emit` replaces the ones it writes."""

    def __init__(
        self,
        call: CallSpec,
        target: Target,
        table: Operand,
        buffers: list[Operand],
        leaves: Sequence[PlacedLeaf],
    ) -> None:
        self._call, self._target, self._buffers, self._leaves = call, target, buffers, leaves
        self._operands, self._in_specs = [table], [table.aval.sharding.spec]
        self._results: list[tuple[int, ShapedArray]] = []  # Each with an operand of its shape.
        self._aliases: dict[int, int] = {}  # From an operand to the result that overwrites it.
        self._firsts: list[int] = []  # For each leaf, its first operand.
        self._replaced: set[int] = set()  # The operands that results replace, in place or not.
        self._owners: list[int | None] = [None]  # For each operand, its leaf.
        self._attributes: Attributes = {"slots": [], "scalar_sets": []}
        self._views: dict[int, bypass.RowSlice] = {}  # By operand.
        self._written = self._add_buffers()
        for leaf in leaves:
            self._add_leaf(leaf)

    def _add_buffers(self) -> list[int]:
        """Adds the buffers that these leaves use, and returns the numbers of the written ones."""
        places: dict[int, int] = {}
        written, rows = set(), []
        for index, leaf in enumerate(self._leaves):
            for slot, window in leaf.spec.windows:
                if window.buffer not in places:
                    places[window.buffer] = len(places)
                    self._operands.append(self._buffers[window.buffer])
                    self._in_specs.append(self._buffer_spec(leaf, window))
                    self._owners.append(index if window.offset is None else None)
                written.update([window.buffer] if is_output(slot) else [])
                access = Access.BLOCK if window.per_block else window.access
                rows += [index, slot, places[window.buffer], window.offset or 0, access]
        numbers = [number for number in places if number in written]
        for number in numbers:
            self._add_result(1 + places[number], self._buffers[number].aval, in_place=True)
        if places:
            self._attributes |= {"buffers": [n in written for n in places], "windows": rows}
        return numbers

    def _buffer_spec(self, leaf: PlacedLeaf, window: windows.Window) -> PartitionSpec:
        mesh, rank, spec = self._target.mesh, self._call.batch_rank, leaf.partition
        if not mesh or window.offset is not None:
            return self._buffers[window.buffer].aval.sharding.spec
        if window.access != Access.FULL:
            return windows.broadcast_spec(self._buffers[window.buffer].aval.shape, spec)
        own = windows.blocks_spec(leaf.first.aval.shape[rank:], spec[rank:], mesh.shape)
        return PartitionSpec(*spec[:rank], *own)

    def _add_leaf(self, leaf: PlacedLeaf) -> None:
        given = [array for array, operand in enumerate(leaf.operands) if operand]
        wanted = [array for array, aval in enumerate(leaf.result_avals) if aval]
        first = len(self._operands)
        self._owners += [len(self._firsts)] * len(given)
        self._firsts.append(first)
        replaced = self._call.roles(leaf.spec)[0]
        self._replaced.update(first + i for i, array in enumerate(given) if array in replaced)
        self._operands += [leaf.operands[array] for array in given]
        self._in_specs += [leaf.partition] * len(given)
        for array in wanted:
            alias = leaf.aliases[array]
            like = first if alias is None else first + given.index(alias)
            self._add_result(like, leaf.result_avals[array], in_place=alias is not None)
        slots = *map(input_slot, given), *map(output_slot, wanted)
        self._attributes["slots"].append(slot_mask(slots))
        self._attributes["scalar_sets"].append(leaf.spec.scalar_set)

    def _add_result(self, like: int, aval: ShapedArray, *, in_place: bool) -> None:
        if in_place:
            self._aliases[like] = len(self._results)
            if not self._target.mesh and not self._target.is_split_by_xla:
                self._operands[like] = bypass.before_reshape(self._operands[like])
        self._results.append((like, aval))

    def emit(self, attributes: Attributes) -> list[Operand]:
        """Sets the leaves' results, and returns the norms, if the call takes them."""
        call, leaves = self._call, self._leaves
        self._attributes |= attributes
        self._tiled: Tiled | None = self._attributes.pop("tiled", None)
        norms = [call.norms_aval([leaf.first.aval for leaf in leaves])] if call.norms else []
        out_specs = [self._in_specs[like] for like, _ in self._results]
        for index, own, each in self._tiled.sums() if self._tiled else ():
            spec, rank = tuple(leaves[index].partition), leaves[index].first.aval.ndim
            out_specs.append(
                PartitionSpec(*own.kept(each, spec + (None,) * (rank - len(spec)), None))
            )
        out_specs += (aval.sharding.spec for aval in norms)
        scalar = sharding.reduced([self._operands[0].aval], 0, np.float32)
        readers = ordering.earlier_readers(self._operands[index].value for index in self._aliases)
        after = [Operand(reader, scalar) for reader in readers]
        operands, in_specs = self._operands + after, self._in_specs + [PartitionSpec()] * len(after)
        if device_count(self._target.ctx) == 1 and not self._target.mesh:
            operands += self._take_views()
        function = self._on_whole_leaves if self._target.is_split_by_xla else self._on_shard
        values = self._target.emit(function, operands, in_specs, out_specs)
        for number, value in zip(self._written, values, strict=False):
            self._buffers[number] = self._buffers[number]._replace(value=value)
        set_results(leaves, values[len(self._written) :])
        return [Operand(values[-1], aval) for aval in norms]

    def _take_views(self) -> list[Operand]:
        """Returns the arrays that operands are rows of. The kernel reads those in their place."""
        for number, operand in enumerate(self._operands[1:], 1):
            if number not in self._aliases and (view := bypass.before_slice(operand)):
                self._views[number] = view
                entry = [number, view.start, view.stop, view.whole.aval.shape[0]]
                self._attributes.setdefault("views", []).extend(entry)
        return [view.whole for view in self._views.values()]

    def _on_whole_leaves(self, *operands: jax.Array) -> list[jax.Array]:
        call, count, specs = self._call, len(self._operands), [x.spec for x in self._leaves]
        chunk = self._target.backend.native.ELEMENTWISE_CHUNK
        totals = Totals(call.sums, call.maxima, call.math.name, chunk, per_leaf=True)
        is_packed = [any(window.offset is not None for _, window in x.windows) for x in specs]
        split = SplitCall(
            call.name,
            call.batch_rank,
            self._attributes,
            self._owners,
            self._firsts,
            results=[(like, aval.dtype.name) for like, aval in self._results],
            aliases=list(self._aliases.items()),
            totals=totals if call.norms else None,
            packed=np.flatnonzero(is_packed).tolist(),
            numbered=np.flatnonzero(list(map(call.is_numbered, specs))).tolist(),
            position_words=call.position_words(self._attributes),
            tiled=self._tiled,
        )
        return split.launch(self._target, operands[:count], operands[count:], self._replaced)

    def _with_positions(self, table: jax.Array) -> jax.Array:
        call, rank, leaves = self._call, self._call.batch_rank, {}
        if not (words := call.position_words(self._attributes)):
            return table
        for leaf in (leaf for leaf in self._leaves if call.is_numbered(leaf.spec)):
            spec = leaf.partition[rank:]
            splits = zip(sharding.shard_counts(spec, self._target.axis_sizes), spec, strict=True)
            leaves[leaf.spec.scalar_set] = leaf.first.aval.shape[rank:], list(splits)
        return positions.appended(table, leaves, words, jax.lax.axis_index)

    def _holders(self, leaf: int, axes: range) -> sharding.Axes:
        own = self._leaves[leaf]
        entries = enumerate(own.partition, -own.first.aval.ndim)
        return self._target.split_axes(PartitionSpec(*(x for axis, x in entries if axis in axes)))

    def _on_shard(self, table: jax.Array, *others: jax.Array) -> list[jax.Array]:
        call, target, count = self._call, self._target, len(self._operands) - 1
        last = len(others) - len(self._views)
        arrays, after, wholes = others[:count], others[count:last], others[last:]
        local = [self._with_positions(table), *arrays]
        sums = None
        if call.norms:
            chunk, firsts = target.backend.native.ELEMENTWISE_CHUNK, self._firsts
            sums = Sums(call.sums, call.math, Grouping.PER_LEAF, chunk, [local[i] for i in firsts])
        types = [jax.ShapeDtypeStruct(local[like].shape, x.dtype) for like, x in self._results]
        for number, whole in zip(self._views, wholes, strict=True):
            local[number] = whole
        # Without a mesh, an operand may be the array from before a reshape.
        pairs = zip(self._firsts, self._leaves, strict=True)
        shapes = [(local[first] if target.mesh else x.first.aval).shape for first, x in pairs]
        *values, done = (functools.partial(self._tiled.launch, shapes) if self._tiled else launch)(
            call.name, local, types, self._attributes, call.batch_rank, sums, self._aliases, after
        )
        for index, (_, aval) in enumerate(() if target.mesh else self._results):
            if values[index].shape != aval.shape:  # Its operand's reshape was bypassed.
                values[index] = values[index].reshape(aval.shape)
        if self._tiled:
            places = slice(len(self._results), len(values) - call.norms)
            values[places] = self._tiled.over_devices(values[places], self._holders, over_mesh_axes)
        if call.norms:
            splits = [target.split_axes(leaf.partition, call.batch_rank) for leaf in self._leaves]
            values[-1] = over_mesh(values[-1], splits, call.maxima, total=False)
        return [*values, done]
