"""Adagrad."""

from typing import NamedTuple, Unpack

import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.typing import ArrayLike

from jax_mta._base.dtypes import abs_square
from jax_mta._optax.builtin import Options, Recipe, built_in, rule


class Scalars(NamedTuple):
    step_size: ArrayLike
    eps: ArrayLike


@rule("adagrad", Scalars)
def _rule(s: Scalars, flags: int, grad: Array, param: Array, sum_of_squares: Array) -> tuple:
    total = abs_square(grad) + sum_of_squares
    return s.step_size * (jnp.where(total > 0, lax.rsqrt(total + s.eps), 0) * grad), total


@built_in(optax.adagrad)
def adagrad(
    learning_rate: optax.ScalarOrSchedule,
    initial_accumulator_value: ArrayLike = 0.1,
    eps: ArrayLike = 1e-7,
    **options: Unpack[Options],
) -> Recipe:
    """Adagrad, as `optax.adagrad`.

        sum_of_squares += g**2
        update = -learning_rate * g / sqrt(sum_of_squares + eps)

    Args:
        initial_accumulator_value: Where the sum starts.
        eps: Added to the sum, inside of the root.

    Returns:
        A transformation. Its state holds `ScaleByRssState(sum_of_squares)` and the learning rate's
        slot.

    >>> tx, params = adagrad(0.1, initial_accumulator_value=16.0), jnp.ones(2)
    >>> updates, state = tx.update(jnp.array([3.0, -4.0]), tx.init(params), params)
    >>> print(jnp.array_str(updates, precision=3))
    [-0.06   0.071]
    """
    return Recipe(_rule, lambda step: Scalars(step.size, eps))
