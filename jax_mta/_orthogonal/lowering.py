"""Lowers the orthogonalization, with the kernels that the platform has."""

import dataclasses
from collections.abc import Sequence

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from jax_mta._base import reporting
from jax_mta._base.reporting import MatrixStack, Name, Record
from jax_mta._base.sharding import Axes
from jax_mta._launch import primitive, targets
from jax_mta._launch.custom_call import Operand, Target
from jax_mta._launch.dataflow.bypass import before_upcast
from jax_mta._native import hosts
from jax_mta._native.backends import BACKENDS
from jax_mta._orthogonal import iteration, symmetric, trial
from jax_mta._orthogonal.work import NewtonSchulz, squares_shape
from jax_mta._stacks.layout import Layout
from jax_mta._stacks.lowering import Lowering


def flushes_f16(ctx: mlir.LoweringRuleContext) -> bool:
    """Whether it may run on an MI200, whose matrix units take an f16 below 6e-5 for zero."""
    names = targets.amd_gpus(targets.Machine.of(Target(ctx, BACKENDS["rocm"], None)))
    return not names or any(name.startswith("gfx90a") for name in names)


def lower(
    ctx: mlir.LoweringRuleContext,
    work: NewtonSchulz,
    layout: Layout,
    names: Sequence[Name],
    tracked: Axes,
    operands: Sequence[Operand],
) -> list[ir.Value]:
    operands = list(map(before_upcast, operands))
    stacks = Lowering(ctx, layout, names, tracked, operands)
    own = work.iteration._replace(full_products_reason=_full_products_reason(ctx, work, stacks))
    work = dataclasses.replace(work, iteration=own, packs_by_kernel=stacks.may_pack_by_kernel())
    if record := reporting.record():
        _report(record, work, stacks, layout.inputs(operands))
    results, wide = stacks.emit(work), mlir.dtype_to_ir_type(ctx.avals_out[0].dtype)
    types = (ir.RankedTensorType.get(each.type.shape, wide) for each in results)
    return [
        x if x.type == to else stablehlo.convert(to, x)
        for x, to in zip(results, types, strict=True)
    ]


def _full_products_reason(
    ctx: mlir.LoweringRuleContext, work: NewtonSchulz, stacks: Lowering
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
    planned = stacks.stacks(work)
    largest = sum(stack.size for stack in planned), *squares_shape(planned)[1:]
    if reason := symmetric.reason_against(largest, work.iteration.dtype):
        return reason
    hoppers = (d for d in BACKENDS[platform].local_devices() if d.compute_capability == "9.0")
    if problem := trial.kernel_problem(next(hoppers, None)):
        hosts.fall_back("Muon computes its symmetric products in full", problem, is_generated=True)
    return problem


def _report(
    record: Record, work: NewtonSchulz, stacks: Lowering, inputs: Sequence[Sequence[Operand]]
) -> None:
    own, planned = work.iteration, stacks.stacks(work)
    waves = {id(stack): wave for wave in work.waves(planned) for stack in wave}
    for stack in planned:
        matrix, paths = stack.shapes[-1], stacks.paths(stack)
        form = "Gram" if iteration.takes_gram_form(own, matrix) else "standard"
        reason = iteration.full_products_reason(own, squares_shape(waves[id(stack)]))
        record.stacks.append(
            MatrixStack(paths, stack.size, matrix, own.dtype, form, reason, stack.team.size)
        )
        if work.packs_by_kernel:
            scalars, *arrays = (each.aval.dtype for each in inputs[stack.pieces[0].item])
            stacks.report_pack(stack, work.terms, [work.packed_dtype(scalars), *arrays])
