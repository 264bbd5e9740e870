"""Divides a region's work into the passes over its arrays that move the fewest bytes."""

import collections
import copy
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from jax_mta._fuse.graph import Node, ancestors
from jax_mta._fuse.plan.conditions import Condition
from jax_mta._fuse.plan.regions import Region

Stages = Mapping[Node, int]  # The stage in which each output is written, or each reduction taken.


class Pass(NamedTuple):
    """What one kernel does for one region."""

    region: Region
    stage: int
    reads: list[Node]
    writes: list[Node]
    reductions: list[Node]
    spare: set[Node]  # The reads that nothing needs afterwards.
    conditions: dict[Node, list[Condition]]  # For each reduction, all that its use depends on.

    def folded_by(self, fold: str) -> list[Node]:
        return [node for node in self.reductions if node.detail == fold and not node.shape]

    @property
    def axis_sums(self) -> list[Node]:
        return [node for node in self.reductions if node.shape]

    def arrays(self) -> list[tuple[Node | None, Node | None]]:
        """The input and the output of each of the kernel's arrays, which may share a buffer."""
        unpaired: dict[Node | None, None] = dict.fromkeys(self.reads)
        pairs = []
        for node in self.writes:
            old = self.region.outputs[node]
            pairs.append((old if old in unpaired else None, node))
            unpaired.pop(old, None)
        return [*pairs, *((x, None) for x in unpaired), *((None, x) for x in self.axis_sums)]


def plan_passes(regions: Sequence[Region]) -> dict[Region, list[Pass]]:
    outputs = [node for region in regions for node in region.outputs]
    terms = [node.args[0] for region in regions for node in region.reductions]
    awaited = set(ancestors([*outputs, *terms]))
    final_stage = max((node.level for node in outputs), default=0)
    plans = {}
    for region in regions:
        choices = (
            _cheapest_passes(x, awaited, final_stage) for x in (region, *_with_a_spill(region))
        )
        plans[region] = min(choices, key=bytes_per_element)
    return plans


def _with_a_spill(region: Region) -> Iterator[Region]:
    """Where an output is only an earlier array rescaled, that can wait in the output's buffer."""
    for node, old in region.outputs.items():
        if not node.level or old not in region.replaced or region.inputs[old].window:
            continue
        earlier = {x for x in region.nodes if x.level < node.level and x.op != "broadcast"}
        spilled, *others = [x for x in _reads([node], earlier) if x.op != "broadcast"] or [node]
        if others or spilled.is_source or spilled in region.outputs:
            continue
        if (spilled.dtype, spilled.spec, spilled.varying) == (node.dtype, node.spec, node.varying):
            changed = copy.copy(region)
            changed.outputs = region.outputs | {spilled: old, node: spilled}
            changed.replaced = region.replaced | {spilled}
            yield changed


def _cheapest_passes(region: Region, awaited: Collection[Node], final_stage: int) -> list[Pass]:
    """Compares writing the outputs early, for later passes to read, with writing them last."""
    early = {node: node.level for node in region.outputs}
    last = max([*early.values(), *(node.level - 1 for node in region.reductions)])
    late = {node: node.level if node in region.read_by_xla else last for node in region.outputs}
    choices = [late] if late == early else [late, early]
    # A spill is of use only before the output that overwrites it.
    if any(not old.is_source for old in region.outputs.values() if old):
        choices = [early]
    plans = (
        _passes(region, x, _reduction_stages(region, x, awaited, final_stage)) for x in choices
    )
    return min(plans, key=bytes_per_element)


def _reduction_stages(
    region: Region, writes: Stages, awaited: Collection[Node], final_stage: int
) -> Stages:
    """A reduction that a kernel awaits runs at once. Another, like a logged norm, can wait.

    It joins the pass where it costs least, or else shares the launch of the `final_stage`.
    """
    stages = {node: node.level - 1 for node in region.reductions if node in awaited}
    for node in (node for node in region.reductions if node not in awaited):
        choices = {s for s in (*writes.values(), *stages.values()) if s >= node.level - 1}
        if len(choices) > 1:
            plans = {s: _passes(region, writes, stages | {node: s}) for s in choices}
            choices = {min(plans, key=lambda stage: (bytes_per_element(plans[stage]), -stage))}
        stages[node] = choices.pop() if choices else max(node.level - 1, final_stage)
    return stages


def _passes(region: Region, write_stages: Stages, reduction_stages: Stages) -> list[Pass]:
    # In shard_map, a kernel's results all vary over the same axes. So a reduction that varies
    # otherwise than its stage's writes gets a pass of its own, which runs before theirs.
    work: dict[tuple[int, bool, *tuple[str, ...]], list[Node]] = collections.defaultdict(list)
    varying = {stage: node.varying for node, stage in write_stages.items()}
    for node, stage in reduction_stages.items():
        own = node.args[0].varying
        work[stage, own == varying.setdefault(stage, own), *sorted(map(str, own))].append(node)
    for node, stage in write_stages.items():
        work[stage, True, *sorted(map(str, varying[stage]))].append(node)

    passes = []
    for (stage, *_), nodes in sorted(work.items()):
        reductions = [node for node in nodes if node in reduction_stages]
        writes = [node for node in nodes if node not in reduction_stages]
        written = {node for node, when in write_stages.items() if when < stage}
        reads = _reads([*writes, *(node.args[0] for node in reductions)], written)
        passes.append(Pass(region, stage, reads, writes, reductions, spare=set(), conditions={}))
    for index, each in enumerate(passes):
        needed = region.preserved.union(*(later.reads for later in passes[index + 1 :]))
        each.spare.update(node for node in each.reads if node not in needed)
    return passes


def _reads(targets: Iterable[Node], written: Collection[Node]) -> list[Node]:
    """The arrays to load for the targets: sources, and those that earlier passes have written."""
    reads, seen, pending = [], set(), list(targets)
    while pending:
        if (node := pending.pop()).shape and node not in seen:
            seen.add(node)
            if node.is_source or node in written:
                reads.append(node)
            else:
                pending += node.args
    return reads


def bytes_per_element(passes: Sequence[Pass]) -> int:
    total = 0
    for each in passes:
        total += sum(x.dtype.itemsize for x in (*each.reads, *each.writes) if x.op != "broadcast")
        # If a later pass reads an array that this one overwrites, XLA copies it first.
        olds = (each.region.outputs[node] for node in each.writes)
        later = {node for other in passes if other.stage > each.stage for node in other.reads}
        total += sum(2 * old.dtype.itemsize for old in olds if old and old in later)
    return total
