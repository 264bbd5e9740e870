"""Lowers an elementwise op: in how many custom calls, and what they write in place."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.mlir import ir

from jax_mta._base import reporting
from jax_mta._launch import traffic
from jax_mta._launch.custom_call import Operand, Target, emit_jax
from jax_mta._launch.dataflow.bypass import before_upcast
from jax_mta._launch.dataflow.ownership import Owner, owner_of
from jax_mta._launch.elementwise_types import CallSpec, PlacedLeaf
from jax_mta._launch.kernel_call import CustomCall, pointers, split_as_the_batch
from jax_mta._launch.producers import is_moved_in

# On CPU, XLA's time to compile one aliased call is cubic in its leaves. On GPU it is quadratic, and
# a call is one full 32KB table.
CPU_LEAVES_PER_CALL = 64

# All of a call's gradients are alive at once.
MAX_GRADIENT_BYTES_PER_CALL = 1 << 28

# XLA's scheduler counts a call's results as new memory, even those that are in place. If it takes
# them for the peak, it stops minimizing the real peak, in the model that computes the gradients.
MAX_RESULT_BYTES_AFTER_A_MODEL = 3 << 27

# What comes from host memory is on the device for as long as its call runs, so a large leaf that is
# not left to XLA gets a call of its own. Bringing in this much takes far longer than a launch.
MAX_OFFLOADED_BYTES_PER_CALL = 1 << 20


def lower(call: CallSpec, target: Target, operands: Sequence[Operand]) -> list[ir.Value]:
    ctx = target.ctx
    scalars, arrays = call.split_operands(operands)
    leaves = list(map(PlacedLeaf, call.leaves, arrays, call.split_results(ctx.avals_out)))
    for leaf in leaves:
        _choose_aliases(call, leaf)
    batches = list(_cut_into_calls(call, leaves, target))
    attributes_of, table = call.attributes(target, batches), call.scalar_table(target, scalars)
    table = split_as_the_batch(call, target, table, leaves[0])
    norms: list[Operand] = []
    buffers = list(scalars[len(scalars) - len(call.buffers) :])
    for batch in batches:
        norms += CustomCall(call, target, table, buffers, batch).emit(attributes_of(batch))
    reporting.log_kernel(call.name, target.backend.platform, len(leaves), len(batches))
    if record := reporting.record():
        for batch in batches:
            traffic.report(record, call, target, batch)
        record.advice += traffic.advice(call, leaves)

    results = [result for leaf in leaves for result in leaf.results]
    results += (written.value for written in itertools.compress(buffers, call.buffers))
    results += (result for leaf in leaves for result in leaf.axis_sums)
    if call.norms:
        results += emit_jax(ctx, lambda *parts: [jnp.concatenate(parts, -2)], norms)
    return results


def _choose_aliases(call: CallSpec, leaf: PlacedLeaf) -> None:
    """Picks the operand that each result overwrites, after bypassing the upcasts of inputs.

    XLA copies an operand that is aliased but still needed, or donated but not aliased.
    """

    def first_to_fit(result: int, arrays: Sequence[int], *owners: Owner) -> int | None:
        aval = leaf.result_avals[result]
        for array in arrays:
            operand = leaf.operands[array]
            fits = aval and operand and aval.dtype == operand.aval.dtype
            if fits and owner_of(operand) in owners:
                return array
        return None

    replaced, spare = call.roles(leaf.spec)
    for array, operand in enumerate(leaf.operands):
        if operand and array not in replaced:
            leaf.operands[array] = before_upcast(operand)
    aliases, free = [], list(spare)
    for array in range(len(leaf.operands)):
        if array in replaced:
            alias = first_to_fit(array, [array], Owner.DONATED, Owner.CARRIED, Owner.COMPUTED)
            leaf.is_undonated |= alias is None and first_to_fit(array, [array], Owner.KEPT) == array
        else:  # Unlike a parameter that is being replaced, an input may well be read after us.
            own = [array] if array in free else []
            alias = first_to_fit(array, own + free, Owner.DONATED)
            if alias is None and not call.is_step:
                alias = first_to_fit(array, own, Owner.CARRIED)
            free = [each for each in free if each != alias]
        aliases.append(alias)
    leaf.aliases = aliases


def _cut_into_calls(
    call: CallSpec, leaves: Sequence[PlacedLeaf], target: Target
) -> Iterator[list[PlacedLeaf]]:
    """Yields the leaves of each custom call, in order and within the limits above."""
    max_leaves = CPU_LEAVES_PER_CALL
    if target.backend.platform != "cpu":
        max_leaves = target.backend.native.table_capacity(pointers(leaves), large=True)
    batch: list[PlacedLeaf] = []
    gradient_bytes = result_bytes = offloaded_bytes = 0
    for leaf in leaves:
        spare = call.roles(leaf.spec)[1] if call.frees_gradients else ()
        gradients = [leaf.operands[array] for array in spare if leaf.operands[array]]
        follows_a_model = any(owner_of(each) is Owner.COMPUTED for each in gradients)
        results = _bytes(filter(None, leaf.result_avals)) if follows_a_model else 0
        offloaded = _offloaded_bytes(leaf)
        if (
            len(batch) == max_leaves
            or gradient_bytes >= MAX_GRADIENT_BYTES_PER_CALL
            or (result_bytes and result_bytes + results > MAX_RESULT_BYTES_AFTER_A_MODEL)
            or (offloaded_bytes and offloaded_bytes + offloaded > MAX_OFFLOADED_BYTES_PER_CALL)
        ):
            yield batch
            batch, gradient_bytes, result_bytes, offloaded_bytes = [], 0, 0, 0
        batch.append(leaf)
        gradient_bytes += max((_bytes([each.aval]) for each in gradients), default=0)
        result_bytes += results
        offloaded_bytes += offloaded
    yield batch


def _offloaded_bytes(leaf: PlacedLeaf) -> int:
    return _bytes(each.aval for each in leaf.operands if each and is_moved_in(each))


def _bytes(avals: Iterable[ShapedArray]) -> int:
    return sum(aval.size * aval.dtype.itemsize for aval in avals)
