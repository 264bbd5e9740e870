"""Tracks the buffers of packed and quantized state through the kernels that overwrite them."""

import functools
from collections.abc import Collection

import jax

from jax_mta._base import sharding
from jax_mta._base.windows import Window, blocks_spec
from jax_mta._fuse.graph import Node
from jax_mta._fuse.kernels.values import Values, match_aval
from jax_mta._fuse.plan.regions import Region
from jax_mta._fuse.reading.storage import Storage, Write
from jax_mta._ir.intrinsics import over_batch


class StateBuffers:
    def __init__(self, storage: Storage, values: Values, used: Collection[Node]) -> None:
        self._storage, self._values, self._used = storage, values, used
        self._pending = {write for _, writes in storage.writes.values() for write in writes}
        self._updated: dict[Node, jax.Array] = {}
        # Where kernels can read each node. Values stored per block are written only as such.
        per_block = {w._replace(per_block=False) for w in storage.windows.values() if w.per_block}
        self.readable = {node: w for node, w in storage.windows.items() if w not in per_block}
        for node, window in storage.windows.items():
            values.lazy[node] = functools.partial(self._read, node, values.get(window.buffer))

    def _read(self, node: Node, buffer: jax.Array) -> jax.Array:
        """What `buffer` holds in the window of this node."""
        aval, rank = self._storage.avals[node], self._storage.ranks[node]
        shape, spec = aval.shape[rank:], tuple(aval.sharding.spec)[rank:]
        read = functools.partial(self._storage.windows[node].read, shape=shape, spec=spec)
        return over_batch(read, rank)(buffer).reshape(node.shape or node.batch)

    def writable(self, new: Node, region: Region) -> Window | None:
        """The window that a kernel may write `new` to. Not one that another leaf may still read."""
        old = region.outputs[new]
        if (
            old
            and (new, old) in self._pending
            and (old in region.replaced or old not in self._used)
        ):
            return self._storage.windows[old]
        return None

    def operand(self, window: Window, like: jax.Array, rank: int) -> jax.Array:
        """The window's buffer, sharded to go into one call with the leaf's array `like`."""
        buffer, aval = sharding.on_current_mesh(self._current(window.buffer)), jax.typeof(like)
        if window.offset is None and (mesh := aval.sharding.mesh).explicit_axes:
            spec = blocks_spec(like.shape[rank:], aval.sharding.spec[rank:], mesh.shape)
            buffer = jax.sharding.reshard(buffer, jax.P(*aval.sharding.spec[:rank], *spec))
        return sharding.vary(buffer, aval.manual_axis_type.varying)

    def _current(self, node: Node) -> jax.Array:
        return self._updated[node] if node in self._updated else self._values.get(node)

    def record(self, write: Write, buffer: jax.Array) -> None:
        """Notes that a kernel has done this write, and has returned `buffer`."""
        new, window = write.new, self._storage.windows[write.old]
        self._updated[window.buffer] = buffer
        self._pending.remove(write)
        self.readable.pop(write.old, None)
        if not new.is_source:
            self.readable[new] = window
            self._values.lazy[new] = lambda: self._read(write.old, self._current(window.buffer))

    def finish(self, output: int) -> jax.Array:
        """Returns an output's buffer, after XLA has done the writes that no kernel has."""
        node, writes = self._storage.writes[output]
        buffer = self._current(node)
        for new, old in filter(self._pending.__contains__, writes):
            value = match_aval(self._values.get(new), self._storage.avals[old])
            write = over_batch(self._storage.windows[old].write, self._storage.ranks[old])
            buffer = write(buffer, value)
        return buffer
