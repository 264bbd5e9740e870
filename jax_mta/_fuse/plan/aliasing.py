"""Chooses which input each new array replaces, so that a kernel can write it in place.

A poor choice costs a copy, and changes no value.
"""

import collections
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from jax_mta._fuse.graph import Node, ancestors
from jax_mta._fuse.interface import Input
from jax_mta._fuse.plan.regions import connected_components
from jax_mta._fuse.reading.reader import Reader
from jax_mta._launch.dataflow.ownership import Owner

_FAR = 1 << 30


def choose(reader: Reader, inputs: Sequence[Input], partners: Mapping[int, int]) -> dict[int, int]:
    """Maps results to inputs. `partners` has the input whose buffer a result has to end up in.

    Of the inputs that a result is computed from, it takes its partner, or else the nearest that may
    be overwritten: `param + update` is one operation away from the parameter.
    """
    made_from: dict[Node, list[Node]] = {}  # For the results of built-in calls, their own first.
    owns: dict[Node, Node] = {}
    for leaf in (leaf for call in reader.calls for leaf in call.leaves):
        for own, result in zip(leaf.operands, leaf.results, strict=False):
            if result and own:
                owns[result.node] = own.node
            if result:
                made_from[result.node] = [x.node for x in (own, *leaf.operands) if x]

    def fits(node: Node, source: Node) -> bool:
        is_alike = (source.shape, source.dtype) == (node.shape, node.dtype) and source is not node
        given = inputs[source.detail]
        return is_alike and given.is_state and given.owner is not Owner.NEEDED

    aliases: dict[int, int] = {}
    taken = {node.detail for node in reader.results if node.op == "input"}

    def assign(candidates: Callable[[Node], Iterable[tuple[int, Node]]]) -> None:
        choices = [
            (partners.get(i) != x.detail, inputs[x.detail].owner is Owner.KEPT, far, i, x.detail)
            for i, node in enumerate(reader.results)
            for far, x in (() if i in aliases else candidates(node))
            if fits(node, x)
        ]
        for *_, result, index in sorted(choices):
            if result not in aliases and index not in taken:
                aliases[result] = index
                taken.add(index)

    def own_input(node: Node) -> list[tuple[int, Node]]:
        own = owns.get(node)
        is_free = own and own.op == "input" and inputs[own.detail].owner is not Owner.KEPT
        return [(0, own)] if own and is_free else []

    assign(own_input)  # It is the one that a built-in kernel overwrites.
    if any(
        node.shape or node in made_from for i, node in enumerate(reader.results) if i not in aliases
    ):
        # State may also be set to an array that its old value has no part in, as the last gradient.
        mates = _inputs_of_the_same_leaf(reader)
        assign(lambda x: [*_sources(reader, x, made_from), *((_FAR, y) for y in mates.get(x, ()))])
    return aliases


def _inputs_of_the_same_leaf(reader: Reader) -> dict[Node, list[Node]]:
    roots = connected_components(ancestors(reader.results))
    by_root = collections.defaultdict[Node, list[Node]](list)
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
