"""LAMB."""

from typing import Unpack

import optax
from jax.typing import ArrayLike

from jax_mta._base.trees import PyTree
from jax_mta._optax.builtin import Options, Recipe, built_in
from jax_mta._optax.builtin.trust_ratio import TrustRatio
from jax_mta._optax.optimizers.adam import ADVANCED, recipe


@built_in(optax.lamb)
def lamb(
    learning_rate: optax.ScalarOrSchedule,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-6,
    eps_root: ArrayLike = 0.0,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    mask: PyTree = None,
    **options: Unpack[Options],
) -> Recipe:
    """AdamW with each leaf's step scaled to the leaf's norm, as `optax.lamb`. It takes two passes.

        u = mu_hat / (sqrt(nu_hat + eps_root) + eps) + weight_decay * p
        update = -learning_rate * u * norm(p) / norm(u)

    The ratio is 1 where either norm is 0.

    Args:
        b1, b2, eps, eps_root: As in `adam`.

    Returns:
        A transformation. Its state holds `ScaleByAdamState(count, mu, nu)`, the decay's slot,
        `EmptyState()` and the learning rate's slot.

    >>> import jax.numpy as jnp
    >>> tx, params = lamb(0.1), jnp.full(2, 2.0)
    >>> updates, state = tx.update(jnp.array([3.0, -4.0]), tx.init(params), params)
    >>> print(jnp.array_str(updates, precision=3))
    [-0.2  0.2]
    """
    trust = TrustRatio(1.0, 0.0, {"step_size": 1.0}, "step_size", advanced_flag=ADVANCED)
    return recipe(b1, b2, eps, eps_root)._replace(trust=trust)
