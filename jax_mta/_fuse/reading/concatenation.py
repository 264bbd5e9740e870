"""Looks through `ravel`, `concatenate` and `stack` to the arrays and scalars that they join.

The norm of all leaves in one flat vector then becomes a sum over the leaves, and the vector is
never built. A vector with one scalar for each leaf becomes those scalars again. Under a
batch, all of this holds for each member.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jax.extend.core import JaxprEqn

from jax_mta._fuse.graph import Graph, Node
from jax_mta._ir.jaxprs import avals
from jax_mta._ir.operations import POSITIONAL

_MAY_KEEP_ORDER = {"reshape", "squeeze", "broadcast_in_dim", "concatenate", "stack"}


class Part(NamedTuple):
    node: Node
    size: int  # A scalar node may stand for many equal elements.


def keeps_order(eqn: JaxprEqn, rank: int) -> bool:
    """Whether the result's elements, in row-major order, are the operands' one after another.

    That is within each member of a batch, which has the first `rank` axes.
    """
    name, params = eqn.primitive.name, eqn.params
    if name not in _MAY_KEEP_ORDER or (name == "reshape" and params["dimensions"]):
        return False
    *operands, result = avals(eqn.invars, eqn.outvars)
    return (
        params.get("dimension", params.get("axis", rank)) == rank
        and params.get("broadcast_dimensions", range(rank))[:rank] in (range(rank), (*range(rank),))
        and all(each.shape[:rank] == result.shape[:rank] for each in operands)
        and sum(each.size for each in operands) == result.size
    )


class Concatenations:
    """Finds the parts within each member of a batch of `rank` axes, and gives their sizes there."""

    def __init__(self, graph: Graph, rank: int) -> None:
        self._graph, self._rank = graph, rank
        self._known: dict[Node, list[Part] | None] = {}

    def parts(self, node: Node, size: int) -> list[Part]:
        """The non-empty parts of a value, in order. An array that joins nothing is one part."""
        pending = [node]
        while pending:  # Without recursion, as a chain of operations can be long.
            if (last := pending.pop()) in self._known:
                continue
            if missing := [x for x in self._operands(last) if x.shape and x not in self._known]:
                pending += [last, *missing]
            else:
                self._known[last] = self._find_parts(last) if last.shape else None
        return self._known[node] or ([Part(node, size)] if size else [])

    def slice_or_pad(self, eqn: JaxprEqn, args: Sequence[Node]) -> list[Part] | None:
        """The parts of a `slice` or a `pad`, if each element of its operand is a known scalar."""
        operand, *_, result = avals(eqn.invars, eqn.outvars)
        params, rank, size = eqn.params, self._rank, math.prod(operand.shape[self._rank :])
        parts = self.parts(args[0], size)
        if len(parts) != size or not parts or operand.shape[:rank] != result.shape[:rank]:
            return None
        indices = np.arange(size).reshape((1,) * rank + operand.shape[rank:])
        if eqn.primitive.name == "slice":
            strides = params["strides"] or [1] * operand.ndim
            slices = map(slice, params["start_indices"], params["limit_indices"], strides)
            return [parts[index] for index in indices[*slices].flat]
        if any(min(low, high) < 0 or gap for low, high, gap in params["padding_config"]):
            return None
        padded = np.pad(indices, [x[:2] for x in params["padding_config"]], constant_values=-1)
        return [Part(args[1], 1) if index < 0 else parts[index] for index in padded.flat]

    def _find_parts(self, node: Node) -> list[Part] | None:
        if not (operands := self._operands(node)):
            return None
        if node.op != "result":
            return self._distribute(node)
        if not keeps_order(node.eqn, self._rank):
            return self.slice_or_pad(node.eqn, operands)
        sizes = (math.prod(aval.shape[self._rank :]) for aval in avals(node.eqn.invars))
        return [part for pair in zip(operands, sizes, strict=True) for part in self.parts(*pair)]

    def _distribute(self, node: Node) -> list[Part] | None:
        """Applies an elementwise operation part by part, if its arrays all have matching parts."""
        if not all(self._known[arg] for arg in node.args if arg.shape):
            return None
        columns = {arg: self._known[arg] or [] for arg in node.args if arg.shape}
        if len({tuple(part.size for part in parts) for parts in columns.values()}) > 1:
            return None
        results = []
        for index, (_, size) in enumerate(next(iter(columns.values()))):
            args = [columns[arg][index].node if arg.shape else arg for arg in node.args]
            differs_within = any(not x.shape and len(x.batch) > self._rank for x in args)
            if differs_within or len({arg.shape for arg in args} - {()}) > 1:
                return None
            results.append(Part(self._graph.apply(node.op, *args, dtype=node.dtype), size))
        return results

    def _operands(self, node: Node) -> tuple[Node, ...]:
        """The nodes that this one's parts would come from."""
        if node.op == "result":
            is_cut = node.eqn.primitive.name in ("slice", "pad")
            return node.args[0].args if is_cut or keeps_order(node.eqn, self._rank) else ()
        distributes = node.is_elementwise and node.op not in (*POSITIONAL, "split")
        return node.args if distributes and node.shape else ()
