"""Reads an array that all members of a batch share, such as the parameters in a sweep of rates."""

from collections.abc import Callable, Sequence

import jax
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn

from jax_mta._fuse.graph import Graph, Node


class Broadcasts:
    """XLA repeats what is in memory for each member, and the kernel does the rest for each."""

    def __init__(self, graph: Graph, opaque: Callable[[JaxprEqn, Sequence[Node]], list[Node]]):
        self._graph, self._opaque = graph, opaque
        self._known: dict[tuple[Node, tuple[int, ...], tuple[int, ...]], Node] = {}

    def over_batch(self, node: Node, like: ShapedArray, axes: Sequence[int]) -> Node | None:
        """`axes` are those of `like` that the array has. None if it lacks any but a batch's."""
        if node.shape in ((), like.shape):
            return None
        kept = {axis for axis, size in zip(axes, node.shape, strict=True) if size > 1}
        lacking = [axis for axis, size in enumerate(like.shape) if size > 1 and axis not in kept]
        if not lacking or not any(
            like.shape[: len(batch)] == batch and lacking[-1] < len(batch)
            for batch in self._graph.batch_shapes
        ):
            return None
        return self._repeated(node, like, tuple(axes))

    def _repeated(self, node: Node, like: ShapedArray, axes: tuple[int, ...]) -> Node:
        if not node.shape:
            return node
        if (key := (node, like.shape, axes)) in self._known:
            return self._known[key]
        is_broadcast = node.op == "result" and node.eqn.primitive.name == "broadcast_in_dim"
        if is_broadcast and (source := node.args[0].args[0]).shape:
            inner = node.eqn.params["broadcast_dimensions"]
            new = self._repeated(source, like, tuple(axes[axis] for axis in inner))
        elif node.is_pointwise and not node.batch:
            args = [self._repeated(arg, like, axes) for arg in node.args]
            new = self._graph.apply(node.op, *args, dtype=node.dtype)
        else:
            placed = like.sharding if like.sharding.mesh.explicit_axes else None
            own = like.sharding.update(spec=jax.P(*node.spec))
            aval = like.update(shape=node.shape, dtype=node.dtype, sharding=own)
            closed = jax.make_jaxpr(
                lambda x: jax.lax.broadcast_in_dim(x, like.shape, axes, out_sharding=placed)
            )(aval)
            (new,) = self._opaque(closed.eqns[-1], [node])
        self._known[key] = new
        return new
