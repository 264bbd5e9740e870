"""Gradient descent, plain and layer-wise."""

from typing import NamedTuple, Unpack

import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jax_mta._base.trees import PyTree
from jax_mta._optax.builtin import (
    COUPLED_DECAY,
    Options,
    Recipe,
    StepInfo,
    built_in,
    rule,
)
from jax_mta._optax.builtin.recipe import extra_option
from jax_mta._optax.builtin.trust_ratio import TrustRatio

MOMENTUM = 1
NESTEROV = 2
MOMENTUM_FLAGS = {"momentum": MOMENTUM, "nesterov": NESTEROV}


class Scalars(NamedTuple):
    step_size: ArrayLike
    momentum: ArrayLike
    grad_weight: ArrayLike  # SGD's dampening, or LARS's learning rate and trust ratio.


def momentum_flags(momentum: ArrayLike | None, *, nesterov: bool) -> int:
    return 0 if momentum is None else MOMENTUM | NESTEROV * nesterov


def with_momentum(flags: int, momentum: ArrayLike, value: ArrayLike, trace: ArrayLike) -> tuple:
    if not flags & MOMENTUM:
        return value, trace
    trace = value + momentum * trace
    return value + momentum * trace if flags & NESTEROV else trace, trace


@rule("sgd", Scalars, flags=MOMENTUM_FLAGS, has_norms=True)
def _rule(s: Scalars, flags: int, grad: Array, param: Array, trace: Array) -> tuple:
    direction, trace = with_momentum(flags, s.momentum, s.grad_weight * grad, trace)
    return s.step_size * direction, trace


SGD = _rule  # Muon's last pass too.


@built_in(optax.sgd)
def sgd(
    learning_rate: optax.ScalarOrSchedule,
    momentum: ArrayLike | None = None,
    nesterov: bool = False,
    accumulator_dtype: DTypeLike | None = None,
    *,
    dampening: ArrayLike | None = None,
    coupled_weight_decay: ArrayLike | None = None,
    mask: PyTree = None,
    **options: Unpack[Options],
) -> Recipe:
    """Gradient descent with optional momentum, as `optax.sgd`.

        update = -learning_rate * g

    With `momentum`:

        trace = (1 - dampening) * g + momentum * trace
        update = -learning_rate * (g + momentum * trace if nesterov else trace)

    Args:
        momentum: How much of `trace` a step keeps. With None there is no trace.
        nesterov: Whether the update looks a step ahead.
        dampening: As in `torch.optim.SGD`, it spares the first step and does nothing without
            momentum. It needs a step count, so the state is then the one that Optax has for a
            schedule.

    Returns:
        A transformation. Its state holds the slots of the momentum and the learning rate.

    Raises:
        ValueError: For `dampening` with `nesterov`.

    >>> tx, params = sgd(0.1, momentum=0.5), jnp.ones(2)
    >>> updates, state = tx.update(jnp.array([3.0, -4.0]), tx.init(params), params)
    >>> print(jnp.array_str(updates, precision=3))
    [-0.3  0.4]
    >>> updates, state = tx.update(jnp.zeros(2), state, params)
    >>> print(jnp.array_str(updates, precision=3))
    [-0.15  0.2 ]
    """
    flags = momentum_flags(momentum, nesterov=nesterov)
    decay = 0.0 if momentum is None else momentum
    plain = Recipe(_rule, lambda x: Scalars(x.size, decay, 1.0), flags, decays={"trace": decay})
    plain = plain._replace(fits_f16=True, squares_gradients=False)
    if momentum is None or (damping := extra_option("sgd", "dampening", dampening)) is None:
        return plain
    if nesterov:
        raise ValueError("jax_mta.sgd: dampening cannot be combined with nesterov")

    def of_step(step: StepInfo) -> Scalars:
        is_undamped = (step.count == 1) | (decay == 0)
        return Scalars(step.size, decay, jnp.where(is_undamped, 1, 1 - damping))

    return plain._replace(scalars=of_step, grad_option="dampening")


@built_in(optax.lars)
def lars(
    learning_rate: optax.ScalarOrSchedule,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    weight_decay_mask: PyTree = True,
    trust_coefficient: ArrayLike = 0.001,
    eps: ArrayLike = 0.0,
    trust_ratio_mask: PyTree = True,
    momentum: ArrayLike = 0.9,
    nesterov: bool = False,
    **options: Unpack[Options],
) -> Recipe:
    """Momentum on steps that are scaled to each leaf's norm, as `optax.lars`. It takes two passes.

        u = g + weight_decay * p
        ratio = trust_coefficient * norm(p) / (norm(u) + eps)
        update = trace = -learning_rate * ratio * u + momentum * trace

    The ratio is 1 where either norm is 0, and in the leaves that `trust_ratio_mask` leaves out.

    Args:
        trust_coefficient, eps: The factor of the ratio, and what is added to its divisor.
        trust_ratio_mask: The leaves that get a ratio, in any form that a decay's mask takes.
        momentum, nesterov: As in `sgd`.

    Returns:
        A transformation. Its state holds the decay's slot, `MaskedState(EmptyState())`, the
        learning rate's slot and `TraceState(trace)`.

    >>> tx, params = lars(1.0, trust_coefficient=0.1), jnp.array([1.0, 0.0])
    >>> updates, state = tx.update(jnp.array([3.0, -4.0]), tx.init(params), params)
    >>> print(jnp.array_str(updates, precision=3))
    [-0.06  0.08]
    """
    flags = momentum_flags(momentum, nesterov=nesterov)
    measuring = {"momentum": 0.0, "grad_weight": 1.0}
    trust = TrustRatio(trust_coefficient, eps, measuring, "grad_weight", later_flags=flags)
    plain = Recipe(_rule, lambda x: Scalars(1.0, momentum, x.size), flags, COUPLED_DECAY, trust)
    return plain._replace(decays={"trace": momentum}, squares_gradients=False)
