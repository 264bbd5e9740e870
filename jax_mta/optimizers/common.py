"""What the optimizers share: their hyperparameters, and Optax's `init` and `update`."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jax_mta.formats.packed import is_packed
from jax_mta.runtime.arguments import check_slots, needs_params
from jax_mta.runtime.dtypes import ResultType, promoted
from jax_mta.runtime.trees import FlatTree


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


def transformation(init: Any, update: Any) -> optax.GradientTransformationExtraArgs:
    def update_ignoring_extras(updates: Any, state: Any, params: Any = None, **_: Any) -> Any:
        try:
            return update(updates, state, params)
        except (AttributeError, TypeError) as error:
            if not str(error).startswith("jax_mta"):  # Our own errors name their cause.
                check_slots(init, state, updates if params is None else params)
            raise

    return optax.GradientTransformationExtraArgs(init, update_ignoring_extras)


def taking_extras(tx: Any) -> optax.GradientTransformationExtraArgs:
    """Ignores only the keywords that `tx` cannot take.

    Optax's own adapter drops all of them, also for one that passes them on, as MultiSteps does.
    """
    if isinstance(tx, optax.GradientTransformationExtraArgs):
        return tx

    def update(updates: Any, state: Any, params: Any = None, **extras: Any) -> Any:
        known = dict(inspect.signature(tx.update).parameters) if extras else {}
        if not any(each.kind is each.VAR_KEYWORD for each in known.values()):
            extras = {name: value for name, value in extras.items() if name in known}
        return tx.update(updates, state, params, **extras)

    return optax.GradientTransformationExtraArgs(tx.init, update)


def with_methods_of(original: Any, wrapped: Any) -> optax.GradientTransformationExtraArgs:
    """Gives a wrapper what else the original has, such as `has_updated` of MultiSteps."""
    if type(original) in (optax.GradientTransformation, optax.GradientTransformationExtraArgs):
        return wrapped

    # A class of its own, so that it keeps the original when it is rebuilt as a pytree.
    class Wrapped(optax.GradientTransformationExtraArgs):
        def __getattr__(self, name: str) -> Any:
            if name.startswith("_"):
                raise AttributeError(name)
            found = getattr(original, name)
            if name == "gradient_transformation":
                return lambda: wrapped
            if name == "has_updated":  # Packing leaves the counts that it reads where they are.
                return lambda state: found(state.inner_state if is_packed(state) else state)
            return found

    return Wrapped(*wrapped)
