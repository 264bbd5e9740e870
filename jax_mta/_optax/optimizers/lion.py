"""Lion."""

from typing import NamedTuple, Unpack

import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jax_mta._base.trees import PyTree
from jax_mta._optax.builtin import Options, Recipe, StepInfo, built_in, rule

DECAY = 1


class Scalars(NamedTuple):
    step_size: ArrayLike
    b1: ArrayLike
    one_minus_b1: ArrayLike
    b2: ArrayLike
    one_minus_b2: ArrayLike
    weight_decay: ArrayLike


@rule("lion", Scalars, flags={"decay": DECAY})
def _rule(s: Scalars, flags: int, grad: Array, param: Array, mu: Array) -> tuple:
    direction = jnp.sign(s.one_minus_b1 * grad + s.b1 * mu)
    if flags & DECAY:
        direction += s.weight_decay * param
    return s.step_size * direction, s.one_minus_b2 * grad + s.b2 * mu


@built_in(optax.lion)
def lion(
    learning_rate: optax.ScalarOrSchedule,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.99,
    mu_dtype: DTypeLike | None = None,
    weight_decay: optax.ScalarOrSchedule = 1e-3,
    mask: PyTree = None,
    **options: Unpack[Options],
) -> Recipe:
    """Steps by the sign of the momentum, as `optax.lion`.

        update = -learning_rate * (sign(b1 * mu + (1 - b1) * g) + weight_decay * p)
        mu = b2 * mu + (1 - b2) * g

    The keyword-only options are as in `adam`.

    Args:
        b1: The weight of `mu` in the direction.
        b2: How much of `mu` a step keeps.

    Returns:
        A transformation. Its state holds `ScaleByLionState(count, mu)`, and the slots of the decay
        and the learning rate.

    >>> tx, params = lion(0.1, weight_decay=0.5), jnp.ones(2)
    >>> updates, state = tx.update(jnp.array([3.0, -4.0]), tx.init(params), params)
    >>> print(jnp.array_str(updates, precision=3))
    [-0.15  0.05]
    """

    def of_step(step: StepInfo) -> Scalars:
        return Scalars(step.size, b1, 1 - b1, b2, 1 - b2, step.weight_decay)

    return Recipe(
        _rule, of_step, decay_flag=DECAY, decays={"mu": b2}, fits_f16=True, squares_gradients=False
    )
