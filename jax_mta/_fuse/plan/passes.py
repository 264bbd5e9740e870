"""Cuts a region's work into the passes that move the fewest bytes. Each is a *piece*."""

import collections
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from jax_mta._fuse.graph import Node
from jax_mta._fuse.plan.conditions import Condition
from jax_mta._fuse.plan.regions import Region


class Piece(NamedTuple):
    region: Region
    stage: int
    reads: list[Node]
    writes: list[Node]
    reductions: list[Node]
    spare: set[Node]  # The reads that nothing later needs.
    # For some reductions: unless all of these hold, nothing looks at the result.
    conditions: dict[Node, list[Condition]]

    def folded_by(self, fold: str) -> list[Node]:
        return [node for node in self.reductions if node.detail == fold]

    def arrays(self) -> list[tuple[Node | None, Node | None]]:
        """What is read and what is written as each of the kernel's arrays."""
        unpaired, pairs = dict.fromkeys(self.reads), []
        for node in self.writes:
            old = self.region.sinks[node]
            pairs.append((old if old in unpaired else None, node))
            unpaired.pop(old, None)  # type: ignore[arg-type]
        return [*pairs, *((node, None) for node in unpaired)]


def cheapest_pieces(region: Region, awaited: Collection[Node], final_stage: int) -> list[Piece]:
    """Writing early lets a later pass start from the results. Writing late saves reading them.

    A reduction that no kernel awaits, such as a logged norm, joins the pass that suits it best. If
    the region has none, it waits for the `final_stage`, and shares a launch with other leaves.
    """
    earliest = {node: node.level for node in region.sinks}
    last = max([*earliest.values(), *(node.level - 1 for node in region.reductions)])
    late = {node: node.level if node in region.due else last for node in region.sinks}
    plans = (
        _pieces(region, writes, _reduction_stages(region, writes, awaited, final_stage))
        for writes in ([late] if late == earliest else [late, earliest])
    )
    return min(plans, key=bytes_per_element)


def _reduction_stages(
    region: Region, writes: Mapping[Node, int], awaited: Collection[Node], final_stage: int
) -> dict[Node, int]:
    stages = {node: node.level - 1 for node in region.reductions if node in awaited}
    for node in (node for node in region.reductions if node not in awaited):
        choices = {s for s in (*writes.values(), *stages.values()) if s >= node.level - 1}
        if len(choices) > 1:
            plans = {s: _pieces(region, writes, stages | {node: s}) for s in choices}
            choices = {min(plans, key=lambda stage: (bytes_per_element(plans[stage]), -stage))}
        stages[node] = choices.pop() if choices else max(node.level - 1, final_stage)
    return stages


def _pieces(
    region: Region, write_stages: Mapping[Node, int], reduction_stages: Mapping[Node, int]
) -> list[Piece]:
    # In shard_map, a kernel's results all vary over the same axes, so a stage may need two passes.
    work: dict[Any, tuple[list[Node], list[Node]]] = collections.defaultdict(lambda: ([], []))
    varying = {stage: node.varying for node, stage in write_stages.items()}
    for node, stage in reduction_stages.items():
        own = node.args[0].varying
        work[stage, own == varying.setdefault(stage, own), *sorted(map(str, own))][1].append(node)
    for node, stage in write_stages.items():
        work[stage, True, *sorted(map(str, varying[stage]))][0].append(node)

    pieces = []
    for (stage, *_), (writes, reductions) in sorted(work.items()):
        written = {node for node, when in write_stages.items() if when < stage}
        reads = _reads([*writes, *(node.args[0] for node in reductions)], written)
        pieces.append(Piece(region, stage, reads, writes, reductions, set(), {}))
    for index, piece in enumerate(pieces):
        needed = region.kept.union(*(later.reads for later in pieces[index + 1 :]))
        piece.spare.update(node for node in piece.reads if node not in needed)
    return pieces


def _reads(targets: Iterable[Node], written: Collection[Node]) -> list[Node]:
    reads, seen, pending = [], set(), list(targets)
    while pending:
        node = pending.pop()
        if node.shape and node not in seen:
            seen.add(node)
            if node.is_source or node in written:
                reads.append(node)
            else:
                pending += node.args
    return reads


def bytes_per_element(pieces: Sequence[Piece]) -> int:
    total = 0
    for piece in pieces:
        total += sum(node.dtype.itemsize for node in (*piece.reads, *piece.writes))
        # XLA keeps a copy of a replaced array for its later readers.
        olds = (piece.region.sinks[node] for node in piece.writes)
        later = {node for other in pieces if other.stage > piece.stage for node in other.reads}
        total += sum(2 * old.dtype.itemsize for old in olds if old and old in later)
    return total
