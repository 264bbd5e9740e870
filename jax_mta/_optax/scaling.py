"""Multiplies gradients by a factor that a jax_mta optimizer can take into its own pass."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_mta._base.dtypes import math_dtype, widen
from jax_mta._base.trees import has_values
from jax_mta._optax import deferred


def multiply(leaf: jax.Array, factors: Sequence[jax.Array], dtype: Any) -> jax.Array:
    """Rounds once, and always returns a new array."""
    if not factors:
        return jnp.copy(leaf) if leaf.dtype == dtype else leaf.astype(dtype)
    wide = widen(leaf, math_dtype([dtype]))
    return (wide * functools.reduce(jnp.multiply, (f.astype(wide.dtype) for f in factors))).astype(
        dtype
    )


@functools.partial(jax.jit, static_argnums=2, inline=True)
def _multiply(leaves: Sequence[Any], factor: jax.Array, dtypes: tuple[Any, ...]) -> list[Any]:
    pairs = zip(leaves, dtypes, strict=True)
    return [x if x is None else multiply(x, [factor], dtype) for x, dtype in pairs]


def scale(leaves: Sequence[Any], factor: jax.Array, dtypes: Sequence[Any]) -> list[Any]:
    """Plain JAX, so that XLA can fuse it into any other reader. A leaf may be None."""
    scaled = _multiply([x if has_values(x) else None for x in leaves], factor, tuple(dtypes))
    for result, leaf in zip(scaled, leaves, strict=True):
        deferred.note_derived(result, leaf, factor=factor)
    return [leaf if result is None else result for result, leaf in zip(scaled, leaves, strict=True)]
