"""For `explain`: the bytes that an elementwise call moves, and what it could do without."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from jax_mta.runtime.custom_call import Target
from jax_mta.runtime.producers import optax_function_behind
from jax_mta.runtime.windows import RUN

if TYPE_CHECKING:
    from jax_mta.runtime.kernel_call import PlacedLeaf

_CLIP = "clip_by_global_norm"


def count_bytes(
    target: Target, leaves: Sequence[PlacedLeaf], is_step: bool, reads: bool
) -> tuple[int, int]:
    """What the kernel moves and makes XLA move, and the least that the same results need."""
    moved = least = 0
    for leaf in leaves:
        avals = [operand.aval if operand and reads else None for operand in leaf.operands]
        inputs, outputs = (
            [target.bytes_of(aval, leaf.spec.sharding) if aval else 0 for aval in each]
            for each in (avals, leaf.result_avals)
        )
        total = sum(inputs + outputs)
        for _, window in leaf.spec.windows:
            whole = target.bytes_of(leaf.first.aval.update(dtype=window.dtype), leaf.spec.sharding)
            total += -(-whole // RUN) if window.per_run else whole
        moved += total
        least += total
        if not is_step:
            continue
        if update := outputs[0]:
            param = inputs[1] or update
            # Other code reads the update, and then has the parameter to read and write.
            moved += update + (0 if outputs[1] else 2 * param)
            least += 2 * param - update - inputs[1] - outputs[1]
        if leaf.operands[0] and optax_function_behind(leaf.operands[0]):
            moved += 2 * inputs[0]
    return moved, least


def live_updates_advice(caller: str) -> str:
    return (
        f"updates are read after {caller}, which costs a pass. To save it, only add "
        "them to the parameters, in the same trace. Look for a later transformation, a "
        "logged norm, an inner jit, a while_loop, MultiSteps, or optax.apply_if_finite, "
        "which jax_mta.apply_if_finite replaces."
    )


def advise(leaves: Sequence[PlacedLeaf]) -> Iterator[str]:
    """What to change about a step, whichever route its leaves take."""
    for leaf in leaves:
        caller = leaf.spec.name.caller
        if leaf.spec.wanted[0] and caller == "scale_by_adam":
            yield "updates are read after scale_by_adam, which costs a pass that adam saves."
        elif leaf.spec.wanted[0]:
            yield live_updates_advice(caller)
        before = leaf.operands[0] and optax_function_behind(leaf.operands[0])
        if before == _CLIP or leaf.has_optax_clip:
            yield f"Optax's clip comes before {caller}: swap it too, for jax_mta.{_CLIP}."
        if before and before != _CLIP and leaf.homes:
            yield f"{before} rewrites the gradients before {caller}, which costs a pass."
        if any(leaf.result_avals[a] and home is None for a, home in enumerate(leaf.homes) if a):
            yield f"{caller} writes new arrays. Donate parameters and state to save that memory."
