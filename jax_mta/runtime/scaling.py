"""Multiplies gradients by a factor that a jax_mta optimizer can take into its own pass."""

import functools
from collections.abc import Sequence
from typing import Any

import jax

from jax_mta.runtime import deferred
from jax_mta.runtime.eligibility import math_dtype, widen
from jax_mta.runtime.trees import has_values


@functools.partial(jax.jit, static_argnums=2, inline=True)
def _multiply(leaves: Sequence[Any], factor: jax.Array, dtypes: tuple[Any, ...]) -> list[Any]:
    def multiply(leaf: jax.Array, dtype: Any) -> jax.Array:
        wide = widen(leaf, math_dtype([dtype]))
        return (wide * factor.astype(wide.dtype)).astype(dtype)

    return [x if x is None else multiply(x, dtype) for x, dtype in zip(leaves, dtypes, strict=True)]


def scale(leaves: Sequence[Any], factor: jax.Array, dtypes: Sequence[Any]) -> list[Any]:
    """Plain JAX, so that XLA can fuse it into any other reader. A leaf may be None."""
    scaled = _multiply([x if has_values(x) else None for x in leaves], factor, tuple(dtypes))
    for result, leaf in zip(scaled, leaves, strict=True):
        deferred.note_derived(result, leaf, factor=factor)
    return [leaf if result is None else result for result, leaf in zip(scaled, leaves, strict=True)]
