"""Marks code while it is traced, for `steps` to find in the finished jaxpr.

A mark is a named scope, so it follows the equations through all of JAX's transformations and
caches. It changes no value.
"""

import contextlib
import dataclasses
import enum
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import jax
from jax.extend.core import Jaxpr, Primitive
from jax.interpreters import ad, batching, mlir

from jax_mta._base import reporting
from jax_mta._base.trees import FlatTree, PyTree
from jax_mta._fuse.interface import Label
from jax_mta._ir import jaxprs
from jax_mta._launch import primitive
from jax_mta._native.backends import GENERATED

T = TypeVar("T")


class Mark(enum.Flag):
    """The scope of each is "jax_mta." and its name in lower case."""

    NONE = 0
    STEP = enum.auto()  # There is an optimizer somewhere in here.
    UPDATE = enum.auto()  # All of this is an optimizer's work.
    MAP = enum.auto()  # All of this is to be fused, but none of the work around it.

    @property
    def scope(self) -> str:
        return f"jax_mta.{str(self.name).lower()}"


def _batch_label(operands: Sequence[jax.Array], axes: Sequence[int], *, label: Label) -> tuple:
    # The shardings do not cover the new axis.
    return label_p.bind(*operands, label=Label(label.name)), axes[0]


label_p = Primitive("jax_mta_label")  # The identity, with a `Label` for the array.
label_p.def_impl(lambda array, *, label: array)
label_p.def_abstract_eval(lambda aval, *, label: aval)
ad.deflinear2(label_p, lambda slope, _, *, label: [slope])
batching.primitive_batchers[label_p] = _batch_label
mlir.register_lowering(label_p, lambda _, value, *, label: [value], cacheable=False)
primitive.register_plain_form(label_p, lambda array, *, label: array)


def is_being_compiled() -> bool:
    """Under jit, even a constant is traced."""
    return isinstance(jax.lax.iota("int32", 1), jax.core.Tracer)


def named(flat: FlatTree) -> list[Any]:
    """The leaves. For `explain`, each array has its path attached."""
    if not reporting.record():
        return flat.leaves
    return [
        label_p.bind(leaf, label=Label(name)) if isinstance(leaf, jax.core.Tracer) else leaf
        for leaf, name in zip(flat.leaves, flat.names(), strict=True)
    ]


def run(mark: Mark, function: Callable[[], T], leaves: FlatTree, arrays: PyTree) -> T:
    """Returns `function()`, which works on `arrays`. Outside of jit, that is compiled by itself."""

    def marked() -> T:
        with jax.named_scope(mark.scope):
            return function()

    if is_being_compiled():
        return marked()
    outcome: list[Any] = []

    def traced() -> list[jax.core.Tracer]:
        outcome[:] = jax.tree.flatten(marked())
        tracers = [leaf for leaf in outcome[0] if isinstance(leaf, jax.core.Tracer)]
        outcome[0] = [_COMPUTED if isinstance(x, jax.core.Tracer) else x for x in outcome[0]]
        return tracers

    reason: str | None = "its Python code needs the values of arrays"
    with contextlib.suppress(Exception):  # If it is a real error, the original raises it again.
        closed = jax.make_jaxpr(traced)()
        jaxpr = jaxprs.build(body := closed.jaxpr, body.constvars, body.outvars, body.eqns)
        reason = _reason_not_to_compile(jaxpr, [*closed.consts, *jax.tree.leaves(arrays)])
    if reason:
        reporting.note_reference(GENERATED, leaves.names(), reason)
        return function()
    # A Python float that changes from step to step would otherwise compile each step.
    jaxpr, floats = jaxprs.hoist_floats(jaxpr)
    with jax.disable_jit(False):
        step = _jitted(_CacheKey((mark, jaxprs.structural_key(jaxpr)), jaxpr))
        results = iter(step(*closed.consts, *floats))
    return outcome[1].unflatten(next(results) if x is _COMPUTED else x for x in outcome[0])


_COMPUTED = object()


@dataclasses.dataclass(frozen=True)
class _CacheKey:
    """Each eager call traces a new jaxpr, so its executable is looked up by its structure."""

    structure: Hashable
    jaxpr: Jaxpr = dataclasses.field(compare=False)


@functools.lru_cache(maxsize=64)
def _jitted(key: _CacheKey) -> Callable[..., list[jax.Array]]:
    return jax.jit(lambda *operands: jax.core.eval_jaxpr(key.jaxpr, (), *operands))


def _reason_not_to_compile(jaxpr: Jaxpr, arrays: Sequence[object]) -> str | None:
    if jaxpr.effects:
        return "an eager call has side effects"
    # Eager code can put each result on other devices, which one compiled program cannot.
    concrete = [
        x for x in arrays if isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)
    ]
    places = {(frozenset(x.devices()), x.sharding.memory_kind) for x in concrete if x.committed}
    moves = any(eqn.primitive.name == "device_put" for eqn in jaxpr.eqns)
    # A result like zeros_like(x) does not depend on x, and so would not inherit x's devices.
    array_inputs = [index for index, aval in enumerate(jaxprs.avals(jaxpr.invars)) if aval.ndim]
    depends = primitive.dependent_outputs(jaxpr, array_inputs)
    outputs = zip(jaxprs.avals(jaxpr.outvars), depends, strict=True)
    if moves or len(places) > 1 or (places and any(x.ndim and not ok for x, ok in outputs)):
        return "an eager call places its results one by one"
    return primitive.reason_not_to_jit()
