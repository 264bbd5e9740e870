"""Traces a function of closed-over arrays, and runs it as a program."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax import errors

from jax_mta._base import reporting, sharding
from jax_mta._fuse import jaxprs
from jax_mta._fuse.interface import Input, Output, Role
from jax_mta._fuse.program import Program
from jax_mta._launch import primitive
from jax_mta._native.backends import GENERATED

NEEDS_VALUES = "its Python code needs the values of arrays"
PLACED_ONE_BY_ONE = "an eager call places its results one by one"

_CONCRETIZATION_ERRORS = (
    errors.ConcretizationTypeError,
    errors.NonConcreteBooleanIndexError,
    errors.TracerArrayConversionError,
    errors.TracerIntegerConversionError,
)


class Result(NamedTuple):
    value: Any  # Anything. Only arrays pass through the program.
    role: Role
    old: Any = None  # The array whose buffer it would best take.


def run_fused(
    caller: str, function: Callable[[], Sequence[Result]], given: Sequence[tuple[Any, Input]]
) -> list[Any] | None:
    """Returns the results' values, or None if the caller has to run `function`'s work itself.

    It takes no arguments, so it sees the caller's very objects, and the notes on them. `given`
    has those that more is known of.
    """
    described = {id(array): each for array, each in given}
    is_eager = not any(isinstance(array, jax.core.Tracer) for array, _ in given)
    values: list[Any] = []
    traced: dict[int, tuple[Role, int]] = {}

    def arrays() -> list[Any]:
        results = function()
        for place, (value, role, old) in enumerate(results):
            if isinstance(value, jax.Array) and not isinstance(value, jax.Ref) and value is not old:
                traced[place] = role, id(old)
            values.append(None if place in traced else value)
        return [results[place].value for place in traced]

    reason: str | None = NEEDS_VALUES
    # Outside a trace, the original is the judge of what is an error.
    with contextlib.suppress(*((Exception,) if is_eager else _CONCRETIZATION_ERRORS)):
        closed = jax.make_jaxpr(arrays)()
        early, late = jaxprs.split_effects(closed.jaxpr)
        everything = [*closed.consts, *(array for array, _ in given)]
        reason = placement_reason(late, everything) if is_eager else None
    if reason:
        leaves = [each for _, each in given if each.is_leaf] or [Input()]
        with reporting.by_reference(GENERATED, leaves, reason):
            return None

    operands = [*closed.consts, *jax.core.eval_jaxpr(early, (), *closed.consts)]
    if early.eqns:
        reporting.logger.info(
            "%s: XLA keeps the collectives and callbacks, and what they read", caller
        )
    places = {id(operand): place for place, operand in enumerate(operands)}
    inputs = tuple(_describe(caller, operand, described) for operand in operands)
    outputs = tuple(Output(role, places.get(old)) for role, old in traced.values())
    results = Program(caller, late, inputs, outputs).run(operands, [True] * len(outputs))
    for place, result in zip(traced, results, strict=True):
        values[place] = result
    return values


def placement_reason(jaxpr: Any, arrays: Sequence[Any]) -> str | None:
    """Eager code puts each result where it likes, and a compiled program cannot."""
    concrete = [
        x for x in arrays if isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)
    ]
    places = {(frozenset(x.devices()), x.sharding.memory_kind) for x in concrete if x.committed}
    moves = any(eqn.primitive.name == "device_put" for eqn in jaxpr.eqns)
    # A result that is made from nothing, as by zeros_like, would not learn where its model lies.
    arrays_in = [index for index, var in enumerate(jaxpr.invars) if var.aval.ndim]
    follows = primitive.dependent_outputs(jaxpr, arrays_in)
    is_loose = any(out.aval.ndim and not ok for out, ok in zip(jaxpr.outvars, follows, strict=True))
    if moves or len(places) > 1 or (places and is_loose):
        return PLACED_ONE_BY_ONE
    return None


def _describe(caller: str, operand: Any, described: Mapping[int, Input]) -> Input:
    given = described.get(id(operand), Input())
    if not given.name.path and reporting.record():
        given = given._replace(name=reporting.Name(caller))
    if not given.sharding and (told := sharding.of_concrete([operand])):
        return given._replace(sharding=told, own_sharding=told)
    return given
