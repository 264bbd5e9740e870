"""Lowers a step: which leaves take the kernel, in how many calls, and which arrays in place."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
from jax.core import ShapedArray
from jax.interpreters import mlir

from jax_mta.runtime import reporting
from jax_mta.runtime.backends import Backend
from jax_mta.runtime.custom_call import (
    DTYPE_CODES,
    Operand,
    Ownership,
    absorb_upcast,
    comes_from_arithmetic,
    emit_call,
    emit_jax,
)

if TYPE_CHECKING:
    from jax_mta.runtime.step_call import LeafSpec, StepCall

# XLA's time to compile one aliased call is cubic in its leaves on CPU. On GPU it is quadratic, and
# a call is one full 32KB table.
CPU_LEAVES_PER_CALL = 64

# All of a call's gradients are alive at once.
MAX_GRADIENT_BYTES_PER_CALL = 1 << 28

# An update that other code reads costs the kernel an extra pass, where XLA would fuse the reference
# into the reader. From this many elements on, that costs more than the launch that it saves.
LIVE_UPDATE_ELEMENTS = 1 << 16


@dataclasses.dataclass
class _Leaf:
    spec: LeafSpec
    operands: list[Any]
    result_avals: list[Any]
    in_place: Sequence[bool] = ()
    results: list[Any] = dataclasses.field(default_factory=list)

    @property
    def grad(self) -> Operand:
        return self.operands[0]


def lower(
    call: StepCall, ctx: mlir.LoweringRuleContext, backend: Backend, operands: Sequence[Operand]
) -> list[Any]:
    scalars, arrays = call.split_operands(operands)
    leaves = list(map(_Leaf, call.leaves, arrays, call.split_results(ctx.avals_out)))
    reasons = [_reference_reason(leaf, call.eager) for leaf in leaves]
    by_reference = [leaf for leaf, reason in zip(leaves, reasons, strict=True) if reason]
    by_kernel = [leaf for leaf, reason in zip(leaves, reasons, strict=True) if not reason]

    if by_reference:
        reporting.log_reference(call.name, reasons)
        part = dataclasses.replace(call, leaves=tuple(leaf.spec for leaf in by_reference))
        given = [operand for leaf in by_reference for operand in leaf.operands if operand]
        _hand_out(emit_jax(ctx, part.reference, [*scalars, *given]), by_reference)

    if by_kernel:
        ownership = Ownership()
        for leaf in by_kernel:
            leaf.operands[0] = absorb_upcast(leaf.grad)
            leaf.in_place = [_in_place(leaf, i, ownership) for i in range(len(leaf.operands))]
        (stacked,) = emit_jax(ctx, lambda *values: [jnp.stack(values)], scalars)
        vector = Operand(stacked, ShapedArray((len(scalars),), call.math))
        batches = list(_batches(by_kernel, _leaves_per_call(by_kernel, backend)))
        for batch in batches:
            _emit_kernel(ctx, call.name, vector, batch)
        reporting.log_kernel(call.name, backend.platform, len(by_kernel), len(batches))

    return [result for leaf in leaves for result in leaf.results]


def _reference_reason(leaf: _Leaf, eager: bool) -> str | None:
    if leaf.grad.aval.size == 0:
        return "the leaf is empty"
    if eager or not leaf.spec.wanted[0]:
        return None
    if leaf.grad.aval.size >= LIVE_UPDATE_ELEMENTS:
        return "other code reads the update of a large leaf"
    if comes_from_arithmetic(leaf.grad):
        return "other code computes the gradient and reads the update, and XLA can fuse all three"
    return None


def _in_place(leaf: _Leaf, array: int, ownership: Ownership) -> bool:
    # XLA copies an operand that is aliased but kept by the caller, or donated but not aliased.
    operand, result = leaf.operands[array], leaf.result_avals[array]
    if result is None or result.dtype != operand.aval.dtype:
        return False
    # Other code may well read a gradient after us, and then too an alias would cost a copy.
    return ownership.is_donated(operand) if array == 0 else not ownership.is_kept(operand)


def _leaves_per_call(leaves: Sequence[_Leaf], backend: Backend) -> int:
    if backend.platform == "cpu":
        return CPU_LEAVES_PER_CALL
    pointers = 0
    for array in range(len(leaves[0].operands)):
        users = [leaf for leaf in leaves if leaf.spec.given[array]]
        written = any(leaf.spec.wanted[array] for leaf in users)
        pointers += bool(users) + (written and not all(leaf.in_place[array] for leaf in users))
    return backend.native.table_capacity(pointers, large=True)


def _batches(leaves: Sequence[_Leaf], max_leaves: int) -> Iterator[list[_Leaf]]:
    batch: list[_Leaf] = []
    gradient_bytes = 0
    for leaf in leaves:
        if len(batch) == max_leaves or gradient_bytes >= MAX_GRADIENT_BYTES_PER_CALL:
            yield batch
            batch, gradient_bytes = [], 0
        batch.append(leaf)
        gradient_bytes += leaf.grad.aval.size * leaf.grad.aval.dtype.itemsize
    yield batch


def _emit_kernel(
    ctx: mlir.LoweringRuleContext, op: str, scalars: Operand, leaves: Sequence[_Leaf]
) -> None:
    operands, aliases, slots = [scalars], {}, []
    results: list[ShapedArray] = []
    for leaf in leaves:
        mask = 0
        for array, (operand, result) in enumerate(
            zip(leaf.operands, leaf.result_avals, strict=True)
        ):
            if leaf.in_place[array]:
                aliases[len(operands)] = len(results)
            if operand is not None:
                operands.append(operand)
                mask |= 1 << (2 * array)
            if result is not None:
                results.append(result)
                mask |= 2 << (2 * array)
        slots.append(mask)
    values = emit_call(
        ctx,
        op,
        operands,
        results,
        aliases,
        slots=slots,
        flags=[leaf.spec.flags for leaf in leaves],
        update_dtypes=[DTYPE_CODES[leaf.spec.types[0].dtype] for leaf in leaves],
    )
    _hand_out(values, leaves)


def _hand_out(values: Sequence[Any], leaves: Sequence[_Leaf]) -> None:
    remaining = iter(values)
    for leaf in leaves:
        leaf.results = [next(remaining) for wanted in leaf.spec.wanted if wanted]
