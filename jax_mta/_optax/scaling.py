"""Multiplies gradients by a factor that a jax_mta optimizer can take into its own pass."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jax_mta._base.dtypes import math_dtype, widen
from jax_mta._base.trees import has_values
from jax_mta._optax import deferred

Leaves = Sequence[jax.Array | None]


def multiply(leaf: jax.Array, factors: Sequence[jax.Array], dtype: np.dtype) -> jax.Array:
    """Rounds once, and always returns a new array, which can take a note of its own."""
    if not factors:
        return jnp.copy(leaf) if leaf.dtype == dtype else leaf.astype(dtype)
    wide = widen(leaf, math_dtype([dtype]))
    factor = functools.reduce(jnp.multiply, (each.astype(wide.dtype) for each in factors))
    return (wide * factor).astype(dtype)


@functools.partial(jax.jit, static_argnames="dtypes", inline=True)
def _multiply_all(leaves: Leaves, factor: jax.Array, dtypes: tuple[np.dtype, ...]) -> Leaves:
    return [x if x is None else multiply(x, [factor], dtypes[i]) for i, x in enumerate(leaves)]


def scale(leaves: Leaves, factor: jax.Array, dtypes: Sequence[np.dtype | None]) -> Leaves:
    """Multiplies in plain JAX, so that XLA can fuse that into a reader that ignores the notes."""
    scaled = _multiply_all([x if has_values(x) else None for x in leaves], factor, tuple(dtypes))
    for result, leaf in zip(scaled, leaves, strict=True):
        deferred.note(result, deferred.origin(leaf).scaled_by(factor))
    return [leaf if result is None else result for result, leaf in zip(scaled, leaves, strict=True)]
