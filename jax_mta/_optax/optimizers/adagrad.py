"""Adagrad. Signature, state and values are Optax's."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from jax_mta._base.arguments import chained
from jax_mta._base.dtypes import abs_square, promoted
from jax_mta._base.trees import FlatTree
from jax_mta._optax import adapters, stock
from jax_mta._optax.formats.options import packed_if
from jax_mta._optax.optimizers import common
from jax_mta._optax.step import Step, StepOp
from jax_mta._optax.stepping import step_trees


class _Scalars(NamedTuple):
    step_size: Any
    eps: Any


def _rule(s: _Scalars, flags: int, grad: Any, param: Any, total: Any) -> tuple[Any, Any]:
    total = abs_square(grad) + total
    return s.step_size * (jnp.where(total > 0, jax.lax.rsqrt(total + s.eps), 0) * grad), total


_OP = StepOp("adagrad", _Scalars, _rule)


def adagrad(
    learning_rate: optax.ScalarOrSchedule,
    initial_accumulator_value: ArrayLike = 0.1,
    eps: ArrayLike = 1e-7,
    *,
    maximize: bool = False,
    packed: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Adagrad, as `optax.adagrad`.

        sum_of_squares += g**2
        update = -learning_rate * g / sqrt(sum_of_squares + eps)

    The sum starts at `initial_accumulator_value`.

    >>> tx, params = adagrad(0.1, initial_accumulator_value=16.0), jnp.ones(2)
    >>> updates, state = tx.update(jnp.array([3.0, -4.0]), tx.init(params), params)
    >>> print(jnp.array_str(updates, precision=3))
    [-0.06   0.071]
    """

    def update(updates: Any, state: Any, params: Any) -> tuple[Any, Any]:
        sums, rate_state = chained("adagrad", state, 2)
        step_size, rate_state = common.step_size(learning_rate, rate_state)

        def result_types(flags: int, grad: Any, param: Any, total: Any) -> tuple[Any, ...]:
            common.check_eps(optax.scale_by_rss(eps=eps), total)
            total = promoted(grad, total)
            return step_size.scale_type(promoted(total, eps)), total

        step = Step(_OP, _Scalars(step_size.value, eps), maximize)
        grads = FlatTree("adagrad", "updates", updates)
        moments = {"state.sum_of_squares": sums.sum_of_squares}
        updates, total = step_trees(step, grads, params, moments, 0, result_types)
        return updates, (optax.ScaleByRssState(total), rate_state)

    original = stock.adagrad(learning_rate, initial_accumulator_value)
    return packed_if("adagrad", adapters.transformation(original.init, update), packed)
