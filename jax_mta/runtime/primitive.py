"""The one primitive. Its parameter says what is computed; its rules pick the route."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Primitive, Var
from jax.interpreters import ad, batching, mlir
from jax.interpreters import partial_eval as pe

from jax_mta.runtime import reporting
from jax_mta.runtime.backends import BACKENDS, Backend
from jax_mta.runtime.custom_call import Operand, emit_jax


class Call(Protocol):
    """An op over a list of leaves. It is hashable, and holds no arrays."""

    def __hash__(self) -> int: ...

    @property
    def name(self) -> str: ...

    @property
    def leaf_count(self) -> int: ...

    def result_avals(self, avals: Sequence[ShapedArray]) -> list[ShapedArray]: ...

    def reference(self, *operands: jax.Array) -> list[jax.Array]:
        """The same results, from jax.numpy."""

    def pruned(self, used_results: Sequence[bool]) -> tuple["Call", list[bool]]:
        """The call that gives only the used results, and which operands it still needs."""

    def lower(
        self, ctx: mlir.LoweringRuleContext, backend: Backend, operands: Sequence[Operand]
    ) -> list[Any]: ...


multi_tensor_p = Primitive("jax_mta")
multi_tensor_p.multiple_results = True


def bind(call: Call, *operands: jax.Array) -> list[jax.Array]:
    return multi_tensor_p.bind(*operands, call=call)


def _log_reference(call: Call, reason: str) -> None:
    reporting.log_reference(call.name, [reason] * call.leaf_count)


@functools.lru_cache(maxsize=256)
def _jitted(call: Call) -> Callable[..., list[jax.Array]]:
    return jax.jit(lambda *operands: bind(call, *operands))


@multi_tensor_p.def_impl
def _run_eagerly(*operands: jax.Array, call: Call) -> list[jax.Array]:
    # JAX looks for the culprit by running a jitted call op by op, which would lead back here.
    if jax.debug_nans.value or jax.debug_infs.value:
        _log_reference(call, "JAX is looking for NaNs or infinities")
        return call.reference(*operands)
    with jax.disable_jit(False):
        return _jitted(call)(*operands)


@multi_tensor_p.def_abstract_eval
def _result_avals(*avals: ShapedArray, call: Call) -> list[ShapedArray]:
    return call.result_avals(avals)


def _drop_dead_results(used: list[bool], *rest: Any) -> tuple[list[bool], JaxprEqn | None]:
    eqn = rest[-1]  # JAX 0.12 passes another argument before it.
    if not any(used):
        return [False] * len(eqn.invars), None
    if all(used):
        return [True] * len(eqn.invars), eqn
    call, needed = eqn.params["call"].pruned(used)
    return needed, eqn.replace(
        invars=[var for var, keep in zip(eqn.invars, needed, strict=True) if keep],
        outvars=[var for var, keep in zip(eqn.outvars, used, strict=True) if keep],
        params={"call": call},
    )


def _dependent_results(fun: Any, operands: Sequence[Any], moving: Sequence[int]) -> list[bool]:
    jaxpr = jax.make_jaxpr(fun)(*operands).jaxpr
    dependent = {jaxpr.invars[index] for index in moving}

    def depends(atom: Any) -> bool:
        return isinstance(atom, Var) and atom in dependent

    for eqn in jaxpr.eqns:
        if any(map(depends, eqn.invars)):
            dependent.update(eqn.outvars)
    return list(map(depends, jaxpr.outvars))


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, call: Call) -> tuple[Any, Any]:
    # Zero tangents must stay symbolic, going in and coming out: times the infinite slope of
    # sqrt(0), an array of zeros would give NaN where Optax gives a number.
    _log_reference(call, "the call is differentiated")
    moving = [index for index, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]

    def of_moving(*values: jax.Array) -> list[jax.Array]:
        replaced = dict(zip(moving, values, strict=True))
        return call.reference(*(replaced.get(i, primal) for i, primal in enumerate(primals)))

    results, slopes = jax.jvp(
        of_moving, [primals[i] for i in moving], [tangents[i] for i in moving]
    )
    dependent = _dependent_results(call.reference, primals, moving)
    return results, [
        slope if depends else ad.Zero(jax.typeof(slope))
        for slope, depends in zip(slopes, dependent, strict=True)
    ]


def _batch(operands: Sequence[Any], axes: Sequence[Any], *, call: Call) -> tuple[Any, Any]:
    _log_reference(call, "the call is under vmap")
    mapped = [index for index, axis in enumerate(axes) if axis is not None]
    members = [
        jax.ShapeDtypeStruct(
            [size for i, size in enumerate(operand.shape) if i != axis], operand.dtype
        )
        for operand, axis in zip(operands, axes, strict=True)
    ]
    out_axes = [0 if d else None for d in _dependent_results(call.reference, members, mapped)]
    return jax.vmap(call.reference, tuple(axes), out_axes)(*operands), out_axes


def _reference_reason(
    ctx: mlir.LoweringRuleContext, call: Call, platform: str | None
) -> str | None:
    if platform is None:
        return "this platform has no kernels"
    # XLA cannot partition a custom call: it would gather every leaf on every device.
    context = ctx.module_context.axis_context
    if not isinstance(context, mlir.ShardingContext):
        return "the step is inside shard_map or pmap"
    if context.num_devices > 1:
        return "the step runs on several devices"
    problem = BACKENDS[platform].problem(call.name)
    if problem:
        reporting.warn_once(f"running the slower jax.numpy reference, because {problem}.")
    return problem


def _lower(
    platform: str | None, ctx: mlir.LoweringRuleContext, *values: Any, call: Call
) -> list[Any]:
    avals: Sequence[Any] = ctx.avals_in
    operands = list(map(Operand, values, avals))
    if reason := _reference_reason(ctx, call, platform):
        _log_reference(call, reason)
        return emit_jax(ctx, call.reference, operands)
    assert platform is not None
    return call.lower(ctx, BACKENDS[platform], operands)


pe.dce_rules[multi_tensor_p] = _drop_dead_results
ad.primitive_jvps[multi_tensor_p] = _jvp
batching.primitive_batchers[multi_tensor_p] = _batch
for _platform in (None, *BACKENDS):
    # A cached lowering is emitted out of line, where it cannot see its operands' producers.
    mlir.register_lowering(
        multi_tensor_p, functools.partial(_lower, _platform), _platform, cacheable=False
    )
