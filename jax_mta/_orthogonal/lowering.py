"""Lowers the orthogonalization: which kernels it may use, and who splits it over the devices."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir
from jax.sharding import AbstractMesh

from jax_mta._base import reporting
from jax_mta._base.reporting import KernelCall, MatrixStack, Name, Record
from jax_mta._base.sharding import Axes, Shape
from jax_mta._launch import primitive, targets
from jax_mta._launch.custom_call import Operand, Target, device_count, emit_jax
from jax_mta._launch.dataflow import ownership
from jax_mta._launch.dataflow.bypass import before_upcast
from jax_mta._launch.partitioning import tiling
from jax_mta._native import hosts
from jax_mta._native.backends import BACKENDS, PACK
from jax_mta._orthogonal import iteration, split, stacks, symmetric, trial
from jax_mta._orthogonal.stacks import Program


def reference_reason(ctx: mlir.LoweringRuleContext, values: Sequence[ir.Value]) -> str | None:
    """Why the matrices cannot go into stacks."""
    reason = primitive.context_reason(ctx)
    if reason or device_count(ctx) == 1:
        return reason
    if primitive.platforms(ctx)[0] not in BACKENDS:
        return "this platform has no partitioner of ours"
    if reason := hosts.switched_off(is_generated=False):
        return reason
    if reason := primitive.export_reason(ctx) or primitive.splitting_problem(values):
        reporting.warn_once(f"XLA splits Muon's products, which is slower, because {reason}.")
    return reason


def flushes_f16(ctx: mlir.LoweringRuleContext) -> bool:
    """Whether it may run on an MI200, whose matrix units take an f16 below 6e-5 for zero."""
    names = targets.amd_gpus(targets.Machine.of(Target(ctx, BACKENDS["rocm"], None)))
    return not names or any(name.startswith("gfx90a") for name in names)


def lower(
    ctx: mlir.LoweringRuleContext,
    program: Program,
    names: Sequence[Name],
    tracked: Axes,
    operands: Sequence[Operand],
) -> list[ir.Value]:
    # The types are final only now. A vmap with `spmd_axis_name` adds its axis after the trace.
    invariant = tracked.difference(*(each.aval.manual_axis_type.varying for each in operands))
    # An outer shard_map may lack `check_vma`. The types then call blocks equal that are not.
    around = ownership.surroundings.get()
    invariant &= around.manual_axes if around else frozenset()
    platform, devices = primitive.platforms(ctx)[0], split.Devices.of(ctx, invariant)
    if reason := primitive.export_reason(ctx) or primitive.backend_reason(platform, PACK):
        reporting.note_reference(PACK, names, reason)
    # Without their shardings: from here on, the arrays are one device's.
    bare = [Operand(x, ShapedArray(of.shape, of.dtype)) for x, of in map(before_upcast, operands)]
    shapes = [each[-1].aval.shape for each in program.split(bare)]
    full_products_reason = _full_products_reason(ctx, program, shapes)
    own = program.iteration._replace(full_products_reason=full_products_reason)
    program = program._replace(iteration=own, packs_by_kernel=not reason)
    if record := reporting.record():
        _report(record, program, _unsplit_plan(program, shapes, devices), names, platform, bare)
    if device_count(ctx) > 1:
        results = split.emit(ctx, program, devices, platform, bare)
    else:
        plan = _unsplit_plan(program, shapes, devices)
        with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
            results = emit_jax(ctx, functools.partial(stacks.run, program, plan), bare)[:-1]
    wide = mlir.dtype_to_ir_type(ctx.avals_out[0].dtype)
    types = (ir.RankedTensorType.get(shape, wide) for shape in shapes)
    return [
        x if x.type == to else stablehlo.convert(to, x)
        for x, to in zip(results, types, strict=True)
    ]


def _unsplit_plan(
    program: Program, shapes: Sequence[Shape], devices: split.Devices
) -> list[stacks.Stack]:
    """The stacks if XLA splits no leaf. On a mesh, the real ones are planned when it compiles."""
    tilings = [devices.extended(tiling.whole(len(shape))) for shape in shapes]
    return list(stacks.plan(program.axes, shapes, tilings, devices.total))


def _full_products_reason(
    ctx: mlir.LoweringRuleContext, program: Program, shapes: Sequence[Shape]
) -> str | None:
    platform = primitive.platforms(ctx)[0]
    if platform != "cuda":
        return "the kernel is for Hopper GPUs"
    if ctx.module_context.lowering_parameters.for_export:
        return "an exported program may run on another GPU"
    if reason := hosts.switched_off(is_generated=True):
        return reason
    if targets.cuda_gpus(targets.Machine.of(Target(ctx, BACKENDS[platform], None))) != {"sm_90"}:
        return "the kernel is for Hopper GPUs"
    # The trial imports Pallas and compiles, which is wasted if no stack can take the kernel.
    matrix = program.axes[0].matrix_shape(shapes[0])
    largest_stack = sum(map(math.prod, shapes)) // math.prod(matrix), *matrix
    if reason := symmetric.reason_against(largest_stack, program.iteration.dtype):
        return reason
    hoppers = (d for d in BACKENDS[platform].local_devices() if d.compute_capability == "9.0")
    if problem := trial.kernel_problem(next(hoppers, None)):
        hosts.fall_back("Muon computes its symmetric products in full", problem, is_generated=True)
    return problem


def _report(
    record: Record,
    program: Program,
    plan: Sequence[stacks.Stack],
    names: Sequence[Name],
    platform: str,
    operands: Sequence[Operand],
) -> None:
    own, leaves = program.iteration, program.split([each.aval for each in operands])
    for stack in plan:
        members = [names[piece.leaf] for piece in stack.pieces]
        form = "Gram" if iteration.takes_gram_form(own, stack.shape) else "standard"
        reason = iteration.full_products_reason(own, stack.shape)
        paths = tuple(name.path for name in members)
        record.stacks.append(
            MatrixStack(paths, stack.size, stack.matrix, own.dtype, form, reason, stack.team.size)
        )
        if program.packs_by_kernel:
            scalars, *arrays = leaves[stack.pieces[0].leaf]
            dtypes = [stacks.packed_dtype(own, scalars.dtype), *(x.dtype for x in arrays)]
            size = stack.size * math.prod(stack.matrix) * sum(jnp.dtype(x).itemsize for x in dtypes)
            whole = [leaves[piece.leaf][-1].shape for piece in stack.pieces]
            call = KernelCall(PACK, platform, members, len(dtypes), size, size, None, whole)
            record.calls.append(call)
