"""A jaxpr that may hold an optimizer, with what is known about its inputs and outputs."""

from collections.abc import Hashable, Mapping
from typing import NamedTuple

from jax.extend.core import Jaxpr, Var

from jax_mta._fuse.steps.lineage import Provenance

Path = tuple[Hashable, ...]  # To a leaf of a pytree.


class Argument(NamedTuple):
    name: str = ""
    tree: Hashable = None  # Which of the function's arguments it is a leaf of.
    path: Path = ()
    origins: Provenance = Provenance.ARGUMENT


class Scope(NamedTuple):
    """A whole step, or a body within it, such as a loop's."""

    jaxpr: Jaxpr
    arguments: Mapping[Var, Argument]
    result_paths: Mapping[Var, Path]
    differentiates: bool  # It has a backward pass, or is a branch or call in a scope that has.
    is_loop: bool = False
