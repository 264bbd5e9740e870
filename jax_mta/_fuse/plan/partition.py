"""Decides what kernels compute, in which stage, and what stays with XLA.

A region goes to kernels whole or not at all. Its work in one stage is a piece, which is one pass.
"""

import collections
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jax_mta._base import sharding, windows
from jax_mta._base.eligibility import EMPTY, PLACED_APART
from jax_mta._base.reporting import Name
from jax_mta._fuse import graph
from jax_mta._fuse.graph import Node, ancestors, use_counts
from jax_mta._fuse.interface import Input, Output
from jax_mta._fuse.plan import squares
from jax_mta._fuse.plan.conditions import conditions_of_use
from jax_mta._fuse.plan.passes import Piece, cheapest_pieces
from jax_mta._fuse.plan.regions import Region, find_regions
from jax_mta._fuse.plan.squares import Square
from jax_mta._ir import operations
from jax_mta._ir.operations import CONTROL_FLOW, is_barrier
from jax_mta._launch import policy

# As in ffi/core, where a kernel has room for twice as many sums and maxima together.
MAX_ARRAYS = 12
MAX_SUMS = 8
MAX_POSITIONS = 2**32 - 2**11  # A chunk short of a word's range.


class Setting(NamedTuple):
    """What the partition depends on, besides the program."""

    on_cpu: bool = False
    eager: bool = False  # The program is compiled alone, so XLA has nothing to fuse it into.
    computed_inputs: Collection[int] = ()  # Those that come from arithmetic outside the program.
    axis_sizes: Mapping[Any, int] = {}  # Of the mesh.
    # Those of the computed inputs that cost a pass of their own, unless XLA has the leaf.
    costly_inputs: Collection[int] = ()
    # On Auto axes, for the inputs that declare a sharding: how many shards each axis has.
    declared_shards: Mapping[int, Sequence[int]] = {}
    offloaded_inputs: Collection[int] = ()  # Those that come from host memory.


class Partition(NamedTuple):
    pieces: list[Piece]
    squares: dict[Node, Square]  # By their reductions.
    left: dict[str, list[Name]]  # The leaves that stay with XLA, by the reason.


def partition(
    results: Sequence[Node],
    inputs: Mapping[Node, Input],
    outputs: Sequence[Output],
    setting: Setting,
) -> Partition:
    """It also moves each reduction to the level that follows its stage."""
    nodes, region_of = ancestors(results), find_regions(results, inputs, outputs)
    regions = [each for each in dict.fromkeys(region_of.values()) if each.sinks or each.reductions]
    reasons = {region: _reason_to_leave(region, setting) for region in regions}
    pieces = []
    for region, own in plan_passes([each for each in regions if not reasons[each]]).items():
        reasons[region] = next(filter(None, map(_obstacle, own)), None)
        pieces += [] if reasons[region] else own
    graph.postpone(nodes, {node: piece.stage for piece in pieces for node in piece.reductions})
    _add_conditions(pieces, nodes, results)

    uses = use_counts(nodes, results)
    left = [region for region in regions if reasons[region]]
    pieces, taken = squares.take(pieces, left, squares.summed(nodes, uses), inputs)

    names: dict[str, list[Name]] = collections.defaultdict(list)
    reported = set()
    for region, reason in reasons.items():
        if reason and (region.sinks or not taken.keys() >= set(region.reductions)):
            reported.add(region)
            names[reason] += [region.name] * region.is_of_a_leaf
    for node, each in inputs.items():
        if each.is_leaf and not node.shape and uses[node]:
            names["the leaf has one element"].append(each.name)
    for reason, own_names in _left_with_opaque_nodes(nodes, region_of, reported):
        names[reason] += own_names
    return Partition(pieces, taken, {reason: own for reason, own in names.items() if own})


def plan_passes(regions: Sequence[Region]) -> dict[Region, list[Piece]]:
    sinks = [node for region in regions for node in region.sinks]
    terms = [node.args[0] for region in regions for node in region.reductions]
    awaited = set(ancestors([*sinks, *terms]))
    final_stage = max((node.level for node in sinks), default=0)
    return {region: cheapest_pieces(region, awaited, final_stage) for region in regions}


def _add_conditions(
    pieces: Sequence[Piece], nodes: Sequence[Node], results: Sequence[Node]
) -> None:
    """Only a flag that is known before a pass can spare it a reduction."""
    if not any(piece.reductions for piece in pieces):
        return
    found = conditions_of_use(nodes, results)
    for piece in pieces:
        for node in piece.reductions:
            if known := [each for each in found[node] if each.flag.level < node.level]:
                piece.conditions[node] = sorted(known, key=lambda each: each.flag.number)


def _left_with_opaque_nodes(
    nodes: Sequence[Node], region_of: Mapping[Node, Region], reported: set[Region]
) -> Iterator[tuple[str, list[Name]]]:
    """For the report: the leaves that XLA works on, though no region was left to it."""
    for node in (node for node in nodes if node.op == "opaque"):
        name = node.detail.primitive.name
        if name in CONTROL_FLOW or not is_barrier(node.detail):
            regions = dict.fromkeys(region_of[arg] for arg in node.args if arg.shape)
            names = [each.name for each in regions if each.is_of_a_leaf and each not in reported]
            reported.update(regions)
            yield f"it goes into {name}, which stays with XLA", names


def _reason_to_leave(region: Region, setting: Setting) -> str | None:
    size = region.nodes[0].size
    if size == 0:
        return EMPTY
    libm_reason = policy.libm_reason(size, setting.on_cpu)
    for node in region.nodes:
        last = node.args[-1] if node.is_elementwise else node
        if obstacle := operations.obstacle(node.op, node.dtype, last.dtype):
            return obstacle
        operation = operations.OPERATIONS.get(node.op)
        if operation and operation.calls_libm and libm_reason:
            return libm_reason
    for neighbour in region.neighbours:
        if not is_barrier(neighbour.detail):
            name = neighbour.detail.primitive.name
            return f"XLA can fuse it with {name}, which no kernel has, and so moves fewer bytes"
    if region.is_positional:
        return _positional_obstacle(region, setting)
    if setting.eager or region.has_windows:
        return None
    inputs = {node.detail for node in region.nodes if node.op == "input"}
    if not inputs.isdisjoint(setting.offloaded_inputs) and (reason := policy.offload_reason(size)):
        return reason
    if region.has_live_update:
        return policy.live_update_reason(size, not inputs.isdisjoint(setting.computed_inputs))
    # XLA takes a pass for each further reduction, and skips nothing that a scalar leaves out.
    is_plain = len(region.reductions) <= 1 and all(node.op != "select" for node in region.sinks)
    is_costly = is_plain and not inputs.isdisjoint(setting.costly_inputs)
    return policy.own_pass_reason(size) if is_costly or region.has_spread_input else None


def _positional_obstacle(region: Region, setting: Setting) -> str | None:
    if region.nodes[0].size > MAX_POSITIONS:
        return "the leaf has more elements than a kernel can number"
    inputs = (node.detail for node in region.nodes if node.op == "input")
    declared = [setting.declared_shards.get(number, ()) for number in inputs]
    for node in (node for node in region.nodes if node.op == "run_max"):
        spec = region.sharding.spec if region.sharding else node.spec
        choices = [sharding.shard_counts(spec, setting.axis_sizes), *declared]
        if any(windows.cuts_a_run(node.shape, *cut) for x in choices for cut in enumerate(x)):
            return f"the leaf's shards cut through its blocks of {windows.RUN} elements"
    return None


def _obstacle(piece: Piece) -> str | None:
    if len(piece.arrays()) > MAX_ARRAYS:
        return f"a pass over the leaf has more than {MAX_ARRAYS} arrays"
    folds = collections.Counter(node.detail for node in piece.reductions)
    if max(folds.values(), default=0) > MAX_SUMS:
        return f"a pass over the leaf has more than {MAX_SUMS} sums or maxima"
    if len({(node.spec, node.varying) for node in piece.writes}) > 1:
        return PLACED_APART
    return None
