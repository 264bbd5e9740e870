"""RMSprop. Signature, state and values are Optax's."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from jax_mta._base.arguments import chained
from jax_mta._base.dtypes import abs_square, promoted
from jax_mta._base.trees import FlatTree
from jax_mta._optax import adapters, stock
from jax_mta._optax.formats.options import packed_if
from jax_mta._optax.optimizers import common
from jax_mta._optax.optimizers.sgd import momentum_flags, with_momentum
from jax_mta._optax.step import Step, StepOp
from jax_mta._optax.stepping import step_trees

_CENTERED = 4


class _Scalars(NamedTuple):
    step_size: Any
    decay: Any
    one_minus_decay: Any
    moment_weight: Any
    eps_inside: Any
    eps_outside: Any
    momentum: Any


def _rule(s: _Scalars, flags: int, grad: Any, param: Any, *moments: Any) -> tuple[Any, ...]:
    nu, mu, trace = moments
    nu = s.one_minus_decay * abs_square(grad) + s.decay * nu
    variance = s.moment_weight * nu
    if flags & _CENTERED:
        mu = s.one_minus_decay * grad + s.decay * mu
        mean = s.moment_weight * mu
        variance -= abs_square(mean)
    update = s.step_size * (grad / (jnp.sqrt(variance + s.eps_inside) + s.eps_outside))
    update, trace = with_momentum(flags, s.momentum, update, trace)
    return update, nu, mu, trace


_OP = StepOp("rmsprop", _Scalars, _rule)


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
    *,
    maximize: bool = False,
    packed: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """RMSprop, as `optax.rmsprop`.

        nu = decay * nu + (1 - decay) * g**2
        update = -learning_rate * g / sqrt(nu + eps)

    `centered` takes the square of the mean gradient off `nu`. Momentum acts on the update.

    >>> tx, params = rmsprop(0.1, decay=0.75), jnp.ones(2)
    >>> updates, state = tx.update(jnp.array([3.0, -4.0]), tx.init(params), params)
    >>> print(jnp.array_str(updates, precision=3))
    [-0.2  0.2]
    """
    has_trace = momentum is not None
    flags = momentum_flags(momentum, nesterov) | (_CENTERED if centered else 0)

    def update(updates: Any, state: Any, params: Any) -> tuple[Any, Any]:
        moments, rate_state, trace_state = chained("rmsprop", state, 3)
        step_size, rate_state = common.step_size(learning_rate, rate_state)

        def result_types(flags: int, grad: Any, param: Any, *old: Any) -> tuple[Any, ...]:
            common.check_eps(optax.scale_by_rms(eps=eps), old[0])
            nu = promoted(grad, old[0], decay)
            mu = promoted(grad, old[1], decay) if centered else None
            # Bias correction ends any weak type.
            hats = [moment.dtype if bias_correction else moment for moment in (nu, mu) if moment]
            update = step_size.scale_type(promoted(*hats, eps))
            update = promoted(update, old[2], momentum)
            return update, nu, mu, update if has_trace else None

        rate: Any = common.at_least_f32(decay)
        weight = 1.0
        if bias_correction:
            moments = moments._replace(count=optax.safe_increment(moments.count))
            weight = 1 / common.bias_correction(rate, moments.count)
        inside, outside = (eps, 0.0) if eps_in_sqrt else (0.0, eps)
        scalars = _Scalars(
            step_size.value, rate, 1 - rate, weight, inside, outside, momentum if has_trace else 0.0
        )
        trees = {
            "state.nu": moments.nu,
            "state.mu": moments.mu if centered else ...,
            "state.trace": trace_state.trace if has_trace else ...,
        }
        grads, step = FlatTree("rmsprop", "updates", updates), Step(_OP, scalars, maximize)
        updates, nu, mu, trace = step_trees(step, grads, params, trees, flags, result_types)
        moments = moments._replace(nu=nu, mu=mu) if centered else moments._replace(nu=nu)
        return updates, (moments, rate_state, optax.TraceState(trace) if has_trace else trace_state)

    original = stock.rmsprop(
        learning_rate,
        initial_scale=initial_scale,
        centered=centered,
        momentum=momentum,
        bias_correction=bias_correction,
    )
    return packed_if("rmsprop", adapters.transformation(original.init, update), packed)
