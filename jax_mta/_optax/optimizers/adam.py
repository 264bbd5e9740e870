"""The Adam family."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, Unpack

import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jax_mta._base.dtypes import abs_square
from jax_mta._base.trees import PyTree
from jax_mta._optax.builtin import AdamOptions, Recipe, StepInfo, bias_correction, built_in, rule

DECAY = 1
ADVANCED = 2  # LAMB's first pass has already advanced the moments.


class Scalars(NamedTuple):
    """The three weights hold the bias corrections and Nesterov's look-ahead."""

    step_size: ArrayLike
    b1: ArrayLike
    one_minus_b1: ArrayLike
    b2: ArrayLike
    one_minus_b2: ArrayLike
    eps: ArrayLike
    eps_root: ArrayLike
    mu_weight: ArrayLike
    grad_weight: ArrayLike
    nu_weight: ArrayLike
    weight_decay: ArrayLike


def scalars(
    b1: ArrayLike, b2: ArrayLike, eps: ArrayLike, eps_root: ArrayLike, *, nesterov: bool = False
) -> Callable[[StepInfo], Scalars]:
    def of_step(step: StepInfo) -> Scalars:
        mu_weight: ArrayLike = 1 / bias_correction(b1, step.count)
        grad_weight: ArrayLike = 0.0
        if nesterov:
            grad_weight = (1 - b1) * mu_weight
            mu_weight = b1 / bias_correction(b1, optax.safe_increment(step.count))
        weights = mu_weight, grad_weight, 1 / bias_correction(b2, step.count)
        return Scalars(
            step.size, b1, 1 - b1, b2, 1 - b2, eps, eps_root, *weights, step.weight_decay
        )

    return of_step


def advance(s: Scalars, grad: Array, mu: Array, nu: Array) -> tuple[Array, Array]:
    return s.one_minus_b1 * grad + s.b1 * mu, s.one_minus_b2 * abs_square(grad) + s.b2 * nu


def update_from(s: Scalars, flags: int, param: Array, mu: ArrayLike, nu: ArrayLike) -> ArrayLike:
    """Takes the moments after their bias correction."""
    direction = mu / (jnp.sqrt(nu + s.eps_root) + s.eps)
    if flags & DECAY:
        direction += s.weight_decay * param
    return s.step_size * direction


@rule("adam", Scalars, flags={"decay": DECAY, "advanced": ADVANCED}, has_norms=True)
def _rule(
    s: Scalars,
    flags: int,
    grad: Array,
    param: Array,
    mu: Array,
    nu: Array,
    *,
    nesterov: bool = True,
) -> tuple:
    if not flags & ADVANCED:
        mu, nu = advance(s, grad, mu, nu)
    mu_hat = s.mu_weight * mu + s.grad_weight * grad if nesterov else s.mu_weight * mu
    return update_from(s, flags, param, mu_hat, s.nu_weight * nu), mu, nu


# Without Nesterov the gradient's weight is zero. The kernel adds it all the same, but the reference
# leaves it out, as XLA on a CPU would read the gradient a second time for it.
_PLAIN_RULE = dataclasses.replace(_rule, update=functools.partial(_rule.update, nesterov=False))


def recipe(
    b1: ArrayLike, b2: ArrayLike, eps: ArrayLike, eps_root: ArrayLike, *, nesterov: bool = False
) -> Recipe:
    of_step = scalars(b1, b2, eps, eps_root, nesterov=nesterov)
    own, decays = _rule if nesterov else _PLAIN_RULE, {"mu": b1, "nu": b2}
    return Recipe(own, of_step, decay_flag=DECAY, keeps_nu_dtype=True, decays=decays)


@built_in(optax.scale_by_adam)
def scale_by_adam(
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = False,
    nu_dtype: DTypeLike | None = None,
    seed: ArrayLike | None = None,
    moments: str | None = None,
    packed: bool = False,
) -> Recipe:
    """Adam's direction, without a learning rate, as `optax.scale_by_adam`.

        mu = b1 * mu + (1 - b1) * g
        nu = b2 * nu + (1 - b2) * g**2
        update = mu_hat / (sqrt(nu_hat + eps_root) + eps)

    `mu_hat` and `nu_hat` are as in `adam`, or with `nesterov` as in `nadam`.

    The transformations that follow it in a chain run in the same kernel.

    Args:
        b1, b2, eps, eps_root, nesterov: As in `adam`.

    Returns:
        A transformation whose state is a bare `ScaleByAdamState(count, mu, nu)`.

    >>> tx, params = scale_by_adam(), jnp.ones(2)
    >>> updates, state = tx.update(jnp.array([3.0, -4.0]), tx.init(params), params)
    >>> print(jnp.array_str(updates, precision=3))
    [ 1. -1.]
    """
    return recipe(b1, b2, eps, eps_root, nesterov=nesterov)


@built_in(optax.adam)
def adam(
    learning_rate: optax.ScalarOrSchedule,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = False,
    coupled_weight_decay: ArrayLike | None = None,
    mask: PyTree = None,
    **options: Unpack[AdamOptions],
) -> Recipe:
    """Adam, as `optax.adam`.

        mu = b1 * mu + (1 - b1) * g
        nu = b2 * nu + (1 - b2) * g**2
        mu_hat, nu_hat = mu / (1 - b1**t), nu / (1 - b2**t)  # In step t, counted from 1.
        update = -learning_rate * mu_hat / (sqrt(nu_hat + eps_root) + eps)

    With master weights or stochastic rounding, it needs `params` and comes last in a chain.

    Args:
        b1, b2: How much of `mu` and of `nu` a step keeps.
        eps, eps_root: Added to the divisor, outside of its root and inside of it.
        nesterov: Whether `mu_hat` looks a step ahead, as in `nadam`.
        coupled_weight_decay: Adds that multiple of the parameter to `g`, in the leaves that `mask`
            selects, as the `weight_decay` of `torch.optim.Adam` does.
        maximize: Whether to negate `g` first.
        mu_dtype, nu_dtype: The dtypes in which the moments are stored.
        master_weights: Keeps an f32 master of each bf16 or f16 parameter, or with "24bit" one more
            byte of each bf16 one.
        stochastic_rounding, seed: Rounds bf16 parameters and moments without bias, by noise from
            `seed`.
        moments: "int8" stores the moments of large leaves in a byte each.
        packed: Keeps the state's arrays in a few flat buffers.

    Returns:
        A transformation. Its state holds `ScaleByAdamState(count, mu, nu)` and the learning rate's
        slot.

    >>> tx, params = adam(0.1), jnp.ones(2)
    >>> updates, state = tx.update(jnp.array([3.0, -4.0]), tx.init(params), params)
    >>> print(jnp.array_str(updates, precision=3))
    [-0.1  0.1]
    """
    return recipe(b1, b2, eps, eps_root, nesterov=nesterov)


@built_in(optax.adamw)
def adamw(
    learning_rate: optax.ScalarOrSchedule,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    mu_dtype: DTypeLike | None = None,
    weight_decay: optax.ScalarOrSchedule = 1e-4,
    mask: PyTree = None,
    *,
    nesterov: bool = False,
    **options: Unpack[AdamOptions],
) -> Recipe:
    """Adam with decoupled weight decay, as `optax.adamw`.

        update = -learning_rate * (mu_hat / (sqrt(nu_hat + eps_root) + eps) + weight_decay * p)

    Args:
        b1, b2, eps, eps_root, nesterov: As in `adam`.
        mask: The leaves that decay: a tree of booleans, a prefix of one, or a function that returns
            either.

    Returns:
        A transformation. Its state holds `ScaleByAdamState(count, mu, nu)`, and the slots of the
        decay and the learning rate.

    >>> params = {"w": jnp.ones(3)}
    >>> tx = adamw(0.1, weight_decay=0.5)
    >>> updates, state = tx.update({"w": jnp.ones(3)}, tx.init(params), params)
    >>> print(optax.apply_updates(params, updates)["w"].round(3))
    [0.85 0.85 0.85]
    """
    return recipe(b1, b2, eps, eps_root, nesterov=nesterov)


nadam = functools.partial(adam, nesterov=True)
nadam.__doc__ = """`adam` with Nesterov momentum, as `optax.nadam`. In step `t`, counted from 1:

        mu_hat = b1 * mu / (1 - b1**(t + 1)) + (1 - b1) * g / (1 - b1**t)
        update = -learning_rate * mu_hat / (sqrt(nu_hat + eps_root) + eps)

    Args:
        b1, b2, eps, eps_root, nesterov: As in `adam`.

    Returns:
        A transformation with the state of `adam`.

    >>> tx, params = nadam(0.1), jnp.ones(2)
    >>> updates, state = tx.update(jnp.array([3.0, -4.0]), tx.init(params), params)
    >>> print(jnp.array_str(updates, precision=3))
    [-0.147  0.147]
    """

nadamw = functools.partial(adamw, nesterov=True)
nadamw.__doc__ = """`adamw` with the `mu_hat` of `nadam`, as `optax.nadamw`.

        update = -learning_rate * (mu_hat / (sqrt(nu_hat + eps_root) + eps) + weight_decay * p)

    Args:
        b1, b2, eps, eps_root, nesterov: As in `adam`.

    Returns:
        A transformation with the state of `adamw`.

    >>> tx, params = nadamw(0.1, weight_decay=0.5), jnp.ones(2)
    >>> updates, state = tx.update(jnp.array([3.0, -4.0]), tx.init(params), params)
    >>> print(jnp.array_str(updates, precision=3))
    [-0.197  0.097]
    """

# doctest does not look into a partial.
__test__ = {"nadam": nadam.__doc__, "nadamw": nadamw.__doc__}
