"""The sum of squares over many leaves."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.interpreters import mlir

from jax_mta.runtime import primitive, reporting
from jax_mta.runtime.backends import Backend
from jax_mta.runtime.custom_call import Operand, absorb_upcast, emit_call
from jax_mta.runtime.eligibility import math_dtype, reference_reason, widen


@dataclasses.dataclass(frozen=True)
class SumSquaresCall:
    math: np.dtype
    leaf_count: int
    name = "sum_squares"

    def result_avals(self, avals: Sequence[ShapedArray]) -> list[ShapedArray]:
        return [ShapedArray((), self.math)]

    def reference(self, *leaves: jax.Array) -> list[jax.Array]:
        total = jnp.zeros((), self.math)
        for leaf in leaves:
            wide = widen(leaf, self.math)
            total += jnp.sum((wide.conj() * wide).real)
        return [total]

    def pruned(self, used_results: Sequence[bool]) -> tuple["SumSquaresCall", list[bool]]:
        return self, [True] * self.leaf_count

    def lower(
        self, ctx: mlir.LoweringRuleContext, backend: Backend, operands: Sequence[Operand]
    ) -> list[Any]:
        # A handler may not allocate, so its workspace, one sum per chunk, is a second result.
        chunk = backend.native.REDUCTION_CHUNK
        chunks = sum(-(-operand.aval.size // chunk) for operand in operands)
        results = [ctx.avals_out[0], ShapedArray((chunks,), self.math)]
        total, _ = emit_call(ctx, self.name, list(map(absorb_upcast, operands)), results)
        reporting.log_kernel(self.name, backend.platform, self.leaf_count, calls=1)
        return [total]


def sum_squares(leaves: Sequence[jax.Array]) -> jax.Array:
    """Adds up the squared magnitudes of all elements, in f32 or, if any leaf needs it, f64."""
    math = math_dtype(leaf.dtype for leaf in leaves)
    leaves = [leaf for leaf in leaves if leaf.size != 0]
    reasons = [reference_reason([jax.typeof(leaf)]) for leaf in leaves]
    reporting.log_reference(SumSquaresCall.name, reasons)
    by_reference = [leaf for leaf, reason in zip(leaves, reasons, strict=True) if reason]
    by_kernel = [leaf for leaf, reason in zip(leaves, reasons, strict=True) if not reason]

    totals = []
    if by_kernel:
        totals += primitive.bind(SumSquaresCall(math, len(by_kernel)), *by_kernel)
    if by_reference or not by_kernel:
        totals += SumSquaresCall(math, len(by_reference)).reference(*by_reference)
    return sum(totals[1:], totals[0])
