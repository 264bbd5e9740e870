"""Finds and replaces values wherever Python code may have stored them.

It follows containers, attributes, closures, and the globals that the step's own module names. A
pytree would not do: flattening misses plain objects, and rebuilding loses identity and order.
"""

import collections
import contextlib
import copy
import functools
import inspect
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax

_ATOMS = frozenset([type(None), bool, int, float, complex, str, bytes])
_NOT_ENTERED = type, types.ModuleType, jax.Array, jax.core.Tracer

# A value and its setter, which is None where the value cannot be replaced.
_Place = tuple[object, Callable[[object], None] | None]


class ObjectGraph:
    """The objects that can be reached from `roots`, whose first item is the step's function."""

    def __init__(self, roots: list[Any], is_leaf: Callable[[object], bool]) -> None:
        self._roots, self._is_leaf = roots, is_leaf
        function = inspect.unwrap(getattr(roots[0], "func", roots[0]))
        self._globals = getattr(function, "__globals__", {})

    def leaves(self) -> list[object]:
        found = {id(value): value for value, _ in self._places() if self._is_leaf(value)}
        return list(found.values())

    def replace(self, new: Mapping[int, object]) -> None:
        """Replaces leaves by their `id`. Mutable objects change in place; others are rebuilt."""
        known = dict(new)

        def replaced(node: object) -> object:
            if id(node) not in known and (old := _immutable_parts(node)):
                parts = list(map(replaced, old))
                is_same = all(a is b for a, b in zip(parts, old, strict=True))
                known[id(node)] = node if is_same else _rebuilt(node, parts)
            return known.get(id(node), node)

        for value, store in list(self._places()):
            if store and (other := replaced(value)) is not value:
                store(other)

    def _places(self) -> Iterator[_Place]:
        seen: dict[int, object] = {id(self._roots): self._roots}  # Keeps them alive, so ids hold.
        pending = list(seen.values())
        while pending:
            for value, store in self._places_in(pending.pop()):
                yield value, store
                if not (id(value) in seen or self._is_leaf(value)):
                    seen[id(value)] = value
                    pending += [] if isinstance(value, _NOT_ENTERED) else [value]

    def _places_in(self, node: Any) -> Iterator[_Place]:
        kind = type(node)
        yield from ((part, None) for part in _immutable_parts(node) if type(part) not in _ATOMS)
        if issubclass(kind, dict):
            yield from _items(node, list(dict.items(node)), dict.__setitem__)
        elif issubclass(kind, list | collections.deque):
            yield from _items(node, enumerate(list(node)), kind.__setitem__)
        elif kind is types.FunctionType:
            yield from ((cell, None) for cell in node.__closure__ or ())
            if node.__globals__ is self._globals:
                names = filter(self._globals.__contains__, _names(node.__code__))
                named = [(name, self._globals[name]) for name in names]
                yield from _items(self._globals, named, dict.__setitem__)
        for slot in _slots(kind):
            with contextlib.suppress(AttributeError, ValueError):  # It is empty.
                yield slot.__get__(node), functools.partial(slot.__set__, node)
        with contextlib.suppress(AttributeError):
            yield object.__getattribute__(node, "__dict__"), None


def _items(container: object, pairs: Iterable[tuple], store: Callable) -> Iterator[_Place]:
    for key, value in pairs:
        if type(value) not in _ATOMS:
            yield value, functools.partial(store, container, key)


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        yield from _names(inner) if isinstance(inner, types.CodeType) else ()


def _slots(kind: type) -> list[types.MemberDescriptorType]:
    if kind is types.CellType:
        return [vars(kind)["cell_contents"]]
    members = (
        each for cls in kind.__mro__ if "__slots__" in vars(cls) for each in vars(cls).values()
    )
    return [each for each in members if isinstance(each, types.MemberDescriptorType)]


def _immutable_parts(node: Any) -> tuple[object, ...]:
    """The parts of a tuple, a bound method or a partial, which is rebuilt if one changes."""
    kind = type(node)
    if issubclass(kind, functools.partial):
        return node.func, node.args, node.keywords
    if kind is types.MethodType:
        return node.__func__, node.__self__
    return node if issubclass(kind, tuple) else ()


def _rebuilt(node: Any, parts: list[Any]) -> object:
    if isinstance(node, types.MethodType):
        return types.MethodType(*parts)
    if isinstance(node, tuple):
        return tuple.__new__(type(node), parts)
    node = copy.copy(node)
    node.__setstate__((*parts, vars(node)))
    return node
