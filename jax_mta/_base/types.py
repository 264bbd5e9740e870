"""Names for the kinds of value that JAX has no type for."""

from collections.abc import Hashable
from typing import Any, TypeAlias

PyTree: TypeAlias = Any  # Only for a whole tree. A leaf has a type of its own.
Shape: TypeAlias = tuple[int, ...]
Axes: TypeAlias = frozenset[Hashable]  # Names of a mesh's axes.
