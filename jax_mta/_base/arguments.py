"""The errors and the warning about hyperparameters, and about what `update` is given."""

import re
from collections.abc import Callable

import jax
import numpy as np

from jax_mta._base import reporting
from jax_mta._base.dtypes import HALF_DTYPES, dtype_of
from jax_mta._base.trees import PyTree

# Optax's names for the hyperparameters that each half type ruins. bf16 has the range for an `eps`.
# They go by name, as that is all that `inject_hyperparams` records of a stock optimizer.
_NEAR_ONE = r"(adam_)?(b\d|beta\d?|decay|rho)"
_RUINED = {"bfloat16": _NEAR_ONE, "float16": _NEAR_ONE + r"|(adam_)?eps(_root)?"}


def needs_params(caller: str) -> ValueError:
    return ValueError(f"jax_mta.{caller} needs params: call update(grads, state, params)")


def check_hyperparameter(caller: str, name: str, value: object) -> None:
    if isinstance(value, str | list | dict):  # YAML reads 1e-3 as text.
        kind = "text" if isinstance(value, str) else type(value).__name__
        raise TypeError(f"jax_mta.{caller}: {name} cannot be the {kind} {value!r}")
    warn_if_rounded(caller, name, value)


def warn_if_rounded(caller: str, name: str, value: object) -> None:
    if dtype_of(value) in HALF_DTYPES and re.fullmatch(_RUINED[dtype_of(value).name], name):
        reporting.warn_once(
            f"{caller} got hyperparameters in a half type. bf16 rounds 0.999 to 1, and f16 rounds "
            "1e-8 to 0, which gives NaN. Give optax.inject_hyperparams a "
            "hyperparam_dtype=jnp.float32, as it otherwise takes the parameters' dtype.",
            reporting.PrecisionWarning,
        )


def chained(caller: str, state: PyTree, length: int) -> PyTree:
    """Returns `state`, having checked that it is a chain's with `length` parts."""
    if not isinstance(state, tuple | list) or len(state) != length:
        raise ValueError(f"jax_mta.{caller}: the state is not one that this optimizer's init made")
    return state


def _part_names(state: PyTree) -> str:
    parts = state if type(state) in (tuple, list) else [state]
    return ", ".join(type(part).__name__ for part in parts)


def check_slots(init: Callable[[PyTree], PyTree], state: PyTree, like: PyTree) -> None:
    """After an error in `update`, raises a clearer one if `state` is another optimizer's."""
    try:
        expected = _part_names(jax.eval_shape(init, like))
    except (TypeError, ValueError):  # Then the fault is in `like`.
        return
    if _part_names(state) != expected:
        raise ValueError(
            "jax_mta: the state is not one that this optimizer's init made: it has "
            f"({_part_names(state)}) in the place of ({expected})"
        )


def warn_of_f16_squares(caller: str, second_moments: PyTree) -> None:
    if any(dtype_of(leaf) == np.float16 for leaf in jax.tree.leaves(second_moments)):
        reporting.warn_once(
            f"{caller} got a second moment in f16, where the square of a gradient below about 5e-3 "
            "adds nothing, so steps can be many times the learning rate. Keep it in f32: give "
            "master_weights=True for f16 parameters, and no nu_dtype of float16.",
            reporting.PrecisionWarning,
        )
