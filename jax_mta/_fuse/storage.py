"""State that lies in windows. The partition sees each as an input and an output like any other."""

import functools
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax
from jax.core import ShapedArray

from jax_mta._base import sharding, windows
from jax_mta._base.windows import Window
from jax_mta._fuse.graph import Graph, Node
from jax_mta._fuse.interface import Output
from jax_mta._fuse.values import Values, conform
from jax_mta._ir import intrinsics


class _Write(NamedTuple):
    new: Node
    old: Node  # A window's.


class Storage:
    """The windows of a graph. It adds their nodes to `inputs`."""

    def __init__(self, graph: Graph, inputs: list[Node]) -> None:
        self._graph, self._inputs = graph, inputs
        self._nodes: dict[Any, Node] = {}
        self.windows: dict[Node, Window] = {}
        self.avals: dict[Node, ShapedArray] = {}
        self.writes: dict[int, tuple[Node, list[_Write]]] = {}  # By output, with its buffer.

    def _node(self, window: Window, aval: ShapedArray) -> Node:
        if (key := (window, aval.shape)) not in self._nodes:
            node = self._nodes[key] = self._graph.source(aval, len(self._inputs))
            self._inputs.append(node)
            self.windows[node], self.avals[node] = window, aval
        return self._nodes[key]

    def unpacked(self, buffer: Node, parts: intrinsics.Parts, avals: Any) -> list[Node] | None:
        if buffer.op != "input" or buffer in self.windows:
            return None
        pairs = zip(parts, avals, strict=True)
        return [self._node(Window(buffer, a.dtype, offset), a) for (offset, _), a in pairs]

    def spread(self, runs: Node, aval: ShapedArray) -> list[Node] | None:
        window = self.windows.get(runs, Window(runs, runs.dtype, None))
        if runs.op != "input" or window.per_run or not runs.shape:
            return None
        return [self._node(window._replace(per_run=True), aval)]

    def select(self, condition: Node, chosen: Node, other: Node) -> Node:
        """A scalar's choice between a buffer and its new content is made window by window."""
        for new, old in ((chosen, other), (other, chosen)):
            olds = None if condition.shape else self._windows_of(old, _filling(new))
            if olds:
                pairs = zip(new.args[0].args, olds, strict=True)
                parts = [self.select(condition, *(p if new is chosen else p[::-1])) for p in pairs]
                eqn = new.args[0].detail
                return self._graph.source(eqn.outvars[0].aval, 0, self._graph.opaque(eqn, parts))
        return self._graph.apply("select", condition, chosen, other)

    def _windows_of(self, buffer: Node, filling: Any) -> list[Node] | None:
        """The old values of the windows that this equation fills."""
        if not filling:
            return None
        avals = [atom.aval for atom in filling.invars]
        if filling.primitive is intrinsics.pack:
            return self.unpacked(buffer, filling.params["parts"], avals)
        return self.spread(buffer, avals[0])

    def expanded(
        self, results: Sequence[Node], outputs: Sequence[Output]
    ) -> tuple[list[Node], list[Output]]:
        """Each output that fills windows becomes its old self, and what goes into them is added."""
        results, outputs, taken = list(results), list(outputs), set()
        for place, (node, output) in enumerate(list(zip(results, outputs, strict=True))):
            old = None if output.old is None else self._inputs[output.old]
            # One array may stand in two places of a state.
            if old and old not in taken and (old.shape, old.dtype) == (node.shape, node.dtype):
                taken.add(old)
                writes = self._writes(node, old)
                if writes != [(node, old)]:
                    results[place] = old
                    self.writes[place] = old, [w for w in writes if w.new is not w.old]
        for place, (_, writes) in self.writes.items():
            results += [write.new for write in writes]
            outputs += [outputs[place]._replace(old=write.old.detail) for write in writes]
        return results, outputs

    def _writes(self, node: Node, old: Node) -> list[_Write]:
        if (olds := self._windows_of(old, _filling(node))) is None:
            return [_Write(node, old)]
        pairs = zip(node.args[0].args, olds, strict=True)
        return [write for pair in pairs for write in self._writes(*pair)]


def _filling(node: Node) -> Any:
    """The equation, if the node is a buffer that it makes from the leaves' arrays."""
    eqn = node.op == "result" and node.args[0].detail
    return eqn if eqn and eqn.primitive in (intrinsics.pack, intrinsics.first_of_runs) else None


class Buffers:
    """Follows the buffers through the kernels that write them in place, while those are traced."""

    def __init__(self, storage: Storage, values: Values, used: Collection[Node]) -> None:
        self._storage, self._values, self._used = storage, values, used
        self._due = {write for _, writes in storage.writes.values() for write in writes}
        self._current: dict[Node, Any] = {}
        # Where a kernel finds each node. One that has a byte for each run is written as such.
        by_runs = {window[:3] for window in storage.windows.values() if window.per_run}
        self._lying = {
            n: w for n, w in storage.windows.items() if w.per_run or w[:3] not in by_runs
        }
        for node, window in storage.windows.items():
            original = values.of(window.buffer)
            values.on_demand[node] = functools.partial(window.read, original, node.shape, node.spec)

    def to_read(self, node: Node | None) -> Window | None:
        return self._lying.get(node)  # type: ignore[arg-type]

    def to_write(self, node: Node | None, old: Any, replaced: Collection[Node]) -> Window | None:
        """Another leaf's work may read the old value at any time."""
        is_free = (node, old) in self._due and (old in replaced or old not in self._used)
        return self._storage.windows[old] if is_free else None

    def operand(self, window: Window, like: jax.Array) -> jax.Array:
        """The buffer, placed to go with one of a leaf's arrays."""
        buffer, placed = sharding.on_current_mesh(self._buffer(window.buffer)), jax.typeof(like)
        if window.offset is None and (mesh := placed.sharding.mesh).explicit_axes:
            spec = windows.runs_spec(like.shape, placed.sharding.spec, mesh.shape)
            buffer = jax.sharding.reshard(buffer, spec)
        return sharding.vary(buffer, placed.manual_axis_type.varying)

    def _buffer(self, node: Node) -> Any:
        return self._current[node] if node in self._current else self._values.of(node)

    def wrote(self, new: Node, old: Node, buffer: jax.Array) -> None:
        window = self._storage.windows[old]
        self._current[window.buffer] = buffer
        self._due.remove(_Write(new, old))
        self._lying.pop(old, None)
        if not new.is_source:
            self._lying[new] = window
            self._values.on_demand[new] = lambda: window.read(
                self._buffer(window.buffer), new.shape, new.spec
            )

    def finished(self, place: int) -> jax.Array:
        """An output, with what no kernel has written."""
        node, writes = self._storage.writes[place]
        buffer = self._buffer(node)
        for new, old in filter(self._due.__contains__, writes):
            value = conform(self._values.of(new), self._storage.avals[old])
            buffer = self._storage.windows[old].write(buffer, value)
        return buffer
