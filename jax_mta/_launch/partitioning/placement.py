"""Chooses where each leaf of a call is computed, from the shardings that XLA has propagated."""

import collections
import math
from collections.abc import Sequence

from jax_mta._base import reporting, windows
from jax_mta._base.sharding import Shape
from jax_mta._launch.partitioning import tiling
from jax_mta._launch.partitioning.call import SplitCall
from jax_mta._launch.partitioning.tiling import Cut, Tiling


def place(
    call: SplitCall, shapes: Sequence[Shape], ties: Sequence[Tiling], results: Sequence[Tiling]
) -> list[Tiling]:
    """Takes the shapes of the kernel's operands, and returns the tilings that it needs for them."""
    rank, owners, packed = call.batch_rank, call.whole_owners(shapes), set(call.packed)
    written: dict[int | None, list[Tiling]] = collections.defaultdict(list)
    for (like, _), each in zip(call.results, results, strict=True):
        written[owners[like]] += [each] * (owners[like] not in packed)
    # XLA computes its own arithmetic where the results lie, too.
    wanted = [max(written[leaf] or [tie], key=tiling.shard_count) for leaf, tie in enumerate(ties)]

    # All leaves of a call hold the same members of a vmap's batch. The most elements decide which.
    elements = collections.Counter[Tiling]()
    for own, first in zip(wanted, call.firsts, strict=True):
        elements[own[:rank]] += math.prod(shapes[first])
    ((batch, _),) = elements.most_common(1)
    # Inside a shard_map, sums are added over all peers, so those must hold the same members.
    if call.peers and call.totals and any(tiling.shard_count(x[rank:]) > 1 for x in wanted):
        batch = tiling.whole(rank)

    with_blocks = {leaf for leaf, own in zip(call.owners, owners, strict=True) if own is None}
    if call.tiled:
        with_blocks = {leaf for leaf, own in enumerate(call.tiled.leaves) if own.has_blocks}
    leaves = []
    for leaf, own in enumerate(wanted):
        shape, cuts = shapes[call.firsts[leaf]][rank:], own[rank:]
        if leaf in packed or (own[:rank] != batch and tiling.shard_count(batch) > 1):
            cuts = tiling.whole(len(cuts))
        elif call.attributes.get("positional"):
            has_sums = bool(call.totals or call.tiled)
            cuts = _usable_cuts(shape, cuts, has_blocks=leaf in with_blocks, has_sums=has_sums)
        leaves.append(batch + cuts)
        if tiling.shard_count(leaves[-1]) < tiling.shard_count(own):
            _warn_of_a_gather(shapes[call.firsts[leaf]], is_packed=leaf in packed)
    return [
        batch + tiling.whole(len(shape) - rank) if leaf is None else _for(shape, leaves[leaf])
        for leaf, shape in zip(call.owners, shapes, strict=True)
    ]


def _for(shape: Shape, cuts: Tiling) -> Tiling:
    """An operand that is broadcast along an axis is whole there."""
    return tuple(cut if size > 1 else Cut() for size, cut in zip(shape, cuts, strict=True))


def _usable_cuts(shape: Shape, cuts: Tiling, *, has_blocks: bool, has_sums: bool) -> Tiling:
    """Leaves an axis whole where a kernel that needs element indices cannot take its cut."""

    def is_possible(axis: int, shards: int) -> bool:
        if shape[axis] % shards:
            return not (has_blocks or has_sums)
        return not (has_blocks and windows.cuts_a_block(shape, axis, shards))

    return tuple(cut if is_possible(axis, cut.shards) else Cut() for axis, cut in enumerate(cuts))


def _warn_of_a_gather(shape: Shape, *, is_packed: bool) -> None:
    cause = (
        "a kernel cannot follow its sharding. Use shards of equal size, with whole blocks of "
        f"{windows.BLOCK} elements for int8 moments, and split all leaves alike along a vmap's axis"
    )
    if is_packed:
        cause = "its state is packed. Leave packed=True out"
    reporting.warn_once(f"a leaf of shape {shape} is gathered for the optimizer, because {cause}.")
