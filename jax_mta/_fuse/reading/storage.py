"""Packed and quantized state in a graph.

Such an array is a `Window` into a buffer. Here each window becomes an input and an output of its
own, so that the planner can treat it like any other array.
"""

from collections.abc import Sequence
from typing import NamedTuple

from jax.core import ShapedArray
from jax.extend.core import JaxprEqn

from jax_mta._base.sharding import Shape
from jax_mta._base.windows import Window
from jax_mta._fuse.batches import without_trailing_ones
from jax_mta._fuse.graph import Graph, Node
from jax_mta._fuse.interface import Input, Output
from jax_mta._ir import intrinsics, jaxprs
from jax_mta._launch.dataflow.ownership import Owner


class Write(NamedTuple):
    new: Node
    old: Node  # The window that it goes into.


def batch_rank(intrinsic: JaxprEqn) -> int:
    return intrinsic.params.get("batch_rank", 0)


class Storage:
    """The windows of a graph. It appends a node for each to `inputs`."""

    def __init__(self, graph: Graph, inputs: list[Node]) -> None:
        self._graph, self._inputs = graph, inputs
        self._nodes: dict[tuple[Window, Shape], Node] = {}
        self.windows: dict[Node, Window] = {}
        self.avals: dict[Node, ShapedArray] = {}
        self.ranks: dict[Node, int] = {}  # How many axes vmap has put before each window.
        self.writes: dict[int, tuple[Node, list[Write]]] = {}  # By output: the buffer, and those.
        self.is_quantized = False  # Whether any window has a value for each block.

    def _node(self, window: Window, aval: ShapedArray, rank: int) -> Node:
        if (key := (window, aval.shape)) not in self._nodes:
            node = self._nodes[key] = self._graph.source(aval, len(self._inputs))
            node.batch = node.batch or without_trailing_ones(aval.shape[:rank])
            self._inputs.append(node)
            self.windows[node], self.avals[node], self.ranks[node] = window, aval, rank
        return self._nodes[key]

    def unpack(
        self, buffer: Node, eqn: JaxprEqn, avals: Sequence[ShapedArray]
    ) -> list[Node] | None:
        """Reads `intrinsics.unpack` of an operand as one window for each part."""
        if buffer.op != "input" or buffer in self.windows:
            return None
        pairs, rank = zip(eqn.params["parts"], avals, strict=True), batch_rank(eqn)
        return [self._node(Window(buffer, a.dtype, offset), a, rank) for (offset, _), a in pairs]

    def spread(self, blocks: Node, eqn: JaxprEqn, aval: ShapedArray) -> list[Node] | None:
        """Reads `intrinsics.spread` of an input as a window with one value for each block."""
        window = self.windows.get(blocks, Window(blocks, blocks.dtype, None))
        if blocks.op != "input" or window.per_block or not blocks.shape:
            return None
        self.is_quantized = True
        return [self._node(window._replace(per_block=True), aval, batch_rank(eqn))]

    def select(self, condition: Node, chosen: Node, other: Node) -> Node:
        """Adds a select. One between a buffer and its new content becomes one for each window."""
        for new, old in ((chosen, other), (other, chosen)):
            if not condition.shape and (olds := self._overwritten_windows(new, old)):
                pairs = zip(new.args[0].args, olds, strict=True)
                parts = [self.select(condition, *(p if new is chosen else p[::-1])) for p in pairs]
                (aval,) = jaxprs.avals(new.eqn.outvars)
                return self._graph.source(aval, 0, self._graph.opaque(new.eqn, parts))
        return self._graph.apply("select", condition, chosen, other)

    def _overwritten_windows(self, new: Node, old: Node) -> list[Node] | None:
        """If `new` is a buffer built from leaves' arrays: their windows in the buffer `old`."""
        if new.op == "result" and new.eqn.primitive is intrinsics.pack:
            return self.unpack(old, new.eqn, jaxprs.avals(new.eqn.invars))
        if new.op == "result" and new.eqn.primitive is intrinsics.first_of_blocks:
            return self.spread(old, new.eqn, *jaxprs.avals(new.eqn.invars))
        return None

    def expand(
        self, results: Sequence[Node], inputs: Sequence[Input], outputs: Sequence[Output]
    ) -> tuple[list[Node], dict[Node, Input], list[Output]]:
        """Returns the program's results, inputs and outputs, with the windows appended to each.

        A result that is a whole new buffer becomes the old buffer, whose windows are then written.
        """
        results, outputs, reused = list(results), list(outputs), set()
        for index, (node, output) in enumerate(zip(results, outputs, strict=True)):
            old = None if output.alias is None else self._inputs[output.alias]
            # One array may stand in two places of a state, but only one of them can reuse it.
            if old and old not in reused and (old.shape, old.dtype) == (node.shape, node.dtype):
                reused.add(old)
                if (writes := self._writes(node, old)) != [(node, old)]:
                    results[index] = old
                    self.writes[index] = old, [w for w in writes if w.new is not w.old]
        for _, writes in self.writes.values():
            results += [write.new for write in writes]
            outputs += [Output(write.old.detail) for write in writes]
        inputs = [
            *inputs,
            *(Input(Owner.CARRIED, window=window) for window in self.windows.values()),
        ]
        return results, dict(zip(self._inputs, inputs, strict=True)), outputs

    def _writes(self, new: Node, old: Node) -> list[Write]:
        if (olds := self._overwritten_windows(new, old)) is None:
            return [Write(new, old)]
        pairs = zip(new.args[0].args, olds, strict=True)
        return [write for pair in pairs for write in self._writes(*pair)]
