"""Traces a step, and runs it with its optimizer fused."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import jax
from jax.extend.core import Var

from jax_mta._base import arguments, reporting
from jax_mta._base.trees import PyTree
from jax_mta._fuse import jaxprs
from jax_mta._fuse.interface import Input
from jax_mta._fuse.steps import equations, mutation, rewriting
from jax_mta._fuse.steps.scope import Argument, Path, Scope
from jax_mta._native.backends import GENERATED

P = ParamSpec("P")
R = TypeVar("R")

JIT_GOES_ABOVE = (
    "fuse is above the step's jit, where it does nothing. Put @jax.jit above @jax_mta.fuse."
)


def fuse_function(function: Callable[P, R]) -> Callable[P, R]:
    # Attributes are not copied, as those of a jitted function, like `lower`, would bypass `fused`.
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


def describe_leaves(function: Callable, args: PyTree, kwargs: PyTree) -> dict[int, Argument]:
    """Describes each leaf of the function's arguments, by its `id`."""
    try:
        trees = inspect.signature(function).bind(*args, **kwargs).arguments
    except (TypeError, ValueError):  # If the arguments are wrong, the call itself will raise.
        trees = {"args": args, **kwargs}
    return {
        id(leaf): Argument(name + jax.tree_util.keystr(path), name, path)
        for name, tree in trees.items()
        for path, leaf in mutation.paths_in(tree)
    }


def _is_being_compiled() -> bool:
    """Under jit, even a constant is traced. An eager step is left alone, as it may read values."""
    return isinstance(jax.lax.iota("int32", 1), jax.core.Tracer)


def _run_fused(function: Callable[..., R], args: PyTree, kwargs: PyTree) -> R:
    given = describe_leaves(function, args, kwargs)
    call = mutation.StepCall(function, args, kwargs)
    with call.tracing():
        scope, operands = _trace(call, given)
        jaxpr = rewriting.rewrite(scope)
        if jaxpr is scope.jaxpr:
            name = getattr(function, "__name__", "the function")
            reporting.logger.info("fuse: %s has no optimizer's work, and runs as it is", name)
        with jax.enable_x64(True) if jaxprs.needs_x64(jaxpr) else contextlib.nullcontext():
            values = jax.core.eval_jaxpr(jaxpr, (), *operands)
        return call.finish(values)


def _trace(call: mutation.StepCall, given: dict[int, Argument]) -> tuple[Scope, list[jax.Array]]:
    """Traces the step as a closure, so that only its arrays become inputs. Returns those too."""
    paths: list[Path] = []

    def arrays() -> list[jax.Array]:
        made = call.run()
        paths.extend(path for path, _ in made)
        return [array for _, array in made]

    with arguments.applying_updates():
        closed = jax.make_jaxpr(arrays)()
    jaxpr = closed.jaxpr.replace(constvars=[], invars=closed.jaxpr.constvars)
    jaxpr = jaxprs.without_dead_code(jaxpr)
    operands = zip(jaxpr.invars, closed.consts, strict=True)
    known = {var: given.get(id(operand), Argument()) for var, operand in operands}
    results = {x: path for x, path in zip(jaxpr.outvars, paths, strict=True) if isinstance(x, Var)}
    return Scope(jaxpr, known, results, equations.has_backward_pass(jaxpr)), list(closed.consts)
