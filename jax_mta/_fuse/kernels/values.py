"""The JAX values of a graph's nodes while a plan is traced. XLA computes what no kernel gives."""

import collections
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Literal

from jax_mta._base import sharding
from jax_mta._base.sharding import Shape
from jax_mta._fuse.graph import Node
from jax_mta._fuse.reading.concatenation import keeps_order
from jax_mta._fuse.views import View
from jax_mta._ir import operations
from jax_mta._ir.intrinsics import over_batch
from jax_mta._ir.jaxprs import avals

# Up to this many scalars go into a vector by selects, which XLA fuses into what computes them.
_MAX_SELECTS = 16


class Element(NamedTuple):
    """A scalar that is an element of a vector, with those of other leaves, after any batch."""

    vector: jax.Array
    position: int


def match_aval(value: jax.Array, aval: ShapedArray) -> jax.Array:
    """Gives a node's value the shape and the sharding that the jaxpr had for it."""
    placed = aval.sharding if aval.sharding.mesh.explicit_axes else None
    if np.shape(value) != aval.shape:
        axes = range(np.ndim(value))
        value = jax.lax.broadcast_in_dim(value, aval.shape, axes, out_sharding=placed)
    elif placed and jax.typeof(value).sharding.spec != placed.spec:
        value = jax.sharding.reshard(value, placed)
    return sharding.vary(value, aval.manual_axis_type.varying)


def in_shape_of(node: Node, value: jax.Array) -> jax.Array:
    """A scalar's value has the axes of its batch, and no others."""
    return value if node.shape or value.shape == node.batch else value.reshape(node.batch)


def _with_rank(value: jax.Array, rank: int) -> jax.Array:
    """Appends axes of one element to a batch of scalars, so that it broadcasts along the first."""
    return (
        jax.lax.expand_dims(value, range(value.ndim, rank)) if 0 < np.ndim(value) < rank else value
    )


def before_broadcast(node: Node, vector: jax.Array) -> jax.Array:
    """The operand of a broadcast, with all of the result's axes."""
    return vector.reshape(cast(View, node.view).shape_of(node.access))


def _along_axes(node: Node, view: View, operand: jax.Array) -> jax.Array:
    if node.op == "broadcast":
        return jnp.broadcast_to(before_broadcast(node, operand), node.shape)
    if node.op == "reduce":
        axes = tuple(view.axes(node.access))
        return operations.FOLDS[node.detail](operand, axes).reshape(node.shape)
    return operations.row_total(node.op, operand, range(view.columns, operand.ndim))


class Values:
    def __init__(self, inputs: Sequence[Node], operands: Sequence[jax.Array]) -> None:
        # An opaque node's value is the list of its results.
        self.known: dict[Node, Any] = {
            node: in_shape_of(node, operand)
            for node, operand in zip(inputs, operands, strict=False)
        }
        self.elements: dict[Node, Element] = {}
        self.copies: dict[Node, jax.Array] = {}  # Kernels' copies of sources that become state.
        self.lazy: dict[Node, Callable[[], jax.Array]] = {}  # Reads from windows.

    def get(self, target: Node) -> jax.Array:
        """Returns the value, and first traces whatever it still needs."""
        pending = [target]
        while pending:
            node = pending.pop()
            if node in self.known:
                continue
            if node in self.lazy:
                self.known[node] = self.lazy[node]()
            elif node in self.elements:
                vector, position = self.elements[node]
                self.known[node] = jax.lax.index_in_dim(vector, position, -1, keepdims=False)
            elif missing := [
                a for a in node.args if a not in self.known and a not in self.elements
            ]:
                pending += [node, *reversed(missing)]
            else:
                self.known[node] = self._compute(node)
        return self.known[target]

    def _compute(self, node: Node) -> jax.Array | list[jax.Array]:
        if node.op == "constant":
            return node.detail
        if node.op == "total":
            return operations.FOLDS[node.detail](self.vector(node.args, node.batch), -1).astype(
                node.dtype
            )
        if node.op == "opaque":
            return self._bind(node.eqn, node.args)
        args = list(map(self.get, node.args))
        if node.op == "result":
            return in_shape_of(node, args[0][node.detail])
        if node.op == "split":
            return jax.sharding.reshard(args[0], jax.P(*node.spec))
        if node.view:
            return _along_axes(node, node.view, args[0])
        if node.op == "reduce":
            axes = range(len(node.batch), args[0].ndim)
            return operations.FOLDS[node.detail](args[0], tuple(axes)).astype(node.dtype)
        if node.op in operations.POSITIONAL:
            return over_batch(operations.POSITIONAL[node.op], len(node.batch))(args[0])
        return self.evaluate(node, args, len(node.shape or node.batch))

    def evaluate(self, like: Node, operands: Sequence[Any], rank: int) -> jax.Array:
        """The elementwise operation of `like`, with a result of this rank."""
        operands = [_with_rank(each, rank) for each in operands]
        if like.op == "select" and any(like.spec) and (like.shape or like.batch):
            # It is the one operation that wants its operands split alike.
            shape = jnp.broadcast_shapes(*map(np.shape, operands))
            return sharding.where(*(jnp.broadcast_to(each, shape) for each in operands))
        return operations.evaluate(like.op, like.dtype, operands)

    def _bind(self, eqn: JaxprEqn, args: Sequence[Node]) -> list[jax.Array]:
        types, aval = avals(eqn.invars), avals(eqn.outvars)[0]
        if eqn.primitive.name in ("concatenate", "stack") and any(x in self.elements for x in args):
            batch = max((arg.batch for arg in args), key=len)
            if keeps_order(eqn, len(batch)) and all(x.size == math.prod(batch) for x in types):
                joined = self.vector(args, batch).reshape(aval.shape)
                return [match_aval(cast(jax.Array, joined), aval)]
        if args:
            operands = list(map(match_aval, map(self.get, args), types))
        else:
            operands = [atom.val for atom in eqn.invars if isinstance(atom, Literal)]
        with eqn.ctx.manager:
            results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
        return results if eqn.primitive.multiple_results else [results]

    def vector(self, nodes: Sequence[Node], batch: Shape) -> jax.Array | np.ndarray:
        """Stacks scalars of one dtype after the axes of `batch`, in as few operations as can be."""
        shape = (*batch, len(nodes))

        def spread(part: Any, *, is_vector: bool) -> Any:
            if np.shape(part) == shape and is_vector:
                return part
            axes = [*range(np.ndim(part) - is_vector), *[len(batch)] * is_vector]
            return jax.lax.broadcast_in_dim(part, shape, axes)

        constants = np.zeros(len(nodes), nodes[0].dtype)
        places = collections.defaultdict[Node | int, list[int]](list)  # By node or vector's id.
        for place, node in enumerate(nodes):
            if node.op == "constant":
                constants[place] = node.detail
            else:
                places[id(self.elements[node].vector) if node in self.elements else node].append(
                    place
                )

        elements = {node: self.elements[node] for node in nodes if node in self.elements}
        alike = collections.defaultdict[Hashable, list[Node]](list)
        for node in (key for key in places if isinstance(key, Node)):
            alike[node.batch, node.spec].append(node)
        for separate in (each for each in alike.values() if len(each) > _MAX_SELECTS):
            stacked = jnp.stack(list(map(self.get, separate)), -1)
            elements |= {node: Element(stacked, position) for position, node in enumerate(separate)}
            places[id(stacked)] = [place for node in separate for place in places.pop(node)]

        sources = np.zeros(len(nodes), np.int32)
        for number, own in enumerate(places.values(), 1):
            sources[own] = number
        result = spread(constants, is_vector=True)
        for number, (key, own) in enumerate(places.items(), 1):
            if isinstance(key, Node):
                part = spread(self.get(key), is_vector=False)
            else:
                positions = np.zeros(len(nodes), np.int32)
                positions[own] = [elements[nodes[place]].position for place in own]
                part = spread(_take(elements[nodes[own[0]]].vector, positions), is_vector=True)
            if len(own) == len(nodes):
                return part
            if number == 1:  # One constant serves all of the selects.
                selector = spread(jnp.asarray(sources), is_vector=True)
            result = (sharding.where if batch else jnp.where)(selector == number, part, result)
        return result


def _take(vector: jax.Array, positions: np.ndarray) -> jax.Array:
    strides = set(np.diff(positions).tolist()) or {1}
    if len(strides) == 1 and (stride := strides.pop()) > 0:
        return vector[..., int(positions[0]) : int(positions[-1]) + 1 : stride]
    placed = jax.typeof(vector).sharding
    explicit = placed if placed.mesh.explicit_axes else None
    return vector.at[..., positions].get(mode="promise_in_bounds", out_sharding=explicit)
