"""Deferred leaves: what lets stock Optax code compile to one pass.

A transformation returns ordinary tracers, and notes here what it knows about them:

- an update, added to that very parameter, is an output that the kernel already has;
- a clipped gradient is the raw gradient times a factor.

Whoever reads a note uses its values instead, and dead-code elimination drops the noted tracer.
A note that is missed, or could not be made, costs a pass and nothing else.
"""

import contextlib
import functools
import weakref
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp


class _Applied(NamedTuple):
    param: jax.Array
    new_param: jax.Array


class _Scaled(NamedTuple):
    raw: jax.Array
    factor: jax.Array


# By identity, as tracers are not hashable. An entry goes when its tracer does.
_notes: dict[int, _Applied | _Scaled] = {}


def _note(leaf: jax.Array, note: _Applied | _Scaled) -> None:
    _notes[id(leaf)] = note
    weakref.finalize(leaf, _notes.pop, id(leaf), None)


def note_scaled(scaled: jax.Array, grad: jax.Array, factor: jax.Array) -> None:
    """Notes that `scaled` is `grad * factor`."""
    if isinstance(scaled, jax.core.Tracer):  # Eagerly, a note would only keep `grad` in memory.
        _note(scaled, _Scaled(grad, factor))


def unscaled(grad: jax.Array) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    """Returns the raw gradient behind `grad`, and the factors that it is to be multiplied by."""
    factors = []
    while isinstance(note := _notes.get(id(grad)), _Scaled):
        grad = note.raw
        factors.append(note.factor)
    return grad, tuple(factors)


def note_applied(update: jax.Array, param: jax.Array, new_param: jax.Array) -> None:
    """Notes that `new_param` is `param + update`, cast to the parameter's dtype."""
    if not isinstance(update, jax.core.Tracer):
        return
    _note(update, _Applied(param, new_param))
    with contextlib.suppress(TypeError, AttributeError):
        update.__class__ = _deferring_subclass(type(update))


def applied(param: Any, update: Any) -> jax.Array | None:
    """Returns the kernel's new parameter for this pair, if there is one."""
    note = _notes.get(id(update))
    return note.new_param if isinstance(note, _Applied) and note.param is param else None


@functools.cache
def _deferring_subclass(tracer_class: Any) -> Any:
    # For `param + update`, Python asks a subclass's __radd__ before the left operand's __add__.
    def deferring(plain_add: Any) -> Any:
        def add(update: jax.Array, other: Any) -> Any:
            new_param = applied(other, update)
            if new_param is not None and jnp.result_type(other, update) == new_param.dtype:
                return new_param
            return plain_add(update, other)

        return add

    members = {name: deferring(getattr(tracer_class, name)) for name in ("__add__", "__radd__")}
    return type(tracer_class)(tracer_class.__name__, (tracer_class,), {"__slots__": (), **members})
