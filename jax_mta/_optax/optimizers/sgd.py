"""Gradient descent, plain and layer-wise. Signatures, state and values are Optax's."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax.typing import ArrayLike, DTypeLike

from jax_mta._base.arguments import chained
from jax_mta._base.dtypes import promoted, stored_as
from jax_mta._base.trees import FlatTree
from jax_mta._optax import adapters, stock
from jax_mta._optax.formats.options import Options, packed_if
from jax_mta._optax.optimizers import common
from jax_mta._optax.step import COUPLED_DECAY, Step, StepOp
from jax_mta._optax.stepping import step_trees
from jax_mta._optax.trust_ratio import TRUSTED, TrustRatio

_MOMENTUM = 1
_NESTEROV = 2


class _Scalars(NamedTuple):
    step_size: Any
    momentum: Any
    grad_weight: Any


def momentum_flags(momentum: Any, nesterov: bool) -> int:
    return 0 if momentum is None else _MOMENTUM | (_NESTEROV if nesterov else 0)


def with_momentum(flags: int, momentum: Any, value: Any, trace: Any) -> tuple[Any, Any]:
    if not flags & _MOMENTUM:
        return value, trace
    trace = value + momentum * trace
    return value + momentum * trace if flags & _NESTEROV else trace, trace


def _rule(s: _Scalars, flags: int, grad: Any, param: Any, trace: Any) -> tuple[Any, Any]:
    direction, trace = with_momentum(flags, s.momentum, s.grad_weight * grad, trace)
    return s.step_size * direction, trace


_OP = StepOp("sgd", _Scalars, _rule)


def sgd(
    learning_rate: optax.ScalarOrSchedule,
    momentum: ArrayLike | None = None,
    nesterov: bool = False,
    accumulator_dtype: DTypeLike | None = None,
    *,
    dampening: ArrayLike | None = None,
    coupled_weight_decay: ArrayLike | None = None,
    mask: Any = None,
    maximize: bool = False,
    master_weights: bool = False,
    stochastic_rounding: bool = False,
    seed: ArrayLike | None = None,
    moments: str | None = None,
    packed: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Gradient descent with optional momentum, as `optax.sgd`.

        update = -learning_rate * g

    With `momentum`:

        trace = (1 - dampening) * g + momentum * trace
        update = -learning_rate * (g + momentum * trace if nesterov else trace)

    Pass `params` to `update`: the kernel then applies the update in the same pass.

    As in `torch.optim.SGD`, `dampening` spares the first step and does nothing without momentum.
    It needs a step count, so with it the state is the one that Optax has for a schedule. The other
    keyword-only options are as in `adam`.

    >>> tx, params = sgd(0.1, momentum=0.5), jnp.ones(2)
    >>> updates, state = tx.update(jnp.array([3.0, -4.0]), tx.init(params), params)
    >>> print(jnp.array_str(updates, precision=3))
    [-0.3  0.4]
    >>> updates, state = tx.update(jnp.zeros(2), state, params)
    >>> print(jnp.array_str(updates, precision=3))
    [-0.15  0.2 ]
    """
    has_trace = momentum is not None
    coupled = common.extra("sgd", "coupled_weight_decay", coupled_weight_decay)
    dampening = common.extra("sgd", "dampening", dampening) if has_trace else None
    if dampening is not None and nesterov:
        raise ValueError("jax_mta.sgd: dampening cannot be combined with nesterov")
    adds_count = dampening is not None and not callable(learning_rate)
    dtypes = {"trace": accumulator_dtype} if has_trace else {}
    options = Options("sgd", dtypes, master_weights, stochastic_rounding, seed, moments, packed)
    accumulator_dtype = options.own("trace")

    def update(updates: Any, state: Any, params: Any) -> tuple[Any, Any]:
        trace_state, rate_state = chained("sgd", state, 2)
        grad_weight: Any = 1.0
        if dampening is not None:
            if not isinstance(rate_state, optax.ScaleByScheduleState):
                raise ValueError("jax_mta.sgd: dampening needs a state with a count, as from init")
            undamped = (rate_state.count == 0) | (momentum == 0)
            grad_weight = jnp.where(undamped, 1, 1 - common.at_least_f32(dampening))
        if adds_count:
            rate_state = optax.ScaleByScheduleState(optax.safe_increment(rate_state.count))
        step_size, rate_state = common.step_size(learning_rate, rate_state)

        def result_types(flags: int, grad: Any, param: Any, trace: Any) -> tuple[Any, ...]:
            direction = promoted(grad, trace, momentum, dampening, options.least_dtype)
            trace_type = stored_as(accumulator_dtype, direction) if has_trace else None
            return step_size.scale_type(direction), trace_type

        grads = FlatTree("sgd", "updates", updates)
        decays = common.masked_flags(grads, mask, {COUPLED_DECAY: coupled})
        flags = [decay | momentum_flags(momentum, nesterov) for decay in decays]
        scalars = _Scalars(step_size.value, momentum if has_trace else 0.0, grad_weight)
        step = Step(_OP, scalars, maximize, coupled)
        trees = {"state.trace": trace_state.trace if has_trace else ...}
        updates, trace = step_trees(
            step, grads, params, trees, flags, result_types, skips_none=True
        )
        return updates, (optax.TraceState(trace) if has_trace else trace_state, rate_state)

    rate = optax.constant_schedule(1.0) if adds_count else learning_rate
    original = stock.sgd(rate, momentum, nesterov, accumulator_dtype)
    return options.around(adapters.transformation(original.init, update))


def lars(
    learning_rate: optax.ScalarOrSchedule,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    weight_decay_mask: Any = True,
    trust_coefficient: ArrayLike = 0.001,
    eps: ArrayLike = 0.0,
    trust_ratio_mask: Any = True,
    momentum: ArrayLike = 0.9,
    nesterov: bool = False,
    *,
    maximize: bool = False,
    packed: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Momentum on steps that are scaled to each leaf's norm, as `optax.lars`. It takes two passes.

        u = g + weight_decay * p
        ratio = trust_coefficient * norm(p) / (norm(u) + eps)
        update = trace = -learning_rate * ratio * u + momentum * trace

    The ratio is 1 where either norm is 0, and in the leaves that `trust_ratio_mask` leaves out.

    >>> tx, params = lars(1.0, trust_coefficient=0.1), jnp.array([1.0, 0.0])
    >>> updates, state = tx.update(jnp.array([3.0, -4.0]), tx.init(params), params)
    >>> print(jnp.array_str(updates, precision=3))
    [-0.06  0.08]
    """
    later_flags = momentum_flags(momentum, nesterov)
    trust = TrustRatio(trust_coefficient, eps, _Scalars(1.0, 0.0, 1.0), "grad_weight", later_flags)

    def update(updates: Any, state: Any, params: Any) -> tuple[Any, Any]:
        decay_state, trust_state, rate_state, trace_state = chained("lars", state, 4)
        decay, decay_state = common.weight_decay(
            "lars", weight_decay, weight_decay_mask, decay_state, params
        )
        step_size, rate_state = common.step_size(learning_rate, rate_state)

        def result_types(flags: int, grad: Any, param: Any, trace: Any) -> tuple[Any, ...]:
            if flags & TRUSTED:
                grad = promoted(grad, param.dtype, trust_coefficient, eps)
            return (promoted(step_size.scale_type(grad), trace, momentum),) * 2

        grads = FlatTree("lars", "updates", updates)
        decays = common.masked_flags(grads, weight_decay_mask, {COUPLED_DECAY: decay})
        trusted = grads.mask(trust_ratio_mask)
        flags = [later_flags | a | TRUSTED * b for a, b in zip(decays, trusted, strict=True)]
        step = Step(_OP, _Scalars(1.0, momentum, step_size.value), maximize, decay, trust)
        trees = {"state.trace": trace_state.trace}
        updates, trace = step_trees(step, grads, params, trees, flags, result_types)
        return updates, (decay_state, trust_state, rate_state, optax.TraceState(trace))

    original = stock.lars(
        learning_rate, weight_decay, weight_decay_mask, trust_ratio_mask=trust_ratio_mask
    )
    return packed_if("lars", adapters.transformation(original.init, update), packed)
