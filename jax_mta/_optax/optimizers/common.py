"""What the optimizers share: their hyperparameters, and Optax's `init` and `update`."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jax_mta._base.arguments import needs_params
from jax_mta._base.dtypes import ResultType, promoted
from jax_mta._base.trees import FlatTree


def at_least_f32(value: Any) -> Any:
    """Keeps arithmetic on a hyperparameter out of the half types, and otherwise as Optax has it."""
    is_half = getattr(value, "dtype", None) in (jnp.bfloat16, jnp.float16)
    return value.astype(jnp.float32) if is_half else value


def evaluate(value: Any, state: Any) -> tuple[Any, Any]:
    """Returns a constant, or a schedule's value at the state's count, and the next state."""
    if not callable(value):
        return value, state
    return value(state.count), state._replace(count=optax.safe_increment(state.count))


class StepSize(NamedTuple):
    value: Any
    scheduled: bool = False

    def scale_type(self, direction: ResultType) -> ResultType:
        """Optax casts a schedule's value to the direction's dtype, but lets a constant promote."""
        return ResultType(direction.dtype) if self.scheduled else promoted(direction, self.value)


def step_size(learning_rate: Any, state: Any) -> tuple[StepSize, Any]:
    if learning_rate is None:
        return StepSize(1), state
    rate, state = evaluate(learning_rate, state)
    return StepSize(-1 * rate, callable(learning_rate)), state


def is_zero(value: Any) -> bool:
    """Whether a hyperparameter is known to be zero before the step runs."""
    return isinstance(value, int | float) and value == 0


def weight_decay(caller: str, decay: Any, mask: Any, state: Any, params: Any) -> tuple[Any, Any]:
    """Steps `optax.add_decayed_weights`'s state. The decay is None if it is always zero."""
    if params is None:
        raise needs_params(caller)
    value, inner_state = evaluate(decay, state if mask is None else state.inner_state)
    state = inner_state if mask is None else optax.MaskedState(inner_state)
    return None if is_zero(decay) else value, state


def extra(caller: str, name: str, value: Any) -> Any:
    """An option that Optax lacks, or None if it is off.

    Such options default to None: `optax.inject_hyperparams` would put a number into the state.
    """
    if callable(value):
        raise TypeError(
            f"jax_mta.{caller}: {name} cannot be a schedule, as Optax's state has no count for it. "
            "Schedule it with optax.inject_hyperparams."
        )
    return None if is_zero(value) else value


def masked_flags(grads: FlatTree, mask: Any, values: Mapping[int, Any]) -> list[int]:
    """For each leaf that `mask` selects, the flags whose value is not None."""
    flags = sum(flag for flag, value in values.items() if value is not None)
    selected = [True] * len(grads.leaves) if mask is None else grads.mask(mask)
    return [flags * chosen for chosen in selected]


@functools.partial(jax.jit, inline=True)
def bias_correction(decay: Any, count: jax.Array) -> jax.Array:
    # The rounding of this power shows in the result: it makes the first step 0.9999933, not 1. So
    # take it as Optax does, on traced values. A concrete count would become repeated products.
    with jax.numpy_dtype_promotion("standard"):
        return 1 - decay**count


def check_eps(original: optax.GradientTransformation, squares: jax.Array) -> None:
    # Squares in f16 underflow long before a tiny eps could protect the division. Optax 0.2.9
    # refuses that, and earlier versions do not, so let the installed one decide.
    if squares.dtype == jnp.float16:
        jax.eval_shape(lambda leaf: original.update(leaf, original.init(leaf)), squares)


def with_moment_dtypes(init: Any, **dtypes: Any) -> Any:
    """For the moments that Optax has no such option for. A dtype of None changes nothing."""

    def cast(part: Any) -> Any:
        named = (name for name, dtype in dtypes.items() if dtype is not None)
        return part._replace(**{n: optax.tree.cast(getattr(part, n), dtypes[n]) for n in named})

    def new_init(params: Any) -> Any:
        state = init(params)
        return (cast(state[0]), *state[1:]) if type(state) is tuple else cast(state)

    return new_init
