"""Notes on tracers, by which a clip or a guard hands its work to the built-in optimizer after it.

A transformation returns plain tracers, and notes here what else it knows about them. Code that
finds a note uses the arrays in it instead, and dead-code elimination drops the noted tracer. So
such a chain needs no compiler. A note that is missed changes no result.
"""

import weakref
from typing import Generic, NamedTuple, TypeVar

import jax
from jax.sharding import NamedSharding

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


class Frozen(NamedTuple):
    """Notes that a result equals `old`, or zero if that is None, whenever a skip flag is set."""

    old: object
    skips: IdentityTuple


class MostlySet:
    """Notes that a skip flag is set in most steps, as between the steps of MultiSteps."""


# Keyed by the note's class and the tracer's id, as tracers are not hashable.
_notes: dict[tuple[type, int], object] = {}


def note(leaf: object, fact: Origin | Frozen | MostlySet) -> None:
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
