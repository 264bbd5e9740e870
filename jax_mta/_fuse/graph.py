"""A program as a graph of values, in which equal expressions are one node.

A value with one element, or with all elements alike, is a scalar here, whatever its shape was.
"""

import collections
import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray

from jax_mta._ir.operations import FOLDS

# Arithmetic that NumPy does exactly as XLA would.
_FOLDED: dict[str, Any] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "neg": np.negative,
}
_FOLDED_LOGIC: dict[str, Any] = {
    "eq": np.equal,
    "ne": np.not_equal,
    "gt": np.greater,
    "not": np.invert,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "max": np.maximum,
    "min": np.minimum,
}
_RIGHT_IDENTITY = {"add": 0, "sub": 0, "mul": 1, "div": 1}


@dataclasses.dataclass(eq=False, slots=True, repr=False)
class Node:
    """`op` is an elementwise operation, or else one of these, with its `detail`:

    input     the program's operand of that number
    constant  that NumPy scalar
    reduce    that fold of one array
    total     that fold of many scalars
    opaque    that equation, which stays with XLA. It has no value of its own.
    result    that output of an opaque node
    """

    op: str
    args: tuple["Node", ...]
    dtype: Any
    detail: Any = None
    shape: tuple[int, ...] = ()
    spec: tuple[Any, ...] = ()  # How it is split on an Explicit mesh.
    varying: frozenset[Any] = frozenset()
    # How many reductions and opaque nodes come one after another before it. It is the first stage
    # in which a kernel can have the value.
    level: int = 0
    depth: int = 0  # The longest path to it within its level.
    number: int = 0  # Its arguments have lower ones.

    @property
    def is_source(self) -> bool:
        return self.op in ("input", "result")

    @property
    def is_elementwise(self) -> bool:
        return self.op not in ("input", "constant", "reduce", "total", "opaque", "result")

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def equals(self, number: float) -> bool:
        return self.op == "constant" and bool(self.detail == number)


class Graph:
    def __init__(self) -> None:
        self._known: dict[Any, Node] = {}
        self.size = 0

    def _add(self, node: Node, after_barrier: bool = False) -> Node:
        node.number, self.size = self.size, self.size + 1
        for arg in node.args:
            if (arg.level, arg.depth + 1) > (node.level, node.depth):
                node.level, node.depth = arg.level, arg.depth + 1
            if arg.varying and not node.is_source:
                node.varying |= arg.varying
        if after_barrier:
            node.level, node.depth = node.level + 1, 0
        return node

    def source(self, aval: ShapedArray, number: int, of: Node | None = None) -> Node:
        """An input of the program, or a result of the opaque node `of`."""
        node = Node("result" if of else "input", (of,) if of else (), aval.dtype, number)
        node.varying = aval.manual_axis_type.varying
        if aval.size != 1:
            node.shape, node.spec = aval.shape, tuple(aval.sharding.spec.partitions)
        return self._add(node)

    def opaque(self, equation: Any, args: Sequence[Node]) -> Node:
        node = Node("opaque", tuple(args), None, equation)
        return self._add(node, after_barrier=any(arg.shape for arg in args))

    def constant(self, value: Any, dtype: Any) -> Node:
        with np.errstate(all="ignore"):
            value = np.asarray(value).astype(dtype)[()]
        key = "constant", value.dtype, value.tobytes()
        if key not in self._known:
            self._known[key] = self._add(Node("constant", (), value.dtype, value))
        return self._known[key]

    def apply(self, op: str, *args: Node, dtype: Any = None) -> Node:
        """By default the result has the dtype of the last argument."""
        dtype = args[-1].dtype if dtype is None else np.dtype(dtype)
        key = op, args, dtype
        if key not in self._known:
            self._known[key] = self._simplified(*key) or self._new(*key)
        return self._known[key]

    def split(self, arg: Node, spec: tuple[Any, ...]) -> Node | None:
        """The array, split further. None if a device would need more than it has."""
        if any(had not in (None, new) for had, new in zip(arg.spec, spec, strict=True)):
            return None
        key = "split", arg, spec
        if spec != arg.spec and key not in self._known:
            self._known[key] = self._add(Node("split", (arg,), arg.dtype, None, arg.shape, spec))
        return self._known.get(key, arg)

    def _new(self, op: str, args: tuple[Node, ...], dtype: np.dtype) -> Node:
        node = Node(op, args, dtype)
        for arg in args:
            if arg.shape and not node.shape:
                node.shape, node.spec = arg.shape, arg.spec
            elif arg.shape and arg.spec != node.spec:
                node.spec = tuple(a or b for a, b in zip(node.spec, arg.spec, strict=True))
        return self._add(node)

    def _simplified(self, op: str, args: tuple[Node, ...], dtype: np.dtype) -> Node | None:
        first, last = args[0], args[-1]
        if op in ("convert", "bitcast") and first.dtype == dtype:
            return first
        if op == "select" and (first.op == "constant" or args[1] is last):
            return last if first.equals(0) else args[1]
        # These two give a condition one node, however often it is negated or cast to a number.
        if op == "select" and first.op == "not":
            return self.apply(op, first.args[0], last, args[1])
        is_cast_flag = first.op == "convert" and first.args[0].dtype == bool
        if op in ("gt", "ne") and is_cast_flag and last.equals(0):
            return first.args[0]
        if all(arg.op == "constant" for arg in args) and (fold := _folding(op, first.dtype, dtype)):
            with np.errstate(all="ignore"):
                return self.constant(fold(*(arg.detail for arg in args)), dtype)
        if op in _RIGHT_IDENTITY and last.equals(_RIGHT_IDENTITY[op]):
            return first
        if op in ("add", "mul") and first.equals(_RIGHT_IDENTITY[op]):
            return last
        return None

    def reduce(self, fold: str, arg: Node, size: int) -> Node:
        """`fold` is add or max, over all `size` elements."""
        if not arg.shape:
            return arg if fold == "max" else self.apply("mul", self.constant(size, arg.dtype), arg)
        key = "reduce", fold, arg
        if key not in self._known:
            self._known[key] = self._reduce_by_cases(fold, arg, size) or self._add(
                Node("reduce", (arg,), arg.dtype, fold), after_barrier=True
            )
        return self._known[key]

    def _reduce_by_cases(self, fold: str, arg: Node, size: int) -> Node | None:
        """Takes a scalar's choice out of a reduction, if neither case then needs a new pass.

        Code that wants a finite derivative reduces an array, and then a guarded form of it again.
        """
        path, inner = [], arg
        while inner.op != "select":
            arrays = {each for each in inner.args if each.shape}
            if not inner.is_elementwise or len(arrays) != 1:
                return None
            path.append(inner)
            inner = arrays.pop()
        condition, *cases = inner.args
        if condition.shape:
            return None
        for node in reversed(path):
            cases = [
                self.apply(node.op, *(case if a.shape else a for a in node.args), dtype=node.dtype)
                for case in cases
            ]
        if any(case.shape and ("reduce", fold, case) not in self._known for case in cases):
            return None
        return self.apply("select", condition, *(self.reduce(fold, case, size) for case in cases))


def _folding(op: str, operand: np.dtype, result: np.dtype) -> Any:
    """The function for an operation on constants, where NumPy's result is surely XLA's."""
    is_float = jnp.issubdtype(result, jnp.floating)
    if op == "convert":
        return np.asarray if operand.kind == "b" or (is_float and operand.kind != "c") else None
    if is_float:
        return _FOLDED.get(op)
    return _FOLDED_LOGIC.get(op) if operand.kind in "biu" else None


def ancestors(roots: Iterable[Node], first: int = 0) -> list[Node]:
    """The roots and all that they need, each after its arguments, from number `first` on."""
    seen, pending = set(), list(roots)
    while pending:
        if (node := pending.pop()) not in seen and node.number >= first:
            seen.add(node)
            pending += node.args
    return sorted(seen, key=lambda node: node.number)


def use_counts(nodes: Iterable[Node], outputs: Iterable[Node]) -> collections.Counter[Node]:
    return collections.Counter([*outputs, *(arg for node in nodes for arg in node.args)])


def postpone(nodes: Sequence[Node], stages: Mapping[Node, int]) -> None:
    """Moves reductions to these stages, and with them all of `nodes` that depend on them."""
    moved = {node for node, stage in stages.items() if stage >= node.level}
    for node in nodes:
        if node in stages and node in moved:
            node.level = stages[node] + 1
        elif not moved.isdisjoint(node.args):
            moved.add(node)
            node.level, node.depth = max((arg.level, arg.depth + 1) for arg in node.args)


def merge_totals(outputs: Sequence[Node]) -> None:
    """Makes one node of each chain of additions, or other folds, over the leaves' reductions."""
    nodes = ancestors(outputs)
    uses, absorbed = use_counts(nodes, outputs), set()
    for node in reversed(nodes):
        if node.op not in FOLDS or node.shape or not node.level or node in absorbed:
            continue
        if node.op in ("and", "or") and node.dtype != bool:
            continue
        terms, pending = [], list(reversed(node.args))
        while pending:
            term = pending.pop()
            if term.op == node.op and uses[term] == 1:
                absorbed.add(term)
                pending += reversed(term.args)
            else:
                terms.append(term)
        if sum(term.op == "reduce" for term in terms) > 1 or len(terms) > 4:
            node.op, node.detail, node.args = "total", node.op, tuple(terms)
