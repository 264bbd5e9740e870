"""Traces a step, and runs it with its optimizer fused."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import jax
from jax.extend.core import Var

from jax_mta._base import arguments, reporting
from jax_mta._fuse import jaxprs
from jax_mta._fuse.interface import Input
from jax_mta._fuse.steps import equations, mutation, rewriting
from jax_mta._fuse.steps.finding import Argument, Scope
from jax_mta._native.backends import GENERATED

P = ParamSpec("P")
R = TypeVar("R")

JIT_GOES_ABOVE = (
    "fuse is above the step's jit, where it does nothing. Put @jax.jit above @jax_mta.fuse."
)


def fuse_function(function: Callable[P, R]) -> Callable[P, R]:
    # Without its attributes: those of a jitted function would lead past the decorator.
    @functools.wraps(function, updated=())
    def fused(*args: P.args, **kwargs: P.kwargs) -> R:
        if _is_being_compiled():
            return _run_fused(function, args, kwargs)
        if hasattr(function, "lower") and not jax.config.values["jax_disable_jit"]:
            reporting.warn_once(JIT_GOES_ABOVE)
        with reporting.by_reference(GENERATED, [Input()], "the step is not under jit"):
            return function(*args, **kwargs)

    fused.is_above_a_jit = hasattr(function, "lower")  # type: ignore[attr-defined]
    return fused


def named_leaves(function: Any, args: Any, kwargs: Any) -> Iterator[tuple[int, Argument]]:
    """Each array among the arguments, by its identity."""
    try:
        trees = inspect.signature(function).bind(*args, **kwargs).arguments
    except (TypeError, ValueError):  # The call itself will say so, if it is the caller's fault.
        trees = {"args": args, **kwargs}
    for name, tree in trees.items():
        for path, leaf in mutation.paths_in(tree):
            yield id(leaf), Argument(name + jax.tree_util.keystr(path), name, path)


def _is_being_compiled() -> bool:
    """Then even a constant is traced. An eager step may use values that a trace would not have."""
    return isinstance(jax.lax.iota("int32", 1), jax.core.Tracer)


def _run_fused(function: Any, args: Any, kwargs: Any) -> Any:
    given = dict(named_leaves(function, args, kwargs))
    call = mutation.Call(function, args, kwargs)
    with call.tracing():
        scope, operands = _trace(call, given)
        jaxpr = rewriting.rewrite(scope)
        if jaxpr is scope.jaxpr:
            name = getattr(function, "__name__", "the function")
            reporting.logger.info("fuse: %s has no optimizer's work, and runs as it is", name)
        with jax.enable_x64(True) if jaxprs.needs_x64(jaxpr) else contextlib.nullcontext():
            values = jax.core.eval_jaxpr(jaxpr, (), *operands)
        return call.finish(values)


def _trace(call: mutation.Call, given: dict[int, Argument]) -> tuple[Scope, list[Any]]:
    """The function takes no arguments here, so that only its arrays become inputs of the jaxpr."""
    paths: list[Any] = []

    def arrays() -> list[Any]:
        made = call.run()
        paths.extend(path for path, _ in made)
        return [array for _, array in made]

    with arguments.applying_updates():
        closed = jax.make_jaxpr(arrays)()
    jaxpr = closed.jaxpr.replace(constvars=[], invars=closed.jaxpr.constvars)
    jaxpr = jaxprs.without_dead_code(jaxpr)
    known = (given.get(id(operand), Argument()) for operand in closed.consts)
    results = zip(jaxpr.outvars, paths, strict=True)
    scope = Scope(
        jaxpr,
        dict(zip(jaxpr.invars, known, strict=True)),
        {atom: path for atom, path in results if isinstance(atom, Var)},
        equations.has_backward_pass(jaxpr),
    )
    return scope, list(closed.consts)
