"""Notes on tracers, which let an ordinary Optax training step compile to one pass over memory.

A transformation returns plain tracers, and notes here what else it knows about them. Code that
finds a note uses the arrays in it instead, and dead-code elimination drops the noted tracer.
A note that is missed, or could not be made, costs an extra pass and changes no result.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding
from jax.typing import ArrayLike, DTypeLike

from jax_mta._base import reporting

T = TypeVar("T")


class IdentityTuple(tuple[jax.Array, ...]):
    """Arrays that are hashed and compared by identity, so that leaves can be grouped by them."""

    def __hash__(self) -> int:
        return hash(tuple(map(id, self)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, tuple) and list(map(id, self)) == list(map(id, other))


class Origin(NamedTuple, Generic[T]):
    """Notes that a leaf is `raw` times the factors, and is ignored if any skip flag is set."""

    raw: T
    factors: IdentityTuple = IdentityTuple()
    skips: IdentityTuple = IdentityTuple()
    sharding: NamedSharding | None = None
    state_sharding: NamedSharding | None = None  # Of the leaf's moments, and so of its step.
    # If an earlier pass has taken the norm kernel's sums of `raw`, they are `sums[row]`.
    sums: jax.Array | None = None
    row: int = 0

    def scaled_by(self, factor: jax.Array) -> "Origin[T]":
        return self._replace(factors=IdentityTuple((*self.factors, factor)))

    def skipped_if(self, skip: jax.Array) -> "Origin[T]":
        return self._replace(skips=IdentityTuple((*self.skips, skip)))


class Applied(NamedTuple):
    """Notes on an update that `new_param` is `param + update` in the parameter's dtype."""

    param: jax.Array | None
    new_param: jax.Array
    # The update was computed as `new_param - param`, so `new_param` is the sum in any dtype.
    is_difference: bool


class Narrowed(NamedTuple):
    """Notes on a sum that is wider than the parameter that, cast back, it is `new_param`."""

    new_param: jax.Array


class Frozen(NamedTuple):
    """Notes that a result equals `old`, or zero if that is None, whenever a skip flag is set."""

    old: object
    skips: IdentityTuple


class MostlySet:
    """Notes that a skip flag is set in most steps, as between the steps of MultiSteps."""


# Keyed by the note's class and the tracer's id, as tracers are not hashable.
_notes: dict[tuple[type, int], object] = {}


def note(leaf: object, fact: Origin | Applied | Narrowed | Frozen | MostlySet) -> None:
    """Attaches a note to a tracer for as long as the tracer lives."""
    if isinstance(leaf, jax.core.Tracer):  # Eagerly, a note would only keep arrays in memory.
        key = type(fact), id(leaf)
        _notes[key] = fact
        weakref.finalize(leaf, _notes.pop, key, None)


def find(kind: type[T], leaf: object) -> T | None:
    fact = _notes.get((kind, id(leaf)))
    return fact if isinstance(fact, kind) else None


def origin(leaf: T) -> Origin[T]:
    return find(Origin, leaf) or Origin(leaf)


def param_origin(param: T) -> Origin[T]:
    """Ignores a note with factors or skip flags, as a step applies those only to gradients."""
    noted = origin(param)
    return Origin(param) if noted.factors or noted.skips else noted


def is_mostly_set(skip: jax.Array) -> bool:
    return find(MostlySet, skip) is not None


def note_frozen(result: object, old: object, skips: IdentityTuple) -> None:
    if skips:
        note(result, Frozen(old, skips))


def note_applied(
    update: jax.Array, param: jax.Array | None, new_param: jax.Array, *, is_difference: bool = False
) -> None:
    """Makes `param + update`, as in `optax.apply_updates`, return `new_param`."""
    _note_and_defer(update, Applied(param, new_param, is_difference))


def new_param_of(param: object, update: object) -> jax.Array | None:
    """Returns `param + update` in the parameter's dtype, if that has been computed already."""
    applied = find(Applied, update)
    return applied.new_param if applied and applied.param is param else None


def is_difference(update: object) -> bool:
    applied = find(Applied, update)
    return applied is not None and applied.is_difference


def _note_and_defer(leaf: jax.Array, fact: Applied | Narrowed) -> None:
    if isinstance(leaf, jax.core.Tracer):
        note(leaf, fact)
        with contextlib.suppress(TypeError, AttributeError):
            tracer_class: type = type(leaf)
            leaf.__class__ = _deferring_subclass(tracer_class)


def warn_of_a_changed_difference() -> None:
    reporting.warn_once(
        "other code uses the updates of an optimizer with master_weights or stochastic_rounding. "
        "If it changes the step, as a later link of a chain or schedule_free does, that misses the "
        "masters, and the parameters may never move. Give the option to the whole chain or the "
        "wrapper instead, as in jax_mta.fuse(optax.chain(...), master_weights=True).",
        reporting.PrecisionWarning,
    )


@functools.cache
def _deferring_subclass(tracer_class: Any) -> type:
    """A subclass is needed as Python then tries its `__radd__` before the parameter's `__add__`."""

    def adding(name: str) -> Callable[[jax.Array, ArrayLike], jax.Array]:
        def add(update: jax.Array, other: ArrayLike) -> jax.Array:
            new_param = new_param_of(other, update)
            if new_param is None:
                if is_difference(update) and name == "__add__":  # As weight decay is added.
                    warn_of_a_changed_difference()
                return getattr(tracer_class, name)(update, other)
            dtype = update.dtype if is_difference(update) else jnp.result_type(other, update)
            if dtype == new_param.dtype:
                return new_param
            plain = getattr(tracer_class, name)
            total = new_param.astype(dtype) if is_difference(update) else plain(update, other)
            _note_and_defer(total, Narrowed(new_param))
            return total

        return add

    def scaling(name: str) -> Callable[[jax.Array, ArrayLike], jax.Array]:
        def scale(update: jax.Array, other: ArrayLike) -> jax.Array:
            result = getattr(tracer_class, name)(update, other)
            # Only a scalar counts. A logged norm multiplies by an array, and MultiSteps by a bool.
            is_scaled = result is not NotImplemented and is_difference(update)
            if (
                is_scaled
                and jnp.ndim(other) == 0 < update.ndim
                and jnp.result_type(other) != jnp.bool_
            ):
                warn_of_a_changed_difference()
            return result

        return scale

    def astype(total: jax.Array, dtype: DTypeLike, *rest: Any, **options: Any) -> jax.Array:
        narrowed = None if rest or options else find(Narrowed, total)
        if narrowed and narrowed.new_param.dtype == dtype:
            return narrowed.new_param
        return tracer_class.astype(total, dtype, *rest, **options)

    members: dict[str, object] = {name: adding(name) for name in ("__add__", "__radd__")}
    members |= {name: scaling(name) for name in ("__mul__", "__rmul__", "__truediv__")}
    members |= {"astype": astype, "__slots__": ()}
    return type(tracer_class)(tracer_class.__name__, (tracer_class,), members)
