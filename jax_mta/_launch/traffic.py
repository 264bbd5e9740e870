"""Tells `explain` about an elementwise call: its kernels, the bytes that they move, and advice."""

import math
from collections.abc import Sequence

from jax_mta._base.reporting import KernelCall, Record
from jax_mta._base.slots import Access
from jax_mta._base.windows import BLOCK
from jax_mta._launch.custom_call import Target
from jax_mta._launch.elementwise_types import CallSpec, PlacedLeaf
from jax_mta._launch.kernel_call import pointers


def report(record: Record, call: CallSpec, target: Target, leaves: Sequence[PlacedLeaf]) -> None:
    """Records one custom call."""
    names, firsts = [leaf.spec.name for leaf in leaves], [leaf.first for leaf in leaves]
    sizes = _count_bytes(call, target, leaves)
    entry = KernelCall(call.name, target.backend.platform, names, pointers(leaves), *sizes)
    # The handler makes a leaf of each row of a positional call.
    rows = math.prod(firsts[0].aval.shape[: call.batch_rank * call.is_positional])
    record.calls.append(entry._replace(unsplit_shapes=target.unsplit_shapes(firsts), rows=rows))


def _count_bytes(call: CallSpec, target: Target, leaves: Sequence[PlacedLeaf]) -> tuple[int, int]:
    """What the kernel moves, and that without the updates, which need never be stored."""
    moved = updates = 0
    for leaf in leaves:
        declared, update = leaf.spec.sharding, leaf.result_avals[0]
        read = [each.aval for each in leaf.operands if each and call.op.reads_inputs]
        moved += sum(target.shard_bytes(x, declared) for x in read + leaf.result_avals if x)
        updates += target.shard_bytes(update, declared) if call.is_step and update else 0
        for _, window in (x for x in leaf.spec.windows if x[1].access == Access.FULL):
            whole = target.shard_bytes(leaf.first.aval.update(dtype=window.dtype), declared)
            moved += -(-whole // BLOCK) if window.per_block else whole
    return moved, moved - updates


def advice(call: CallSpec, leaves: Sequence[PlacedLeaf]) -> list[str]:
    # What a generated kernel replaces is a guess, which may be an array that the user needs.
    sure = (x for x in leaves if call.is_step or all(array is None for array in x.aliases))
    callers = (x.spec.name.caller for x in sure if x.is_undonated and call.frees_gradients)
    return [
        f"{caller} writes new arrays. Donate parameters and state to save that memory."
        for caller in dict.fromkeys(callers)
    ]
