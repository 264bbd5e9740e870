"""Guesses which argument each new array replaces, so that a kernel can write it in place.

A wrong guess costs a copy, and changes no value.
"""

from collections.abc import Iterator, Mapping, Sequence

from jax.extend.core import Jaxpr

from jax_mta._fuse import reading
from jax_mta._fuse.graph import Node, ancestors
from jax_mta._fuse.plan.regions import connected_components
from jax_mta._fuse.steps.scope import Path


class Dataflow:
    """Tells which inputs and results of a program's jaxpr belong together, by their indices."""

    def __init__(self, jaxpr: Jaxpr) -> None:
        reader, self._results = reading.read(jaxpr, always_inline=True)
        self._windows = reader.storage.windows

    def aliases(self, inputs: Mapping[int, Path], results: Sequence[Path]) -> dict[int, int]:
        """Maps results to the inputs that they replace. Only those in `inputs` may be replaced.

        Of the inputs that a result is computed from, it takes the one whose path ends most like
        its own, and then the nearest: `param + update` is one operation away from the parameter.
        """
        choices = []
        for result, (node, path) in enumerate(zip(self._results, results, strict=True)):
            for distance, source in self._sources(node):
                fits = (source.shape, source.dtype) == (node.shape, node.dtype)
                if fits and source.detail in inputs and source is not node:
                    alike = _common_suffix_length(path, inputs[source.detail])
                    choices.append((-alike, distance, result, source.detail))
        aliases: dict[int, int] = {}
        free = set(inputs) - {node.detail for node in self._results if node.op == "input"}
        for *_, result, index in sorted(choices):
            if result not in aliases and index in free:
                aliases[result] = index
                free.remove(index)
        return aliases

    def inputs_by_leaf(self) -> list[list[int]]:
        groups: dict[Node, list[int]] = {}
        for node, root in connected_components(ancestors(self._results)).items():
            if node.op == "input" and node not in self._windows:
                groups.setdefault(root, []).append(node.detail)
        return list(groups.values())

    def _sources(self, node: Node) -> Iterator[tuple[int, Node]]:
        """Yields the input arrays that an array is computed from, each with its distance."""
        layer, seen, distance = [node] if node.shape else [], {node}, 0
        while layer:
            for each in (each for each in layer if each.op == "input"):
                yield distance, self._windows[each].buffer if each in self._windows else each
            # It does not follow scalars, which would lead to other leaves.
            args = (arg for each in layer for arg in each.args if arg.shape or arg.op == "opaque")
            layer, distance = [arg for arg in dict.fromkeys(args) if arg not in seen], distance + 1
            seen.update(layer)


def _common_suffix_length(first: Path, second: Path) -> int:
    pairs = enumerate(zip(reversed(first), reversed(second), strict=False))
    return next((count for count, (a, b) in pairs if a != b), min(len(first), len(second)))
