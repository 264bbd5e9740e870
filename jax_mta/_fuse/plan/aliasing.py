"""Chooses which input each new array replaces, so that a kernel can write it in place.

A poor choice costs a copy, and changes no value.
"""

import collections
import math
from collections.abc import Iterator, Mapping, Sequence

from jax_mta._fuse.graph import Node, ancestors
from jax_mta._fuse.interface import Input
from jax_mta._fuse.plan.regions import connected_components
from jax_mta._fuse.reading.reader import Reader
from jax_mta._launch.dataflow.ownership import Owner


def choose(reader: Reader, inputs: Sequence[Input], partners: Mapping[int, int]) -> dict[int, int]:
    """Maps results to inputs. `partners` has the input whose buffer a result has to end up in.

    Of the inputs that a result is computed from, it takes its partner, or else the nearest that may
    be overwritten: `param + update` is one operation away from the parameter.
    """
    made_from: dict[Node, list[Node]] = {}  # For the results of built-in calls, their own first.
    for leaf in (leaf for call in reader.calls for leaf in call.leaves):
        for own, result in zip(leaf.operands, leaf.results, strict=False):
            if result:
                made_from[result.node] = [x.node for x in (own, *leaf.operands) if x]

    def fits(node: Node, source: Node) -> bool:
        is_alike = (source.shape, source.dtype) == (node.shape, node.dtype) and source is not node
        given = inputs[source.detail]
        return is_alike and given.is_state and given.owner is not Owner.NEEDED

    choices, mates = [], _inputs_of_the_same_leaf(reader)
    for result, node in enumerate(reader.results):
        # State may also be set to an array that its old value has no part in, as the last gradient.
        candidates = [
            *_sources(reader, node, made_from),
            *((math.inf, x) for x in mates.get(node, ())),
        ]
        for distance, source in candidates:
            if fits(node, source):
                is_kept = inputs[source.detail].owner is Owner.KEPT
                rank = partners.get(result) != source.detail, is_kept, distance
                choices.append((rank, result, source.detail))
    aliases: dict[int, int] = {}
    taken = {node.detail for node in reader.results if node.op == "input"}
    for _, result, index in sorted(choices):
        if result not in aliases and index not in taken:
            aliases[result] = index
            taken.add(index)
    return aliases


def _inputs_of_the_same_leaf(reader: Reader) -> dict[Node, list[Node]]:
    roots, by_root = connected_components(ancestors(reader.results)), collections.defaultdict(list)
    for node, root in roots.items():
        by_root[root] += [node] * (node.op == "input" and node not in reader.storage.windows)
    return {node: by_root[roots[node]] for node in reader.results if node.shape}


def _sources(
    reader: Reader, node: Node, made_from: Mapping[Node, list[Node]]
) -> Iterator[tuple[int, Node]]:
    """Yields the input arrays that an array is computed from, each with its distance."""
    windows, seen, distance = reader.storage.windows, {node}, 0
    layer = [node] if node.shape or node in made_from else []
    while layer:
        for each in (each for each in layer if each.op == "input"):
            yield distance, windows[each].buffer if each in windows else each
            distance += node in made_from  # A built-in kernel can overwrite only its own input.
        # It does not follow scalars, which would lead to other leaves.
        args = (
            arg
            for each in layer
            for arg in made_from.get(each) or each.args
            if arg.shape or each in made_from or _joins_parts(arg)
        )
        layer, distance = [arg for arg in dict.fromkeys(args) if arg not in seen], distance + 1
        seen.update(layer)


def _joins_parts(node: Node) -> bool:
    return node.op == "opaque" and "call" not in node.eqn.params
