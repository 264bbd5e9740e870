"""Flattens the trees of an update side by side, with errors that name the leaf."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jax_mta._base import reporting

T = TypeVar("T")
PyTree: TypeAlias = Any  # Only for a whole tree. A leaf has a type of its own.

NNX_ADVICE = (
    "nnx.Optimizer updates bare arrays, while a tree that is mapped from nnx.state keeps each leaf "
    "in a variable. Unwrap a mask or labels with nnx.pure, which newer Flax calls nnx.as_pure."
)


def _is_none(node: PyTree) -> bool:
    return node is None


def has_values(leaf: object) -> bool:
    """False for None, and for the gradient of an integer, whose dtype is float0."""
    return leaf is not None and getattr(leaf, "dtype", None) != jax.dtypes.float0


def nodes_of(tree: PyTree, kind: type[T]) -> list[T]:
    """The outermost nodes of this class."""
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, kind))
    return [node for node in nodes if isinstance(node, kind)]


def has_nnx_variables(tree: PyTree) -> bool:
    """Flax is not imported for this, as a program without it has no variables."""
    variable = getattr(sys.modules.get("flax.nnx"), "Variable", None)
    return variable is not None and bool(nodes_of(tree, variable))


def _paths(tree: PyTree, is_leaf: Callable[[PyTree], bool]) -> list[str]:
    leaves = jax.tree.leaves_with_path(tree, is_leaf=is_leaf)
    return [jax.tree_util.keystr(path) for path, _ in leaves]


class FlatTree:
    """A tree's leaves, where None is a leaf, as in Optax. Errors name `caller` and `role`."""

    def __init__(
        self, caller: str, role: str, tree: PyTree, is_leaf: Callable[[PyTree], bool] = _is_none
    ) -> None:
        self.caller, self._role, self.tree, self._is_leaf = caller, role, tree, is_leaf
        self.structure: Any
        self.leaves, self.structure = jax.tree.flatten(tree, is_leaf=is_leaf)

    def paths(self) -> list[str]:
        return _paths(self.tree, self._is_leaf)

    @functools.cached_property
    def key_paths(self) -> list[tuple]:
        return [path for path, _ in jax.tree.leaves_with_path(self.tree, is_leaf=self._is_leaf)]

    def with_leaves(self, by_index: Mapping[int, object]) -> PyTree:
        """A tree of this structure, with None where `by_index` has no leaf."""
        return self.structure.unflatten(map(by_index.get, range(len(self.leaves))))

    def describe(self, index: int) -> str:
        return f"jax_mta.{self.caller}: leaf {self.paths()[index] or '(the root)'}"

    def names(self, prefix: str = "") -> list[reporting.Name]:
        if reporting.record():
            return [reporting.Name(self.caller, prefix + p or "(the root)") for p in self.paths()]
        return [reporting.Name()] * len(self.leaves)

    @contextlib.contextmanager
    def naming(self, index: int) -> Iterator[None]:
        """Adds the leaf's path to what JAX or Optax has to say about it."""
        try:
            yield
        except (TypeError, ValueError) as error:
            if type(error) in (TypeError, ValueError):
                raise type(error)(f"{self.describe(index)}: {error}") from error
            error.add_note(self.describe(index))  # A subclass may take other arguments.
            raise

    def array(self, index: int, role: str, leaf: Any) -> Any:
        """The leaf as an array. A JAX array is not converted, as deferred work is tied to it."""
        if isinstance(leaf, jax.Array) or (isinstance(leaf, np.ndarray) and not has_values(leaf)):
            return leaf
        cause = None
        if leaf is not None and not isinstance(leaf, list | tuple | str):
            try:
                return jnp.asarray(leaf)
            except (TypeError, ValueError) as error:
                cause = error
        problem = f"{self.describe(index)} of {role} is {type(leaf)}, not an array"
        raise TypeError(problem) from cause

    def arrays(self) -> list[Any]:
        """The leaves as arrays. None stays None."""
        return [x if x is None else self.array(i, self._role, x) for i, x in enumerate(self.leaves)]

    def inexact_arrays(self) -> list[Any]:
        """The same, for leaves that are to be scaled."""
        leaves = self.arrays()
        for index, leaf in enumerate(leaves):
            if has_values(leaf) and not jnp.issubdtype(leaf.dtype, jnp.inexact):
                raise TypeError(f"{self.describe(index)} is {leaf.dtype}, which cannot be scaled")
        return leaves

    def flatten_up_to(self, role: str, other: PyTree) -> list[PyTree]:
        """What `other` holds at each of this tree's leaves."""
        try:
            return self.structure.flatten_up_to(other)
        except ValueError as error:
            where = self._difference(role, other) or error
            raise ValueError(
                f"jax_mta.{self.caller}: {self._role} and {role} differ in structure: {where}"
            ) from error

    def _difference(self, role: str, other: PyTree) -> str | None:
        # Variables in `other` alone are no fault, as they lie below this tree's leaves.
        if has_nnx_variables(self.tree) and not has_nnx_variables(other):
            return f"NNX variables are in {self._role}, but not in {role}. {NNX_ADVICE}"
        ours, theirs = set(self.paths()), set(_paths(other, self._is_leaf))
        odd = min(ours ^ theirs, key=lambda path: (not path, path), default=None)
        return f"leaf {odd} is in only one of them" if odd else None

    def check_shapes(self, index: int, **arrays: jax.Array | None) -> None:
        shapes = {role: array.shape for role, array in arrays.items() if array is not None}
        if len(set(shapes.values())) > 1:
            try:
                jnp.broadcast_shapes(*shapes.values())
            except (TypeError, ValueError) as error:
                problem = f"{self.describe(index)} has incompatible shapes: {shapes}"
                raise TypeError(problem) from error

    def mask(self, mask: PyTree) -> list[bool]:
        """Spreads an Optax mask, a prefix of the tree or a function that gives one, over leaves."""
        return list(map(bool, self.spread("mask", self.resolved(mask))))

    def resolved(self, option: PyTree) -> PyTree:
        """The option itself, or if it is a function, what that gives for this tree."""
        # A tree can be callable too, as an Equinox model is; it then holds leaves that are not.
        leaves = jax.tree.leaves(option)
        return option(self.tree) if leaves and all(map(callable, leaves)) else option

    def spread(
        self, role: str, prefix: PyTree, is_leaf: Callable[[PyTree], bool] = _is_none
    ) -> list[Any]:
        """For each leaf, the leaf of `prefix` that stands above it."""
        flat = FlatTree(self.caller, role, prefix, is_leaf)
        pairs = zip(flat.leaves, flat.flatten_up_to(self._role, self.tree), strict=True)
        return [value for value, subtree in pairs for _ in jax.tree.leaves(subtree, self._is_leaf)]
