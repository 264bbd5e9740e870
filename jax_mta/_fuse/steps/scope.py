"""A jaxpr that may hold an optimizer, with what is known about its inputs and outputs."""

from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from jax.extend.core import Jaxpr, Var

from jax_mta._base.sharding import Axes
from jax_mta._fuse.marks import Mark
from jax_mta._fuse.steps.lineage import Lineage, Provenance
from jax_mta._launch.dataflow.ownership import Owner


class Argument(NamedTuple):
    name: str = ""
    owner: Owner = Owner.NEEDED
    lineage: Lineage = Lineage(Provenance.ARGUMENT)


class Scope(NamedTuple):
    """A whole step, or a body within it, such as a loop's. Results are given by their indices."""

    jaxpr: Jaxpr
    arguments: Mapping[Var, Argument]
    # Why no code can be generated. It may have to look for a compiler, so it is a function.
    compiler_problem: Callable[[], str | None]
    partners: Mapping[int, Var] = {}  # The argument in whose buffer a result has to end up.
    fusible_results: Collection[int] = ()  # XLA could compute these inside their readers.
    mark: Mark = Mark.NONE  # From the equations around it.
    differentiates: bool = False  # It is a branch or a call in a scope that has a backward pass.
    is_loop: bool = False
    is_in_an_update: bool = False  # A loop there is not fused, but its products may go on stacks.
    manual_axes: Axes = frozenset()  # Those that the innermost shard_map has made manual.
    tracked: Axes = frozenset()  # The same, if types say along which of them an array differs.
    is_on_a_mesh: bool = False
