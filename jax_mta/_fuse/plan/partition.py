"""Partitions a graph between kernels and XLA. A region goes to kernels whole or not at all."""

import collections
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from jax_mta._base import sharding, windows
from jax_mta._base.eligibility import EMPTY, PLACED_APART
from jax_mta._base.reporting import Name
from jax_mta._fuse.graph import Node, ancestors, postpone, use_counts
from jax_mta._fuse.interface import Input, Output
from jax_mta._fuse.plan import norms
from jax_mta._fuse.plan.conditions import conditions_of_use
from jax_mta._fuse.plan.passes import Pass, plan_passes
from jax_mta._fuse.plan.regions import Region, find_regions
from jax_mta._ir import operations
from jax_mta._ir.operations import CONTROL_FLOW, is_barrier
from jax_mta._launch import policy

# The limits of ffi/core. A kernel has room for MAX_SUMS sums and as many maxima.
MAX_ARRAYS = 12
MAX_SUMS = 8
MAX_POSITIONS = 2**32 - 2**11  # An element's index is 32 bits, with room for one more chunk.


class Setting(NamedTuple):
    """What the plan depends on, besides the program. Inputs are given by their indices."""

    on_cpu: bool = False
    eager: bool = False  # The program is compiled alone, so XLA has nothing to fuse it into.
    axis_sizes: Mapping[Hashable, int] = {}  # The shape of the mesh.
    computed_inputs: Collection[int] = ()  # These come from arithmetic outside the program.
    costly_inputs: Collection[int] = ()  # Of those, all that cost a kernel an extra pass.
    offloaded_inputs: Collection[int] = ()  # These come from host memory.
    # On Auto axes, for each input that declares a sharding: the number of shards along each axis.
    declared_shards: Mapping[int, Sequence[int]] = {}


class Plan(NamedTuple):
    passes: list[Pass]  # Those of generated kernels.
    norm_terms: dict[Node, norms.NormTerm]  # The reductions that the built-in norm kernel takes.
    left_to_xla: dict[str, list[Name]]  # For each reason, the leaves that it applies to.


def partition(
    results: Sequence[Node],
    inputs: Mapping[Node, Input],
    outputs: Sequence[Output],
    setting: Setting,
) -> Plan:
    """Plans the kernels. Where it postpones a reduction, it updates the levels in the graph."""
    nodes, region_of = ancestors(results), find_regions(results, inputs, outputs)
    regions = [x for x in dict.fromkeys(region_of.values()) if x.outputs or x.reductions]
    reasons = {region: _reason_to_leave(region, setting) for region in regions}
    passes = []
    for region, own in plan_passes([each for each in regions if not reasons[each]]).items():
        reasons[region] = next(filter(None, map(_exceeded_limit, own)), None)
        passes += [] if reasons[region] else own
    postpone(nodes, {node: each.stage for each in passes for node in each.reductions})
    _add_conditions(passes, nodes, results)

    uses = use_counts(nodes, results)
    left = [region for region in regions if reasons[region]]
    passes, norm_terms = norms.extract(passes, left, norms.only_summed(nodes, uses), inputs)

    names: dict[str, list[Name]] = collections.defaultdict(list)
    reported = set()
    for region, reason in reasons.items():
        if reason and (region.outputs or not norm_terms.keys() >= set(region.reductions)):
            reported.add(region)
            names[reason] += [region.name] if region.is_leaf else []
    for node, given in inputs.items():
        if given.is_leaf and not node.shape and uses[node]:
            names["the leaf has one element"].append(given.name)
    for reason, own_names in _read_by_opaque_nodes(nodes, region_of, reported):
        names[reason] += own_names
    return Plan(passes, norm_terms, {reason: own for reason, own in names.items() if own})


def _add_conditions(passes: Sequence[Pass], nodes: Sequence[Node], results: Sequence[Node]) -> None:
    """Lets a pass skip a reduction whose use depends on a flag that is known before the pass."""
    if not any(each.reductions for each in passes):
        return
    conditions = conditions_of_use(nodes, results)
    for each in passes:
        for node in each.reductions:
            if known := [c for c in conditions[node] if c.flag.level < node.level]:
                each.conditions[node] = sorted(known, key=lambda c: c.flag.number)


def _read_by_opaque_nodes(
    nodes: Sequence[Node], region_of: Mapping[Node, Region], reported: set[Region]
) -> Iterator[tuple[str, list[Name]]]:
    """For the report: the leaves that XLA works on, though their regions were not left to it."""
    for node in (node for node in nodes if node.op == "opaque"):
        name = node.eqn.primitive.name
        if name in CONTROL_FLOW or not is_barrier(node.eqn):
            regions = dict.fromkeys(region_of[arg] for arg in node.args if arg.shape)
            names = [each.name for each in regions if each.is_leaf and each not in reported]
            reported.update(regions)
            yield f"it goes into {name}, which stays with XLA", names


def _reason_to_leave(region: Region, setting: Setting) -> str | None:
    """Why no kernel can take the region, or why XLA would be faster."""
    if (size := region.nodes[0].size) == 0:
        return EMPTY
    libm_reason = policy.libm_reason(size, on_cpu=setting.on_cpu)
    for node in region.nodes:
        last = node.args[-1] if node.is_elementwise else node
        if obstacle := operations.obstacle(node.op, node.dtype, last.dtype):
            return obstacle
        operation = operations.OPERATIONS.get(node.op)
        if operation and operation.calls_libm and libm_reason:
            return libm_reason
    for neighbour in region.opaque_neighbours:
        if not is_barrier(neighbour.eqn):
            name = neighbour.eqn.primitive.name
            return f"XLA can fuse it with {name}, which no kernel has, and so moves fewer bytes"
    inputs = {node.detail for node in region.nodes if node.op == "input"}
    if region.is_positional:
        return _positional_obstacle(region, inputs, setting)
    if setting.eager or region.has_windows:
        return None
    if not inputs.isdisjoint(setting.offloaded_inputs) and (reason := policy.offload_reason(size)):
        return reason
    if region.has_live_update:
        is_computed = not inputs.isdisjoint(setting.computed_inputs)
        return policy.live_update_reason(size, gradient_is_computed=is_computed)
    # XLA needs a pass for each further reduction, and computes both sides of every select.
    is_simple = len(region.reductions) <= 1 and all(node.op != "select" for node in region.outputs)
    is_costly = is_simple and not inputs.isdisjoint(setting.costly_inputs)
    return policy.own_pass_reason(size) if is_costly or region.has_broadcast_input else None


def _positional_obstacle(region: Region, inputs: set[int], setting: Setting) -> str | None:
    if region.nodes[0].size > MAX_POSITIONS:
        return "the leaf has more elements than a kernel can number"
    declared = [setting.declared_shards.get(index, ()) for index in inputs]
    for node in (node for node in region.nodes if node.op == "run_max"):
        spec = region.sharding.spec if region.sharding else node.spec
        choices = [sharding.shard_counts(spec, setting.axis_sizes), *declared]
        if any(windows.cuts_a_run(node.shape, *cut) for x in choices for cut in enumerate(x)):
            return f"the leaf's shards cut through its blocks of {windows.RUN} elements"
    return None


def _exceeded_limit(pass_: Pass) -> str | None:
    if len(pass_.arrays()) > MAX_ARRAYS:
        return f"a pass over the leaf has more than {MAX_ARRAYS} arrays"
    if any(len(pass_.folded_by(fold)) > MAX_SUMS for fold in ("add", "max")):
        return f"a pass over the leaf has more than {MAX_SUMS} sums or maxima"
    return PLACED_APART if len({(node.spec, node.varying) for node in pass_.writes}) > 1 else None
