"""Hands the matrices that are to be orthogonalized to the primitive, in a few calls."""

import collections
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_mta._base import sharding
from jax_mta._base.dtypes import math_dtype, widen
from jax_mta._base.reporting import Name
from jax_mta._base.sharding import Shape
from jax_mta._launch.reduction import SUM_SQUARES, norm_from
from jax_mta._optax import deferred
from jax_mta._optax.matrices.dimensions import Dimensions
from jax_mta._orthogonal import primitive, settings
from jax_mta._orthogonal.primitive import MatrixLeaf, Orthogonalization
from jax_mta._orthogonal.settings import Iteration


class MuonOptions(NamedTuple):
    coefficients: jax.Array
    steps: ArrayLike
    eps: ArrayLike
    adaptive: bool
    preconditioning: str
    first_stage: int
    dtype: DTypeLike | None


class Direction(NamedTuple):
    """What is to be orthogonalized: a weighted sum of `arrays`, with the batch axes in front."""

    scalars: jax.Array
    arrays: Sequence[jax.Array]
    mu: jax.Array | None  # The new one. None if it has yet to be advanced.
    stored: jax.Array | None = None  # The direction itself, in the leaf's own order of axes.


class Matrices(NamedTuple):
    """One leaf's."""

    direction: Direction
    axes: Dimensions
    shape: Shape
    dtype: np.dtype
    skips: deferred.IdentityTuple
    name: Name
    unchecked: str


class _CallKey(NamedTuple):
    """What the leaves of one orthogonalization have in common."""

    short_side: object
    terms: int
    dtype: np.dtype
    math: np.dtype
    skips: deferred.IdentityTuple
    varying: sharding.Axes


def orthogonalized(options: MuonOptions, leaves: Sequence[Matrices]) -> list[jax.Array]:
    """In the math dtype, and in each leaf's own order of axes."""
    calls, results = collections.defaultdict[_CallKey, list[int]](list), dict[int, jax.Array]()
    for i, (direction, axes, shape, dtype, skips, *_) in enumerate(leaves):
        operands = [direction.scalars, *direction.arrays]
        kinds = math_dtype(each.dtype for each in operands), skips, sharding.varying_axes(operands)
        calls[_CallKey(_short_side(axes.fans(shape)), len(direction.arrays), dtype, *kinds)].append(
            i
        )
    for key, numbers in calls.items():
        own = [leaves[i] for i in numbers]
        members = [
            MatrixLeaf(len(x.axes.batch), x.axes.form(x.shape), x.name, x.unchecked) for x in own
        ]
        operands = [array for x in own for array in (x.direction.scalars, *x.direction.arrays)]
        results.update(zip(numbers, _call(options, key, members, operands), strict=True))
    return [jnp.moveaxis(results[i], x.axes.leading, x.axes.batch) for i, x in enumerate(leaves)]


def _short_side(sides: Sequence[int]) -> object:
    return min(sides) if all(isinstance(side, int) for side in sides) else frozenset(sides)


def _call(
    options: MuonOptions, key: _CallKey, leaves: Sequence[MatrixLeaf], operands: Sequence[jax.Array]
) -> list[jax.Array]:
    is_complex = jnp.issubdtype(key.dtype, jnp.complexfloating)
    named = None if is_complex else options.dtype
    iteration = Iteration(
        jnp.dtype(key.dtype if named is None else named).name,
        None if isinstance(options.steps, jax.core.Tracer) else int(np.asarray(options.steps)),
        options.preconditioning,
        options.first_stage,
        jax.default_matmul_precision.value,
        full_products_reason="it is the reference",
    )
    skip: Any = functools.reduce(jnp.logical_or, key.skips) if key.skips else np.False_
    call = Orthogonalization(
        tuple(leaves),
        key.terms,
        iteration,
        has_named_dtype=named is not None,
        wide=np.promote_types(key.math, np.complex64) if is_complex else key.math,
        mostly_skips=any(map(deferred.is_mostly_set, key.skips)),
        tracked=sharding.tracked_axes(),
    )
    return primitive.run(call, [skip, *operands])


def scalars(options: MuonOptions, weights: Sequence[ArrayLike], norms: jax.Array) -> jax.Array:
    """A row for each of the norms."""
    dtype = norms.dtype
    row = settings.scalar_row(weights, options.eps, options.steps, options.coefficients, dtype)
    if options.preconditioning != "frobenius":
        return settings.divided(row, jnp.ones_like(norms))
    return settings.divided(row, norms + row[settings.EPS])


def from_stored(
    options: MuonOptions, stored: jax.Array, mu: jax.Array | None, axes: Dimensions
) -> Direction:
    direction = jnp.moveaxis(stored, axes.batch, axes.leading)
    wide, own = widen(direction, math_dtype([stored.dtype])), range(len(axes.batch), stored.ndim)
    norms = norm_from(*(term(wide).sum(tuple(own)) for term in SUM_SQUARES.terms))
    return Direction(scalars(options, [1], norms), [direction], mu, stored)
