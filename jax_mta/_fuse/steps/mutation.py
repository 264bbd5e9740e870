"""Lets a decorated step mutate its arguments and closures, as it could without the decorator.

The step runs in a trace of its own, so every array that it returns or stores is a tracer of that
trace. Each becomes a result of the jaxpr, and is then replaced by its value wherever it is stored.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from jax_mta._base.trees import PyTree
from jax_mta._fuse.steps.objects import ObjectGraph
from jax_mta._fuse.steps.scope import Path


class StepCall:
    """One call of a step. Within `with call.tracing()`, trace `run`, and then call `finish`."""

    def __init__(self, function: Callable[..., object], args: PyTree, kwargs: PyTree) -> None:
        self._nnx: Any = sys.modules.get("flax.nnx")  # Without it, there is no NNX object.
        self._roots: list[Any] = [function, args, kwargs, None]  # The last is the result.
        self._objects = ObjectGraph(self._roots, self._is_leaf)
        self._given = {id(leaf): leaf for leaf in self._objects.leaves()}
        self._flax_objects = list(filter(self._is_mutable, self._given.values()))
        self._made: list[object] = []
        self._flax_made: list[object] = []
        self._split: PyTree = None  # The NNX objects, as a graph definition and a state.

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        """Lets Flax NNX carry the changes to its objects out of the trace."""
        if not self._nnx:
            yield
            return
        with self._nnx.update_context(self):
            with self._nnx.split_context(self) as context:
                self._split = context.split(self._flax_objects)
            yield

    def run(self) -> list[tuple[Path, jax.Array]]:
        """Runs the step. Returns the arrays that it has made, with their paths if they have any."""
        copies = []
        if self._nnx:
            # Flax lets an object change only in the trace that made it, so the step gets copies.
            with self._nnx.merge_context(self, True) as context:
                copies = context.merge(*self._split)
        self._replace(self._flax_objects, copies)
        try:
            function, args, kwargs, _ = self._roots
            self._roots[-1] = function(*args, **kwargs)
        finally:
            self._replace(copies, self._flax_objects)

        new = [leaf for leaf in self._objects.leaves() if id(leaf) not in self._given]
        if self._nnx:
            self._flax_made = list(filter(self._is_flax_object, new))
            with self._nnx.split_context(self) as context:
                self._split = context.split([copies, self._flax_made])
        # In the pytrees' order, as JAX pairs donated arguments with results by that.
        paths = [*paths_in(self._roots[::-1], self._is_flax_object), *paths_in(self._split)]
        found = {id(leaf): (path, leaf) for path, leaf in paths}
        for leaf in (each for each in new if isinstance(each, jax.Array)):
            found.setdefault(id(leaf), ((), leaf))
        made = [pair for key, pair in found.items() if key not in self._given and _is_live(pair[1])]
        self._made = [leaf for _, leaf in made]
        return made

    def finish(self, values: Sequence[jax.Array]) -> PyTree:
        """Takes the values of those arrays, and returns the step's result."""
        old, new = self._made, list[object](values)
        if self._nnx:
            final = dict(zip(map(id, old), new, strict=True))
            split = jax.tree.map(lambda leaf: final.get(id(leaf), leaf), self._split)
            with self._nnx.merge_context(self, False) as context:
                old, new = old + self._flax_made, new + context.merge(*split)[1]
        self._replace(old, new)
        return self._roots[-1]

    def _replace(self, old: Sequence[object], new: Sequence[object]) -> None:
        if old:
            self._objects.replace(dict(zip(map(id, old), new, strict=True)))

    def _is_leaf(self, node: object) -> bool:
        return isinstance(node, jax.core.Tracer) or self._is_flax_object(node)

    def _is_flax_object(self, node: object) -> bool:
        return bool(self._nnx) and isinstance(node, self._nnx.Pytree | self._nnx.Variable)

    def _is_mutable(self, node: object) -> bool:
        """Whether it is an NNX object of the caller's trace, unlike a closed-over frozen model."""
        if self._is_flax_object(node):
            with contextlib.suppress(sys.modules["flax.errors"].TraceContextError):
                self._nnx.update([node], self._nnx.state([node]))
                return True
        return False


def paths_in(tree: PyTree, is_leaf: Callable | None = None) -> list[tuple[Path, jax.Array]]:
    """Paths only help to name and to alias arrays, so a tree that JAX cannot flatten has none."""
    with contextlib.suppress(TypeError, ValueError):
        return jax.tree.leaves_with_path(tree, is_leaf)
    return []


def _is_live(leaf: object) -> bool:
    """Whether it is a usable tracer, and has not leaked from a transformation inside the step."""
    if isinstance(leaf, jax.core.Tracer):
        with contextlib.suppress(jax.errors.UnexpectedTracerError):
            jax.lax.optimization_barrier(leaf)
            return True
    return False
