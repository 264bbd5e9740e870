"""The JAX values of a graph's nodes while a plan is traced. XLA computes what no kernel gives."""

import collections
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Literal

from jax_mta._base import sharding
from jax_mta._fuse.graph import Node
from jax_mta._fuse.jaxprs import avals
from jax_mta._ir import operations

# Up to this many scalars go into a vector by selects, which XLA fuses into what computes them.
_MAX_SELECTS = 16


class Element(NamedTuple):
    """A scalar that is an element of a vector, with those of other leaves."""

    vector: jax.Array
    position: int


def match_aval(value: jax.Array, aval: ShapedArray) -> jax.Array:
    """Gives a node's value the shape and the sharding that the jaxpr had for it."""
    placed = aval.sharding if aval.sharding.mesh.explicit_axes else None
    if np.shape(value) != aval.shape:
        value = jnp.broadcast_to(value, aval.shape, out_sharding=placed)
    elif placed and jax.typeof(value).sharding.spec != placed.spec:
        value = jax.sharding.reshard(value, placed)
    return sharding.vary(value, aval.manual_axis_type.varying)


def _squeeze_scalar(value: jax.Array) -> jax.Array:
    return value.reshape(()) if value.size == 1 and value.ndim else value


class Values:
    def __init__(self, inputs: Sequence[Node], operands: Sequence[jax.Array]) -> None:
        # An opaque node's value is the list of its results.
        self.known: dict[Node, Any] = dict(zip(inputs, map(_squeeze_scalar, operands), strict=True))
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
                self.known[node] = jax.lax.index_in_dim(vector, position, keepdims=False)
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
            return operations.FOLDS[node.detail](self.vector(node.args)).astype(node.dtype)
        if node.op == "opaque":
            return self._bind(node.eqn, node.args)
        args = list(map(self.get, node.args))
        if node.op == "result":
            return _squeeze_scalar(args[0][node.detail])
        if node.op == "split":
            return jax.sharding.reshard(args[0], jax.P(*node.spec))
        if node.op == "reduce":
            return operations.FOLDS[node.detail](args[0]).astype(node.dtype)
        return operations.evaluate(node.op, node.dtype, args)

    def _bind(self, eqn: JaxprEqn, args: Sequence[Node]) -> list[jax.Array]:
        types, aval = avals(eqn.invars), avals(eqn.outvars)[0]
        joins = eqn.primitive.name in ("concatenate", "stack") and all(x.size == 1 for x in types)
        if joins and any(arg in self.elements for arg in args):
            return [match_aval(cast(jax.Array, self.vector(args).reshape(aval.shape)), aval)]
        if args:
            operands = list(map(match_aval, map(self.get, args), types))
        else:
            operands = [atom.val for atom in eqn.invars if isinstance(atom, Literal)]
        with eqn.ctx.manager:
            results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
        return results if eqn.primitive.multiple_results else [results]

    def vector(self, nodes: Sequence[Node]) -> jax.Array | np.ndarray:
        """Stacks scalars of one dtype, in as few operations as possible."""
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
        separate = [key for key in places if isinstance(key, Node)]
        if len(separate) > _MAX_SELECTS:
            stacked = jnp.stack(list(map(self.get, separate)))
            elements |= {node: Element(stacked, position) for position, node in enumerate(separate)}
            places[id(stacked)] = [place for node in separate for place in places.pop(node)]

        sources = np.zeros(len(nodes), np.int32)
        for number, own in enumerate(places.values(), 1):
            sources[own] = number
        result: jax.Array | np.ndarray = constants
        for number, (key, own) in enumerate(places.items(), 1):
            if isinstance(key, Node):
                part = jnp.broadcast_to(self.get(key), len(nodes))
            else:
                positions = np.zeros(len(nodes), np.int32)
                positions[own] = [elements[nodes[place]].position for place in own]
                part = _take(elements[nodes[own[0]]].vector, positions)
            if len(own) == len(nodes):
                return part
            if number == 1:  # One constant serves all of the selects.
                selector = jnp.asarray(sources)
            result = jnp.where(selector == number, part, result)
        return result


def _take(vector: jax.Array, positions: np.ndarray) -> jax.Array:
    strides = set(np.diff(positions).tolist()) or {1}
    if len(strides) == 1 and (stride := strides.pop()) > 0:
        return vector[int(positions[0]) : int(positions[-1]) + 1 : stride]
    placed = jax.typeof(vector).sharding
    explicit = placed if placed.mesh.explicit_axes else None
    return vector.at[positions].get(mode="promise_in_bounds", out_sharding=explicit)
