"""Traces a function that closes over its arrays, and runs it as a `Program`."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax import errors
from jax.extend.core import Jaxpr

from jax_mta._base import reporting, sharding
from jax_mta._fuse import jaxprs
from jax_mta._fuse.interface import Input, Output, Role
from jax_mta._fuse.program import Program
from jax_mta._launch import primitive
from jax_mta._native.backends import GENERATED

_CONCRETIZATION_ERRORS = (
    errors.ConcretizationTypeError,
    errors.NonConcreteBooleanIndexError,
    errors.TracerArrayConversionError,
    errors.TracerIntegerConversionError,
)


class Result(NamedTuple):
    value: object  # Only arrays go through the program. Anything else is returned as it is.
    role: Role
    old: object = None  # The array whose buffer it should reuse.


def run_fused(
    caller: str, function: Callable[[], Sequence[Result]], given: Sequence[tuple[object, Input]]
) -> list[Any] | None:
    """Returns the values of `function`'s results, or None if the caller must do that work unfused.

    `function` takes no arguments, so that it sees the caller's own arrays and whatever is recorded
    by their identity. `given` describes those of them that the caller knows more about.
    """
    is_eager = not any(isinstance(array, jax.core.Tracer) for array, _ in given)
    values: list[object] = []
    traced: dict[int, tuple[Role, int]] = {}

    def arrays() -> list[object]:
        results = function()
        for index, (value, role, old) in enumerate(results):
            if isinstance(value, jax.Array) and not isinstance(value, jax.Ref) and value is not old:
                traced[index] = role, id(old)
            values.append(None if index in traced else value)
        return [results[index].value for index in traced]

    reason: str | None = "its Python code needs the values of arrays"
    # An eager call falls back on any error. If it is a real one, the original raises it again.
    with contextlib.suppress(*((Exception,) if is_eager else _CONCRETIZATION_ERRORS)):
        closed = jax.make_jaxpr(arrays)()
        effectful, pure = jaxprs.split_effects(closed.jaxpr)
        everything = [*closed.consts, *(array for array, _ in given)]
        reason = _placement_reason(pure, everything) if is_eager else None
    if reason:
        leaves = [each for _, each in given if each.is_leaf] or [Input()]
        with reporting.by_reference(GENERATED, leaves, reason):
            return None

    operands = [*closed.consts, *jax.core.eval_jaxpr(effectful, (), *closed.consts)]
    if effectful.eqns:
        message = "%s: XLA keeps the collectives and callbacks, and what they read"
        reporting.logger.info(message, caller)
    described = {id(array): each for array, each in given}
    indices = {id(operand): index for index, operand in enumerate(operands)}
    inputs = tuple(_describe(caller, x, described.get(id(x), Input())) for x in operands)
    outputs = tuple(Output(role, indices.get(old)) for role, old in traced.values())
    results = Program(caller, pure, inputs, outputs).run(operands, [True] * len(outputs))
    for index, result in zip(traced, results, strict=True):
        values[index] = result
    return values


def _placement_reason(jaxpr: Jaxpr, arrays: Sequence[object]) -> str | None:
    """Eager code can put each result on other devices, which one compiled program cannot."""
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
    return None


def _describe(caller: str, operand: jax.Array, given: Input) -> Input:
    if not given.name.path and reporting.record():
        given = given._replace(name=reporting.Name(caller))
    if not given.sharding and (actual := sharding.of_concrete([operand])):
        return given._replace(sharding=actual, own_sharding=actual)
    return given
