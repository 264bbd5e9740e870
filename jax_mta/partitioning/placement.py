"""Chooses where each leaf of a call is computed, from the shardings that XLA has propagated."""

import collections
from collections.abc import Iterable, Sequence

from jax_mta.partitioning import tiling
from jax_mta.partitioning.call import SplitCall
from jax_mta.partitioning.tiling import Cut, Shape, Tiling
from jax_mta.runtime import reporting, windows


def place(
    call: SplitCall, shapes: Sequence[Shape], operands: Sequence[Tiling], results: Sequence[Tiling]
) -> list[Tiling]:
    """Takes the tilings of the kernel's operands and results, and returns those that it needs."""
    rank = call.batch_rank

    def by_leaf(numbers: Iterable[int], tilings: Sequence[Tiling]) -> dict[int, list[Tiling]]:
        found = collections.defaultdict(list)
        for operand, each in zip(numbers, tilings, strict=True):
            leaf = call.owners[operand]
            if leaf is not None and shapes[operand] == shapes[call.firsts[leaf]]:
                found[leaf].append(each)
        return found

    read = by_leaf(range(len(operands)), operands)
    written = by_leaf((like for like, _ in call.results), results)
    # XLA computes its own arithmetic where the results lie, too.
    wanted = [
        max(written[leaf] or read[leaf], key=tiling.tile_count) for leaf in range(len(call.firsts))
    ]

    batch = max((each[:rank] for each in wanted), key=tiling.tile_count)
    if call.peers and call.totals and any(tiling.tile_count(x[rank:]) > 1 for x in wanted):
        batch = tiling.whole(
            rank
        )  # The totals are added over all peers, whichever member is theirs.
    with_runs = {
        leaf
        for leaf, shape in zip(call.owners, shapes, strict=True)
        if leaf is not None and shape != shapes[call.firsts[leaf]]
    }
    leaves = []
    for leaf, own in enumerate(wanted):
        shape, cuts = shapes[call.firsts[leaf]][rank:], own[rank:]
        if own[:rank] != batch or leaf in call.packed:
            cuts = tiling.whole(len(cuts))
        elif call.attributes.get("positional"):
            cuts = _keeping_runs(shape, cuts, leaf in with_runs, bool(call.totals))
        leaves.append(batch + cuts)
        # No sharding passes through a packed leaf, so only its operands tell how it was split.
        given = min(read[leaf], key=tiling.tile_count) if leaf in call.packed else own
        if tiling.tile_count(leaves[-1]) < tiling.tile_count(given):
            _warn_of_a_gather(shapes[call.firsts[leaf]], leaf in call.packed)
    return [
        batch + tiling.whole(len(shape) - rank) if leaf is None else leaves[leaf]
        for leaf, shape in zip(call.owners, shapes, strict=True)
    ]


def _keeping_runs(shape: Shape, cuts: Tiling, has_runs: bool, has_totals: bool) -> Tiling:
    """Gives up the cuts that a kernel cannot follow if it looks at its elements' positions."""

    def is_possible(axis: int, tiles: int) -> bool:
        if shape[axis] % tiles:
            return not (has_runs or has_totals)
        return not (has_runs and windows.cuts_a_run(shape, axis, tiles))

    return tuple(cut if is_possible(axis, cut.tiles) else Cut() for axis, cut in enumerate(cuts))


def _warn_of_a_gather(shape: Shape, is_packed: bool) -> None:
    cause = (
        "a kernel cannot follow its sharding. Use shards of equal size, with whole blocks of "
        f"{windows.RUN} elements for int8 moments, and split all leaves alike along a vmap's axis"
    )
    if is_packed:
        cause = "its state is packed. Leave packed=True out"
    reporting.warn_once(f"a leaf of shape {shape} is gathered for the optimizer, because {cause}.")
