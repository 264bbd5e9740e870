"""Rectified Adam."""

from typing import NamedTuple, Unpack

import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from jax_mta._base.dtypes import abs_square
from jax_mta._optax.builtin import Options, Recipe, StepInfo, built_in, rule
from jax_mta._optax.optimizers import adam

NESTEROV = 1


class Scalars(NamedTuple):
    step_size: ArrayLike
    b1: ArrayLike
    one_minus_b1: ArrayLike
    b2: ArrayLike
    one_minus_b2: ArrayLike
    eps: ArrayLike
    eps_root: ArrayLike
    mu_weight: ArrayLike
    grad_weight: ArrayLike
    nu_weight: ArrayLike
    r: ArrayLike
    is_rectified: ArrayLike


@rule("radam", Scalars, flags={"nesterov": NESTEROV})
def _rule(s: Scalars, flags: int, grad: Array, param: Array, mu: Array, nu: Array) -> tuple:
    mu = s.one_minus_b1 * grad + s.b1 * mu
    nu = s.one_minus_b2 * abs_square(grad) + s.b2 * nu
    mu_hat = s.mu_weight * mu
    if flags & NESTEROV:
        mu_hat += s.grad_weight * grad
    rectified = s.r * mu_hat / (jnp.sqrt(s.nu_weight * nu + s.eps_root) + s.eps)
    return s.step_size * jnp.where(s.is_rectified != 0, rectified, mu_hat), mu, nu


@built_in(optax.radam)
def radam(
    learning_rate: optax.ScalarOrSchedule,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    threshold: ArrayLike = 5.0,
    *,
    nesterov: bool = False,
    **options: Unpack[Options],
) -> Recipe:
    """Adam that trusts its second moment only as that settles, as `optax.radam`.

        update = -learning_rate * r * mu_hat / (sqrt(nu_hat + eps_root) + eps)

    `r` grows to 1 with `rho`, the effective number of steps in `nu`. While `rho` is below
    `threshold`, the update is `-learning_rate * mu_hat`.

    Args:
        b1, b2, eps, eps_root, nesterov: As in `adam`.
        threshold: The least `rho` at which `nu` is used.

    Returns:
        A transformation with the state of `adam`.

    >>> tx, params = radam(0.1), jnp.ones(2)
    >>> updates, state = tx.update(jnp.array([3.0, -4.0]), tx.init(params), params)
    >>> print(jnp.array_str(updates, precision=3))
    [-0.3  0.4]
    """

    def of_step(step: StepInfo) -> Scalars:
        # These differences cancel in f32, so they are taken in the order that Optax takes them.
        limit, power = 2.0 / (1.0 - b2) - 1.0, b2**step.count
        rho = limit - 2 * step.count * power / (1 - power)
        square = (rho - 4.0) * (rho - 2.0) * limit / ((limit - 4.0) * (limit - 2.0) * rho)
        r = jnp.sqrt(jnp.where(rho >= threshold, square, 1))
        as_in_adam = adam.scalars(b1, b2, eps, eps_root, nesterov=nesterov)(step)._asdict()
        del as_in_adam["weight_decay"]
        return Scalars(**as_in_adam, r=r, is_rectified=rho >= threshold)

    return Recipe(_rule, of_step, flags=NESTEROV * nesterov, decays={"mu": b1, "nu": b2})
