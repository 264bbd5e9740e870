"""AdaMax, word for word as the docs of release 0.1.0 told users to write it."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax.typing import ArrayLike
from jax_mta.formats.options import packed_if
from jax_mta.optimizers import common
from jax_mta.optimizers.stepping import step_trees
from jax_mta.runtime.arguments import chained
from jax_mta.runtime.dtypes import promoted
from jax_mta.runtime.step import Step, StepOp
from jax_mta.runtime.trees import FlatTree
from optax import adamax as stock_adamax


class _Scalars(NamedTuple):
    step_size: Any
    b1: Any
    one_minus_b1: Any
    b2: Any
    eps: Any
    correction: Any


def _rule(s: _Scalars, flags: int, grad: Any, param: Any, mu: Any, nu: Any) -> tuple[Any, ...]:
    mu = s.one_minus_b1 * grad + s.b1 * mu
    nu = jnp.maximum(jnp.abs(grad) + s.eps, s.b2 * nu)
    return s.step_size * (mu / s.correction / nu), mu, nu


_OP = StepOp("adamax", _Scalars, _rule)


def adamax(
    learning_rate: optax.ScalarOrSchedule,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    *,
    maximize: bool = False,
    packed: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Adam with the infinity norm, as `optax.adamax`."""

    def update(updates: Any, state: Any, params: Any) -> tuple[Any, Any]:
        held, rate_state = chained("adamax", state, 2)
        step_size, rate_state = common.step_size(learning_rate, rate_state)
        count, decay = optax.safe_increment(held.count), common.at_least_f32(b1)

        # The dtypes that Optax's formulas would give to the update and the moments.
        def result_types(flags: int, grad: Any, param: Any, mu: Any, nu: Any) -> tuple[Any, ...]:
            mu, nu = promoted(grad, mu, b1), promoted(grad, nu, b2, eps)
            corrected = mu.dtype  # Bias correction ends a weak type.
            return step_size.scale_type(promoted(corrected, nu)), mu, nu

        correction = common.bias_correction(b1, count)
        step = Step(_OP, _Scalars(step_size.value, decay, 1 - decay, b2, eps, correction), maximize)
        grads = FlatTree("adamax", "updates", updates)
        moments = {"state.mu": held.mu, "state.nu": held.nu}
        updates, mu, nu = step_trees(step, grads, params, moments, 0, result_types)
        return updates, (optax.ScaleByAdamState(count, mu, nu), rate_state)

    init = stock_adamax(learning_rate).init
    return packed_if("adamax", common.transformation(init, update), packed)
