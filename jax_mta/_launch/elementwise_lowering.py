"""Lowers an elementwise op: which leaves take the kernel, in how many calls, and what in place."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp

from jax_mta._base import reporting
from jax_mta._launch import optax_clip, policy, traffic
from jax_mta._launch.custom_call import Operand, Target, emit_jax, emit_reference
from jax_mta._launch.kernel_call import CustomCall, PlacedLeaf, hand_out
from jax_mta._launch.ownership import Owner, Ownership
from jax_mta._launch.producers import (
    absorb_upcast,
    comes_from_arithmetic,
    is_moved_in,
    needs_its_own_pass,
)

if TYPE_CHECKING:
    from jax_mta._launch.elementwise import ElementwiseCall

# XLA's time to compile one aliased call is cubic in its leaves on CPU. On GPU it is quadratic, and
# a call is one full 32KB table.
CPU_LEAVES_PER_CALL = 64

# All of a call's gradients are alive at once.
MAX_GRADIENT_BYTES_PER_CALL = 1 << 28

# XLA's scheduler counts a call's results as new memory, even those that are in place. If they make
# the peak in its eyes, it stops caring for the real one, in the model that computes the gradients.
MAX_RESULT_BYTES_AFTER_A_MODEL = 3 << 27

# What comes from host memory is on the device for as long as its call runs, so a large leaf that is
# not left to XLA gets a call of its own. Bringing in this much takes far longer than a launch.
MAX_OFFLOADED_BYTES_PER_CALL = 1 << 20


def lower(call: ElementwiseCall, target: Target, operands: Sequence[Operand]) -> list[Any]:
    ctx = target.ctx
    scalars, arrays = call.split_operands(operands)
    leaves = list(map(PlacedLeaf, call.leaves, arrays, call.split_results(ctx.avals_out)))
    by_kernel = _leave_to_xla(call, target, scalars, leaves, _reference_reason)
    if by_kernel and call.is_step:
        scalars = [optax_clip.absorb(target, scalars[0], by_kernel), *scalars[1:]]
        by_kernel = _leave_to_xla(call, target, scalars, by_kernel, _gradient_reason)

    norms: list[Operand] = []
    batches = []
    buffers = list(scalars[len(scalars) - len(call.buffers) :])
    if by_kernel:
        ownership = Ownership(ctx)
        for leaf in by_kernel:
            _place(call, leaf, ownership)
        batches = list(_batches(call, by_kernel, target, ownership))
        attributes_of = call.attributes(target, batches)
        table = call.scalar_table(target, scalars)
        for batch in batches:
            norms += CustomCall(call, target, table, buffers, batch).emit(attributes_of(batch))
        reporting.log_kernel(call.name, target.backend.platform, len(by_kernel), len(batches))
    if record := reporting.record():
        record.calls += (_describe(call, target, batch) for batch in batches)
        record.kernel_sizes.update(leaf.first.aval.size for leaf in by_kernel)
        record.has_optax_clip |= any(leaf.has_optax_clip for leaf in by_kernel)
        record.advice += dict.fromkeys(traffic.advise(call, by_kernel))

    results = [result for leaf in leaves for result in leaf.results]
    results += [each.value for each, written in zip(buffers, call.buffers, strict=True) if written]
    if call.norms:
        results += emit_jax(ctx, lambda *parts: [jnp.concatenate(parts, -2)], norms)
    return results


def _leave_to_xla(
    call: ElementwiseCall,
    target: Target,
    scalars: Sequence[Operand],
    leaves: Sequence[PlacedLeaf],
    reason_for: Callable[[ElementwiseCall, Target, PlacedLeaf], str | None],
) -> list[PlacedLeaf]:
    """Emits the reference for the leaves that have a reason, and returns the others."""
    by_reason: dict[str | None, list[PlacedLeaf]] = {}
    for leaf in leaves:
        by_reason.setdefault(reason_for(call, target, leaf), []).append(leaf)
    by_kernel = by_reason.pop(None, [])
    for reason, members in by_reason.items():
        part = dataclasses.replace(call, leaves=tuple(leaf.spec for leaf in members))
        given = [operand for leaf in members for operand in leaf.operands if operand]
        hand_out(emit_reference(target.ctx, part, [*scalars, *given], str(reason)), members)
    return by_kernel


def _describe(
    call: ElementwiseCall, target: Target, leaves: Sequence[PlacedLeaf]
) -> reporting.KernelCall:
    names = [leaf.spec.name for leaf in leaves]
    sizes = traffic.count_bytes(call, target, leaves)
    found = reporting.KernelCall(
        call.name, target.backend.platform, names, pointers(leaves), *sizes
    )
    return found._replace(unsplit_shapes=target.unsplit_shapes([leaf.first for leaf in leaves]))


def _reference_reason(call: ElementwiseCall, target: Target, leaf: PlacedLeaf) -> str | None:
    size, on_cpu = leaf.first.aval.size, target.backend.platform == "cpu"
    if call.op.calls_libm and (reason := policy.libm_reason(size, on_cpu)):
        return reason
    is_plain_step = call.is_step and not call.norms
    if is_plain_step and (reason := policy.offload_reason(size)) and _offloaded_bytes(leaf):
        return reason
    if call.is_step and not call.eager and leaf.spec.wanted[0]:
        return policy.live_update_reason(size, comes_from_arithmetic(leaf.first))
    return None


def _gradient_reason(call: ElementwiseCall, target: Target, leaf: PlacedLeaf) -> str | None:
    # XLA takes far more passes than a kernel for a step that has norms of its own.
    if call.norms or any(call.per_leaf) or not leaf.operands[0]:
        return None
    reason = policy.own_pass_reason(leaf.first.aval.size)
    return reason if reason and needs_its_own_pass(leaf.operands[0]) else None


def _place(call: ElementwiseCall, leaf: PlacedLeaf, ownership: Ownership) -> None:
    """Narrows the operands that are only read, and finds the results their buffers.

    XLA copies an operand that is aliased but still needed, or donated but not aliased.
    """

    def home(result: int, arrays: Sequence[int], owners: Sequence[Owner]) -> int | None:
        aval = leaf.result_avals[result]
        for array in arrays:
            operand = leaf.operands[array]
            fits = aval and operand and aval.dtype == operand.aval.dtype
            if fits and ownership.of(operand) in owners:
                return array
        return None

    replaced, spare = call.roles(leaf.spec)
    arrays, free = range(len(leaf.operands)), list(spare)
    for array in arrays:
        if array not in replaced:
            leaf.operands[array] = leaf.operands[array] and absorb_upcast(leaf.operands[array])
    homes = []
    for array in arrays:
        if array in replaced:
            homes.append(home(array, [array], [Owner.DONATED, Owner.CARRIED, Owner.COMPUTED]))
            leaf.is_undonated |= homes[-1] is None and home(array, [array], [Owner.KEPT]) == array
            continue
        # Other code may well read an input after us, while a parameter is being replaced.
        own = [array] if array in free else []
        found = home(array, own + free, [Owner.DONATED])
        if found is None and not call.is_step:
            found = home(array, own, [Owner.CARRIED])
        free = [each for each in free if each != found]
        homes.append(found)
    leaf.homes = homes


def pointers(leaves: Sequence[PlacedLeaf]) -> int:
    """How many pointers the planner will store for each leaf."""
    count, slots = 0, [dict(leaf.spec.windows) for leaf in leaves]
    for array in range(len(leaves[0].operands)):
        is_read = is_written = is_apart = False
        for leaf, windows in zip(leaves, slots, strict=True):
            source, sink = windows.get(2 * array), windows.get(2 * array + 1)
            is_read |= leaf.spec.given[array] or bool(source)
            is_written |= leaf.spec.wanted[array] or bool(sink)
            has_own = leaf.spec.given[array] or leaf.spec.wanted[array]
            is_apart |= source != sink or (has_own and leaf.homes[array] != array)
        count += is_read + (is_written and is_apart)
    return count


def _leaves_per_call(leaves: Sequence[PlacedLeaf], target: Target) -> int:
    if target.backend.platform == "cpu":
        return CPU_LEAVES_PER_CALL
    return target.backend.native.table_capacity(pointers(leaves), large=True)


def _batches(
    call: ElementwiseCall, leaves: Sequence[PlacedLeaf], target: Target, ownership: Ownership
) -> Iterator[list[PlacedLeaf]]:
    max_leaves = _leaves_per_call(leaves, target)
    batch: list[PlacedLeaf] = []
    gradient_bytes = result_bytes = offloaded_bytes = 0
    for leaf in leaves:
        spare = call.roles(leaf.spec)[1] if call.frees_gradients else ()
        gradients = [leaf.operands[array] for array in spare if leaf.operands[array]]
        follows_a_model = any(ownership.of(each) is Owner.COMPUTED for each in gradients)
        results = sum(_bytes(aval) for aval in leaf.result_avals if aval and follows_a_model)
        offloaded = _offloaded_bytes(leaf)
        is_full = len(batch) == max_leaves or gradient_bytes >= MAX_GRADIENT_BYTES_PER_CALL
        is_full |= result_bytes > 0 and result_bytes + results > MAX_RESULT_BYTES_AFTER_A_MODEL
        is_full |= (
            offloaded_bytes > 0 and offloaded_bytes + offloaded > MAX_OFFLOADED_BYTES_PER_CALL
        )
        if is_full:
            yield batch
            batch, gradient_bytes, result_bytes, offloaded_bytes = [], 0, 0, 0
        batch.append(leaf)
        gradient_bytes += max((_bytes(each.aval) for each in gradients), default=0)
        result_bytes += results
        offloaded_bytes += offloaded
    yield batch


def _offloaded_bytes(leaf: PlacedLeaf) -> int:
    return sum(_bytes(each.aval) for each in leaf.operands if each and is_moved_in(each))


def _bytes(aval: Any) -> int:
    return aval.size * aval.dtype.itemsize
