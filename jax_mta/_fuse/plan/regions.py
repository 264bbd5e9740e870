"""A *region* is a set of arrays that elementwise operations connect: as a rule, one leaf's."""

import collections
import dataclasses
from collections.abc import Mapping, Sequence

from jax.sharding import NamedSharding

from jax_mta._base import sharding
from jax_mta._base.reporting import Name
from jax_mta._fuse.graph import Node, ancestors
from jax_mta._fuse.interface import Input, Output, Role
from jax_mta._ir import operations


@dataclasses.dataclass(eq=False)
class Region:
    nodes: list[Node] = dataclasses.field(default_factory=list)
    # The arrays to write, each with the input whose buffer it would best take.
    sinks: dict[Node, Node | None] = dataclasses.field(default_factory=dict)
    replaced: set[Node] = dataclasses.field(default_factory=set)
    kept: set[Node] = dataclasses.field(default_factory=set)  # Inputs that outlive the program.
    due: set[Node] = dataclasses.field(default_factory=set)  # Sinks that an opaque node waits for.
    reductions: list[Node] = dataclasses.field(default_factory=list)
    has_live_update: bool = False
    has_spread_input: bool = False
    has_windows: bool = False
    is_positional: bool = False
    is_of_a_leaf: bool = False  # And not a side calculation, which reports leave out.
    neighbours: list[Node] = dataclasses.field(default_factory=list)  # Opaque nodes.
    name: Name = dataclasses.field(default_factory=Name)
    sharding: NamedSharding | None = None


def find_regions(
    results: Sequence[Node], inputs: Mapping[Node, Input], outputs: Sequence[Output]
) -> dict[Node, Region]:
    """The region of each array that the results need."""
    region_of = _regions(ancestors(results), inputs)
    _mark_outputs(region_of, results, outputs, inputs)
    return region_of


def connect(nodes: Sequence[Node]) -> dict[Node, Node]:
    """For each array, one that stands for all that elementwise operations connect it with."""
    parents = {node: node for node in nodes if node.shape}

    def root(node: Node) -> Node:
        while parents[node] is not node:
            parents[node] = node = parents[parents[node]]
        return node

    for node in parents:
        for arg in node.args:
            if arg.shape:
                parents[root(arg)] = root(node)
    return {node: root(node) for node in parents}


def _regions(nodes: Sequence[Node], inputs: Mapping[Node, Input]) -> dict[Node, Region]:
    by_root: dict[Node, Region] = collections.defaultdict(Region)
    region_of = {node: by_root[root] for node, root in connect(nodes).items()}

    for node in nodes:
        if node.op == "reduce":
            # Kernels add up floats. XLA takes a sum of integers, and computes its terms again.
            if node.dtype.kind not in "iu":
                region_of[node.args[0]].reductions.append(node)
        elif node.op == "opaque":
            for arg in (arg for arg in node.args if arg.shape and arg.is_elementwise):
                region = region_of[arg]
                region.sinks.setdefault(arg, None)
                region.due.add(arg)
                region.neighbours.append(node)
        elif node.shape:
            region = region_of[node]
            region.nodes.append(node)
            region.is_positional |= node.op in operations.POSITIONAL
            if node.op == "result":
                region.neighbours.append(node.args[0])
            elif given := inputs.get(node):
                region.is_of_a_leaf |= given.is_leaf
                region.has_spread_input |= given.is_spread
                region.has_windows |= given.window is not None
                region.is_positional |= bool(given.window and given.window.per_run)
                region.kept.update(() if given.is_spare else [node])
                region.name = given.name if given.name.path else region.name
                region.sharding = sharding.most_split([given.sharding, region.sharding])
    return region_of


def _mark_outputs(
    region_of: Mapping[Node, Region],
    results: Sequence[Node],
    outputs: Sequence[Output],
    inputs: Mapping[Node, Input],
) -> None:
    by_number = list(inputs)
    for node, output in zip(results, outputs, strict=True):
        if not node.shape:
            continue
        region, old = region_of[node], None if output.old is None else by_number[output.old]
        if old:
            window = inputs[old].window
            region.is_positional |= bool(window and window.per_run)
            region.is_of_a_leaf = True
            region.name = region.name if region.name.path else inputs[old].name
        replaces = output.role is Role.REPLACEMENT and region_of.get(old) is region  # type: ignore[arg-type]
        # State that becomes another array, such as the last gradient, is copied in the same pass.
        if not node.is_elementwise and not (replaces and node is not old):
            continue
        region.sinks[node] = region.sinks.get(node) or old
        region.has_live_update |= output.role is Role.UPDATE
        if replaces and old:
            region.replaced.add(old)
            region.kept.discard(old)
