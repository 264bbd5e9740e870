"""The multi-tensor primitive. Its parameter says what to compute, and its rules decide how."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol, TypeVar

import jax
from jax.core import ShapedArray
from jax.extend.core import Jaxpr, JaxprEqn, Primitive, Var
from jax.extend.mlir import ir
from jax.interpreters import ad, batching, mlir
from jax.interpreters import partial_eval as pe
from jax.sharding import AbstractMesh, NamedSharding

from jax_mta._base import reporting
from jax_mta._base.eligibility import EMPTY, SYMBOLIC
from jax_mta._ir.intrinsics import INTRINSICS
from jax_mta._launch.custom_call import Computation, Operand, Target, device_count, emit_reference
from jax_mta._launch.dataflow import ownership
from jax_mta._launch.partitioning import on_device, partitioner
from jax_mta._launch.partitioning.partitioner import register_plain_form as register_plain_form
from jax_mta._launch.producers import declared_sharding
from jax_mta._native import hosts
from jax_mta._native.backends import BACKENDS, GENERATED, OPS, Backend

T = TypeVar("T")
BatchAxes = Sequence[int | None]  # For each array, the axis that vmap maps, if any.

PRIMITIVES: list[Primitive] = []  # Those of `define`.
UNSEEN = f"jax_mta has not rewritten the step that JAX {jax.__version__} lowers"
# It is a part of the keys of JAX's caches, so an export never gets another one's lowering.
export_has_our_checks = jax.make_user_context(False)


class Call(Computation, Hashable, Protocol):
    """The parameter of our primitives. It holds no arrays."""

    @property
    def scalar_count(self) -> int:
        """How many operands come before the leaves' arrays."""

    @property
    def needs_x64(self) -> bool:
        """Whether it computes in a dtype that JAX allows only under `jax.enable_x64`."""

    def result_avals(self, avals: Sequence[ShapedArray]) -> list[ShapedArray]: ...

    def pruned(self, used_results: Sequence[bool]) -> tuple["Call", list[bool]] | None:
        """The call for the used results alone, and which operands it needs. None to keep all."""


class LowerableCall(Call, Protocol):
    """A call that `lower` takes: it only has to be told where its kernels run."""

    def lower(self, target: Target, operands: Sequence[Operand]) -> list[ir.Value]: ...


class BatchableCall(LowerableCall, Protocol):
    """What `multi_tensor_p` holds."""

    def batched(self, *, mapped_scalars: bool) -> "BatchableCall":
        """The call for one more leading axis. Unless it is `self`, its scalars get the axis too."""


def is_our_call(eqn: JaxprEqn) -> bool:
    return "call" in eqn.params and eqn.primitive.name.startswith("jax_mta")


def bind(call: Call, *operands: jax.Array) -> list[jax.Array]:
    return multi_tensor_p.bind(*operands, call=call)


def run(call: Call, operands: Sequence[jax.Array], reference_reason: str | None) -> list[jax.Array]:
    # Not every JAX that has this mode takes the rules of `register_plain_form`.
    if jax.config.values.get("jax_partitioning") and jax.sharding.get_abstract_mesh().explicit_axes:
        reference_reason = reference_reason or "jax_partitioning is on"
    if reference_reason is None:
        return bind(call, *operands)
    with reporting.by_reference(call.name, call.leaves, reference_reason):
        return call.reference(*operands)


@functools.lru_cache(maxsize=256)
def _jitted(primitive: Primitive, call: Call) -> Callable[..., list[jax.Array]]:
    return jax.jit(lambda *operands: primitive.bind(*operands, call=call))


def reason_not_to_jit() -> str | None:
    # JAX finds the source of a NaN by running a jitted call op by op, which would lead back here.
    is_looking = jax.debug_nans.value or jax.debug_infs.value
    return "JAX is looking for NaNs or infinities" if is_looking else None


def _run_eagerly(primitive: Primitive, *operands: jax.Array, call: Call) -> list[jax.Array]:
    if reason := reason_not_to_jit():
        return run(call, operands, reason)
    with jax.disable_jit(False):
        return _jitted(primitive, call)(*operands)


def _drop_dead_results(used: list[bool], *rest: Any) -> tuple[list[bool], JaxprEqn | None]:
    eqn = rest[-1]  # JAX 0.12 passes another argument before it.
    if not any(used):
        return [False] * len(eqn.invars), None
    if all(used) or not (pruned := eqn.params["call"].pruned(used)):
        return [True] * len(eqn.invars), eqn
    call, needed = pruned
    invars, outvars = itertools.compress(eqn.invars, needed), itertools.compress(eqn.outvars, used)
    return needed, eqn.replace(invars=list(invars), outvars=list(outvars), params={"call": call})


def dependent_outputs(jaxpr: Jaxpr, inputs: Sequence[int]) -> list[bool]:
    """Which outputs may depend on the inputs of these numbers."""
    dependent = {jaxpr.invars[index] for index in inputs}

    def depends(atom: object) -> bool:
        return isinstance(atom, Var) and atom in dependent

    for eqn in jaxpr.eqns:
        if any(map(depends, eqn.invars)):
            dependent.update(eqn.outvars)
    return list(map(depends, jaxpr.outvars))


def _jvp(
    primals: Sequence[jax.Array], tangents: Sequence[jax.Array | ad.Zero], *, call: Call
) -> tuple[list[jax.Array], list[jax.Array | ad.Zero]]:
    # Zero tangents must stay symbolic, going in and coming out: times the infinite slope of
    # sqrt(0), an array of zeros would give NaN where Optax gives a number.
    varied = [index for index, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]

    def of_varied(*values: jax.Array) -> list[jax.Array]:
        replaced = dict(zip(varied, values, strict=True))
        operands = [replaced.get(i, primal) for i, primal in enumerate(primals)]
        return run(call, operands, "the call is differentiated")

    point, direction = [primals[i] for i in varied], [tangents[i] for i in varied]
    results, slopes = jax.jvp(of_varied, point, direction)
    dependent = dependent_outputs(jax.make_jaxpr(call.reference)(*primals).jaxpr, varied)
    return results, [
        slope if depends else ad.Zero(jax.typeof(slope))
        for slope, depends in zip(slopes, dependent, strict=True)
    ]


def _result_axes(call: Call, operands: Sequence[jax.Array], axes: BatchAxes) -> BatchAxes | None:
    """0 for each result that differs between the members of a batch. None if all of them do."""
    if None not in axes[call.scalar_count :]:
        return None
    members = [
        jax.ShapeDtypeStruct([n for i, n in enumerate(operand.shape) if i != axis], operand.dtype)
        for operand, axis in zip(operands, axes, strict=True)
    ]
    mapped = [index for index, axis in enumerate(axes) if axis is not None]
    dependent = dependent_outputs(jax.make_jaxpr(call.reference)(*members).jaxpr, mapped)
    return None if all(dependent) else [0 if differs else None for differs in dependent]


def reason_not_to_batch(
    call: Call, operands: Sequence[jax.Array], axes: BatchAxes, *, has_unmapped_results: bool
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


def _batch(
    operands: Sequence[jax.Array], axes: BatchAxes, *, call: BatchableCall
) -> tuple[list[jax.Array], BatchAxes]:
    out_axes = _result_axes(call, operands, axes)
    if reason := reason_not_to_batch(call, operands, axes, has_unmapped_results=bool(out_axes)):
        reference = jax.vmap(lambda *xs: run(call, xs, reason), tuple(axes), out_axes or 0)
        results = reference(*operands)
        return results, out_axes or [0] * len(results)

    batched = call.batched(mapped_scalars=any(x is not None for x in axes[: call.scalar_count]))
    shared = call.scalar_count if batched is call else 0
    leading = jax.vmap(lambda *xs: xs, tuple(axes[shared:]))(*operands[shared:])
    results = bind(batched, *operands[:shared], *leading)
    out_axes = out_axes or [0] * len(results)
    return [r if a == 0 else r[0] for r, a in zip(results, out_axes, strict=True)], out_axes


def is_moved_to_host(context: object) -> bool:
    """Takes an equation's context. On GPU, XLA aborts at our custom calls in code for the host."""
    # JAX 0.12 has the compute type among its unnamed `configs`.
    return "device_host" in getattr(context, "configs", [getattr(context, "compute_type", None)])


def platforms(ctx: mlir.LoweringRuleContext) -> Sequence[str]:
    return ctx.platforms or ctx.module_context.platforms


def context_reason(ctx: mlir.LoweringRuleContext) -> str | None:
    """Why no custom call of ours can stand here."""
    if len(platforms(ctx)) > 1:  # JAX cannot choose among them for a rule that is not cacheable.
        return "it is lowered for several platforms at once"
    return "compute_on has moved it to the host" if is_moved_to_host(ctx.jaxpr_eqn_ctx) else None


def backend_reason(platform: str, op: str) -> str | None:
    """Why the op has no kernel on this platform. Warns if that is a fault."""
    if platform not in BACKENDS:
        return "this platform has no kernels"
    if reason := hosts.switched_off(is_generated=op == GENERATED):
        return reason
    if problem := BACKENDS[platform].problem(op):
        hosts.fall_back("running the slower jax.numpy reference", problem, is_generated=False)
    return problem


def target_of(ctx: mlir.LoweringRuleContext, declared: NamedSharding | None) -> Target:
    """On a platform that has no back end, it has one whose every op gives a `reference_reason`."""
    avals: Sequence[Any] = ctx.avals_in
    backend = BACKENDS.get(platform := platforms(ctx)[0]) or Backend(platform, platform)
    return Target(ctx, backend, _known_mesh(ctx, avals, declared))


def reference_reason(target: Target, op: str, values: Sequence[ir.Value]) -> str | None:
    """Why no kernel of this op can run here. Warns if that is a fault."""
    if reason := context_reason(target.ctx) or backend_reason(target.backend.platform, op):
        return reason
    if not ownership.surroundings.get():
        reason = UNSEEN
    elif target.is_split_by_xla:
        reason = _reason_not_to_split(target.ctx, values)
    if reason:
        warn_of_the_reference(reason)
    return reason


def warn_of_the_reference(reason: str) -> None:
    reporting.warn_once(f"running the slower jax.numpy reference, because {reason}.")


def lower(ctx: mlir.LoweringRuleContext, *values: ir.Value, call: LowerableCall) -> list[ir.Value]:
    avals: Sequence[Any] = ctx.avals_in
    operands, target = list(map(Operand, values, avals)), target_of(ctx, call.leaves[0].sharding)
    if reason := reference_reason(target, call.name, values):
        return emit_reference(ctx, call, operands, reason)
    return call.lower(target, operands)


def _known_mesh(
    ctx: mlir.LoweringRuleContext, avals: Sequence[ShapedArray], declared: NamedSharding | None
) -> AbstractMesh | None:
    """The mesh to run the kernel over, if the shardings along all of its axes are known."""
    for mesh in dict.fromkeys([declared.mesh] if declared else (x.sharding.mesh for x in avals)):
        known = mesh.explicit_axes + (mesh.auto_axes if declared else ())
        if known and math.prod(mesh.shape[axis] for axis in known) == device_count(ctx):
            return mesh.abstract_mesh
    return None


def export_reason(ctx: mlir.LoweringRuleContext) -> str | None:
    """JAX would refuse our calls, and an export from an Auto mesh must work without the checks."""
    if ctx.module_context.lowering_parameters.for_export and not export_has_our_checks.value:
        return "the export does not have disabled_checks=jax_mta.export_checks()"
    return None


def splitting_problem(values: Sequence[ir.Value]) -> str | None:
    # XLA passes no sharding through an operation whose arrays are on several meshes.
    meshes = {each.mesh for each in map(declared_sharding, values) if each and each.is_split}
    return "the leaves are on different meshes" if len(meshes) > 1 else partitioner.problem()


def _reason_not_to_split(ctx: mlir.LoweringRuleContext, values: Sequence[ir.Value]) -> str | None:
    if (reason := export_reason(ctx)) or not (problem := splitting_problem(values)):
        return reason
    return (
        f"the shardings are left to XLA, and {problem}. Put jax_mta.with_shardings around all of "
        "the jax_mta transformations, and pass shardings= to jax_mta.global_norm"
    )


def _with_x64_if_needed(rule: Callable[..., T]) -> Callable[..., T]:
    """A rule may run after the `with jax.enable_x64()` that the call was made in has ended."""

    def wrapped(*args: object, call: Call) -> T:
        with jax.enable_x64(True) if call.needs_x64 else contextlib.nullcontext():
            return rule(*args, call=call)

    return wrapped


def define(name: str, batch: Callable, lowering: Callable = lower) -> Primitive:
    """A primitive whose one parameter is a `Call`. An eager call is jitted."""
    new = Primitive(name)
    new.multiple_results = True
    new.def_impl(_with_x64_if_needed(functools.partial(_run_eagerly, new)))
    new.def_abstract_eval(_with_x64_if_needed(lambda *avals, call: call.result_avals(avals)))
    pe.dce_rules[new] = _drop_dead_results
    ad.primitive_jvps[new] = _with_x64_if_needed(_jvp)
    batching.primitive_batchers[new] = _with_x64_if_needed(batch)
    # A cached lowering is emitted out of line, where it cannot see its operands' producers.
    mlir.register_lowering(new, _with_x64_if_needed(lowering), cacheable=False)
    register_plain_form(new, lambda *xs, call: run(call, xs, "jax_partitioning is on"))
    PRIMITIVES.append(new)
    return new


multi_tensor_p = define("jax_mta", _batch)
partitioner.register(OPS, on_device.split)
for _each in INTRINSICS.items():
    register_plain_form(*_each)
