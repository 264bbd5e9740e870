"""Classifies the equations of a step."""

import enum
import functools
import math
import weakref
from typing import NamedTuple

from jax.core import ShapedArray
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params
from jax.extend.source_info_util import NameStack

from jax_mta._base.dtypes import widens
from jax_mta._base.sharding import Shape
from jax_mta._fuse.marks import Mark, label_p
from jax_mta._fuse.reading.reader import ELEMENTWISE
from jax_mta._ir import jaxprs
from jax_mta._ir.intrinsics import INTRINSICS
from jax_mta._launch.primitive import is_moved_to_host, is_our_call
from jax_mta._stacks.mapping import map_p

_MOVES = "device_put", "sharding_constraint", "layout_constraint", "optimization_barrier"
_LAYOUTS = "reshape", "squeeze", "broadcast_in_dim", "reshard"
_REDUCTIONS = {f"reduce_{name}" for name in ("sum", "max", "min", "and", "or")}


class Kind(enum.Enum):
    FUSABLE = "elementwise work, a broadcast or a reshape, or one of our own calls"
    REDUCTION = "gives fewer elements than it takes, by sums or extrema"
    CONCATENATION = "joins arrays, which a reduction can look through"
    OTHER = "any other computation"
    PINNED = "has effects, loops, moves arrays or runs other code, and so has to stay as it is"


class Content(NamedTuple):
    """What an equation or a jaxpr has in it, at any depth."""

    marks: Mark = Mark.NONE
    has_call: bool = False  # One of ours.
    has_built_in: bool = False  # A call of a built-in optimizer.
    has_backward_pass: bool = False
    needs_whole_matrices: bool = False  # Which a shard_map may have cut.

    @property
    def is_ours(self) -> bool:
        return self.has_call or bool(self.marks)

    @property
    def has_optimizer(self) -> bool:
        return self.has_built_in or bool(self.marks & (Mark.STEP | Mark.UPDATE))


class _Scopes(NamedTuple):
    mark: Mark
    is_model: bool
    is_backward: bool


@functools.lru_cache(maxsize=4096)
def _scopes(names: NameStack) -> _Scopes:
    """JAX records its transformations in the name stack, beside the named scopes."""
    text = str(names)
    mark = Mark(sum(each.value for each in Mark if each.scope in text))
    return _Scopes(mark, "jvp(" in text, "transpose(" in text)


def mark_of(eqn: JaxprEqn) -> Mark:
    return _scopes(eqn.source_info.name_stack).mark


def is_model(eqn: JaxprEqn) -> bool:
    """Whether it is under a derivative."""
    return _scopes(eqn.source_info.name_stack).is_model


def is_backward(eqn: JaxprEqn) -> bool:
    """Whether it is a part of a backward pass, or has one inside."""
    own = _scopes(eqn.source_info.name_stack).is_backward
    return own or content_of(*jaxprs_in_params(eqn.params)).has_backward_pass


def is_built_in(eqn: JaxprEqn) -> bool:
    op = getattr(eqn.params.get("call"), "op", None)
    return is_our_call(eqn) and getattr(op, "gradient", None) is not None


def _content_of_call(eqn: JaxprEqn) -> Content:
    matrices: list = getattr(eqn.params["call"], "whole_matrices", list)()
    needs_whole_matrices = any(rank for *_, rank in matrices)
    return Content(
        has_call=True, has_built_in=is_built_in(eqn), needs_whole_matrices=needs_whole_matrices
    )


def content_in(eqn: JaxprEqn) -> Content | None:
    """None unless it has anything of ours."""
    if is_our_call(eqn):
        return _content_of_call(eqn)
    bodies = [*jaxprs_in_params(eqn.params)]
    return found if bodies and (found := content_of(*bodies)).is_ours else None


_contents: weakref.WeakKeyDictionary[Jaxpr, Content] = weakref.WeakKeyDictionary()


def content_of(*bodies: Jaxpr) -> Content:
    for jaxpr in (each for each in bodies if each not in _contents):
        own = map(_scopes, {eqn.source_info.name_stack for eqn in jaxpr.eqns})
        parts = [Content(each.mark, has_backward_pass=each.is_backward) for each in own]
        parts += map(_content_of_call, filter(is_our_call, jaxpr.eqns))
        inner = (each for eqn in jaxpr.eqns for each in jaxprs_in_params(eqn.params))
        _contents[jaxpr] = _union([*parts, *map(content_of, inner)])
    return _union([_contents[each] for each in bodies])


def _union(parts: list[Content]) -> Content:
    if len(distinct := set(parts)) < 2:
        return parts[0] if parts else Content()
    marks, *flags = zip(*distinct, strict=True)
    return Content(functools.reduce(Mark.__or__, marks), *map(any, flags))


def shape_of(atom: jaxprs.Atom) -> Shape:
    return getattr(atom.aval, "shape", ())


def size_of(atom: jaxprs.Atom) -> int:
    return math.prod(getattr(atom.aval, "shape", ()))


def is_array(atom: jaxprs.Atom) -> bool:
    return size_of(atom) != 1


def is_upcast(eqn: JaxprEqn) -> bool:
    is_cast = eqn.primitive.name == "convert_element_type"
    return is_cast and widens(*(aval.dtype for aval in jaxprs.avals(eqn.invars, eqn.outvars)))


def only_moves(eqn: JaxprEqn) -> bool:
    """Whether each result equals the matching operand, perhaps on other devices or in a layout."""
    return eqn.primitive.name in _MOVES


def is_a_view(eqn: JaxprEqn) -> bool:
    """Whether each result is likely to lie in the buffer of the matching operand."""
    name = eqn.primitive.name
    if name in _LAYOUTS:
        return size_of(eqn.invars[0]) == size_of(eqn.outvars[0])
    return name in ("pvary", "jax_mta_label") or (name in _MOVES and name != "device_put")


def changes_the_view(eqn: JaxprEqn) -> bool:
    """Whether it gives the same array in another shape."""
    is_a_layout = eqn.primitive.name in _LAYOUTS and is_array(eqn.invars[0])
    return is_a_layout and is_a_view(eqn) and shape_of(eqn.invars[0]) != shape_of(eqn.outvars[0])


def kind_of(eqn: JaxprEqn) -> Kind:
    name = eqn.primitive.name
    if eqn.effects or not has_fixed_shapes(eqn) or only_moves(eqn) or is_moved_to_host(eqn.ctx):
        return Kind.PINNED
    if name in ELEMENTWISE or name in _LAYOUTS or is_our_call(eqn):
        return Kind.FUSABLE
    if eqn.primitive is label_p or eqn.primitive in INTRINSICS:
        return Kind.FUSABLE
    if name in _REDUCTIONS or (name == "dot_general" and _is_an_inner_product(eqn)):
        return Kind.REDUCTION
    if name in ("concatenate", "stack"):
        return Kind.CONCATENATION
    bodies = list(jaxprs_in_params(eqn.params))
    if not jaxprs.called(eqn) and (name != "cond" or eqn.params.get("branches_platforms")):
        return Kind.PINNED if bodies or jaxprs.must_run_as_written(eqn) else Kind.OTHER
    kind = max(map(_kind_of_body, bodies), key=list(Kind).index)
    if content_of(*bodies).has_backward_pass or (name == "cond" and kind is Kind.OTHER):
        return Kind.PINNED
    if kind is Kind.FUSABLE and max(map(size_of, eqn.invars), default=0) > max(
        map(size_of, eqn.outvars), default=0
    ):
        return Kind.REDUCTION
    return kind


_kinds: weakref.WeakKeyDictionary[Jaxpr, Kind] = weakref.WeakKeyDictionary()


def _kind_of_body(body: Jaxpr) -> Kind:
    """FUSABLE, OTHER or PINNED."""
    if body not in _kinds:
        _kinds[body], large = Kind.FUSABLE, set(filter(is_array, body.invars))
        for eqn in body.eqns:
            kind, has_leaves = kind_of(eqn), not large.isdisjoint(jaxprs.variables(eqn.invars))
            if has_leaves and kind is not Kind.REDUCTION:
                large.update(filter(is_array, eqn.outvars[: len(eqn.outvars) - gives_sums(eqn)]))
            # A branch that maps a function may be rare, so it must not become a select.
            kind = Kind.OTHER if eqn.primitive is map_p else kind
            if kind is Kind.PINNED or (kind is Kind.OTHER and has_leaves):
                _kinds[body] = max(kind, _kinds[body], key=list(Kind).index)
    return _kinds[body]


def gives_sums(eqn: JaxprEqn) -> int:
    """How many of its last results are the sums of one of our calls."""
    call = eqn.params["call"] if is_our_call(eqn) else None
    return (
        len(eqn.outvars)
        if hasattr(getattr(call, "op", None), "terms")
        else getattr(call, "norms", 0)
    )


def _is_an_inner_product(eqn: JaxprEqn) -> bool:
    (contracted, _), (batched, _) = eqn.params["dimension_numbers"]
    return all(len(shape_of(each)) == len(contracted) + len(batched) for each in eqn.invars)


def has_fixed_shapes(eqn: JaxprEqn) -> bool:
    return all(map(_has_a_fixed_shape, jaxprs.avals(eqn.invars, eqn.outvars)))


@functools.lru_cache(maxsize=4096)
def _has_a_fixed_shape(aval: object) -> bool:
    return isinstance(aval, ShapedArray) and all(type(n) is int for n in aval.shape)
