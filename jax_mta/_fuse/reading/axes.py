"""Reads sums along some of an array's axes, and broadcasts along them."""

import math
from collections.abc import Callable, Collection, Sequence

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn

from jax_mta._base.dtypes import math_dtype
from jax_mta._base.sharding import Shape
from jax_mta._base.slots import Access
from jax_mta._fuse.graph import Graph, Node, Spec
from jax_mta._fuse.views import Use, View, Views, lacking_axes, long_axes, summed_axes
from jax_mta._ir.jaxprs import avals
from jax_mta._ir.operations import BOOL, OPERATIONS
from jax_mta._launch.tiles import MAX_WHOLE_ROW

# Work on the sums is read anew in another shape only if it is this short, as paths may multiply.
_MAX_DEPTH = 12
_RESHAPES = "reshape", "squeeze", "broadcast_in_dim"


def _spec(aval: ShapedArray) -> Spec:
    return tuple(aval.sharding.spec.partitions)


def _without_ones(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def only_moves_ones(eqn: JaxprEqn) -> bool:
    """Whether it only adds or removes axes of one element."""
    if eqn.primitive.name not in _RESHAPES or (
        eqn.primitive.name == "reshape" and eqn.params["dimensions"]
    ):
        return False
    old, new = avals(eqn.invars, eqn.outvars)
    splits = (
        [x for x, size in zip(_spec(each), each.shape, strict=True) if size != 1]
        for each in (old, new)
    )
    return _without_ones(old.shape) == _without_ones(new.shape) and next(splits) == next(splits)


def _before_reshapes(node: Node) -> Node:
    while node.op == "result" and only_moves_ones(node.eqn) and node.args[0].args[0].shape:
        node = node.args[0].args[0]
    return node


def _is_cheap_to_repeat(node: Node) -> bool:
    calls_libm = getattr(OPERATIONS.get(node.op), "calls_libm", False)
    return node.is_pointwise and node.depth <= _MAX_DEPTH and not calls_libm


def _level_without_reshapes(node: Node) -> int:
    """A reshape starts a level, but is not needed if each element computes its row's value."""
    if node.shape and _is_cheap_to_repeat(node):
        return max(map(_level_without_reshapes, node.args))
    return _before_reshapes(node).level


class Axes:
    def __init__(
        self, graph: Graph, views: Views, opaque: Callable[[JaxprEqn, Sequence[Node]], list[Node]]
    ) -> None:
        self._graph, self._views, self._opaque = graph, views, opaque

    def reduction(self, eqn: JaxprEqn, args: Sequence[Node], result: ShapedArray) -> Node | None:
        axes, name, apply = summed_axes(eqn), eqn.primitive.name, self._graph.apply
        if not axes or not all(x.shape for x in args) or eqn.params.get("out_sharding"):
            return None
        wide = math_dtype([result.dtype])
        term = apply("convert", args[0], dtype=wide)
        is_float, is_negated = (
            jnp.issubdtype(result.dtype, jnp.floating),
            name[-3:] in ("min", "and"),
        )
        if name == "dot_general":
            term = apply("mul", term, apply("convert", args[1], dtype=wide))
        elif name == "reduce_prod" or not (is_float or name in ("reduce_or", "reduce_and")):
            return None
        if not (is_float or result.dtype == BOOL):
            return None
        fold = "add" if name in ("dot_general", "reduce_sum") else "max"
        total = self._sum(fold, apply("neg", term) if is_negated else term, axes, result)
        if total is None:
            return None
        return apply("convert", apply("neg", total) if is_negated else total, dtype=result.dtype)

    def _sum(
        self, fold: str, term: Node, axes: Collection[int], result: ShapedArray
    ) -> Node | None:
        if not (lacking := long_axes(term.shape, axes)) and term.size:
            return self._by_xla(term, result, lambda x: x.reshape(result.shape))
        view = self._views.of(term.shape, Use(lacking, is_a_sum=True)) if term.size else None
        if not view or (access := view.access(lacking, is_a_sum=True)) == Access.FULL:
            return None
        if view.lacks(access) == lacking:
            return self._graph.along(fold, term, view, access, result.shape, _spec(result))
        dropped = view.axes(access)
        spec = tuple(None if axis in dropped else x for axis, x in enumerate(term.spec))
        part = self._graph.along(fold, term, view, access, view.shape_of(access), spec)
        return self._sum(fold, part, lacking, result)

    def reshaped(self, node: Node, like: ShapedArray) -> Node | None:
        """Takes sums anew in a shape with other axes of one element, and what follows from them."""
        if not node.shape:
            return node if node.batch == like.shape[: len(node.batch)] else None
        if (source := _before_reshapes(node)) is not node and source.shape == like.shape:
            return source
        if node.op == "reduce" and node.view:
            own = node.detail, node.args[0], node.view, node.access
            return self._graph.along(*own, like.shape, _spec(like))
        if not (node.is_pointwise and node.depth <= _MAX_DEPTH):
            return None
        args = [arg for each in node.args if (arg := self.reshaped(each, like))]
        return (
            self._graph.apply(node.op, *args, dtype=node.dtype)
            if len(args) == len(node.args)
            else None
        )

    def broadcast(self, node: Node, like: ShapedArray, places: Sequence[int]) -> Node | None:
        """`places` are the axes of `like` that the array has."""
        if node.shape in ((), like.shape) or not like.size or sorted(places) != list(places):
            return None
        lacking = lacking_axes(node.shape, like.shape, places)
        view = self._views.of(like.shape, Use(lacking, is_a_sum=False)) if lacking else None
        if not view or (access := view.access(lacking, is_a_sum=False)) == Access.FULL:
            return None
        spec: list = [None] * like.ndim
        for place, entry in zip(places, node.spec, strict=True):
            spec[place] = entry
        if view.lacks(access) != lacking:
            node = self._by_xla(
                node, like, lambda x: jax.lax.broadcast_in_dim(x, view.shape_of(access), places)
            )
        elif view.lacks(access) == view.lacks(Access.ROW_SUMS) and self._takes_rows(view):
            level = _level_without_reshapes(_before_reshapes(node))
            if found := self._in_rows(node, view, tuple(spec), level):
                return found
        return self._graph.broadcast(_before_reshapes(node), view, access, tuple(spec))

    def _by_xla(
        self, node: Node, like: ShapedArray, move: Callable[[jax.Array], jax.Array]
    ) -> Node:
        own = like.sharding.update(spec=jax.P(*node.spec))
        aval = like.update(shape=node.shape, dtype=node.dtype, sharding=own)
        closed = jax.make_jaxpr(move)(aval)
        return self._opaque(closed.eqns[-1], [node])[0]

    def _takes_rows(self, view: View) -> bool:
        fits = math.prod(view.shape[view.columns :]) <= MAX_WHOLE_ROW
        return self._views.knows_shards and fits and not self._views.has_column_sums(view)

    def _in_rows(self, node: Node, view: View, spec: Spec, level: int) -> Node | None:
        """Has each element compute its row's value. None unless it follows from the row's sums."""
        node = _before_reshapes(node)
        if not node.shape or node.depth > _MAX_DEPTH:
            return None
        if node.op == "reduce" and (node.view, node.access) == (view, Access.ROW_SUMS):
            (term,) = node.args
            is_whole = not any(term.spec[view.columns :]) and not term.has_row_total
            is_last = is_whole and node.level >= level
            return self._graph.row_total(node.detail, term, view) if is_last else None
        if not _is_cheap_to_repeat(node):
            return None
        found = [self._in_rows(arg, view, spec, level) for arg in node.args]
        others = [arg for arg, own in zip(node.args, found, strict=True) if not own]
        if not any(found) or any(arg.level >= level for arg in others):
            return None
        pairs = zip(node.args, found, strict=True)
        args = (own or self._along_rows(arg, view, spec, level) for arg, own in pairs)
        return self._graph.apply(node.op, *args, dtype=node.dtype)

    def _along_rows(self, node: Node, view: View, spec: Spec, level: int) -> Node:
        """Each element computes it too, if storing it first would part the sums from their use."""
        if not node.shape:
            return node
        node = _before_reshapes(node)
        if node.level + 1 < level or not _is_cheap_to_repeat(node):
            return self._graph.broadcast(node, view, Access.ROW_SUMS, spec)
        args = (self._along_rows(arg, view, spec, level) for arg in node.args)
        return self._graph.apply(node.op, *args, dtype=node.dtype)
