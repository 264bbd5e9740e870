"""One custom call of an elementwise op: its operands, results and aliases, and their shardings."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax.sharding import PartitionSpec

from jax_mta._base import sharding, windows
from jax_mta._launch import ordering, positions
from jax_mta._launch.custom_call import Grouping, Operand, Sums, Target, launch
from jax_mta._launch.partitioning.call import SplitCall, Totals
from jax_mta._launch.producers import before_reshape

if TYPE_CHECKING:
    from jax_mta._launch.elementwise import ElementwiseCall, LeafSpec


@dataclasses.dataclass
class PlacedLeaf:
    spec: LeafSpec
    operands: list[Any]
    result_avals: list[Any]
    # For each result, the array whose buffer it takes, if any.
    homes: Sequence[int | None] = ()
    results: list[Any] = dataclasses.field(default_factory=list)
    has_optax_clip: bool = False  # The kernel does its scaling.
    is_undonated: bool = False  # A result could be in place, if the caller gave up an array.

    @property
    def first(self) -> Operand:
        return next(filter(None, self.operands))

    @property
    def partition(self) -> PartitionSpec:
        return sharding.spec_of(self.first.aval, self.spec.sharding)

    def splittable(self, target: Target) -> list[bool]:
        """For each axis, whether it is split over devices, or may yet be."""
        if target.is_split_by_xla:
            return [size > 1 for size in self.first.aval.shape]
        return [count > 1 for count in sharding.shard_counts(self.partition, target.axis_sizes)]


def hand_out(values: Sequence[Any], leaves: Sequence[PlacedLeaf]) -> None:
    remaining = iter(values)
    for leaf in leaves:
        leaf.results = [next(remaining) for wanted in leaf.spec.wanted if wanted]


class CustomCall:
    """`buffers` are those that the leaves have windows into. `emit` replaces the ones it writes."""

    def __init__(
        self,
        call: ElementwiseCall,
        target: Target,
        table: Operand,
        buffers: list[Operand],
        leaves: Sequence[PlacedLeaf],
    ) -> None:
        self._call, self._target, self._buffers, self._leaves = call, target, buffers, leaves
        self._operands, self._in_specs = [table], [table.aval.sharding.spec]
        self._results: list[tuple[int, Any]] = []  # The operand that gives the shape, and the type.
        self._aliases: dict[int, int] = {}
        self._firsts: list[int] = []
        self._replaced: set[int] = set()  # The operands that results replace, in place or not.
        self._owners: list[int | None] = [None]  # For each operand, its leaf.
        self._attributes: dict[str, Any] = {"slots": [], "scalar_sets": []}
        self._written = self._add_buffers()
        for leaf in leaves:
            self._add_leaf(leaf)

    def _add_buffers(self) -> list[int]:
        """Returns the numbers of those that are written."""
        places: dict[int, int] = {}
        written, rows = set(), []
        for index, leaf in enumerate(self._leaves):
            for slot, window in leaf.spec.windows:
                if window.buffer not in places:
                    places[window.buffer] = len(places)
                    self._operands.append(self._buffers[window.buffer])
                    self._in_specs.append(self._buffer_spec(leaf, window))
                    self._owners.append(index if window.offset is None else None)
                written.update([window.buffer] * (slot % 2))
                rows += [index, slot, places[window.buffer], window.offset or 0, window.per_run]
        for number in filter(written.__contains__, places):
            self._add_result(1 + places[number], self._buffers[number].aval, in_place=True)
        if places:
            self._attributes |= {"buffers": [n in written for n in places], "windows": rows}
        return [number for number in places if number in written]

    def _buffer_spec(self, leaf: PlacedLeaf, window: windows.Window) -> PartitionSpec:
        mesh, rank, spec = self._target.mesh, self._call.batch_rank, leaf.partition
        if not mesh or window.offset is not None:
            return self._buffers[window.buffer].aval.sharding.spec
        own = windows.runs_spec(leaf.first.aval.shape[rank:], spec[rank:], mesh.shape)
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
            home = leaf.homes[array]
            like = first if home is None else first + given.index(home)
            self._add_result(like, leaf.result_avals[array], in_place=home is not None)
        slots = sum(1 << 2 * a for a in given) + sum(2 << 2 * a for a in wanted)
        self._attributes["slots"].append(slots)
        self._attributes["scalar_sets"].append(leaf.spec.scalar_set)

    def _add_result(self, like: int, aval: Any, in_place: bool) -> None:
        if in_place:
            self._aliases[like] = len(self._results)
            if not self._target.mesh and not self._target.is_split_by_xla:
                self._operands[like] = before_reshape(self._operands[like])
        self._results.append((like, aval))

    def emit(self, attributes: dict[str, Any]) -> list[Operand]:
        """Hands the leaves their results, and returns the norms, if the call takes them."""
        call, leaves = self._call, self._leaves
        self._attributes |= attributes
        out_specs = [self._in_specs[like] for like, _ in self._results]
        norms = []
        if call.norms:
            avals = [leaf.first.aval for leaf in leaves]
            norms = [sharding.reduced(avals, call.batch_rank, call.math, (len(leaves), call.sums))]
            out_specs.append(norms[0].sharding.spec)
        after = self._earlier_readers()
        operands, in_specs = self._operands + after, self._in_specs + [PartitionSpec()] * len(after)
        function = self._on_whole_leaves if self._target.is_split_by_xla else self._on_shard
        values = self._target.emit(function, operands, in_specs, out_specs)
        for number, value in zip(self._written, values, strict=False):
            self._buffers[number] = self._buffers[number]._replace(value=value)
        hand_out(values[len(self._written) :], leaves)
        return [Operand(values[-1], aval) for aval in norms]

    def _earlier_readers(self) -> list[Operand]:
        scalars = ordering.earlier_readers(self._operands[index].value for index in self._aliases)
        aval = sharding.reduced([self._operands[0].aval], 0, np.dtype(np.float32))
        return [Operand(scalar, aval) for scalar in scalars]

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

    def _on_shard(self, table: jax.Array, *others: jax.Array) -> list[jax.Array]:
        call, target, count = self._call, self._target, len(self._operands) - 1
        arrays, after = others[:count], others[count:]
        local = [self._with_positions(table), *arrays]
        sums = None
        if call.norms:
            chunk, firsts = target.backend.native.ELEMENTWISE_CHUNK, self._firsts
            sums = Sums(call.sums, call.math, Grouping.PER_LEAF, chunk, [local[i] for i in firsts])
        types = [
            jax.ShapeDtypeStruct(local[like].shape, aval.dtype) for like, aval in self._results
        ]
        *values, done = launch(
            call.name, local, types, call.batch_rank, sums, self._aliases, after, **self._attributes
        )
        for index, (_, aval) in enumerate(() if target.mesh else self._results):
            if values[index].shape != aval.shape:
                values[index] = values[index].reshape(aval.shape)
        if call.norms:
            split = target.split_axes([leaf.partition for leaf in self._leaves], call.batch_rank)
            values[-1] = sharding.fold_shards(values[-1], split, call.maxima)
        return [*values, done]
