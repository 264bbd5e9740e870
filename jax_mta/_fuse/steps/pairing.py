"""Guesses which argument each new array replaces, so that a kernel can write it in place.

A wrong guess costs a copy, and changes no value.
"""

from collections.abc import Iterator, Mapping, Sequence

from jax.extend.core import Jaxpr

from jax_mta._fuse import reading
from jax_mta._fuse.graph import Node, ancestors
from jax_mta._fuse.plan.regions import connect
from jax_mta._fuse.steps.finding import Path


class Pairing:
    def __init__(self, jaxpr: Jaxpr) -> None:
        self._reader = reading.Reader([var.aval for var in jaxpr.invars], opens=True)
        self._inputs = list(self._reader.inputs)
        self._results = self._reader.read(jaxpr, self._inputs)

    def replaced(self, inputs: Mapping[int, Path], results: Sequence[Path]) -> dict[int, int]:
        """For the number of a result, that of its input, among those that have a path here.

        It is one that the result is computed from, as a rule the one whose path ends alike. Among
        equals it is the nearest: `param + update` is one operation away from the parameter.
        """
        choices = []
        for result, (node, path) in enumerate(zip(self._results, results, strict=True)):
            for distance, source in self._sources(node):
                fits = (source.shape, source.dtype) == (node.shape, node.dtype)
                if fits and source.detail in inputs and source is not node:
                    alike = _common_ending(path, inputs[source.detail])
                    choices.append((-alike, distance, result, source.detail))
        pairs: dict[int, int] = {}
        unpaired = set(inputs) - {node.detail for node in self._results if node.op == "input"}
        for *_, result, number in sorted(choices):
            if result not in pairs and number in unpaired:
                pairs[result] = number
                unpaired.remove(number)
        return pairs

    def leaves(self) -> list[list[int]]:
        """The numbers of the inputs that belong to each leaf."""
        groups: dict[Node, list[int]] = {}
        for node, root in connect(ancestors(self._results)).items():
            if node.op == "input" and node.detail < len(self._inputs):
                groups.setdefault(root, []).append(node.detail)
        return list(groups.values())

    def _sources(self, node: Node) -> Iterator[tuple[int, Node]]:
        """The input arrays that an array is computed from, each with its distance."""
        windows, seen = self._reader.storage.windows, {node}
        layer, distance = [node] * bool(node.shape), 0
        while layer:
            for each in (each for each in layer if each.op == "input"):
                yield distance, windows[each].buffer if each in windows else each
            # Scalars would lead to other leaves.
            args = (arg for each in layer for arg in each.args if arg.shape or arg.op == "opaque")
            layer, distance = [arg for arg in dict.fromkeys(args) if arg not in seen], distance + 1
            seen.update(layer)


def _common_ending(first: Path, second: Path) -> int:
    pairs = enumerate(zip(reversed(first), reversed(second), strict=False))
    return next((count for count, (a, b) in pairs if a != b), min(len(first), len(second)))
