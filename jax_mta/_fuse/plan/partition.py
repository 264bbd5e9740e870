"""Partitions a graph between kernels and XLA. A region goes to kernels whole or not at all."""

import collections
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jax_mta._base.eligibility import PLACED_APART
from jax_mta._base.reporting import Name
from jax_mta._base.slots import Access
from jax_mta._fuse.graph import Node, ancestors, merge_totals, postpone, use_counts
from jax_mta._fuse.interface import Input, Output
from jax_mta._fuse.plan import norms, policy
from jax_mta._fuse.plan.conditions import conditions_of_use
from jax_mta._fuse.plan.passes import Pass, plan_passes
from jax_mta._fuse.plan.regions import Region, find_regions
from jax_mta._fuse.reading.reader import Reader
from jax_mta._ir.operations import CONTROL_FLOW, ROW_TOTALS, is_barrier

# The limits of ffi/core. A kernel has room for MAX_SUMS sums and as many maxima.
MAX_ARRAYS = 12
MAX_SUMS = 8


class DividedGraph:
    """A graph that has been read, divided into regions."""

    def __init__(self, reader: Reader, inputs: Sequence[Input], outputs: Sequence[Output]) -> None:
        self.reader = reader
        self.results, described, outputs = reader.storage.expand(reader.results, inputs, outputs)
        merge_totals(self.results)
        self.nodes = ancestors(self.results)
        self.region_of = find_regions(self.results, described, outputs, reader.labels)
        updates = {node for call in reader.calls for node in call.updates()}
        for node in (x for x in self.nodes if x.op == "opaque" and not is_barrier(x.eqn)):
            for update in updates.intersection(arg for arg in node.args if arg.shape):
                self.region_of[update].has_fusible_output = True
        found = dict.fromkeys(self.region_of.values())
        self.regions = [region for region in found if region.outputs or region.reductions]


class Plan(NamedTuple):
    passes: list[Pass]  # Those of generated kernels.
    norm_terms: dict[Node, norms.NormTerm]  # The reductions that the built-in norm kernel takes.
    left_to_xla: dict[Region, str]  # With the reason.


def partition(work: DividedGraph, setting: policy.Setting) -> Plan:
    """Plans the kernels. Where it postpones a reduction, it updates the levels in the graph."""
    nodes, regions = work.nodes, work.regions
    reasons = {region: policy.reason_to_leave(region, setting) for region in regions}
    plans = plan_passes([each for each in regions if not reasons[each]])
    for region in sorted(plans, key=lambda region: -region.size):
        reasons[region] = next(filter(None, map(_exceeded_limit, plans[region])), None)
        if region.serves and all(reasons.get(each, True) for each in region.serves):
            reasons[region] = "XLA has the leaf that it belongs to"
    passes = [each for region, own in plans.items() if not reasons[region] for each in own]
    postpone(nodes, {node: each.stage for each in passes for node in each.reductions})
    _add_conditions(passes, nodes, work.results)

    candidates = norms.only_summed(nodes, use_counts(nodes, work.results))
    left = [region for region in regions if reasons[region]]
    passes, terms = norms.extract(passes, left, candidates, work.reader.labels)
    with_work = (x for x in left if x.outputs or not terms.keys() >= set(x.reductions))
    return Plan(passes, terms, {region: str(reasons[region]) for region in with_work})


def leaves_of_xla(work: DividedGraph, plan: Plan) -> dict[tuple[str, str], list[Name]]:
    """For the report: the leaves that XLA works on, by their caller and the reason."""
    found = collections.defaultdict(list)
    for reason, name in _leaves_of_xla(work, plan):
        found[name.caller, reason].append(name)
    return found


def _leaves_of_xla(work: DividedGraph, plan: Plan) -> Iterator[tuple[str, Name]]:
    reported = set(plan.left_to_xla)
    yield from ((reason, x.name) for x, reason in plan.left_to_xla.items() if x.is_leaf)
    in_calls = {node for call in work.reader.calls for leaf in call.leaves for node in leaf.nodes()}
    for node in work.nodes:
        if not node.shape and node in work.reader.labels and node not in in_calls:
            how = "has one element for each member of a batch" if node.batch else "has one element"
            yield f"the leaf {how}", work.reader.labels[node].name
        name = node.eqn.primitive.name if node.op == "opaque" else "jax_mta"
        is_free = name.startswith("jax_mta") or name == "broadcast_in_dim"
        if name in CONTROL_FLOW or not (is_free or is_barrier(node.eqn)):
            for region in (work.region_of[arg] for arg in node.args if arg.shape):
                if region not in reported and (region.label or region.outputs) and region.is_leaf:
                    reported.add(region)
                    yield f"it goes into {name}, which stays with XLA", region.name


def _add_conditions(passes: Sequence[Pass], nodes: Sequence[Node], results: Sequence[Node]) -> None:
    """Lets a pass skip a reduction whose use depends on a flag that is known before the pass."""
    if not any(each.reductions for each in passes):
        return
    conditions = conditions_of_use(nodes, results)
    for each in passes:
        for node in each.reductions:
            flags = (c for c in conditions[node] if len(c.flag.batch) <= len(each.region.batch))
            if known := [c for c in flags if c.flag.level < node.level]:
                each.conditions[node] = sorted(known, key=lambda c: c.flag.number)


def _exceeded_limit(pass_: Pass) -> str | None:
    if len(pass_.arrays()) > MAX_ARRAYS:
        return f"a pass over the leaf has more than {MAX_ARRAYS} arrays"
    if all(node.op == "broadcast" for node in pass_.reads):
        return "a pass over the leaf reads only arrays that are broadcast"
    if any(len(pass_.folded_by(fold)) > MAX_SUMS for fold in ("add", "max")):
        return f"a pass over the leaf has more than {MAX_SUMS} sums or maxima"
    nodes, view = pass_.region.nodes, pass_.region.view
    if view and any(node.op in ROW_TOTALS for node in nodes):
        if any(entry for node in nodes for entry in node.spec[view.columns :]):
            return "it needs whole rows, and some of the leaf's arrays have theirs split"
        if any(node.access == Access.COLUMN_SUMS for node in pass_.axis_sums):
            return "one pass would have to hold whole rows and to sum columns"
    return PLACED_APART if len({(node.spec, node.varying) for node in pass_.writes}) > 1 else None
