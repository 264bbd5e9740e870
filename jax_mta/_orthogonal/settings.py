"""How matrices are orthogonalized, as plain data, and the row of scalars that each of them has."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

# The columns of a matrix's scalars. The matrix is a weighted sum of at most two arrays, whose
# weights come first. Last come three coefficients for each step, or three for all of them.
WEIGHT_COUNT = 2
EPS, STEPS, COEFFICIENTS = range(WEIGHT_COUNT, WEIGHT_COUNT + 3)


def scalar_row(
    weights: Sequence[ArrayLike],
    eps: ArrayLike,
    steps: ArrayLike,
    coefficients: ArrayLike,
    dtype: DTypeLike,
) -> jax.Array:
    row = jnp.pad(jnp.ravel(jnp.asarray(coefficients, dtype)), (COEFFICIENTS, 0))
    # On a GPU, XLA's concatenate would load the scalars one after another, each in a branch.
    for column, value in (*enumerate(weights), (EPS, eps), (STEPS, steps)):
        row = jnp.where(jnp.arange(row.size) == column, jnp.asarray(value, dtype), row)
    return row


def divided(row: jax.Array, divisors: jax.Array) -> jax.Array:
    """A row for each of `divisors`, with its weights divided by that."""
    divisors = divisors[..., None]
    is_weight = jnp.expand_dims(jnp.arange(row.size) < WEIGHT_COUNT, range(divisors.ndim - 1))
    return row.reshape(is_weight.shape) / jnp.where(is_weight, divisors, 1)


class Iteration(NamedTuple):
    dtype: str
    steps: int | None  # None if they are traced. They are then read from the scalars.
    preconditioning: str  # With "frobenius", the weights have divided the matrix by its norm.
    first_stage: int  # In the Gram form, the most steps before the stack is first changed.
    precision: str | None  # The user's `jax.default_matmul_precision`.
    # Why XLA computes symmetric products in full. None if a kernel may compute half of each.
    full_products_reason: str | None
