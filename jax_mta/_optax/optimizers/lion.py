"""Lion. Signature, state and values are Optax's."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax.typing import ArrayLike, DTypeLike

from jax_mta._base.arguments import chained
from jax_mta._base.dtypes import promoted, stored_as
from jax_mta._base.trees import FlatTree
from jax_mta._optax import adapters, stock
from jax_mta._optax.formats.options import Options
from jax_mta._optax.optimizers import common
from jax_mta._optax.step import Step, StepOp
from jax_mta._optax.stepping import step_trees

_DECAY = 1


class _Scalars(NamedTuple):
    step_size: Any
    b1: Any
    one_minus_b1: Any
    b2: Any
    one_minus_b2: Any
    weight_decay: Any


def _rule(s: _Scalars, flags: int, grad: Any, param: Any, mu: Any) -> tuple[Any, Any]:
    direction = jnp.sign(s.one_minus_b1 * grad + s.b1 * mu)
    if flags & _DECAY:
        direction += s.weight_decay * param
    return s.step_size * direction, s.one_minus_b2 * grad + s.b2 * mu


_OP = StepOp("lion", _Scalars, _rule, param_flags=_DECAY)


def lion(
    learning_rate: optax.ScalarOrSchedule,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.99,
    mu_dtype: DTypeLike | None = None,
    weight_decay: optax.ScalarOrSchedule = 1e-3,
    mask: Any = None,
    *,
    maximize: bool = False,
    master_weights: bool = False,
    stochastic_rounding: bool = False,
    seed: ArrayLike | None = None,
    moments: str | None = None,
    packed: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Steps by the sign of the momentum, as `optax.lion`.

        update = -learning_rate * (sign(b1 * mu + (1 - b1) * g) + weight_decay * p)
        mu = b2 * mu + (1 - b2) * g

    The keyword-only options are as in `adam`.

    >>> tx, params = lion(0.1, weight_decay=0.5), jnp.ones(2)
    >>> updates, state = tx.update(jnp.array([3.0, -4.0]), tx.init(params), params)
    >>> print(jnp.array_str(updates, precision=3))
    [-0.15  0.05]
    """
    options = Options(
        "lion", {"mu": mu_dtype}, master_weights, stochastic_rounding, seed, moments, packed
    )
    mu_dtype = options.own("mu")

    def update(updates: Any, state: Any, params: Any) -> tuple[Any, Any]:
        held, decay_state, rate_state = chained("lion", state, 3)
        decay, decay_state = common.weight_decay("lion", weight_decay, mask, decay_state, params)
        step_size, rate_state = common.step_size(learning_rate, rate_state)

        def result_types(flags: int, grad: Any, param: Any, mu: Any) -> tuple[Any, ...]:
            direction = promoted(grad, mu, b1, *((decay, param) if flags & _DECAY else ()))
            new_mu = stored_as(mu_dtype, promoted(grad, mu, b2))
            return step_size.scale_type(direction), new_mu

        fast, slow = common.at_least_f32(b1), common.at_least_f32(b2)
        scalars = _Scalars(
            step_size.value, fast, 1 - fast, slow, 1 - slow, 0.0 if decay is None else decay
        )
        grads = FlatTree("lion", "updates", updates)
        flags = common.masked_flags(grads, mask, {_DECAY: decay})
        step, trees = Step(_OP, scalars, maximize), {"state.mu": held.mu}
        updates, mu = step_trees(step, grads, params, trees, flags, result_types)
        held = optax.ScaleByLionState(optax.safe_increment(held.count), mu)
        return updates, (held, decay_state, rate_state)

    original = stock.lion(learning_rate, mu_dtype=mu_dtype, weight_decay=weight_decay, mask=mask)
    return options.around(adapters.transformation(original.init, update))
