"""The Newton-Schulz iteration as work on stacks."""

import collections
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jax_mta._base.dtypes import widen
from jax_mta._base.sharding import Shape
from jax_mta._native.backends import ORTHOGONALIZE
from jax_mta._orthogonal import iteration
from jax_mta._orthogonal.settings import WEIGHT_COUNT, Iteration
from jax_mta._stacks import split
from jax_mta._stacks.plan import Stack
from jax_mta._stacks.work import Arrays, Source, Work

# Stacks with equal short sides share their steps on the square matrices, as long as those have at
# most this many elements together. More would fill a GPU by themselves, and overflow its cache.
_MAX_SHARED_ELEMENTS = 1 << 23


@dataclasses.dataclass(frozen=True)
class NewtonSchulz(Work):
    """All matrices share a skip flag. An item's inputs are its scalars and its `terms` arrays."""

    iteration: Iteration
    terms: int
    packs_by_kernel: bool
    mostly_skips: bool

    op, may_transpose = ORTHOGONALIZE, True

    @property
    def dtypes(self) -> list[np.dtype]:
        return [jnp.dtype(self.iteration.dtype)]

    def to_json(self) -> Any:
        return dataclasses.astuple(self)

    @classmethod
    def from_json(cls, fields: Any) -> Self:
        return cls(Iteration(*fields[0]), *fields[1:])

    def skip(self, shared: Sequence[jax.Array]) -> jax.Array | None:
        return shared[0] if self.mostly_skips else None

    def packed_dtype(self, math_dtype: np.dtype) -> np.dtype:
        """A matrix that has yet to be scaled may not fit the iteration's dtype."""
        return self.dtypes[0] if self.iteration.preconditioning == "frobenius" else math_dtype

    def pack(self, shared: Sequence[jax.Array], source: Source) -> Arrays:
        scalars, terms = source.joined(0), range(1, 1 + self.terms)
        dtype = self.packed_dtype(scalars.dtype)
        if not self.packs_by_kernel:
            rows = ([source.rows(x, i) for i in (0, *terms)] for x in source.stack.pieces)
            sums = [weighted_sum(own, arrays).astype(dtype) for own, *arrays in rows]
            return {0: scalars, self.terms: jnp.concatenate(sums)}
        is_weight = (jnp.arange(WEIGHT_COUNT + 1) < WEIGHT_COUNT)[None]
        table = jnp.where(
            is_weight, scalars[:, : WEIGHT_COUNT + 1], shared[0].astype(scalars.dtype)
        )
        shards = source.by_kernel(terms, table, dtype, mostly_skips=self.mostly_skips)
        return {0: scalars, self.terms: shards}

    def waves(self, stacks: Sequence[Stack]) -> Iterator[list[Stack]]:
        open_waves = collections.defaultdict[int, list[Stack]](list)
        for stack in stacks:
            if not iteration.takes_gram_form(self.iteration, stack.shapes[-1]):
                yield [stack]
                continue
            wave = open_waves[side := min(stack.shapes[-1])]
            if wave and sum(x.share for x in (*wave, stack)) * side**2 > _MAX_SHARED_ELEMENTS:
                yield open_waves.pop(side)
            open_waves[side].append(stack)
        yield from open_waves.values()

    def apply(self, shared: Sequence[jax.Array], stacks: Sequence[Arrays]) -> list[list[jax.Array]]:
        matrices, scalars = ([each[number] for each in stacks] for number in (self.terms, 0))
        return [[each] for each in iteration.orthogonalize(self.iteration, matrices, scalars)]


def squares_shape(wave: Sequence[Stack]) -> Shape:
    side = min(wave[0].shapes[-1])
    return sum(stack.share for stack in wave), side, side


def weighted_sum(scalars: jax.Array, arrays: Sequence[jax.Array]) -> jax.Array:
    """The arrays have the first axes of `scalars`, and then their own."""
    own_axes = range(scalars.ndim - 1, arrays[0].ndim)
    weights = (jnp.expand_dims(scalars[..., term], own_axes) for term in range(len(arrays)))
    with jax.numpy_dtype_promotion("standard"):
        terms = (w * widen(x, scalars.dtype) for w, x in zip(weights, arrays, strict=True))
        return functools.reduce(jnp.add, terms)


split.register(NewtonSchulz)
