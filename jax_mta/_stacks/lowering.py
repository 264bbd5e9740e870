"""Lowers work on stacks: whether it can, and who splits it over the devices."""

import functools
import math
from collections.abc import Iterator, Sequence

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend.mlir import ir
from jax.interpreters import mlir
from jax.sharding import AbstractMesh

from jax_mta._base import reporting
from jax_mta._base.reporting import KernelCall, Name
from jax_mta._base.sharding import Axes, Shape
from jax_mta._launch import primitive
from jax_mta._launch.custom_call import Operand, device_count, emit_jax
from jax_mta._launch.dataflow import ownership
from jax_mta._native import hosts
from jax_mta._native.backends import BACKENDS, PACK
from jax_mta._stacks import split
from jax_mta._stacks.layout import Layout
from jax_mta._stacks.plan import Placed, Stack
from jax_mta._stacks.teams import Devices
from jax_mta._stacks.work import Work, run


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
        reporting.warn_once(f"XLA splits the work on matrices, which is slower, because {reason}.")
    return reason


def has_no_mesh() -> jax.sharding.use_abstract_mesh:
    """For code on one device's arrays."""
    return jax.sharding.use_abstract_mesh(AbstractMesh((), ()))


class Lowering:
    """`tracked` are the axes of a shard_map for which types say whether an array differs."""

    def __init__(
        self,
        ctx: mlir.LoweringRuleContext,
        layout: Layout,
        names: Sequence[Name],
        tracked: Axes,
        operands: Sequence[Operand],
    ) -> None:
        self._ctx, self._layout, self._names = ctx, layout, names
        # The types are final only now. A vmap with `spmd_axis_name` adds its axis after the trace.
        invariant = tracked.difference(*(x.aval.manual_axis_type.varying for x in operands))
        # An outer shard_map may lack `check_vma`. The types then call shards equal that are not.
        around = ownership.surroundings.get()
        self._devices = Devices.of(ctx, invariant & (around.manual_axes if around else frozenset()))
        # Without their shardings: from here on, the arrays are one device's.
        self._operands = [Operand(x, ShapedArray(of.shape, of.dtype)) for x, of in operands]
        batches = layout.batches([each.aval.shape for each in operands])
        self._items = list(map(Placed.whole, layout.items, batches))
        self.platform = primitive.platforms(ctx)[0]

    def may_pack_by_kernel(self) -> bool:
        reason = primitive.export_reason(self._ctx) or primitive.backend_reason(self.platform, PACK)
        if reason:
            reporting.note_reference(PACK, self._names, reason)
        return not reason

    def stacks(self, work: Work) -> list[Stack]:
        """Those if XLA splits no leaf. On a mesh, the real ones are planned when it compiles."""
        return work.plan(self._items, self._devices)

    def paths(self, stack: Stack) -> tuple[str, ...]:
        return tuple(self._names[x.item].path or reporting.UNNAMED for x in stack.pieces)

    def report_pack(self, stack: Stack, array: int, dtypes: Sequence[np.dtype]) -> None:
        """`dtypes` are those of the arrays that the kernel reads and writes."""
        size = stack.size * math.prod(stack.shapes[array]) * sum(x.itemsize for x in dtypes)
        names = [self._names[piece.item] for piece in stack.pieces]
        whole = list(self._shapes(stack, array))
        if record := reporting.record():
            call = KernelCall(PACK, self.platform, names, len(dtypes), size, size, None, whole)
            record.calls.append(call)

    def _shapes(self, stack: Stack, array: int) -> Iterator[Shape]:
        return (self._items[piece.item].shard_shape(array) for piece in stack.pieces)

    def emit(self, work: Work) -> list[ir.Value]:
        ctx, layout, devices = self._ctx, self._layout, self._devices
        if device_count(ctx) > 1:
            return split.emit(ctx, work, layout, devices, self.platform, self._operands)
        with has_no_mesh():
            on_device = functools.partial(run, work, layout, self._items, devices)
            return emit_jax(ctx, on_device, self._operands)
