"""Emits FFI calls in the format of ffi/call/frame.h, and the references that replace them."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend.mlir import ir
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jax_mta._base import reporting, sharding
from jax_mta._base.sharding import Axes, Shape
from jax_mta._launch.sums import Grouping, Sums
from jax_mta._native.backends import TARGET_PREFIX, Backend

Attributes = dict[str, Any]  # Of a custom call: ints, lists of ints, strings and bytes.
AUXILIARY = "auxiliary"  # An attribute of the calls that move no leaf, which `explain` leaves out.
ArrayFunction = Callable[..., Sequence[jax.Array]]


class Operand(NamedTuple):
    value: ir.Value
    aval: ShapedArray


class Computation(Protocol):
    """An op over a list of leaves, which jax.numpy can compute too."""

    @property
    def name(self) -> str: ...

    @property
    def leaves(self) -> Sequence[Any]:
        """Each has a `name`, and a `sharding` if one was declared for it."""

    def reference(self, *operands: jax.Array) -> list[jax.Array]:
        """The kernel's results, from jax.numpy."""


class Target(NamedTuple):
    """Where a call's kernels run. With a mesh, each device runs them on its shards."""

    ctx: mlir.LoweringRuleContext
    backend: Backend
    mesh: AbstractMesh | None

    @property
    def is_split_by_xla(self) -> bool:
        """Whether there are several devices, and only XLA will know each one's shards."""
        return not self.mesh and device_count(self.ctx) > 1

    @property
    def axis_sizes(self) -> Mapping[Hashable, int]:
        return self.mesh.shape if self.mesh else {}

    def split_axes(self, spec: PartitionSpec, batch_rank: int = 0) -> Axes:
        """The mesh axes that split one member of a batch over several devices."""
        several = frozenset(axis for axis, size in self.axis_sizes.items() if size > 1)
        return sharding.axes_of(spec[batch_rank:]) & several

    def shard_bytes(self, aval: ShapedArray, declared: NamedSharding | None) -> int:
        axes = self.split_axes(sharding.spec_of(aval, declared))
        return aval.size * aval.dtype.itemsize // math.prod(self.axis_sizes[x] for x in axes)

    def unsplit_shapes(self, leaves: Sequence[Operand]) -> list[Shape]:
        """The leaves' shapes if their shards are unknown, so that `shard_bytes` counts it all."""
        return [leaf.aval.shape for leaf in leaves] if self.is_split_by_xla else []

    def emit(
        self,
        on_shard: ArrayFunction,
        operands: Sequence[Operand],
        in_specs: Sequence[PartitionSpec],
        out_specs: Sequence[PartitionSpec],
    ) -> list[ir.Value]:
        """Lowers `on_shard` for each device, and drops its last result: `launch`'s own scalar."""
        if mesh := self.mesh:
            on_shard = jax.shard_map(
                on_shard,
                mesh=mesh,
                in_specs=tuple(in_specs),
                out_specs=[*out_specs, PartitionSpec()],
                axis_names=frozenset(mesh.axis_names) - frozenset(mesh.manual_axes),
                check_vma=False,
            )
        return emit_jax(self.ctx, on_shard, operands)[:-1]


def device_count(ctx: mlir.LoweringRuleContext) -> int:
    """Over how many devices the arrays here may be split."""
    context = ctx.module_context.axis_context
    if isinstance(context, mlir.SPMDAxisContext):
        sizes = context.mesh.shape.items()
        return math.prod(size for axis, size in sizes if axis not in context.manual_axes)
    return getattr(context, "num_devices", 1)


def launch(
    op: str,
    operands: Sequence[jax.Array],
    results: Sequence[jax.ShapeDtypeStruct],
    attributes: Attributes,
    batch_rank: int,
    sums: Sums | None = None,
    aliases: Mapping[int, int] | None = None,
    after: Sequence[jax.Array] = (),
) -> list[jax.Array]:
    """Traces one FFI call, which waits for the scalars in `after`. See dataflow/ordering.py.

    Returns `results`, the array of sums if their grouping has one, and a scalar to wait for.
    """
    batch = operands[0].shape[:batch_rank]
    rows = math.prod(batch)
    attributes = attributes | {"rows": rows, "after": len(after)}
    workspace = []
    if sums:
        attributes["grouping"] = sums.grouping
        # A handler may not allocate, so the partial sums of its chunks are a result.
        workspace = [jax.ShapeDtypeStruct((*batch, sums.chunks(rows), sums.terms), sums.math)]
        if sums.grouping in (Grouping.TOTAL, Grouping.PER_LEAF):
            segments = len(sums.leaves) if sums.grouping == Grouping.PER_LEAF else 1
            results = [*results, jax.ShapeDtypeStruct((*batch, segments, sums.terms), sums.math)]
    aliases = {operand: result + len(workspace) for operand, result in (aliases or {}).items()}
    types = [*workspace, *results, jax.ShapeDtypeStruct((), np.float32)]
    call = jax.ffi.ffi_call(TARGET_PREFIX + op, types, input_output_aliases=aliases)
    values = list(call(*operands, *after, **{k: _typed(v) for k, v in attributes.items()}))
    return values if sums and sums.grouping == Grouping.PARTIAL else values[len(workspace) :]


def _typed(attribute: object) -> object:
    if isinstance(attribute, list):
        return np.array(attribute, np.int32)
    return np.int64(attribute) if isinstance(attribute, int) else attribute


def emit_jax(
    ctx: mlir.LoweringRuleContext, fun: ArrayFunction, operands: Sequence[Operand]
) -> list[ir.Value]:
    fun_ctx = ctx.replace(avals_in=[x.aval for x in operands], avals_out=None, tokens_out=None)
    return list(mlir.lower_fun(fun)(fun_ctx, *(operand.value for operand in operands)))


def emit_reference(
    ctx: mlir.LoweringRuleContext, call: Computation, operands: Sequence[Operand], reason: str
) -> list[ir.Value]:
    def reference(*arrays: jax.Array) -> list[jax.Array]:
        reporting.note_reference(call.name, [leaf.name for leaf in call.leaves], reason)
        return call.reference(*arrays)

    return emit_jax(ctx, reference, operands)
