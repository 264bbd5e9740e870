"""Finds regions: the sets of arrays that elementwise operations connect, usually one per leaf."""

import collections
from collections.abc import Mapping, Sequence

from jax.sharding import NamedSharding

from jax_mta._base import sharding
from jax_mta._base.reporting import Name
from jax_mta._fuse.graph import Node, ancestors
from jax_mta._fuse.interface import Input, Output, Role
from jax_mta._ir import operations


class Region:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        # The arrays that it has to write, each with the input whose buffer it should reuse.
        self.outputs: dict[Node, Node | None] = {}
        self.reductions: list[Node] = []
        self.replaced: set[Node] = set()  # Inputs that an output is the new value of.
        self.preserved: set[Node] = set()  # Inputs that may be read after the program.
        self.read_by_xla: set[Node] = set()  # Outputs that an opaque node reads.
        self.opaque_neighbours: list[Node] = []
        self.has_live_update = False  # Other code reads the update, so it has to be written out.
        self.has_broadcast_input = self.has_windows = False
        self.is_positional = False  # Its kernel has to know each element's index.
        self.is_leaf = False  # Otherwise it is a side calculation, which reports leave out.
        self.name = Name()
        self.sharding: NamedSharding | None = None

    def add_input(self, node: Node, given: Input) -> None:
        self.is_leaf |= given.is_leaf
        self.has_broadcast_input |= given.is_broadcast
        self.has_windows |= given.window is not None
        self.is_positional |= bool(given.window and given.window.per_run)
        if given.name.path and not (given.is_state and self.name.path):
            self.name = given.name
        self.sharding = sharding.most_split([given.sharding, self.sharding])
        if not given.is_spare:
            self.preserved.add(node)


def find_regions(
    results: Sequence[Node], inputs: Mapping[Node, Input], outputs: Sequence[Output]
) -> dict[Node, Region]:
    """Maps each array that the results need to its region."""
    region_of, input_nodes = _regions(ancestors(results), inputs), list(inputs)
    for node, output in zip(results, outputs, strict=True):
        if not node.shape:
            continue
        region, old = region_of[node], None if output.alias is None else input_nodes[output.alias]
        if old:
            window = inputs[old].window
            region.is_positional |= bool(window and window.per_run)
            region.is_leaf = True
            region.name = region.name if region.name.path else inputs[old].name
        is_in_region = old is not None and region_of.get(old) is region
        replaces = output.role is Role.REPLACEMENT and is_in_region
        # State that is set to another input, such as the last gradient, is copied in the same pass.
        if node.is_elementwise or (replaces and node is not old):
            region.outputs[node] = region.outputs.get(node) or old
            region.has_live_update |= output.role is Role.UPDATE
            if replaces and old:
                region.replaced.add(old)
                region.preserved.discard(old)
    return region_of


def connected_components(nodes: Sequence[Node]) -> dict[Node, Node]:
    """Maps each array to a representative of all that elementwise operations connect it with."""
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
    region_of = {node: by_root[root] for node, root in connected_components(nodes).items()}
    for node in nodes:
        # Kernels add up only floats. XLA takes a sum of integers, and computes its terms again.
        if node.op == "reduce" and node.dtype.kind not in "iu":
            region_of[node.args[0]].reductions.append(node)
        elif node.op == "opaque":
            for arg in (arg for arg in node.args if arg.shape and arg.is_elementwise):
                region = region_of[arg]
                region.outputs.setdefault(arg, None)
                region.read_by_xla.add(arg)
                region.opaque_neighbours.append(node)
        elif node.shape:
            region = region_of[node]
            region.nodes.append(node)
            region.is_positional |= node.op in operations.POSITIONAL
            if node.op == "result":
                region.opaque_neighbours.append(node.args[0])
            elif node in inputs:
                region.add_input(node, inputs[node])
    return region_of
