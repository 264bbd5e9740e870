"""Deferred leaves: what lets stock Optax code compile to one pass.

A transformation returns ordinary tracers, and notes here what it knows about them:

- an update, added to that very parameter, is an output that the kernel already has;
- a gradient is a raw one times some factors, is void on a skipped step, or has a known sharding;
- a result of the kernel already honours the flag that skips a step.

Whoever reads a note uses its values instead, and dead-code elimination drops the noted tracer.
A note that is missed, or could not be made, costs a pass and nothing else.
"""

import contextlib
import functools
import weakref
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding


class Scalars(tuple[jax.Array, ...]):
    """Arrays that compare by identity, so that leaves can be grouped by them."""

    def __hash__(self) -> int:
        return hash(tuple(map(id, self)))

    def __eq__(self, other: Any) -> bool:
        return list(map(id, self)) == list(map(id, other))

    def plus(self, scalar: jax.Array | None) -> "Scalars":
        return self if scalar is None else Scalars((*self, scalar))


class Origin(NamedTuple):
    """A leaf is `raw` times the factors. If any of the skips is set, its value does not matter."""

    raw: Any
    factors: Scalars = Scalars()
    skips: Scalars = Scalars()
    sharding: NamedSharding | None = None
    state_sharding: NamedSharding | None = None  # Of the leaf's moments, and so of its step.
    # If the norm kernel's sums of `raw` are known already: a table of such, and the leaf's row.
    sums: tuple[jax.Array, int] | None = None


class _Applied(NamedTuple):
    param: jax.Array
    new_param: jax.Array
    lands: bool


class _Frozen(NamedTuple):
    kept: jax.Array | None
    skips: Scalars


class _MostlySet:
    """Of a flag that skips most steps."""


# By kind and identity, as tracers are not hashable. An entry goes when its tracer does.
_notes: dict[tuple[type, int], Any] = {}


def _note(leaf: Any, note: Any) -> bool:
    if not isinstance(leaf, jax.core.Tracer):  # Eagerly, a note would only keep arrays in memory.
        return False
    key = type(note), id(leaf)
    _notes[key] = note
    weakref.finalize(leaf, _notes.pop, key, None)
    return True


def note_derived(
    result: Any,
    source: Any,
    factor: jax.Array | None = None,
    skip: jax.Array | None = None,
    **shardings: Any,
) -> None:
    """Notes that `result`, a new array, is `source` with these added to its origin."""
    old = origin(source)
    new = old._replace(factors=old.factors.plus(factor), skips=old.skips.plus(skip), **shardings)
    _note(result, new)


def note_accumulated(result: Any, grad: Any, total: jax.Array, sums: tuple[jax.Array, int]) -> None:
    """Notes that `result` is `total`, perhaps narrowed, to which `grad` has been added."""
    old = origin(grad)
    _note(
        result, old._replace(raw=total, factors=Scalars(), sharding=old.state_sharding, sums=sums)
    )


def origin(leaf: Any) -> Origin:
    return _notes.get((Origin, id(leaf))) or Origin(leaf)


def param_origin(param: Any) -> Origin:
    """A parameter's note counts only for its shardings, as a step applies no factors to it."""
    noted = origin(param)
    return Origin(param) if noted.factors or noted.skips else noted


def plain(param: Any) -> Any:
    """The caller's own parameter, behind one that only carries a sharding."""
    return param_origin(param).raw


def note_mostly_set(skip: jax.Array) -> None:
    _note(skip, _MostlySet())


def is_mostly_set(skip: jax.Array) -> bool:
    return (_MostlySet, id(skip)) in _notes


def note_frozen(result: Any, kept: jax.Array | None, skips: Scalars) -> None:
    """Notes that if any of `skips` is set, `result` is `kept`, or zero if that is None."""
    if skips:
        _note(result, _Frozen(kept, skips))


def note_same(result: Any, source: Any) -> None:
    """Notes that `result` has the values of `source`, and so honours the same flags."""
    if note := _notes.get((_Frozen, id(source))):
        _note(result, note)


def is_frozen(result: Any, kept: Any, skip: jax.Array) -> bool:
    note = _notes.get((_Frozen, id(result)))
    return note is not None and note.kept is kept and any(flag is skip for flag in note.skips)


def note_applied(
    update: jax.Array, param: jax.Array, new_param: jax.Array, lands: bool = False
) -> None:
    """Notes that `new_param` is `param + update`, cast to the parameter's dtype.

    An update that `lands` is the way to `new_param`, so that stands for a wider sum too.
    """
    if _note(update, _Applied(param, new_param, lands)):
        with contextlib.suppress(TypeError, AttributeError):
            tracer_class: Any = type(update)
            update.__class__ = _deferring_subclass(tracer_class)


def applied(param: Any, update: Any) -> jax.Array | None:
    """Returns the kernel's new parameter for this pair, if there is one."""
    note = _notes.get((_Applied, id(update)))
    return note.new_param if note is not None and note.param is param else None


def lands(update: Any) -> bool:
    note = _notes.get((_Applied, id(update)))
    return note is not None and note.lands


@functools.cache
def _deferring_subclass(tracer_class: Any) -> Any:
    # For `param + update`, Python asks a subclass's __radd__ before the left operand's __add__.
    def deferring(plain_add: Any) -> Any:
        def add(update: jax.Array, other: Any) -> Any:
            new_param = applied(other, update)
            if new_param is not None and lands(update):
                return new_param.astype(update.dtype)
            if new_param is not None and jnp.result_type(other, update) == new_param.dtype:
                return new_param
            return plain_add(update, other)

        return add

    members = {name: deferring(getattr(tracer_class, name)) for name in ("__add__", "__radd__")}
    return type(tracer_class)(tracer_class.__name__, (tracer_class,), {"__slots__": (), **members})
