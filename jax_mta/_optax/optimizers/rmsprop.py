"""RMSprop."""

from typing import NamedTuple, Unpack

import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from jax_mta._base.dtypes import abs_square
from jax_mta._optax.builtin import Options, Recipe, StepInfo, built_in, recipe, rule
from jax_mta._optax.optimizers.sgd import MOMENTUM_FLAGS, momentum_flags, with_momentum

CENTERED = 4


class Scalars(NamedTuple):
    step_size: ArrayLike
    decay: ArrayLike
    one_minus_decay: ArrayLike
    moment_weight: ArrayLike  # The bias correction.
    eps_inside: ArrayLike  # One of the two is zero.
    eps_outside: ArrayLike
    momentum: ArrayLike


@rule("rmsprop", Scalars, flags={**MOMENTUM_FLAGS, "centered": CENTERED})
def _rule(
    s: Scalars, flags: int, grad: Array, param: Array, nu: Array, mu: Array, trace: Array
) -> tuple:
    nu = s.one_minus_decay * abs_square(grad) + s.decay * nu
    variance = s.moment_weight * nu
    if flags & CENTERED:
        mu = s.one_minus_decay * grad + s.decay * mu
        variance -= abs_square(jnp.multiply(s.moment_weight, mu))
        # With a steady gradient the two nearly cancel, and rounding can leave less than zero.
        variance = jnp.where(variance < 0, 0, variance)
    update = s.step_size * (grad / (jnp.sqrt(variance + s.eps_inside) + s.eps_outside))
    update, trace = with_momentum(flags, s.momentum, update, trace)
    return update, nu, mu, trace


@built_in(optax.rmsprop)
def rmsprop(
    learning_rate: optax.ScalarOrSchedule,
    decay: ArrayLike = 0.9,
    eps: ArrayLike = 1e-8,
    initial_scale: ArrayLike = 0.0,
    eps_in_sqrt: bool = True,
    centered: bool = False,
    momentum: ArrayLike | None = None,
    nesterov: bool = False,
    bias_correction: bool = False,
    **options: Unpack[Options],
) -> Recipe:
    """RMSprop, as `optax.rmsprop`.

        nu = decay * nu + (1 - decay) * g**2
        update = -learning_rate * g / sqrt(nu + eps)

    Args:
        decay: How much of `nu` a step keeps.
        eps, eps_in_sqrt: What is added to the divisor, and whether inside of its root.
        initial_scale: Where `nu` starts.
        centered: Whether to take the square of the mean gradient off `nu`.
        momentum, nesterov: As in `sgd`, but they act on the update.
        bias_correction: Whether to correct the moments for their start, as `adam` does.

    Returns:
        A transformation. Its state holds `ScaleByRmsState(nu)`, and the slots of the learning rate
        and the momentum. With `centered` the first is `ScaleByRStdDevState(mu, nu)`, and with
        `bias_correction` the `WithCount` form of either.

    >>> tx, params = rmsprop(0.1, decay=0.75), jnp.ones(2)
    >>> updates, state = tx.update(jnp.array([3.0, -4.0]), tx.init(params), params)
    >>> print(jnp.array_str(updates, precision=3))
    [-0.2  0.2]
    """

    def of_step(step: StepInfo) -> Scalars:
        weight = 1 / recipe.bias_correction(decay, step.count) if bias_correction else 1.0
        inside, outside = (eps, 0.0) if eps_in_sqrt else (0.0, eps)
        trace_decay = 0.0 if momentum is None else momentum
        return Scalars(step.size, decay, 1 - decay, weight, inside, outside, trace_decay)

    decays = {"nu": decay, "trace": momentum}
    flags = momentum_flags(momentum, nesterov=nesterov) | CENTERED * centered
    return Recipe(_rule, of_step, flags, decays=decays, cancelling=("mu", "nu") * centered)
