"""The global norm, and clipping by it."""

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from jax_mta._base.arguments import check_hyperparameter
from jax_mta._base.trees import FlatTree, PyTree
from jax_mta._optax import adapters, norm, scaling, stock
from jax_mta._optax.wrappers.shardings import with_noted_shardings


def global_norm(updates: optax.Updates, *, shardings: PyTree = None) -> jax.Array:
    """Returns the L2 norm over all leaves, as `optax.tree.norm`.

        norm = sqrt(sum(sum(abs(leaf)**2) for leaf in leaves))

    It has the leaves' promoted dtype, but the sum is taken in f32 or f64. It shares one pass with
    `clip_by_global_norm` and `apply_if_finite` on the same gradients.

    Args:
        updates: A tree of arrays.
        shardings: As for `with_shardings`. It is seldom needed.

    >>> float(global_norm([jnp.full(2, 300, jnp.float16)]))
    424.25
    """
    if shardings is not None:
        updates = with_noted_shardings(FlatTree("global_norm", "updates", updates), shardings)
    return norm.global_norm(FlatTree("global_norm", "updates", updates))


def clip_by_global_norm(max_norm: ArrayLike) -> optax.GradientTransformationExtraArgs:
    """Returns a transformation that limits the global norm, as `optax.clip_by_global_norm`.

        update = g * min(1, max_norm / global_norm(grads))

    A jax_mta optimizer that comes next does the scaling inside its own pass.

    Args:
        max_norm: The largest norm that is left unscaled, a scalar.

    Returns:
        A transformation whose state is `EmptyState()`.

    Raises:
        ValueError: From `update`, if `max_norm` is not a scalar.
        TypeError: From `update`, for an integer leaf.

    >>> tx, grads = clip_by_global_norm(1.0), jnp.array([3.0, -4.0])
    >>> updates, state = tx.update(grads, tx.init(grads))
    >>> print(jnp.array_str(updates, precision=3))
    [ 0.6 -0.8]
    """
    check_hyperparameter("clip_by_global_norm", "max_norm", max_norm)

    def update(updates: PyTree, state: PyTree, params: PyTree) -> tuple[PyTree, PyTree]:
        if jnp.size(max_norm) != 1:
            raise ValueError("jax_mta.clip_by_global_norm: max_norm must be a scalar")
        grads = FlatTree("clip_by_global_norm", "updates", updates)
        leaves = grads.inexact_arrays()
        size = norm.measure(leaves, grads.names()).norm
        limit = jnp.asarray(max_norm, size.dtype).reshape(())
        within = (size < limit) | (size == 0)
        # The inner `where` keeps the derivative finite at a norm of zero.
        factor = jnp.where(within, 1, limit / jnp.where(within, 1, size))

        scaled = scaling.scale(leaves, factor, [getattr(leaf, "dtype", None) for leaf in leaves])
        return grads.structure.unflatten(scaled), state

    return adapters.transformation(stock.clip_by_global_norm(max_norm).init, update)
