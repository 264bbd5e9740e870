"""A program as a dataflow graph, with constants folded and equal expressions merged into one node.

A value with one element, or with all elements equal, is a scalar here, whatever its shape was. So
is one that differs only along a `batch` of leading axes: see batches.py.
"""

import collections
import dataclasses
import itertools
import math
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn
from jax.typing import ArrayLike, DTypeLike

from jax_mta._base.dtypes import widens
from jax_mta._base.sharding import Axes, Shape
from jax_mta._base.slots import Access
from jax_mta._fuse import batches
from jax_mta._fuse.views import View
from jax_mta._ir.operations import FOLDS, POSITIONAL, ROW_TOTALS

Spec = tuple[str | tuple[str, ...] | None, ...]  # The entries of a PartitionSpec.

# The operations that NumPy computes exactly as XLA does, so that constants can be folded.
_EXACT_ON_FLOATS = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative}
_EXACT_ON_INTEGERS = {
    "eq": np.equal,
    "ne": np.not_equal,
    "gt": np.greater,
    "not": np.invert,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "max": np.maximum,
    "min": np.minimum,
}
_NOT_ELEMENTWISE = {"input", "constant", "reduce", "broadcast", "total", "opaque", "result"}
_PLACED = {*POSITIONAL, *ROW_TOTALS, "split"}  # They depend on where an element lies.
_RIGHT_IDENTITY = {"add": 0, "sub": 0, "mul": 1, "div": 1}


@dataclasses.dataclass(eq=False, slots=True, repr=False)
class Node:
    """One value. `op` names an elementwise operation, or is one of these, which have a `detail`:

    input     an operand of the program; `detail` is its index
    constant  `detail` is the NumPy scalar
    reduce    a reduction over all axes after `batch`, or with a `view` over its rows or its
              columns; `detail` is "add" or "max"
    broadcast an array in the shape of the `view`, of whose axes it has those of `access`
    total     a reduction of many scalars; `detail` is a key of `FOLDS`
    opaque    an equation that stays with XLA, and has no value itself; `detail` is the equation
    result    an output of an opaque node; `detail` is its index
    """

    op: str
    args: tuple["Node", ...]
    dtype: np.dtype
    detail: Any = None
    shape: Shape = ()
    # The leading axes along which a scalar differs. An array has those of the scalars that it is
    # computed from directly, or those that its elements are numbered within.
    batch: Shape = ()
    spec: Spec = ()  # Its sharding on an Explicit mesh, for `shape` or else for `batch`.
    varying: Axes = frozenset()  # Inside shard_map, the axes over which it varies.
    view: View | None = None  # For work along axes, that of the larger array.
    access: int = Access.FULL
    has_row_total: bool = False  # Whether elementwise work leads from one to it.
    # The first stage in which a kernel can have it. A stage ends at each reduction, and at each
    # opaque node that reads an array.
    level: int = 0
    depth: int = 0  # The longest path to it within its level.
    number: int = 0  # Its place in topological order.

    @property
    def is_source(self) -> bool:
        """Whether a kernel has to load it, as it does not follow from arrays of its own shape."""
        return self.op in ("input", "result") or self.access != Access.FULL

    @property
    def is_elementwise(self) -> bool:
        return self.op not in _NOT_ELEMENTWISE

    @property
    def is_pointwise(self) -> bool:
        """Whether it is the same operation in any shape."""
        return self.is_elementwise and self.op not in _PLACED

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def eqn(self) -> JaxprEqn:
        """The equation of an opaque node, or the one that a result comes from."""
        return self.args[0].detail if self.op == "result" else self.detail

    def equals(self, number: float) -> bool:
        return self.op == "constant" and bool(self.detail == number)


class Graph:
    """Makes nodes. For an expression that it has seen before, it returns the same node."""

    def __init__(self, batch_shapes: Collection[Shape] = ()) -> None:
        self._known: dict[Hashable, Node] = {}
        self.batch_shapes = batch_shapes
        self.size = 0

    def batch_of(self, aval: ShapedArray) -> Shape | None:
        """The batch of a scalar of this type. None if the type is an array's."""
        batch = batches.without_trailing_ones(aval.shape)
        return batch if not batch or batch in self.batch_shapes else None

    def _add(self, node: Node, *, ends_stage: bool = False) -> Node:
        node.number, self.size = self.size, self.size + 1
        for arg in node.args:
            if (arg.level, arg.depth + 1) > (node.level, node.depth):
                node.level, node.depth = arg.level, arg.depth + 1
            if arg.varying and node.op != "result":
                node.varying |= arg.varying
        if ends_stage:
            node.level, node.depth = node.level + 1, 0
        return node

    def source(self, aval: ShapedArray, number: int, of: Node | None = None) -> Node:
        """An input of the program, or a result of the opaque node `of`."""
        node = Node("result" if of else "input", (of,) if of else (), aval.dtype, number)
        node.varying = aval.manual_axis_type.varying
        batch = self.batch_of(aval)
        node.shape, node.batch = (aval.shape, ()) if batch is None else ((), batch)
        if axes := node.shape or node.batch:
            node.spec = tuple(aval.sharding.spec.partitions)[: len(axes)]
        return self._add(node)

    def opaque(self, equation: JaxprEqn, args: Sequence[Node]) -> Node:
        node = Node("opaque", tuple(args), np.dtype(np.void), equation)
        return self._add(node, ends_stage=any(arg.shape for arg in args))

    def constant(self, value: ArrayLike, dtype: DTypeLike) -> Node:
        with np.errstate(all="ignore"):
            scalar = np.asarray(value).astype(dtype)[()]
        if (key := ("constant", scalar.dtype, scalar.tobytes())) not in self._known:
            self._known[key] = self._add(Node("constant", (), scalar.dtype, scalar))
        return self._known[key]

    def apply(self, op: str, *args: Node, dtype: DTypeLike | None = None) -> Node:
        """An elementwise operation. By default the result has the dtype of the last argument."""
        key = op, args, args[-1].dtype if dtype is None else np.dtype(dtype)
        if key not in self._known:
            self._known[key] = self._simplify(*key) or self._add_elementwise(*key)
        return self._known[key]

    def positional(self, op: str, arg: Node, dtype: np.dtype, batch: Shape) -> Node:
        """An operation that depends on where an element lies in its member of the `batch`."""
        if (key := (op, arg, batch)) not in self._known:
            self._known[key] = self._add_elementwise(op, (arg,), dtype)
            self._known[key].batch = batch
        return self._known[key]

    def along(
        self, fold: str, arg: Node, view: View, access: int, shape: Shape, spec: Spec
    ) -> Node:
        """Reduces each row or each column, into an array of this shape."""
        if (key := ("reduce", fold, arg, access, shape)) not in self._known:
            node = Node(
                "reduce", (arg,), arg.dtype, fold, shape, spec=spec, view=view, access=access
            )
            self._known[key] = self._add(node, ends_stage=True)
        return self._known[key]

    def broadcast(self, arg: Node, view: View, access: int, spec: Spec) -> Node:
        """What is computed has to be stored first, by a kernel of an earlier stage."""
        if (key := ("broadcast", arg, view, access)) not in self._known:
            node = Node(
                "broadcast",
                (arg,),
                arg.dtype,
                None,
                view.shape,
                spec=spec,
                view=view,
                access=access,
            )
            self._known[key] = self._add(node, ends_stage=arg.is_elementwise)
        return self._known[key]

    def row_total(self, fold: str, arg: Node, view: View) -> Node:
        if (key := (f"row_{fold}", arg)) not in self._known:
            node = self._known[key] = self._add_elementwise(key[0], (arg,), arg.dtype)
            node.view, node.has_row_total = view, True
        return self._known[key]

    def split(self, arg: Node, spec: Spec) -> Node | None:
        """Shards an array further. Returns None if that would move data between devices."""
        if any(had not in (None, new) for had, new in zip(arg.spec, spec, strict=True)):
            return None
        if spec != arg.spec and ("split", arg, spec) not in self._known:
            node = Node("split", (arg,), arg.dtype, shape=arg.shape, spec=spec)
            node.has_row_total = arg.has_row_total
            self._known["split", arg, spec] = self._add(node)
        return self._known.get(("split", arg, spec), arg)

    def _add_elementwise(self, op: str, args: tuple[Node, ...], dtype: np.dtype) -> Node:
        node = Node(op, args, dtype)
        for arg in args:
            if arg.shape:
                node.shape = arg.shape
                node.has_row_total |= arg.has_row_total
            elif len(arg.batch) > len(node.batch):
                node.batch = arg.batch
            if arg.spec and arg.spec != node.spec:
                node.spec = tuple(a or b for a, b in itertools.zip_longest(node.spec, arg.spec))
        return self._add(node)

    def _simplify(self, op: str, args: tuple[Node, ...], dtype: np.dtype) -> Node | None:
        first, last = args[0], args[-1]
        if op in ("convert", "bitcast") and first.dtype == dtype:
            return first
        if op == "select" and (first.op == "constant" or args[1] is last):
            return last if first.equals(0) else args[1]
        if op == "convert" and first.op == "convert" and widens(dtype, first.dtype):
            return first.args[0] if first.args[0].dtype == dtype else None
        # The next two rules keep a predicate one node, however often it is negated or cast.
        if op == "select" and first.op == "not":
            return self.apply(op, first.args[0], last, args[1])
        is_cast_flag = first.op == "convert" and first.args[0].dtype == bool
        if op in ("gt", "ne") and is_cast_flag and last.equals(0):
            return first.args[0]
        if all(arg.op == "constant" for arg in args) and (f := _in_numpy(op, first.dtype, dtype)):
            with np.errstate(all="ignore"):
                return self.constant(f(*(arg.detail for arg in args)), dtype)
        if op in _RIGHT_IDENTITY and last.equals(_RIGHT_IDENTITY[op]):
            return first
        if op in ("add", "mul") and first.equals(_RIGHT_IDENTITY[op]):
            return last
        return None

    def reduce(self, fold: str, arg: Node, size: int, batch: Shape = ()) -> Node:
        """Reduces the `size` elements in each member of the batch. `fold` is "add" or "max"."""
        if not arg.shape and len(arg.batch) <= len(batch):
            return arg if fold == "max" else self.apply("mul", self.constant(size, arg.dtype), arg)
        if (key := ("reduce", fold, arg, batch)) not in self._known:
            node = Node("reduce", (arg,), arg.dtype, fold, batch=batch, spec=arg.spec[: len(batch)])
            hoisted = self._hoist_select(fold, arg, size, batch) if arg.shape else None
            self._known[key] = hoisted or self._add(node, ends_stage=bool(arg.shape))
        if arg.shape:
            return self._known[key]
        return self.reduce(
            fold, self._known[key], size // math.prod(arg.batch[len(batch) :]), batch
        )

    def _hoist_select(self, fold: str, arg: Node, size: int, batch: Shape) -> Node | None:
        """Moves a select on a scalar out of a reduction, if neither case then needs a new pass.

        Code that wants a finite derivative reduces an array, and then a guarded form of it again.
        """
        path, inner = [], arg
        while inner.op != "select":
            arrays = {each for each in inner.args if each.shape}
            if not inner.is_pointwise or len(arrays) != 1:
                return None
            path.append(inner)
            inner = arrays.pop()
        condition, *cases = inner.args
        if condition.shape or len(condition.batch) > len(batch):
            return None
        for node in reversed(path):
            cases = [
                self.apply(node.op, *(case if a.shape else a for a in node.args), dtype=node.dtype)
                for case in cases
            ]
        if any(case.shape and ("reduce", fold, case, batch) not in self._known for case in cases):
            return None
        return self.apply("select", condition, *(self.reduce(fold, x, size, batch) for x in cases))


def _in_numpy(op: str, operand: np.dtype, result: np.dtype) -> Callable[..., ArrayLike] | None:
    """NumPy's function for an operation, if it surely gives XLA's result for these dtypes."""
    is_float = jnp.issubdtype(result, jnp.floating)
    if op == "convert":
        return np.asarray if operand.kind == "b" or (is_float and operand.kind != "c") else None
    if is_float:
        return _EXACT_ON_FLOATS.get(op)
    return _EXACT_ON_INTEGERS.get(op) if operand.kind in "biu" else None


def ancestors(roots: Iterable[Node], first: int = 0) -> list[Node]:
    """The roots and all that they depend on, in topological order, from node number `first` on."""
    seen, pending = set(), list(roots)
    while pending:
        if (node := pending.pop()) not in seen and node.number >= first:
            seen.add(node)
            pending += node.args
    return sorted(seen, key=lambda node: node.number)


def use_counts(nodes: Iterable[Node], outputs: Iterable[Node]) -> collections.Counter[Node]:
    return collections.Counter([*outputs, *(arg for node in nodes for arg in node.args)])


def postpone(nodes: Sequence[Node], stages: Mapping[Node, int]) -> None:
    """Moves each reduction in `stages` to its stage, and delays the `nodes` that depend on it."""
    moved = {node for node, stage in stages.items() if stage >= node.level}
    for node in nodes:
        if node in stages and node in moved:
            node.level = stages[node] + 1
        elif not moved.isdisjoint(node.args):
            moved.add(node)
            node.level, node.depth = max((arg.level, arg.depth + 1) for arg in node.args)


def merge_totals(outputs: Sequence[Node]) -> None:
    """Turns each chain like `a + b + c + ...` over the leaves' reductions into one "total" node."""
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
