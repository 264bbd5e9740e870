"""Reads JAX's reductions and inner products as the two that kernels have: sums and maxima."""

import functools
import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from jax_mta._base.dtypes import math_dtype
from jax_mta._base.sharding import Shape
from jax_mta._fuse.graph import Graph, Node
from jax_mta._fuse.reading.concatenation import Concatenations
from jax_mta._fuse.views import summed_axes
from jax_mta._ir.jaxprs import avals
from jax_mta._ir.operations import BOOL

_EXACT_COUNT = 1 << 24  # The most that an f32 can count.

# From an array, the number of elements to reduce in each member, and the batch.
_Reduce = Callable[[Node, int, Shape], Node]


class Reductions:
    def __init__(self, graph: Graph, concatenations: Callable[[int], Concatenations]) -> None:
        self._graph, self._concatenations = graph, concatenations

    def read(self, eqn: JaxprEqn, args: Sequence[Node], batch: Shape) -> Node | None:
        """`batch` is the result's. None unless the equation reduces all axes after it."""
        shape, rank = avals(eqn.invars)[0].shape, len(batch)
        size, name, arg = math.prod(shape[rank:]), eqn.primitive.name, args[0]
        if size == 0 or shape[:rank] != batch:
            return None
        if name == "dot_general":
            return self._inner_product(eqn, args, size, batch)
        if any(axis < rank for axis in eqn.params["axes"]):
            return None
        if arg.dtype == BOOL and name in ("reduce_or", "reduce_and"):
            fold = name.removeprefix("reduce_")
            return self._by_parts(fold, functools.partial(self._any_or_all, fold), arg, size, batch)
        if name == "reduce_sum" and arg.dtype.kind in "iu":
            return self._by_parts("add", self._integer_sum, arg, size, batch)
        if not jnp.issubdtype(arg.dtype, jnp.floating):
            return None
        if name == "reduce_sum":
            return self._sum(arg, size, batch)
        apply, largest = self._graph.apply, functools.partial(self._graph.reduce, "max")
        if name == "reduce_min":
            return apply("neg", self._by_parts("max", largest, apply("neg", arg), size, batch))
        return self._by_parts("max", largest, arg, size, batch) if name == "reduce_max" else None

    def _by_parts(self, op: str, reduce: _Reduce, arg: Node, size: int, batch: Shape) -> Node:
        """Reduces each part of a concatenation by itself, and combines the results with `op`."""
        parts = self._concatenations(len(batch)).parts(arg, size)
        results = (reduce(node, own_size, batch) for node, own_size in parts)
        return functools.reduce(functools.partial(self._graph.apply, op), results)

    def _sum(self, arg: Node, size: int, batch: Shape) -> Node:
        """The sums of a concatenation's parts are not rounded to a half type before the end."""
        apply, add_up = self._graph.apply, functools.partial(self._graph.reduce, "add")
        has_parts = len(self._concatenations(len(batch)).parts(arg, size)) > 1
        wide = apply("convert", arg, dtype=math_dtype([arg.dtype])) if has_parts else arg
        return apply("convert", self._by_parts("add", add_up, wide, size, batch), dtype=arg.dtype)

    def _count(self, flags: Node, size: int, batch: Shape) -> Node:
        """Counts the true flags in a float, as kernels add up only floats."""
        ones = self._graph.apply("convert", flags, dtype=np.float32)
        return self._graph.reduce("add", ones, size, batch)

    def _any_or_all(self, fold: str, flags: Node, size: int, batch: Shape) -> Node:
        if not flags.shape and len(flags.batch) <= len(batch):
            return flags
        apply, zero = self._graph.apply, self._graph.constant(0, np.float32)
        if fold == "or":
            return apply("ne", self._count(flags, size, batch), zero, dtype=BOOL)
        return apply("eq", self._count(apply("not", flags), size, batch), zero, dtype=BOOL)

    def _integer_sum(self, arg: Node, size: int, batch: Shape) -> Node:
        counts = arg.op == "convert" and arg.args[0].dtype == BOOL and arg.dtype.itemsize >= 4
        if counts and size <= _EXACT_COUNT:
            count = self._count(arg.args[0], size, batch)
            return self._graph.apply("convert", count, dtype=arg.dtype)
        return self._graph.reduce("add", arg, size, batch)

    def _inner_product(
        self, eqn: JaxprEqn, args: Sequence[Node], size: int, batch: Shape
    ) -> Node | None:
        """Reads a product that contracts all axes. That includes jnp.vdot, which flattens."""
        left, _, result = avals(eqn.invars, eqn.outvars)
        if (axes := summed_axes(eqn)) is None or sorted(axes) != [*range(result.ndim, left.ndim)]:
            return None
        if not jnp.issubdtype(result.dtype, jnp.floating):
            return None
        apply, wide = self._graph.apply, math_dtype([result.dtype])
        product = apply("mul", *(apply("convert", factor, dtype=wide) for factor in args))
        return apply("convert", self._sum(product, size, batch), dtype=result.dtype)
