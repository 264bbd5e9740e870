"""Finds the moments in any Optax state that are known to bear rounding at random."""

import collections
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import optax

from jax_mta._base.trees import FlatTree, PyTree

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


def has_moments(node: object) -> bool:
    return bool(_fields(node))


def _ends_the_search(node: object) -> bool:
    """State that is in a format of ours already is left alone."""
    is_stored = _package(node) == "jax_mta" and hasattr(node, "format")
    return is_stored or has_moments(node)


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
    """Pairs the arrays of a tree in the state with the leaves of the parameters, by their paths.

    A leaf has no array if a mask leaves it out, or if the state is not like the parameters.
    """

    def __init__(self, like: FlatTree, tree: PyTree, *, any_shape: bool = False) -> None:
        self._flat = FlatTree(like.caller, "state", tree)
        positions = {path: position for position, path in enumerate(self._flat.key_paths)}
        self._positions = {i: positions[x] for i, x in enumerate(like.key_paths) if x in positions}
        self.by_index: dict[int, Any] = {}
        for index, position in self._positions.items():
            entry, leaf = self._flat.leaves[position], like.leaves[index]
            if hasattr(entry, "dtype") and (
                any_shape or leaf is None or entry.shape == np.shape(leaf)
            ):
                self.by_index[index] = entry

    def replaced(self, by_index: Mapping[int, Any]) -> PyTree:
        """The tree with these entries for those leaves."""
        leaves = list(self._flat.leaves)
        for index, entry in by_index.items():
            leaves[self._positions[index]] = entry
        return self._flat.structure.unflatten(leaves)
