"""For `explain`: the bytes that an elementwise call moves, and what it could do without."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from jax_mta._base.windows import RUN
from jax_mta._launch.custom_call import Target

if TYPE_CHECKING:
    from jax_mta._launch.elementwise import ElementwiseCall
    from jax_mta._launch.kernel_call import PlacedLeaf


def count_bytes(
    call: ElementwiseCall, target: Target, leaves: Sequence[PlacedLeaf]
) -> tuple[int, int]:
    """What the kernel moves, and that without the updates, which need never be stored."""
    moved = updates = 0
    for leaf in leaves:
        avals = [x.aval if x and call.op.reads_inputs else None for x in leaf.operands]
        inputs, outputs = (
            [target.bytes_of(aval, leaf.spec.sharding) if aval else 0 for aval in each]
            for each in (avals, leaf.result_avals)
        )
        moved += sum(inputs + outputs)
        updates += outputs[0] if call.is_step else 0
        for _, window in leaf.spec.windows:
            whole = target.bytes_of(leaf.first.aval.update(dtype=window.dtype), leaf.spec.sharding)
            moved += -(-whole // RUN) if window.per_run else whole
    return moved, moved - updates


def advise(call: ElementwiseCall, leaves: Sequence[PlacedLeaf]) -> Iterator[str]:
    """For the leaves that take a kernel."""
    for leaf in leaves:
        # What a generated kernel replaces is a guess, which may be an array that the user needs.
        is_sure = call.is_step or all(home is None for home in leaf.homes)
        if leaf.is_undonated and is_sure and call.frees_gradients:
            caller = leaf.spec.name.caller
            yield f"{caller} writes new arrays. Donate parameters and state to save that memory."
