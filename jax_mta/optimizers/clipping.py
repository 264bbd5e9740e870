"""The global norm, and clipping by it."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from jax_mta.optimizers import common
from jax_mta.optimizers.trees import FlatTree
from jax_mta.runtime import deferred
from jax_mta.runtime.eligibility import math_dtype, widen
from jax_mta.runtime.norm import sum_squares


def global_norm(updates: Any) -> jax.Array:
    """The L2 norm over all leaves, as `optax.tree.norm`.

    It has the leaves' promoted dtype, but the sum is taken in f32 or f64.

    >>> float(global_norm([jnp.full(2, 300, jnp.float16)]))
    424.25
    """
    leaves = jax.tree.leaves(FlatTree("global_norm", "updates", updates).arrays())
    dtype = jnp.finfo(jnp.result_type(1.0, *leaves)).dtype
    return jnp.sqrt(sum_squares(leaves)).astype(dtype)


def _scale(leaves: list[Any], factor: jax.Array) -> list[Any]:
    def scale(leaf: jax.Array) -> jax.Array:
        wide = widen(leaf, math_dtype([leaf.dtype]))
        return (wide * factor.astype(wide.dtype)).astype(leaf.dtype)

    return jax.tree.map(scale, leaves)


_scale_eagerly = jax.jit(_scale)


def clip_by_global_norm(max_norm: ArrayLike) -> optax.GradientTransformationExtraArgs:
    """Scales updates down to a global norm of `max_norm`, as `optax.clip_by_global_norm`.

    A jax_mta optimizer that comes next does the scaling inside its own pass.
    """

    def update(updates: Any, state: Any, params: Any) -> tuple[Any, Any]:
        if jnp.size(max_norm) != 1:
            raise ValueError("jax_mta.clip_by_global_norm: max_norm must be a scalar")
        grads = FlatTree("clip_by_global_norm", "updates", updates)
        leaves = grads.arrays()
        for index, leaf in enumerate(leaves):
            if leaf is not None and not jnp.issubdtype(leaf.dtype, jnp.inexact):
                raise TypeError(f"{grads.describe(index)} is {leaf.dtype}, which cannot be scaled")

        squared = sum_squares(jax.tree.leaves(leaves))
        limit = jnp.asarray(max_norm, squared.dtype).reshape(())
        within = jnp.sqrt(squared) < limit
        # The inner `where` keeps the derivative finite at a norm of zero.
        factor = jnp.where(within, 1, limit / jnp.sqrt(jnp.where(within, 1, squared)))

        scaled = (_scale if isinstance(factor, jax.core.Tracer) else _scale_eagerly)(leaves, factor)
        for result, leaf in zip(scaled, leaves, strict=True):
            deferred.note_scaled(result, leaf, factor)
        return grads.structure.unflatten(scaled), state

    return common.transformation(optax.clip_by_global_norm(max_norm).init, update)
