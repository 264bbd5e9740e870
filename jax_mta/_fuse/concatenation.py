"""Sees through `ravel`, `concatenate` and `stack` to the arrays and scalars that they join.

The norm of all leaves in one flat vector is then a sum over the leaves, and that vector is never
made. A vector with a scalar for each leaf becomes those scalars again.
"""

from typing import Any, NamedTuple

import numpy as np

from jax_mta._fuse.graph import Graph, Node
from jax_mta._ir.operations import POSITIONAL

# Those that keep the row-major order of the elements, given the conditions in `keeps_order`.
_JOINS = {"reshape", "squeeze", "broadcast_in_dim", "concatenate", "stack"}


class Part(NamedTuple):
    node: Node
    size: int  # A node without a shape may stand for many equal elements.


def keeps_order(eqn: Any) -> bool:
    """Whether the result's elements are those of the operands, one after another."""
    name, params = eqn.primitive.name, eqn.params
    if name not in _JOINS or (name == "reshape" and params["dimensions"]):
        return False
    is_on_first_axis = not params.get("dimension") and not params.get("axis")
    return is_on_first_axis and sum(x.aval.size for x in eqn.invars) == eqn.outvars[0].aval.size


class Concatenations:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._known: dict[Node, list[Part] | None] = {}

    def parts(self, node: Node, size: int) -> list[Part]:
        """The value's elements in row-major order. An array that joins nothing is one part."""
        pending = [node]
        while pending:  # Without recursion, as a chain of operations can be long.
            last = pending[-1]
            if missing := [x for x in _operands(last) if x.shape and x not in self._known]:
                pending += missing
            elif pending.pop() not in self._known:
                self._known[last] = self._split(last) if last.shape else None
        parts = self._known[node] or [Part(node, size)]
        return [part for part in parts if part.size]

    def picked(self, eqn: Any, args: tuple[Node, ...]) -> list[Part] | None:
        """The result of a `slice` or a `pad` of an array of known scalars."""
        operand, params = eqn.invars[0].aval, eqn.params
        parts = self.parts(args[0], operand.size)
        if len(parts) != operand.size or not parts:
            return None
        numbers = np.arange(operand.size).reshape(operand.shape)
        if eqn.primitive.name == "slice":
            strides = params["strides"] or [1] * operand.ndim
            numbers = numbers[
                *map(slice, params["start_indices"], params["limit_indices"], strides)
            ]
        elif all(min(low, high) >= 0 and not gap for low, high, gap in params["padding_config"]):
            widths = [each[:2] for each in params["padding_config"]]
            numbers = np.pad(numbers, widths, constant_values=len(parts))
            parts = [*parts, Part(args[1], 1)]
        else:
            return None
        return [parts[number] for number in numbers.flat]

    def _split(self, node: Node) -> list[Part] | None:
        if not (operands := _operands(node)):
            return None
        if node.op != "result":
            return self._part_by_part(node)
        eqn = node.args[0].detail
        if not keeps_order(eqn):
            return self.picked(eqn, operands)
        pairs = zip(operands, eqn.invars, strict=True)
        return [part for arg, atom in pairs for part in self.parts(arg, atom.aval.size)]

    def _part_by_part(self, node: Node) -> list[Part] | None:
        """An elementwise operation on arrays that are joined alike."""
        arrays = {arg: self._known[arg] for arg in node.args if arg.shape}
        if not all(arrays.values()):
            return None
        columns = {arg: self.parts(arg, arg.size) for arg in arrays}
        if len({tuple(part.size for part in parts) for parts in columns.values()}) > 1:
            return None
        results = []
        for index, (_, size) in enumerate(next(iter(columns.values()))):
            args = [columns[arg][index].node if arg.shape else arg for arg in node.args]
            if len({arg.shape for arg in args} - {()}) > 1:
                return None
            results.append(Part(self._graph.apply(node.op, *args, dtype=node.dtype), size))
        return results


def _operands(node: Node) -> tuple[Node, ...]:
    """Those that the node's parts would come from."""
    if node.op == "result":
        eqn = node.args[0].detail
        moves = keeps_order(eqn) or eqn.primitive.name in ("slice", "pad")
        return node.args[0].args if moves else ()
    is_plain = node.is_elementwise and node.op not in (*POSITIONAL, "split")
    return node.args if is_plain and node.shape else ()
