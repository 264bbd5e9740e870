"""AdaBelief."""

from typing import Unpack

import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from jax_mta._base.dtypes import abs_square
from jax_mta._base.trees import PyTree
from jax_mta._optax.builtin import Options, Recipe, built_in, rule
from jax_mta._optax.optimizers.adam import DECAY, Scalars, scalars


@rule("adabelief", Scalars, flags={"decay": DECAY})
def _rule(s: Scalars, flags: int, grad: Array, param: Array, mu: Array, nu: Array) -> tuple:
    mu = s.one_minus_b1 * grad + s.b1 * mu
    nu = s.one_minus_b2 * abs_square(grad - mu) + s.b2 * nu + s.eps_root
    direction = (s.mu_weight * mu + s.grad_weight * grad) / (jnp.sqrt(s.nu_weight * nu) + s.eps)
    if flags & DECAY:
        direction += s.weight_decay * param
    return s.step_size * direction, mu, nu


@built_in(optax.adabelief)
def adabelief(
    learning_rate: optax.ScalarOrSchedule,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-16,
    eps_root: ArrayLike = 1e-16,
    weight_decay: optax.ScalarOrSchedule | None = None,
    weight_decay_mask: PyTree = None,
    *,
    nesterov: bool = False,
    **options: Unpack[Options],
) -> Recipe:
    """Adam with the variance of the gradient around its mean, as `optax.adabelief`.

        nu = b2 * nu + (1 - b2) * (g - mu)**2 + eps_root
        update = -learning_rate * (mu_hat / (sqrt(nu_hat) + eps) + weight_decay * p)

    `weight_decay` and its mask need Optax 0.2.9, whose state has a place for them.

    Args:
        b1, b2: How much of `mu` and of `nu` a step keeps.
        eps: Added to the divisor.
        eps_root: Added to `nu` in each step.
        nesterov: Whether `mu_hat` looks a step ahead, as in `nadam`.

    Returns:
        A transformation. Its state holds `ScaleByBeliefState(count, mu, nu)`, the decay's slot if
        there is a decay, and the learning rate's.

    >>> tx, params = adabelief(0.09), jnp.ones(2)
    >>> updates, state = tx.update(jnp.array([3.0, -4.0]), tx.init(params), params)
    >>> print(jnp.array_str(updates, precision=3))
    [-0.1  0.1]
    """
    # `mu` is taken from the gradient, which would magnify even a small stall.
    of_step = scalars(b1, b2, eps, eps_root, nesterov=nesterov)
    return Recipe(_rule, of_step, decay_flag=DECAY, decays={"nu": b2})
