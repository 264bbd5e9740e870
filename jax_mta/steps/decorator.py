"""Traces a step, and runs it with its optimizer fused."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
from jax.extend.core import Jaxpr, Var

from jax_mta.fusion import jaxprs, tracing
from jax_mta.fusion.generated import GENERATED
from jax_mta.fusion.interface import Input
from jax_mta.runtime import arguments, primitive, reporting
from jax_mta.steps import equations, mutation, rewriting
from jax_mta.steps.finding import Argument, Scope

P = ParamSpec("P")
R = TypeVar("R")


def fuse_function(function: Callable[P, R]) -> Callable[P, R]:
    # Without its attributes: those of a jitted function would lead past the decorator.
    @functools.wraps(function, updated=())
    def fused(*args: P.args, **kwargs: P.kwargs) -> R:
        given = dict(named_leaves(function, args, kwargs))
        is_eager = not any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((args, kwargs)))
        reason = primitive.reason_not_to_jit() if is_eager else None
        if jax.config.values["jax_disable_jit"]:
            reason = "jit is disabled"
        if not reason:
            call = mutation.Call(function, args, kwargs)
            with call.tracing():
                step = _trace(call, given, is_eager)
                if step:
                    return call.finish(step.run(getattr(function, "__name__", "the function")))
        with reporting.by_reference(GENERATED, [Input()], reason or tracing.NEEDS_VALUES):
            return function(*args, **kwargs)

    return fused


def named_leaves(function: Any, args: Any, kwargs: Any) -> Iterator[tuple[int, Argument]]:
    """Each array among the arguments, by its identity."""
    try:
        trees = inspect.signature(function).bind(*args, **kwargs).arguments
    except (TypeError, ValueError):  # The call itself will say so, if it is the caller's fault.
        trees = {"args": args, **kwargs}
    for name, tree in trees.items():
        for path, leaf in jax.tree.leaves_with_path(tree):
            yield id(leaf), Argument(name + jax.tree_util.keystr(path), name, path)


def _trace(call: mutation.Call, given: dict[int, Argument], is_eager: bool) -> "_Step | None":
    # Outside a trace, the original is the judge of what is an error.
    with contextlib.suppress(*([Exception] if is_eager else [])), arguments.applying_updates():
        return _Step(call, given)
    return None


class _Step:
    """The function takes no arguments here, so that only its arrays become inputs of the jaxpr."""

    def __init__(self, call: mutation.Call, given: dict[int, Argument]) -> None:
        paths: list[Any] = []
        self._structure: Any = None

        def arrays() -> list[Any]:
            pairs, self._structure = jax.tree.flatten_with_path(call.run())
            self._leaves = [_MADE if _is_made(leaf, given) else leaf for _, leaf in pairs]
            paths.extend(path for path, leaf in pairs if _is_made(leaf, given))
            return [leaf for _, leaf in pairs if _is_made(leaf, given)]

        closed = jax.make_jaxpr(arrays)()
        self._operands: Sequence[Any] = closed.consts
        jaxpr = closed.jaxpr.replace(constvars=[], invars=closed.jaxpr.constvars)
        jaxpr = jaxprs.without_dead_code(jaxpr)
        known = (given.get(id(operand), Argument()) for operand in self._operands)
        results = zip(jaxpr.outvars, paths, strict=True)
        self._scope = Scope(
            jaxpr,
            dict(zip(jaxpr.invars, known, strict=True)),
            {atom: path for atom, path in results if isinstance(atom, Var)},
            equations.has_backward_pass(jaxpr),
        )

    def run(self, name: str) -> mutation.Outcome:
        jaxpr = self._fused(name)
        with jax.enable_x64(True) if jaxprs.needs_x64(jaxpr) else contextlib.nullcontext():
            values = iter(jax.core.eval_jaxpr(jaxpr, (), *self._operands))
        return self._structure.unflatten(next(values) if x is _MADE else x for x in self._leaves)

    def _fused(self, name: str) -> Jaxpr:
        original = self._scope.jaxpr
        is_eager = not any(isinstance(operand, jax.core.Tracer) for operand in self._operands)
        if is_eager and (reason := _eager_placement_reason(original, self._operands)):
            reporting.note_reference(GENERATED, [reporting.Name()], reason)
            return original
        # An eager call would compile a changed loop or inner jit again each time.
        jaxpr = rewriting.rewrite(self._scope, enters_bodies=not is_eager)
        if jaxpr is original and is_eager and any(map(_hides_a_step, original.eqns)):
            reporting.warn_once(
                f"fuse cannot enter the jit or the loop in {name} when it is called eagerly. Put "
                "jax.jit around the fused function."
            )
        elif jaxpr is original:
            reporting.logger.info("fuse: %s has no optimizer's work, and runs as it is", name)
        return jaxpr


_MADE = object()


def _is_made(leaf: Any, given: dict[int, Argument]) -> bool:
    return isinstance(leaf, jax.core.Tracer) and id(leaf) not in given


def _hides_a_step(eqn: Any) -> bool:
    return eqn.primitive.name in ("jit", "scan", "while", "shard_map") and len(eqn.outvars) > 1


def _eager_placement_reason(jaxpr: Jaxpr, operands: Sequence[Any]) -> str | None:
    arrays = (operand for operand in operands if isinstance(operand, jax.Array))
    if any(len(array.devices()) > 1 for array in arrays):
        return tracing.PLACED_ONE_BY_ONE
    return tracing.placement_reason(jaxpr, operands)
