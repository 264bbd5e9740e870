"""Traces a plan stage by stage: its kernels, and the scalars between them."""

import collections
import functools
from collections.abc import Collection, Sequence

import jax
import jax.numpy as jnp

from jax_mta._fuse.graph import Graph, Node, ancestors
from jax_mta._fuse.kernels.buffers import StateBuffers
from jax_mta._fuse.kernels.calls import GroupCall
from jax_mta._fuse.kernels.scalars import written_together
from jax_mta._fuse.kernels.values import Element, Values
from jax_mta._fuse.plan import variants
from jax_mta._fuse.plan.norms import NormTerm
from jax_mta._fuse.plan.partition import Plan
from jax_mta._fuse.reading.storage import Storage
from jax_mta._ir.intrinsics import over_batch
from jax_mta._launch import reduction
from jax_mta._launch.primitive import is_our_call

# This many alike scalar operations are vectorized even if their operands must first be stacked.
_MIN_VECTOR = 8


def _sums_of_squares(terms: Sequence[NormTerm], arrays: Sequence[jax.Array]) -> list[jax.Array]:
    pairs = zip(arrays, terms, strict=True)
    sources = [reduction.Reduced(array, term.sharding, term.name) for array, term in pairs]
    return reduction.over_all(reduction.SUM_SQUARES, sources)


class Schedule:
    def __init__(self, graph: Graph, plan: Plan, results: Sequence[Node], *, in_a_step: bool):
        self._graph, self._plan, self._results, self._in_a_step = graph, plan, results, in_a_step
        self._groups = list(variants.group_passes(graph, plan.passes))

    def run(
        self, values: Values, storage: Storage, count: int, stored: Collection[int]
    ) -> list[jax.Array]:
        """Returns the first `count` results. The rest are written into their windows.

        A kernel may write those that are `stored`, if they are scalars.
        """
        scalars = [node for group in self._groups for m in group.members for node in m.scalars]
        nodes = ancestors([*self._results, *scalars])
        buffers = StateBuffers(storage, values, set(nodes))
        batches = self._scalar_batches(nodes)
        for stage in range(max(node.level for node in nodes) + 1):
            for batch in batches[stage]:
                self._run_scalars(values, batch)
            for group in self._groups:
                if group.stage == stage:
                    GroupCall(group, values, buffers).run(self._graph, in_a_step=self._in_a_step)
        # In the step's own order, so that a call that overwrites an array follows its readers.
        for node in (node for node in nodes if node.op == "opaque" and is_our_call(node.eqn)):
            values.get(node)
        known = dict(written_together(values, {i: self._results[i] for i in stored}))
        known |= {index: buffers.finish(index) for index in storage.writes}
        return [
            known[index] if index in known else values.get(node)
            for index, node in enumerate(self._results[:count])
        ]

    def _scalar_batches(self, nodes: Sequence[Node]) -> dict[int, list[list[Node]]]:
        """Groups alike scalar operations, each batch to run as one. They come by level, in order.

        One by one, the scalars of a thousand leaves would be thousands of XLA's kernels.
        """
        by_kernel = {node for each in self._plan.passes for node in each.reductions}
        # Scalars that follow from XLA's own work on a leaf stay apart, so that it can fuse them.
        with_xla = {
            node
            for node in nodes
            if node.op == "result"
            or (node.op == "reduce" and node.args[0].shape and node not in by_kernel)
        }
        alike: dict[tuple[int, int, object], list[Node]] = collections.defaultdict(list)
        for node in nodes:
            if node.op == "total":
                alike[node.level, node.depth, node].append(node)
            elif any(arg in with_xla for arg in node.args if not arg.shape):
                with_xla.add(node)
            elif node.is_elementwise and not node.shape:
                kind = node.op, node.dtype, node.varying, node.batch, node.spec
                kind = (*kind, *(arg.dtype for arg in node.args))  # type: ignore[assignment]
                alike[node.level, node.depth, kind].append(node)
        batches = collections.defaultdict(list)
        for key in sorted(alike, key=lambda key: key[:2]):
            batches[key[0]].append(alike[key])
        return batches

    def _run_scalars(self, values: Values, batch: Sequence[Node]) -> None:
        first = batch[0]
        if first.op == "total":
            self._run_total(values, first)
            return
        reads_a_vector = any(arg in values.elements for node in batch for arg in node.args)
        if len(batch) >= (2 if reads_a_vector else _MIN_VECTOR):
            columns = zip(*(node.args for node in batch), strict=True)
            operands = [
                values.vector(own, first.batch) if len(set(own)) > 1 else values.get(own[0])
                for own in columns
            ]
            vector = values.evaluate(first, operands, len(first.batch) + 1)
            values.elements.update((node, Element(vector, i)) for i, node in enumerate(batch))

    def _run_total(self, values: Values, total: Node) -> None:
        """Calls the built-in norm kernel, if the plan gives it any of the total's terms."""
        norm_terms, parts = self._plan.norm_terms, []
        terms = [norm_terms[node] for node in total.args if node in norm_terms]
        for is_shrunk in sorted({term.is_shrunk for term in terms}):
            own = [term for term in terms if term.is_shrunk == is_shrunk]
            sums = over_batch(functools.partial(_sums_of_squares, own), len(total.batch))
            parts.append(sums([values.get(term.array) for term in own])[int(is_shrunk)])
        if parts and (others := [node for node in total.args if node not in norm_terms]):
            parts.append(jnp.sum(values.vector(others, total.batch), -1))
        if parts:
            values.known[total] = functools.reduce(jnp.add, parts)
