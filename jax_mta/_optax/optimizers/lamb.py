"""LAMB. Signature, state and values are Optax's."""

from typing import Any

import optax
from jax.typing import ArrayLike

from jax_mta._base.arguments import chained
from jax_mta._optax import adapters, stock
from jax_mta._optax.formats.options import packed_if
from jax_mta._optax.optimizers import common
from jax_mta._optax.optimizers.adam import Adam


def lamb(
    learning_rate: optax.ScalarOrSchedule,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-6,
    eps_root: ArrayLike = 0.0,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    mask: Any = None,
    *,
    maximize: bool = False,
    packed: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """AdamW with each leaf's step scaled to the leaf's norm, as `optax.lamb`. It takes two passes.

        u = mu_hat / (sqrt(nu_hat + eps_root) + eps) + weight_decay * p
        update = -learning_rate * u * norm(p) / norm(u)

    The ratio is 1 where either norm is 0.

    >>> import jax.numpy as jnp
    >>> tx, params = lamb(0.1), jnp.full(2, 2.0)
    >>> updates, state = tx.update(jnp.array([3.0, -4.0]), tx.init(params), params)
    >>> print(jnp.array_str(updates, precision=3))
    [-0.2  0.2]
    """
    rule = Adam("lamb", b1, b2, eps, eps_root, maximize=maximize, mask=mask, trust_ratio=True)

    def update(updates: Any, state: Any, params: Any) -> tuple[Any, Any]:
        moments, decay_state, trust_state, rate_state = chained("lamb", state, 4)
        decay, decay_state = common.weight_decay("lamb", weight_decay, mask, decay_state, params)
        step_size, rate_state = common.step_size(learning_rate, rate_state)
        updates, moments = rule.step(updates, moments, params, step_size, decay)
        return updates, (moments, decay_state, trust_state, rate_state)

    original = stock.lamb(learning_rate, weight_decay=weight_decay, mask=mask)
    return packed_if("lamb", adapters.transformation(original.init, update), packed)
