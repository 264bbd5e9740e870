"""The values of a graph's nodes, while it is traced. What no kernel gives is computed on demand."""

import collections
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_mta._base import sharding
from jax_mta._fuse.graph import Node
from jax_mta._ir import operations

# Up to here, scalars are put into a vector by selection, which XLA fuses into what computes them.
_MAX_SELECTIONS = 16


class Lane(NamedTuple):
    """A scalar that lies in a vector with those of other leaves."""

    vector: jax.Array
    position: int


def conform(value: Any, aval: Any) -> Any:
    """Gives a node's value the shape and the placement that the jaxpr had for it."""
    placed = aval.sharding if aval.sharding.mesh.explicit_axes else None
    if np.shape(value) != aval.shape:
        value = jnp.broadcast_to(value, aval.shape, out_sharding=placed)
    elif placed and jax.typeof(value).sharding.spec != placed.spec:
        value = jax.sharding.reshard(value, placed)
    return sharding.vary(value, aval.manual_axis_type.varying)


def _as_node(value: Any) -> Any:
    return value.reshape(()) if value.size == 1 and value.ndim else value


class Values:
    def __init__(self, inputs: Sequence[Node], operands: Sequence[Any]) -> None:
        self.known: dict[Node, Any] = dict(zip(inputs, map(_as_node, operands), strict=True))
        self.lanes: dict[Node, Lane] = {}
        self.copies: dict[Node, Any] = {}  # Of sources that become a part of the state.
        self.on_demand: dict[Node, Callable[[], Any]] = {}  # Those that lie in windows.

    def of(self, target: Node) -> Any:
        pending = [target]
        while pending:
            node = pending.pop()
            if node in self.known:
                continue
            if node in self.on_demand:
                self.known[node] = self.on_demand[node]()
            elif node in self.lanes:
                vector, position = self.lanes[node]
                self.known[node] = jax.lax.index_in_dim(vector, position, keepdims=False)
            elif missing := [a for a in node.args if a not in self.known and a not in self.lanes]:
                pending += [node, *reversed(missing)]
            else:
                self.known[node] = self._compute(node)
        return self.known[target]

    def _compute(self, node: Node) -> Any:
        if node.op == "constant":
            return node.detail
        if node.op == "total":
            return operations.FOLDS[node.detail](self.vector(node.args)).astype(node.dtype)
        if node.op == "opaque":
            return self._replay(node.detail, node.args)
        args = list(map(self.of, node.args))
        if node.op == "result":
            return _as_node(args[0][node.detail])
        if node.op == "split":
            return jax.sharding.reshard(args[0], jax.P(*node.spec))
        if node.op == "reduce":
            return operations.FOLDS[node.detail](args[0]).astype(node.dtype)
        return operations.evaluate(node.op, node.dtype, args)

    def _replay(self, eqn: Any, args: Sequence[Node]) -> list[Any]:
        aval = eqn.outvars[0].aval
        joins_lanes = eqn.primitive.name in ("concatenate", "stack") and any(
            a in self.lanes for a in args
        )
        if joins_lanes and all(atom.aval.size == 1 for atom in eqn.invars):
            return [conform(self.vector(args).reshape(aval.shape), aval)]
        if args:
            operands = [conform(self.of(a), v.aval) for a, v in zip(args, eqn.invars, strict=True)]
        else:
            operands = [literal.val for literal in eqn.invars]
        with eqn.ctx.manager:
            results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
        return results if eqn.primitive.multiple_results else [results]

    def vector(self, nodes: Sequence[Node]) -> Any:
        """Scalars of one dtype side by side, from as few operations as can be."""
        constants = np.zeros(len(nodes), nodes[0].dtype)
        places: dict[Any, list[int]] = collections.defaultdict(list)  # By node, or by vector.
        for place, node in enumerate(nodes):
            if node.op == "constant":
                constants[place] = node.detail
            else:
                places[id(self.lanes[node].vector) if node in self.lanes else node].append(place)

        lanes = {node: self.lanes[node] for node in nodes if node in self.lanes}
        loose = [key for key in places if isinstance(key, Node)]
        if len(loose) > _MAX_SELECTIONS:
            stacked = jnp.stack(list(map(self.of, loose)))
            lanes |= {node: Lane(stacked, position) for position, node in enumerate(loose)}
            places[id(stacked)] = [place for node in loose for place in places.pop(node)]

        sources = np.zeros(len(nodes), np.int32)
        for number, own in enumerate(places.values(), 1):
            sources[own] = number
        result, sources_on_device = constants, None
        for number, (key, own) in enumerate(places.items(), 1):
            if isinstance(key, Node):
                part = jnp.broadcast_to(self.of(key), len(nodes))
            else:
                positions = np.zeros(len(nodes), np.int32)
                positions[own] = [lanes[nodes[place]].position for place in own]
                part = _take(lanes[nodes[own[0]]].vector, positions)
            if len(own) == len(nodes):
                return part
            sources_on_device = jnp.asarray(sources) if number == 1 else sources_on_device
            result = jnp.where(sources_on_device == number, part, result)  # type: ignore[assignment]
        return result


def _take(vector: jax.Array, positions: np.ndarray) -> jax.Array:
    strides = set(np.diff(positions).tolist()) or {1}
    if len(strides) == 1 and (stride := strides.pop()) > 0:
        return vector[int(positions[0]) : int(positions[-1]) + 1 : stride]
    placed = jax.typeof(vector).sharding
    placed_if_explicit = placed if placed.mesh.explicit_axes else None
    return vector.at[positions].get(mode="promise_in_bounds", out_sharding=placed_if_explicit)
