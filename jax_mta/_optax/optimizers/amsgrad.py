"""AMSGrad."""

from typing import Unpack

import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jax_mta._base.trees import PyTree
from jax_mta._optax.builtin import AdamOptions, Recipe, StepInfo, built_in, rule
from jax_mta._optax.optimizers.adam import DECAY, Scalars, advance, scalars, update_from


@rule("amsgrad", Scalars, flags={"decay": DECAY})
def _rule(
    s: Scalars, flags: int, grad: Array, param: Array, mu: Array, nu: Array, nu_max: Array
) -> tuple:
    mu, nu = advance(s, grad, mu, nu)
    nu_max = jnp.maximum(nu_max, s.nu_weight * nu)
    return update_from(s, flags, param, s.mu_weight * mu, nu_max), mu, nu, nu_max


@built_in(optax.amsgrad)
def amsgrad(
    learning_rate: optax.ScalarOrSchedule,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    mu_dtype: DTypeLike | None = None,
    bias_correction_mu: bool = True,
    bias_correction_nu: bool = True,
    *,
    weight_decay: ArrayLike | None = None,
    coupled_weight_decay: ArrayLike | None = None,
    mask: PyTree = None,
    **options: Unpack[AdamOptions],
) -> Recipe:
    """Adam with a second moment that never falls, as `optax.amsgrad`.

        nu_max = max(nu_max, nu_hat)
        update = -learning_rate * (mu_hat / (sqrt(nu_max + eps_root) + eps) + weight_decay * p)

    `weight_decay` is decoupled, as in `adamw`. The other keyword-only options are as in `adam`.

    PyTorch takes the maximum before bias correction. For its steps, up to the scale of `eps`, give
    `bias_correction_nu=False` and multiply the learning rate by `sqrt(1 - b2**(count + 1))`.

    Args:
        b1, b2, eps, eps_root: As in `adam`.
        bias_correction_mu, bias_correction_nu: Whether `mu_hat` and `nu_hat` are corrected for
            their start at zero.

    Returns:
        A transformation. Its state holds `ScaleByAmsgradState(count, mu, nu, nu_max)` and the
        learning rate's slot.

    >>> tx, params = amsgrad(0.1, weight_decay=0.5), jnp.ones(2)
    >>> updates, state = tx.update(jnp.array([3.0, -4.0]), tx.init(params), params)
    >>> print(jnp.array_str(updates, precision=3))
    [-0.15  0.05]
    """

    def of_step(step: StepInfo) -> Scalars:
        s = scalars(b1, b2, eps, eps_root)(step)
        s = s if bias_correction_mu else s._replace(mu_weight=1.0)
        return s if bias_correction_nu else s._replace(nu_weight=1.0)

    return Recipe(_rule, of_step, decay_flag=DECAY, decays={"mu": b1, "nu": b2, "nu_max": 0})
