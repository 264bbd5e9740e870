"""Finds regions: the sets of arrays that elementwise operations connect, usually one per leaf."""

import collections
from collections.abc import Collection, Iterable, Mapping, Sequence

from jax.sharding import NamedSharding

from jax_mta._base import reporting, sharding
from jax_mta._base.reporting import Name
from jax_mta._base.sharding import Shape
from jax_mta._fuse.graph import Node, ancestors
from jax_mta._fuse.interface import Input, Label, Output
from jax_mta._fuse.views import View
from jax_mta._ir import operations
from jax_mta._launch.dataflow.ownership import Owner


class Region:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.inputs: dict[Node, Input] = {}
        # The arrays that it has to write, each with the input whose buffer it should reuse.
        self.outputs: dict[Node, Node | None] = {}
        self.reductions: list[Node] = []
        self.replaced: set[Node] = set()  # Inputs that an output is the new value of.
        self.read_by_xla: set[Node] = set()  # Outputs that an opaque node or a broadcast reads.
        self.opaque_neighbours: list[Node] = []  # Those for which an array has to be stored.
        self.has_fusible_output = False
        self.is_positional = False  # Its kernel has to know each element's index.
        self.batch: Shape = ()  # The leading axes that its kernel takes as rows.
        self.view: View | None = None  # If it has work along axes.
        self.serves: list[
            Region
        ] = []  # Those whose sums it reads, or that its arrays are broadcast in.
        self.label: Label | None = None

    @property
    def size(self) -> int:
        return self.nodes[0].size

    @property
    def is_leaf(self) -> bool:
        """Otherwise it is a side calculation, which reports leave out."""
        has_results = self.reductions or self.replaced or self.outputs.keys() - self.read_by_xla
        return bool(self.label or (self.inputs and has_results))

    @property
    def has_blocks(self) -> bool:
        windows = (given.window for given in self.inputs.values())
        return any(x and x.per_block for x in windows) or any(
            x.op == "block_max" for x in self.nodes
        )

    @property
    def preserved(self) -> set[Node]:
        """The inputs that are read after the program."""
        return {
            x for x, given in self.inputs.items() if given.owner is Owner.NEEDED
        } - self.replaced

    @property
    def sharding(self) -> NamedSharding | None:
        """A declared one says nothing of the scalars of a batch, so XLA has to split that."""
        return self.label.sharding if self.label and not self.batch else None

    @property
    def name(self) -> Name:
        if not reporting.record() or (self.label and self.label.name.path):
            return self.label.name if self.label else Name()
        # A leaf is named after its parameter, which is replaced and has the shortest path.
        ranked = (
            (x not in self.replaced, len(y.argument), y.argument) for x, y in self.inputs.items()
        )
        *_, path = min((each for each in ranked if each[-1]), default=[reporting.UNNAMED])
        return Name("fuse", path)

    def add_label(self, label: Label) -> None:
        known = self.label or label
        declared = sharding.most_split([label.sharding, known.sharding])
        self.label = Label(known.name if known.name.path else label.name, declared)


def find_regions(
    results: Sequence[Node],
    inputs: Mapping[Node, Input],
    outputs: Sequence[Output],
    labels: Mapping[Node, Label],
) -> dict[Node, Region]:
    """Maps each array that the results need to its region."""
    stored = {node for node, output in zip(results, outputs, strict=True) if not output.is_fusible}
    region_of, input_nodes = _regions(ancestors(results), inputs, stored), list(inputs)
    for node, label in labels.items():
        if node in region_of:
            region_of[node].add_label(label)
    for node, output in zip(results, outputs, strict=True):
        if not node.shape:
            continue
        region, old = region_of[node], None if output.alias is None else input_nodes[output.alias]
        region.has_fusible_output |= node not in stored and node.op != "input"
        if old and (window := inputs[old].window):
            region.is_positional |= window.per_block
            region.batch = max(region.batch, old.batch, key=len)
        replaces = old is not None and region_of.get(old) is region
        # State that is set to another input, such as the last gradient, is copied in the same pass.
        if node.is_elementwise or (replaces and node is not old):
            region.outputs[node] = region.outputs.get(node) or old
            if replaces and old:
                region.replaced.add(old)
    return region_of


def connected_components(
    nodes: Sequence[Node], links: Iterable[Sequence[Node]] = ()
) -> dict[Node, Node]:
    """Maps each array to a representative of all that elementwise operations connect it with.

    The arrays in each of the `links` count as connected too.
    """
    parents = {node: node for node in nodes if node.shape}

    def root(node: Node) -> Node:
        while parents[node] is not node:
            parents[node] = node = parents[parents[node]]
        return node

    for node in parents:
        for arg in node.args:
            if arg.shape and not node.is_source:
                parents[root(arg)] = root(node)
    for linked in links:
        for node in linked[1:]:
            parents[root(node)] = root(linked[0])
    return {node: root(node) for node in parents}


def _regions(
    nodes: Sequence[Node], inputs: Mapping[Node, Input], stored: Collection[Node]
) -> dict[Node, Region]:
    by_root: dict[Node, Region] = collections.defaultdict(Region)
    region_of = {node: by_root[root] for node, root in connected_components(nodes).items()}
    for node in nodes:
        # Kernels add up only floats. XLA takes a sum of integers, and computes its terms again.
        if node.op == "reduce" and node.args[0].shape and node.dtype.kind not in "iu":
            region = region_of[node.args[0]]
            region.reductions.append(node)
            region.batch = max(region.batch, node.batch, key=len)
            if node.view:
                region.view = node.view
                region_of[node].nodes.append(node)
                region_of[node].serves.append(region)
        elif node.op == "opaque":
            for arg in (arg for arg in node.args if arg.shape and arg.is_elementwise):
                region = region_of[arg]
                region.outputs.setdefault(arg, None)
                region.read_by_xla.add(arg)
                region.opaque_neighbours += [node] * (arg not in stored)
        elif node.shape:
            region = region_of[node]
            region.nodes.append(node)
            region.batch = max(region.batch, node.batch, key=len)
            region.is_positional |= node.op in operations.POSITIONAL
            region.view = region.view or node.view
            if node.op == "broadcast":
                (vector,) = node.args
                region_of[vector].serves.append(region)
                if vector.is_elementwise:
                    region_of[vector].outputs.setdefault(vector, None)
                    region_of[vector].read_by_xla.add(vector)
            elif node.op == "result":
                region.opaque_neighbours.append(node.args[0])
            elif node in inputs:
                given = region.inputs[node] = inputs[node]
                region.is_positional |= bool(given.window and given.window.per_block)
    return region_of
