"""Stochastic gradient descent. Signature, state and values are Optax's."""

from typing import Any, NamedTuple

import optax
from jax.typing import ArrayLike, DTypeLike

from jax_mta.optimizers import common
from jax_mta.optimizers.trees import FlatTree
from jax_mta.runtime.step_call import StepOp

_MOMENTUM = 1
_NESTEROV = 2


class _Scalars(NamedTuple):
    grad_scale: Any
    step_size: Any
    momentum: Any


def _reference(s: _Scalars, flags: int, grad: Any, param: Any, trace: Any) -> tuple[Any, Any]:
    direction = grad
    if flags & _MOMENTUM:
        direction = trace = grad + s.momentum * trace
    if flags & _NESTEROV:
        direction = grad + s.momentum * trace
    return s.step_size * direction, trace


_OP = StepOp("sgd", _Scalars, _reference)


def sgd(
    learning_rate: optax.ScalarOrSchedule,
    momentum: ArrayLike | None = None,
    nesterov: bool = False,
    accumulator_dtype: DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Gradient descent with optional momentum, as `optax.sgd`.

        trace = g + momentum * trace
        update = -learning_rate * (g + momentum * trace if nesterov else trace)

    Pass `params` to `update`: the kernel then applies the update in the same pass.
    """
    has_trace = momentum is not None
    flags = (_MOMENTUM | (_NESTEROV if nesterov else 0)) if has_trace else 0

    def update(updates: Any, state: Any, params: Any) -> tuple[Any, Any]:
        trace_state, rate_state = common.chained("sgd", state, 2)
        common.warn_if_traced_without_params("sgd", updates, params)
        step_size, rate_state = common.step_size(learning_rate, rate_state)

        def result_types(flags: int, grad: Any, param: Any, trace: Any) -> tuple[Any, ...]:
            direction = common.promoted(grad, trace, momentum)
            trace_type = common.stored_as(accumulator_dtype, direction) if has_trace else None
            return step_size.scale_type(direction), trace_type

        grads = FlatTree("sgd", "updates", updates)
        scalars = _Scalars(1.0, step_size.value, momentum if has_trace else 0.0)
        moments = {"state.trace": trace_state.trace if has_trace else ...}
        updates, trace = common.step_trees(
            _OP, scalars, grads, params, moments, [flags] * len(grads.leaves), result_types
        )
        return updates, (optax.TraceState(trace) if has_trace else trace_state, rate_state)

    stock = optax.sgd(learning_rate, momentum, nesterov, accumulator_dtype)
    return common.transformation(stock.init, update)
