"""Emits FFI calls in the format of docs/architecture.md, and the references that replace them."""

import enum
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.core import ShapedArray
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jax_mta._base import reporting, sharding
from jax_mta._native.backends import TARGET_PREFIX, Backend


class Grouping(enum.IntEnum):
    """How sums come back, as in ffi/call_frame.h."""

    TOTAL = 0  # One array, with the sums over all leaves.
    PER_LEAF = 1  # One array, with the sums of each leaf.
    APART = 2  # For each leaf, an array with its finished result.
    PARTIAL = 3  # Only the workspace, with the sums of each chunk.


class Sums(NamedTuple):
    terms: int
    math: np.dtype
    grouping: Grouping
    chunk: int
    leaves: Sequence[jax.Array]

    def chunks(self, rows: int) -> int:
        """In one member of the batch. A leaf may have any shape, as the kernel sees none."""
        return sum(-(-(leaf.size // rows) // self.chunk) for leaf in self.leaves)


class Operand(NamedTuple):
    value: Any
    aval: ShapedArray


class Target(NamedTuple):
    """Where a call's kernels go. With a mesh, each device runs them on its shards."""

    ctx: mlir.LoweringRuleContext
    backend: Backend
    mesh: AbstractMesh | None

    @property
    def is_split_by_xla(self) -> bool:
        """Whether there are several devices, and only XLA will know each one's shards."""
        return not self.mesh and sharding.device_count(self.ctx) > 1

    @property
    def axis_sizes(self) -> Mapping[Any, int]:
        return self.mesh.shape if self.mesh else {}

    def split_axes(self, specs: Sequence[PartitionSpec], batch_rank: int) -> list[frozenset[Any]]:
        """For each leaf, the mesh axes over which one member of a batch is split."""
        several = frozenset(axis for axis, size in self.axis_sizes.items() if size > 1)
        return [sharding.axes_of(spec[batch_rank:]) & several for spec in specs]

    def bytes_of(self, aval: ShapedArray, told: NamedSharding | None) -> int:
        """On one device."""
        axes = self.split_axes([sharding.spec_of(aval, told)], batch_rank=0)[0]
        shards = math.prod(self.axis_sizes[axis] for axis in axes)
        return aval.size * aval.dtype.itemsize // shards

    def unsplit_shapes(self, leaves: Sequence[Operand]) -> list[tuple[int, ...]]:
        """Of the leaves for which `bytes_of` can only give the whole array's."""
        return [leaf.aval.shape for leaf in leaves if self.is_split_by_xla]

    def emit(
        self,
        on_shard: Any,
        operands: Sequence[Operand],
        in_specs: Sequence[PartitionSpec],
        out_specs: Sequence[PartitionSpec],
    ) -> list[Any]:
        """`on_shard` ends its results as `launch` does, with a scalar that is not returned here."""
        if self.mesh:
            out_specs = [*out_specs, PartitionSpec()]
            on_shard = sharding.per_shard(on_shard, self.mesh, in_specs, out_specs)
        return emit_jax(self.ctx, on_shard, operands)[:-1]


def launch(
    op: str,
    operands: Sequence[jax.Array],
    results: Sequence[jax.ShapeDtypeStruct],
    batch_rank: int,
    sums: Sums | None = None,
    aliases: Mapping[int, int] | None = None,
    after: Sequence[jax.Array] = (),
    **given: Sequence[int] | int | str | bytes,
) -> list[jax.Array]:
    """Returns the results, and then the sums, unless those are apart. See `Grouping`.

    The call runs `after` those scalars, and last returns one of its own. See ordering.py.
    """
    batch = operands[0].shape[:batch_rank]
    rows = math.prod(batch)
    attributes: dict[str, Any] = {name: _attribute(value) for name, value in given.items()}
    attributes |= {"rows": np.int64(rows), "after": np.int64(len(after))}
    workspace = []
    if sums:
        attributes["grouping"] = np.int64(sums.grouping)
        # A handler may not allocate, so the partial sums of its chunks are a result.
        workspace = [jax.ShapeDtypeStruct((*batch, sums.chunks(rows), sums.terms), sums.math)]
        if sums.grouping in (Grouping.TOTAL, Grouping.PER_LEAF):
            segments = len(sums.leaves) if sums.grouping == Grouping.PER_LEAF else 1
            results = [*results, jax.ShapeDtypeStruct((*batch, segments, sums.terms), sums.math)]
    aliases = {operand: result + len(workspace) for operand, result in (aliases or {}).items()}
    types = [*workspace, *results, jax.ShapeDtypeStruct((), np.float32)]
    call = jax.ffi.ffi_call(TARGET_PREFIX + op, types, input_output_aliases=aliases)
    values = list(call(*operands, *after, **attributes))
    return values if sums and sums.grouping == Grouping.PARTIAL else values[len(workspace) :]


def _attribute(value: Any) -> Any:
    if isinstance(value, list):
        return np.array(value, np.int32)
    return np.int64(value) if isinstance(value, int) else value


def emit_jax(ctx: mlir.LoweringRuleContext, fun: Any, operands: Sequence[Operand]) -> list[Any]:
    """Lowers a JAX function that returns a list."""
    avals = [operand.aval for operand in operands]
    fun_ctx = ctx.replace(avals_in=avals, avals_out=None, tokens_out=None)
    return list(mlir.lower_fun(fun)(fun_ctx, *(operand.value for operand in operands)))


def emit_reference(
    ctx: mlir.LoweringRuleContext, call: Any, operands: Sequence[Operand], reason: str
) -> list[Any]:
    def reference(*arrays: jax.Array) -> list[jax.Array]:
        reporting.note_reference(call.name, [leaf.name for leaf in call.leaves], reason)
        return call.reference(*arrays)

    return emit_jax(ctx, reference, operands)
