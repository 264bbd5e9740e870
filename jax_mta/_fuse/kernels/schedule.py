"""Traces a partitioned graph, stage by stage: its kernels, and the scalars between them."""

import collections
import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from jax_mta._fuse.graph import Graph, Node, ancestors
from jax_mta._fuse.kernels.calls import GroupCall
from jax_mta._fuse.plan import variants
from jax_mta._fuse.plan.partition import Partition
from jax_mta._fuse.storage import Buffers, Storage
from jax_mta._fuse.values import Lane, Values
from jax_mta._ir import operations
from jax_mta._launch import reduction

# From here on, alike scalar operations become one on a vector, though they read no kernel's sums.
_MIN_VECTOR = 8


class Schedule:
    def __init__(self, graph: Graph, plan: Partition, results: Sequence[Node], in_a_step: bool):
        self._graph, self._plan, self._results, self._in_a_step = graph, plan, results, in_a_step
        self.groups = list(variants.group_pieces(graph, plan.pieces))

    def run(self, values: Values, storage: Storage, count: int) -> list[Any]:
        """Returns the first `count` results. The others go into the windows of those."""
        scalars = [node for group in self.groups for m in group.members for node in m.scalars]
        nodes = ancestors([*self._results, *scalars])
        buffers = Buffers(storage, values, set(nodes))
        batches = self._scalar_batches(nodes)
        for stage in range(max(node.level for node in nodes) + 1):
            for batch in batches[stage]:
                self._run_scalars(values, batch)
            for group in self.groups:
                if group.stage == stage:
                    GroupCall(group, values, buffers).run(self._graph, self._in_a_step)
        return [
            buffers.finished(place) if place in storage.writes else values.of(node)
            for place, node in enumerate(self._results[:count])
        ]

    def _scalar_batches(self, nodes: Sequence[Node]) -> dict[int, list[list[Node]]]:
        """By level, and in an order to run them in. A batch's nodes differ only in their values.

        Left as they are, the scalars of a thousand leaves would be thousands of XLA's kernels.
        """
        by_kernel = {node for piece in self._plan.pieces for node in piece.reductions}
        # What follows from XLA's own work on a leaf stays beside it.
        tied = {n for n in nodes if n.op == "result" or (n.op == "reduce" and n not in by_kernel)}
        alike: dict[tuple[Any, ...], list[Node]] = collections.defaultdict(list)
        for node in nodes:
            if node.op == "total":
                alike[node.level, node.depth, node].append(node)
            elif any(arg in tied for arg in node.args if not arg.shape):
                tied.add(node)
            elif node.is_elementwise and not node.shape:
                dtypes = tuple(arg.dtype for arg in node.args)
                alike[node.level, node.depth, node.op, node.dtype, dtypes, node.varying].append(
                    node
                )
        batches = collections.defaultdict(list)
        for key in sorted(alike, key=lambda key: key[:2]):
            batches[key[0]].append(alike[key])
        return batches

    def _run_scalars(self, values: Values, batch: Sequence[Node]) -> None:
        first = batch[0]
        if first.op == "total":
            self._run_total(values, first)
            return
        reads_lanes = any(arg in values.lanes for node in batch for arg in node.args)
        if len(batch) >= (2 if reads_lanes else _MIN_VECTOR):
            columns = zip(*(node.args for node in batch), strict=True)
            operands = [values.of(c[0]) if len(set(c)) == 1 else values.vector(c) for c in columns]
            vector = operations.evaluate(first.op, first.dtype, operands)
            values.lanes.update((node, Lane(vector, place)) for place, node in enumerate(batch))

    def _run_total(self, values: Values, total: Node) -> None:
        squares = [self._plan.squares[term] for term in total.args if term in self._plan.squares]
        if not squares:
            return
        parts = []
        for term in sorted({square.term for square in squares}):
            own = [square for square in squares if square.term == term]
            sources = [reduction.Source(values.of(s.array), s.sharding, s.name) for s in own]
            parts.append(reduction.over_all(reduction.SUM_SQUARES, sources)[term])
        if others := [term for term in total.args if term not in self._plan.squares]:
            parts.append(jnp.sum(values.vector(others)))
        values.known[total] = functools.reduce(jnp.add, parts)
