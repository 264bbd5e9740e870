"""Traces elementwise math into the graph that `fuse` uses, and writes that graph as C++."""

import re
from collections.abc import Callable, Mapping, Sequence

import jax
import numpy as np
from jax.core import ShapedArray

from jax_mta._fuse.graph import Node, ancestors, use_counts
from jax_mta._fuse.reading.reader import Reader
from jax_mta._ir.expressions import expression
from jax_mta._ir.operations import BOOL, OPERATIONS

# Tracing in f64 keeps all digits of a constant. In C++ it becomes the template's type T.
_TYPES = {np.dtype(np.float64): "T", BOOL: "bool"}
_CALL = re.compile(r"[\w:]+\([\w, ]+\)")  # It needs no parentheses, and nor do its arguments.


class Tracer:
    """The inputs are named by their C++. Traces share one graph, so equal values are one node."""

    def __init__(self, scalars: Sequence[str], arrays: Sequence[str], tests: Sequence[str]) -> None:
        # An array has two elements, so that a reduction shows as one, and is refused.
        self._avals = [ShapedArray((), np.float64)] * len(scalars)
        self._avals += [ShapedArray((2,), np.float64)] * len(arrays)
        self._reader = Reader([*self._avals, *[ShapedArray((), BOOL)] * len(tests)])
        self.inputs = dict(zip([*scalars, *arrays, *tests], self._reader.inputs, strict=True))

    def _read(self, function: Callable, avals: Sequence[ShapedArray], reader: Reader) -> list[Node]:
        with jax.enable_x64(True):
            return reader.read(jax.make_jaxpr(function)(*avals), reader.inputs[: len(avals)])

    def check_generic(self, function: Callable[..., Sequence[jax.Array]]) -> None:
        """One functor serves all leaves, so a trace of another dtype and shape must be the same."""
        others = [ShapedArray((3, 5) if aval.shape else (), np.float32) for aval in self._avals]
        forms = []
        for avals in self._avals, others:
            nodes = ancestors(self._read(function, avals, Reader(avals)))
            with np.errstate(over="ignore"):
                forms.append([str(np.float32(n.detail or 0)) + n.op for n in nodes])
        if forms[0] != forms[1]:
            raise ValueError("it depends on the shape or the dtype of its arrays")

    def trace(self, function: Callable[..., Sequence[jax.Array]]) -> list[Node]:
        """`function` takes the scalars, then the arrays."""
        outputs = self._read(function, self._avals, self._reader)
        for node in ancestors(outputs):
            name = node.detail.primitive.name if node.op == "opaque" else node.op
            if node.op not in (*OPERATIONS, "input", "constant", "convert"):
                raise ValueError(
                    f"it uses {name}, which is not an elementwise operation of kernels"
                )
            if node.dtype not in _TYPES:
                raise ValueError(f"it computes in {node.dtype}, not in the dtype that it is given")
        return outputs

    def merged(self, cases: Mapping[int, Node], tests: Mapping[int, str]) -> Node:
        """One value from its form under each value of the flags. `tests` has the C++ of each bit.

        What the forms have in common is computed once, and a select stands only where they differ.
        """
        first, *others = cases.values()
        apply = self._reader.graph.apply
        if all(node is first for node in others):
            return first
        if first.args and all(_head(node) == _head(first) for node in others):
            columns = [{f: n.args[i] for f, n in cases.items()} for i in range(len(first.args))]
            return apply(first.op, *(self.merged(c, tests) for c in columns), dtype=first.dtype)
        for bit, test in tests.items():
            on, off = ({f: n for f, n in cases.items() if f & bit == side} for side in (bit, 0))
            if off and any(_head(node) != _head(off[flags ^ bit]) for flags, node in on.items()):
                return apply(
                    "select", self.inputs[test], *(self.merged(c, tests) for c in (on, off))
                )
        raise ValueError("it tests a bit of `flags` that its `flags=` does not name")

    def statements(self, outputs: Sequence[Node]) -> tuple[list[str], list[str]]:
        """The declarations of shared values, and then an expression for each output."""
        nodes = ancestors(outputs)
        # Both sides of a select are computed before it, which leaves a loop free of branches.
        declared = {arg for node in nodes if node.op == "select" for arg in node.args[1:]}
        declared |= {node for node, uses in use_counts(nodes, outputs).items() if uses > 1}
        names = {node: name for name, node in self.inputs.items()}
        lines: list[str] = []

        def code(node: Node, *, in_operator: bool = False) -> str:
            if node in names or node.op == "constant":
                return names.get(node) or _literal(node)
            types = node.op, node.dtype, node.args[-1].dtype
            is_operator = not _CALL.fullmatch(expression(*types, "abc", generic=True))
            args = [code(arg, in_operator=is_operator) for arg in node.args]
            text = expression(*types, args, generic=True)
            if node not in declared and node.op != "convert":
                return f"({text})" if in_operator and is_operator else text
            names[node] = f"v{len(lines)}"
            lines.append(f"const {_TYPES[node.dtype]} {names[node]} = {text};")
            return names[node]

        return lines, list(map(code, outputs))


def _head(node: Node) -> object:
    """What two nodes must share for one operation to serve both."""
    return (node.op, node.dtype, node.args[-1].dtype) if node.args else node


def _literal(node: Node) -> str:
    digits = repr(float(node.detail)).replace("inf", "infinity()").replace("nan", "0 * infinity()")
    return f"{_TYPES[node.dtype]}({digits})"
