"""AdaMax."""

from typing import NamedTuple, Unpack

import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from jax_mta._optax.builtin import Options, Recipe, StepInfo, bias_correction, built_in, rule


class Scalars(NamedTuple):
    step_size: ArrayLike
    b1: ArrayLike
    one_minus_b1: ArrayLike
    b2: ArrayLike
    eps: ArrayLike
    correction: ArrayLike


@rule("adamax", Scalars)
def _rule(s: Scalars, flags: int, grad: Array, param: Array, mu: Array, nu: Array) -> tuple:
    mu = s.one_minus_b1 * grad + s.b1 * mu
    nu = jnp.maximum(jnp.abs(grad) + s.eps, s.b2 * nu)
    return s.step_size * (mu / s.correction / nu), mu, nu


@built_in(optax.adamax)
def adamax(
    learning_rate: optax.ScalarOrSchedule,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    **options: Unpack[Options],
) -> Recipe:
    """Adam with the infinity norm in the place of the second moment, as `optax.adamax`.

        nu = max(abs(g) + eps, b2 * nu)
        update = -learning_rate * mu_hat / nu

    Args:
        b1, b2: How much of `mu` and of `nu` a step keeps.
        eps: Keeps `nu` above zero.

    Returns:
        A transformation with the state of `adam`.

    >>> tx, params = adamax(0.1), jnp.ones(2)
    >>> updates, state = tx.update(jnp.array([3.0, -4.0]), tx.init(params), params)
    >>> print(jnp.array_str(updates, precision=3))
    [-0.1  0.1]
    """

    def of_step(step: StepInfo) -> Scalars:
        return Scalars(step.size, b1, 1 - b1, b2, eps, bias_correction(b1, step.count))

    return Recipe(_rule, of_step, decays={"mu": b1, "nu": b2}, squares_gradients=False)
