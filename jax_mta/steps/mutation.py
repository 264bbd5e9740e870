"""Makes a pure function of a step that changes its arguments in place.

The step is traced apart, so what it stores in an argument are values of that trace. They are taken
out as further results, and the final values are stored in their place.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax

_Container = dict[Any, Any] | list[Any]
_ABSENT = object()


class Outcome(NamedTuple):
    """All that the step has made, as a pytree."""

    result: Any
    stored: dict[int, Any]  # By the container's number: a list's items, or a dict's new entries.
    flax_objects: Any  # Split into their definition and their state.


class Call:
    """One call of a step, in four parts: `with`, `run` inside the trace, and then `finish`."""

    def __init__(self, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
        self._function, self._given = function, (args, kwargs)
        self._nnx: Any = sys.modules.get("flax.nnx")  # It is loaded if any argument is from it.
        self._flax_objects = self._find_flax_objects(self._given)
        self._keys: dict[int, list[Any]] = {}  # Of each changed dict, in its new order.

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        """Surrounds `run` and `finish`."""
        if not self._flax_objects:
            yield
            return
        # Flax lets an object change only in the trace that made it, so the step gets copies.
        with self._nnx.update_context(self):
            with self._nnx.split_context(self) as context:
                self._split = context.split(self._flax_objects)
            yield

    def run(self) -> Outcome:
        given, copies = self._given, []
        if self._flax_objects:
            with self._nnx.merge_context(self, True) as context:
                copies = context.merge(*self._split)
            given = self._replace_flax_objects(given, copies)
        containers = self._containers(given)
        before = [each.copy() for each in containers]
        try:
            result = self._function(*given[0], **given[1])
            pairs = enumerate(zip(containers, before, strict=True))
            changes = {number: self._change(number, *pair) for number, pair in pairs}
        finally:
            for container, old in zip(containers, before, strict=True):
                if not _is_same(container, old):
                    _fill(container, old)
        stored = {number: change for number, change in changes.items() if change is not None}
        if not self._flax_objects:
            return Outcome(result, stored, None)
        made = self._find_flax_objects((result, stored))
        with self._nnx.split_context(self) as context:
            split = context.split([copies, made])
        result, stored = self._replace_flax_objects((result, stored), [_Slot()] * len(made))
        return Outcome(result, stored, split)

    def finish(self, outcome: Outcome) -> Any:
        """Stores the changes in the caller's objects, and returns the step's result."""
        result, stored, split = outcome
        if split:
            with self._nnx.merge_context(self, False) as context:
                made = iter(context.merge(*split)[1])
            result, stored = jax.tree.map(
                lambda leaf: next(made) if type(leaf) is _Slot else leaf, (result, stored)
            )
        containers = self._containers(self._given)
        for number, change in stored.items():
            container = containers[number]
            if isinstance(container, dict):
                entries = zip(self._keys[number], change, strict=True)
                change = {key: container[key] if x is _ABSENT else x for key, x in entries}
            _fill(container, change)
        return result

    def _change(self, number: int, container: _Container, old: Any) -> list[Any] | None:
        if _is_same(container, old):
            return None
        if isinstance(container, list):
            return list(container)
        self._keys[number] = list(container)
        return [_ABSENT if old.get(key, _ABSENT) is x else x for key, x in container.items()]

    def _is_flax_object(self, node: Any) -> bool:
        return bool(self._nnx) and isinstance(node, self._nnx.Pytree | self._nnx.Variable)

    def _find_flax_objects(self, tree: Any) -> list[Any]:
        return list(filter(self._is_flax_object, jax.tree.leaves(tree, self._is_flax_object)))

    def _replace_flax_objects(self, tree: Any, others: list[Any]) -> Any:
        remaining, is_flax = iter(others), self._is_flax_object
        return jax.tree.map(lambda x: next(remaining) if is_flax(x) else x, tree, is_leaf=is_flax)

    def _containers(self, given: Any) -> list[_Container]:
        """The dicts and lists in the arguments, and the attributes of any other objects."""
        found: list[_Container] = []

        def visit(node: Any) -> bool:
            if self._is_flax_object(node) or isinstance(node, jax.Array):
                return True
            container = node if isinstance(node, dict | list) else getattr(node, "__dict__", None)
            if isinstance(container, dict | list):
                found.append(container)
            return False

        jax.tree.leaves((*given[0], *given[1].values()), visit)
        return found


class _Slot:
    """Stands in a result for a Flax object."""


def _is_same(container: Any, old: Any) -> bool:
    def flat(each: Any) -> list[int]:
        return list(map(id, [*each, *each.values()] if isinstance(each, dict) else each))

    return flat(container) == flat(old)


def _fill(container: Any, contents: Any) -> None:
    container.clear()
    (container.update if isinstance(container, dict) else container.extend)(contents)
