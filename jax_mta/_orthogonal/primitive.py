"""The primitive that orthogonalizes leaves whose matrices have one short side, and its rules."""

import dataclasses
import itertools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.mlir import ir
from jax.interpreters import mlir

from jax_mta._base.eligibility import reference_reason
from jax_mta._base.reporting import Name
from jax_mta._base.sharding import Axes
from jax_mta._launch import primitive
from jax_mta._launch.custom_call import Operand, emit_reference
from jax_mta._native.backends import ORTHOGONALIZE
from jax_mta._orthogonal import iteration, lowering
from jax_mta._orthogonal.settings import Iteration
from jax_mta._orthogonal.work import NewtonSchulz, weighted_sum
from jax_mta._stacks.layout import Form, Item, Layout
from jax_mta._stacks.lowering import reference_reason as reason_not_to_stack

T = TypeVar("T")

# The precisions at which f32 matrices are multiplied no more exactly than f16 ones.
_LOW_PRECISIONS = None, "default", "fastest", "bfloat16", "BF16_BF16_F32", "F16_F16_F32"


class MatrixLeaf(NamedTuple):
    batch_rank: int
    form: Form
    name: Name
    # How an error names it, if it is a shard in a shard_map that the user has not vouched for.
    unchecked: str


@dataclasses.dataclass(frozen=True, repr=False)
class Orthogonalization:
    """Its operands are those of `NewtonSchulz`. See `primitive.Call` for what its methods do."""

    leaves: tuple[MatrixLeaf, ...]
    terms: int
    iteration: Iteration  # With the dtype that the user has named, or else the leaves'.
    has_named_dtype: bool
    # Of the results. The last pass looks through the cast from the iteration's dtype.
    wide: np.dtype
    mostly_skips: bool
    tracked: Axes  # The axes of a shard_map for which types say whether an array differs.

    name, scalar_count = ORTHOGONALIZE, 1

    def __repr__(self) -> str:
        return f"{self.name}[{len(self.leaves)} leaves]"

    @property
    def needs_x64(self) -> bool:
        return self.wide in (np.float64, np.complex128) or self.iteration.dtype == "float64"

    def split(self, operands: Sequence[T]) -> list[Sequence[T]]:
        """Each leaf's operands."""
        size = 1 + self.terms
        return [operands[1 + size * leaf :][:size] for leaf in range(len(self.leaves))]

    def work(self, *, on_gpu: bool, flushes_f16: bool) -> NewtonSchulz:
        own = self.iteration
        may_be_f16 = self.wide == np.float32 and own.precision in _LOW_PRECISIONS
        if flushes_f16 and not self.has_named_dtype:
            own = own._replace(dtype="float32") if own.dtype == "float16" else own
        elif on_gpu and may_be_f16 and not self.has_named_dtype:
            own = own._replace(dtype="float16")
        return NewtonSchulz(own, self.terms, packs_by_kernel=False, mostly_skips=self.mostly_skips)

    def kind(self, avals: Sequence[ShapedArray]) -> Hashable:
        """Calls of one kind can be merged."""
        varying = frozenset().union(*(each.manual_axis_type.varying for each in avals))
        row, side = (avals[1].shape[-1], avals[1].dtype), min(self.leaves[0].form.shape)
        return dataclasses.replace(self, leaves=()), varying, row, side

    def whole_matrices(self) -> list[tuple[str, Sequence[int], int]]:
        """For each result: its leaf, its arrays, and how many last axes must not be cut."""
        operands = self.split(range(1 + len(self.leaves) * (1 + self.terms)))
        return [
            (x.unchecked, own[1:], len(x.form.sizes) if x.unchecked else 0)
            for x, own in zip(self.leaves, operands, strict=True)
        ]

    def result_avals(self, avals: Sequence[ShapedArray]) -> list[ShapedArray]:
        def result(own: Sequence[ShapedArray]) -> ShapedArray:
            varying = frozenset().union(*(each.manual_axis_type.varying for each in own))
            manual = own[-1].manual_axis_type.update(varying=varying)
            return own[-1].update(dtype=self.wide, weak_type=False, manual_axis_type=manual)

        return list(map(result, self.split(avals)))

    def pruned(self, used_results: Sequence[bool]) -> tuple[Self, list[bool]]:
        leaves = tuple(itertools.compress(self.leaves, used_results))
        needed = [True, *(used for used in used_results for _ in range(1 + self.terms))]
        return dataclasses.replace(self, leaves=leaves), needed

    def reference(self, *operands: jax.Array) -> list[jax.Array]:
        """Leaf by leaf. XLA splits the products as it likes."""
        pairs = zip(self.leaves, self.split(operands), strict=True)
        return [self._leaf_reference(leaf.form, operands[0], *own) for leaf, own in pairs]

    def _leaf_reference(
        self, form: Form, skip: jax.Array, scalars: jax.Array, *arrays: jax.Array
    ) -> jax.Array:
        # The result of a skipped step is dropped, but a NaN would still spoil a derivative.
        x = weighted_sum(scalars, [jnp.where(skip, 1, array) for array in arrays])
        if x.size == 0:
            return x.astype(self.wide)
        (stack,) = iteration.orthogonalize(self.iteration, [form.arranged(x)], [scalars])
        return form.restored(stack.astype(self.wide), jax.typeof(x))


def _batch(
    operands: Sequence[jax.Array], axes: primitive.BatchAxes, *, call: Orthogonalization
) -> tuple[list[jax.Array], primitive.BatchAxes]:
    """The members of a vmap are just further matrices."""
    split, leaves, out_axes = call.split, [], []
    batched = [operands[0].all()]
    for leaf, own, own_axes in zip(call.leaves, split(operands), split(axes), strict=True):
        if is_mapped := any(axis is not None for axis in own_axes):
            own = jax.vmap(lambda *xs: xs, tuple(own_axes))(*own)
        batched += own
        leaves.append(leaf._replace(batch_rank=leaf.batch_rank + is_mapped))
        out_axes.append(0 if is_mapped else None)
    call = dataclasses.replace(call, leaves=tuple(leaves))
    return run(call, batched), out_axes


def _lower(
    ctx: mlir.LoweringRuleContext, *values: ir.Value, call: Orthogonalization
) -> list[ir.Value]:
    avals: Sequence[Any] = ctx.avals_in
    operands = list(map(Operand, values, avals))
    if reason := reason_not_to_stack(ctx, values):
        return emit_reference(ctx, call, operands, reason)
    platform = primitive.platforms(ctx)[0]
    flushes = platform == "rocm" and lowering.flushes_f16(ctx)
    work = call.work(on_gpu=platform in ("cuda", "rocm"), flushes_f16=flushes)
    names = [leaf.name for leaf in call.leaves]
    row = Form.plain(avals[1].shape[-1:])
    items = (
        Item(x.batch_rank, (row, *[x.form] * call.terms), (x.form,), call.terms)
        for x in call.leaves
    )
    return lowering.lower(ctx, work, Layout(1, tuple(items)), names, call.tracked, operands)


def run(call: Orthogonalization, operands: Sequence[jax.Array]) -> list[jax.Array]:
    leaves = call.split([jax.typeof(operand) for operand in operands])
    reasons = (reference_reason(own[1:]) for own in leaves)
    if reason := next(filter(None, reasons), None):
        return primitive.run(call, operands, reason)
    return orthogonalize_p.bind(*operands, call=call)


orthogonalize_p = primitive.define("jax_mta_orthogonalize", _batch, _lower)
