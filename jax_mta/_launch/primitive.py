"""The multi-tensor primitive. Its parameter says what is computed; its rules pick the route."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
from jax.core import ShapedArray
from jax.extend.core import Jaxpr, JaxprEqn, Primitive, Var
from jax.interpreters import ad, batching, mlir
from jax.interpreters import partial_eval as pe

from jax_mta._base import reporting, sharding
from jax_mta._base.eligibility import EMPTY, SYMBOLIC
from jax_mta._launch.custom_call import Operand, Target, emit_reference
from jax_mta._launch.partitioning import partitioner
from jax_mta._launch.producers import declared_sharding
from jax_mta._native import hosts
from jax_mta._native.backends import BACKENDS, GENERATED, export_has_our_checks


class Call(Protocol):
    """An op over a list of leaves. It is hashable, and holds no arrays."""

    def __hash__(self) -> int: ...

    @property
    def name(self) -> str: ...

    @property
    def leaves(self) -> Sequence[Any]:
        """Each has a `name`, and a `sharding` where types do not tell it."""

    @property
    def scalar_count(self) -> int:
        """How many operands come before the leaves' arrays."""

    @property
    def needs_x64(self) -> bool:
        """Whether it computes in a dtype that JAX allows only under `jax.enable_x64`."""

    def result_avals(self, avals: Sequence[ShapedArray]) -> list[ShapedArray]: ...

    def reference(self, *operands: jax.Array) -> list[jax.Array]:
        """The same results, from jax.numpy."""

    def pruned(self, used_results: Sequence[bool]) -> tuple["Call", list[bool]] | None:
        """The call that gives only the used results, if any, and which operands it still needs."""

    def lower(self, target: Target, operands: Sequence[Operand]) -> list[Any]: ...


class BatchableCall(Call, Protocol):
    """What `multi_tensor_p` holds. A fused program has its own rule for vmap."""

    def batched(self, mapped_scalars: bool) -> "BatchableCall":
        """The call for arrays with one more leading axis.

        Unless that is the same call, its scalars get the axis too.
        """


def bind(call: Call, *operands: jax.Array) -> list[jax.Array]:
    return multi_tensor_p.bind(*operands, call=call)


def run(call: Call, operands: Sequence[Any], reference_reason: str | None) -> list[jax.Array]:
    if reference_reason is None:
        return bind(call, *operands)
    with reporting.by_reference(call.name, call.leaves, reference_reason):
        return call.reference(*operands)


@functools.lru_cache(maxsize=256)
def _jitted(call: Call) -> Callable[..., list[jax.Array]]:
    return jax.jit(lambda *operands: bind(call, *operands))


def reason_not_to_jit() -> str | None:
    # JAX looks for the culprit by running a jitted call op by op, which would lead back here.
    is_looking = jax.debug_nans.value or jax.debug_infs.value
    return "JAX is looking for NaNs or infinities" if is_looking else None


def _run_eagerly(*operands: jax.Array, call: Call) -> list[jax.Array]:
    if reason := reason_not_to_jit():
        return run(call, operands, reason)
    with jax.disable_jit(False):
        return _jitted(call)(*operands)


def _result_avals(*avals: ShapedArray, call: Call) -> list[ShapedArray]:
    return call.result_avals(avals)


def _drop_dead_results(used: list[bool], *rest: Any) -> tuple[list[bool], JaxprEqn | None]:
    eqn = rest[-1]  # JAX 0.12 passes another argument before it.
    if not any(used):
        return [False] * len(eqn.invars), None
    if all(used) or not (pruned := eqn.params["call"].pruned(used)):
        return [True] * len(eqn.invars), eqn
    call, needed = pruned
    return needed, eqn.replace(
        invars=[var for var, keep in zip(eqn.invars, needed, strict=True) if keep],
        outvars=[var for var, keep in zip(eqn.outvars, used, strict=True) if keep],
        params={"call": call},
    )


def _dependent_results(fun: Any, operands: Sequence[Any], moving: Sequence[int]) -> list[bool]:
    return dependent_outputs(jax.make_jaxpr(fun)(*operands).jaxpr, moving)


def dependent_outputs(jaxpr: Jaxpr, moving: Sequence[int]) -> list[bool]:
    """Which outputs may depend on the inputs of these numbers."""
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
    moving = [index for index, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]

    def of_moving(*values: jax.Array) -> list[jax.Array]:
        replaced = dict(zip(moving, values, strict=True))
        operands = [replaced.get(i, primal) for i, primal in enumerate(primals)]
        return run(call, operands, "the call is differentiated")

    results, slopes = jax.jvp(
        of_moving, [primals[i] for i in moving], [tangents[i] for i in moving]
    )
    dependent = _dependent_results(call.reference, primals, moving)
    return results, [
        slope if depends else ad.Zero(jax.typeof(slope))
        for slope, depends in zip(slopes, dependent, strict=True)
    ]


def _mapped_results(call: Call, operands: Sequence[Any], axes: Sequence[Any]) -> list[bool] | None:
    """Which results differ between the members of a batch. None stands for all."""
    if None not in axes[call.scalar_count :]:
        return None
    members = [
        jax.ShapeDtypeStruct([n for i, n in enumerate(operand.shape) if i != axis], operand.dtype)
        for operand, axis in zip(operands, axes, strict=True)
    ]
    mapped = [index for index, axis in enumerate(axes) if axis is not None]
    dependent = _dependent_results(call.reference, members, mapped)
    return None if all(dependent) else dependent


def reason_not_to_batch(
    call: Call, operands: Sequence[Any], axes: Sequence[Any], has_unmapped_results: bool
) -> str | None:
    aval, axis = next(
        (jax.typeof(x), a) for x, a in zip(operands, axes, strict=True) if a is not None
    )
    if aval.shape[axis] == 0 or not isinstance(aval.shape[axis], int):
        return EMPTY if aval.shape[axis] == 0 else SYMBOLIC
    if call.leaves[0].sharding:
        return "the shardings that were given do not cover the axis of vmap"
    if has_unmapped_results and aval.sharding.spec[axis]:
        return "some results do not have the axis of vmap, which is split over devices"
    return None


def _batch(operands: Sequence[Any], axes: Sequence[Any], *, call: BatchableCall) -> tuple[Any, Any]:
    mapped = _mapped_results(call, operands, axes)
    out_axes = None if mapped is None else [0 if differs else None for differs in mapped]
    if reason := reason_not_to_batch(call, operands, axes, bool(mapped)):
        reference = jax.vmap(lambda *xs: run(call, xs, reason), tuple(axes), out_axes or 0)
        results = reference(*operands)
        return results, out_axes or [0] * len(results)

    batched = call.batched(any(axis is not None for axis in axes[: call.scalar_count]))
    shared = call.scalar_count if batched is call else 0
    leading = jax.vmap(lambda *xs: xs, tuple(axes[shared:]))(*operands[shared:])
    results = bind(batched, *operands[:shared], *leading)
    out_axes = out_axes or [0] * len(results)
    return [r if a == 0 else r[0] for r, a in zip(results, out_axes, strict=True)], out_axes


def is_moved_to_host(context: Any) -> bool:
    """A GPU's XLA compiles such code apart, and aborts at a custom call that it does not know."""
    # JAX 0.12 has the compute type among its unnamed `configs`.
    return "device_host" in getattr(context, "configs", [getattr(context, "compute_type", None)])


def lower(ctx: mlir.LoweringRuleContext, *values: Any, call: Call) -> list[Any]:
    avals: Sequence[Any] = ctx.avals_in
    operands = list(map(Operand, values, avals))
    platform, *others = ctx.platforms or ctx.module_context.platforms
    if others:  # JAX cannot choose among platforms for a rule that is not cacheable.
        return emit_reference(ctx, call, operands, "it is lowered for several platforms at once")
    if is_moved_to_host(ctx.jaxpr_eqn_ctx):
        return emit_reference(ctx, call, operands, "compute_on has moved it to the host")
    if platform not in BACKENDS:
        return emit_reference(ctx, call, operands, "this platform has no kernels")
    if reason := hosts.switched_off(call.name == GENERATED):
        return emit_reference(ctx, call, operands, reason)
    if problem := BACKENDS[platform].problem(call.name):
        hosts.fall_back("running the slower jax.numpy reference", problem, is_generated=False)
        return emit_reference(ctx, call, operands, problem)
    target = Target(ctx, BACKENDS[platform], sharding.mesh_to_map(ctx, call.leaves[0].sharding))
    if target.is_split_by_xla and (reason := _reason_not_to_split(ctx, values)):
        reporting.warn_once(f"running the slower jax.numpy reference, because {reason}.")
        return emit_reference(ctx, call, operands, reason)
    return call.lower(target, operands)


def _reason_not_to_split(ctx: mlir.LoweringRuleContext, values: Sequence[Any]) -> str | None:
    # JAX would refuse the kernels, and an export from an Auto mesh has to work without the checks.
    if ctx.module_context.lowering_parameters.for_export and not export_has_our_checks():
        return "the export does not have disabled_checks=jax_mta.export_checks()"
    # XLA passes no sharding through an operation whose arrays are on several meshes.
    meshes = {each.mesh for each in map(declared_sharding, values) if each and each.is_split}
    problem = "the leaves are on different meshes" if len(meshes) > 1 else partitioner.problem()
    return problem and (
        f"the shardings are left to XLA, and {problem}. Put jax_mta.with_shardings around all of "
        "the jax_mta transformations, and pass shardings= to jax_mta.global_norm"
    )


def _in_its_precision(rule: Any) -> Any:
    """A rule may run after the `with jax.enable_x64()` that the call was made in has ended."""

    def wrapped(*args: Any, call: Call) -> Any:
        with jax.enable_x64(True) if call.needs_x64 else contextlib.nullcontext():
            return rule(*args, call=call)

    return wrapped


def define(name: str, run_eagerly: Any, batch: Any, lowering: Any = lower) -> Primitive:
    """A primitive whose one parameter is a `Call`."""
    new = Primitive(name)
    new.multiple_results = True
    new.def_impl(_in_its_precision(run_eagerly))
    new.def_abstract_eval(_in_its_precision(_result_avals))
    pe.dce_rules[new] = _drop_dead_results
    ad.primitive_jvps[new] = _in_its_precision(_jvp)
    batching.primitive_batchers[new] = _in_its_precision(batch)
    # A cached lowering is emitted out of line, where it cannot see its operands' producers.
    mlir.register_lowering(new, _in_its_precision(lowering), cacheable=False)
    return new


multi_tensor_p = define("jax_mta", _run_eagerly, _batch)
