"""What an optimizer's own file says about it, and helpers for its scalars."""

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar, cast

import jax
import numpy as np
from jax.typing import ArrayLike

from jax_mta._base.dtypes import HALF_DTYPES
from jax_mta._ir.rule import Rule
from jax_mta._optax.builtin.trust_ratio import TrustRatio

T = TypeVar("T")


class StepInfo(NamedTuple):
    count: jax.Array  # type: ignore[assignment]  # From 1. None if the state has no count.
    size: ArrayLike  # Minus the learning rate, with its schedule evaluated.
    weight_decay: ArrayLike  # Likewise evaluated. It is 0 if there is none.


class Recipe(NamedTuple):
    """An optimizer with its hyperparameters. Most need only the first two fields."""

    rule: Rule
    scalars: Callable[[StepInfo], tuple[ArrayLike, ...]]  # The rule's, for one step.
    flags: int = 0  # The rule's flags that all leaves have.
    decay_flag: int = 0  # The flag of the leaves that `weight_decay` applies to.
    trust: TrustRatio | None = None
    # The name of an option that Optax lacks, and that weights the gradient by the step's count. It
    # puts a count into the state even without a schedule, and its dtype can widen the results.
    grad_option: str | None = None
    # The second moment keeps the dtype that it comes in, even if that is not `nu_dtype`.
    keeps_nu_dtype: bool = False
    # How much of each moment a step keeps. One that is left out is rounded with the most care.
    decays: Mapping[str, ArrayLike | None] = {}
    # Moments that are taken from each other, so that any rounding to a half type would swamp them.
    cancelling: tuple[str, ...] = ()
    # Nothing is divided by its moments, so their tiny values, which f16 loses, do not matter.
    fits_f16: bool = False
    squares_gradients: bool = True  # Then it takes a spike whose square would overflow as less.


@functools.partial(jax.jit, inline=True)
def bias_correction(decay: ArrayLike, count: jax.Array) -> jax.Array:
    """`1 - decay**count`, with the very rounding that Optax has."""
    # That rounding shows in the result: it makes Adam's first step 0.9999933, not 1. So the power
    # is taken under jit, as Optax takes it. A concrete count would become repeated products.
    with jax.numpy_dtype_promotion("standard"):
        return 1 - decay**count


def at_least_f32(value: T) -> T:
    """Keeps arithmetic on a hyperparameter out of the half types. Anything else stays as it is."""
    if isinstance(value, jax.Array | np.ndarray | np.generic) and value.dtype in HALF_DTYPES:
        return cast(T, value.astype(np.float32))
    return value


def is_zero(value: object) -> bool:
    """Whether a hyperparameter is known to be zero before the step runs."""
    return isinstance(value, int | float) and value == 0


def extra_option(caller: str, name: str, value: ArrayLike | None) -> ArrayLike | None:
    """Checks a hyperparameter that Optax lacks, and returns None if it is off.

    Such options default to None: `optax.inject_hyperparams` would put a number into the state.
    """
    if callable(value):
        raise TypeError(
            f"jax_mta.{caller}: {name} cannot be a schedule, as Optax's state has no count for it. "
            "Schedule it with optax.inject_hyperparams."
        )
    return None if is_zero(value) else value
