"""Finds the moments in any Optax state that are known to bear rounding at random."""

import collections
from collections.abc import Mapping
from typing import Any

import jax
import optax

from jax_mta._base.trees import PyTree

# By the name of Optax's class. Each is an average that forgets, so rounding errors fade. Those
# named nu cannot be negative. Sums that never forget are left out, such as Adagrad's, and moments
# that are subtracted from each other, as in centered RMSprop.
_FIELDS = {
    "ScaleByAdamState": ("mu", "nu"),
    "ScaleByAmsgradState": ("mu", "nu", "nu_max"),
    "ScaleByBeliefState": ("mu", "nu"),
    "ScaleByLionState": ("mu",),
    "ScaleByRmsState": ("nu",),
    "ScaleByRmsWithCountState": ("nu",),
    "TraceState": ("trace",),
    "MuonState": ("mu",),
}


def _package(node: object) -> str:
    return type(node).__module__.partition(".")[0]


def _fields(node: object) -> tuple[str, ...]:
    return _FIELDS.get(type(node).__name__, ()) if _package(node) == "optax" else ()


def _ends_the_search(node: object) -> bool:
    """State that is in a format of ours already is left alone."""
    is_stored = _package(node) == "jax_mta" and hasattr(node, "format")
    return is_stored or bool(_fields(node))


class Moments:
    """`trees` has each by the name of its field. A second "mu" in one state is "mu_2"."""

    def __init__(self, state: optax.OptState) -> None:
        self._structure: Any
        self._nodes, self._structure = jax.tree.flatten(state, is_leaf=_ends_the_search)
        self._places: dict[str, tuple[int, str]] = {}
        seen = collections.Counter[str]()
        for index, node in enumerate(self._nodes):
            for field in _fields(node):
                seen[field] += 1
                self._places[field if seen[field] == 1 else f"{field}_{seen[field]}"] = index, field
        self.trees = {x: getattr(self._nodes[i], field) for x, (i, field) in self._places.items()}

    def replaced(self, trees: Mapping[str, PyTree]) -> optax.OptState:
        """The state with these trees in the place of its own."""
        nodes = list(self._nodes)
        for name, tree in trees.items():
            index, field = self._places[name]
            nodes[index] = nodes[index]._replace(**{field: tree})
        return self._structure.unflatten(nodes)


class Column:
    """One moment's entry for each leaf of a tree. `arrays` has None where the moment has no array
    of the leaf's shape, as for a leaf that a mask leaves out.
    """

    def __init__(self, structure: Any, leaves: list[Any], tree: PyTree) -> None:
        self._structure, self._tree = structure, tree
        try:
            self._entries = structure.flatten_up_to(tree)
        except ValueError:  # It is not like the parameters, as under optax.flatten.
            self._entries = None
        pairs = zip(self._entries or [None] * len(leaves), leaves, strict=True)
        self.arrays = [x if _is_like(x, leaf) else None for x, leaf in pairs]

    def replaced(self, arrays: list[Any]) -> PyTree:
        """The moment's tree, with these in the place of its `arrays`."""
        if self._entries is None:
            return self._tree
        rows = zip(self._entries, self.arrays, arrays, strict=True)
        return self._structure.unflatten(entry if old is None else new for entry, old, new in rows)


def _is_like(entry: object, leaf: object) -> bool:
    return hasattr(entry, "dtype") and getattr(entry, "shape", ()) == getattr(leaf, "shape", None)
