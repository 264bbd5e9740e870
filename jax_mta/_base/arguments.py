"""The errors about hyperparameters, and about what `update` is given."""

import math
import numbers
import re
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jax_mta._base.dtypes import HALF_DTYPES, dtype_of
from jax_mta._base.trees import PyTree

# Hyperparameters go by Optax's names, which mean the same in all of its optimizers.
_DECAYS = r"(adam_)?(b\d|beta\d?|decay|rho)"
_NEAR_ONE = _DECAYS + "|momentum|shampoo_beta"
_RUINED = {"bfloat16": _NEAR_ONE, "float16": _NEAR_ONE + r"|(adam_)?eps(_root)?"}
_AT_LEAST_ZERO = (
    r"(adam_|coupled_)?(eps|eps_root|weight_decay)"
    r"|initial_\w+|trust_coefficient|consistent_rms|threshold"
)
# Each with the words for it. Optax's users do climb by a negative rate.
_DOMAINS: dict[str, tuple[str, Callable[[np.ndarray], np.ndarray]]] = {
    _DECAYS: ("at least 0 and below 1", lambda x: (x >= 0) & (x < 1)),
    "shampoo_beta": ("-1, or at least 0 and below 1", lambda x: (x == -1) | (x >= 0) & (x < 1)),
    "momentum|dampening": ("from 0 to 1", lambda x: (x >= 0) & (x <= 1)),
    _AT_LEAST_ZERO: ("finite and at least 0", lambda x: (x >= 0) & (x < math.inf)),
    "max_norm|max_consecutive_errors": ("at least 0", lambda x: x >= 0),
    ".*learning_rate|ns_coeffs": ("finite", np.isfinite),
}
IN_A_HALF_TYPE = (
    "bf16 rounds 0.999 to 1, and f16 rounds 1e-8 to 0, which gives NaN. Give "
    "optax.inject_hyperparams a hyperparam_dtype=jnp.float32, as it otherwise takes the "
    "parameters' dtype."
)


def needs_params(caller: str) -> ValueError:
    return ValueError(f"jax_mta.{caller} needs params: call update(grads, state, params)")


def check_hyperparameter(caller: str, name: str, value: object) -> None:
    if isinstance(value, str | list | dict):  # YAML reads 1e-3 as text.
        kind = "text" if isinstance(value, str) else type(value).__name__
        raise TypeError(f"jax_mta.{caller}: {name} cannot be the {kind} {value!r}")
    if is_ruined(name, value):
        raise ValueError(f"jax_mta.{caller}: {name} is in {dtype_of(value)}. {IN_A_HALF_TYPE}")
    is_number = isinstance(value, numbers.Real | np.ndarray | np.generic | jax.Array)
    if not is_number or isinstance(value, jax.core.Tracer) or dtype_of(value).kind == "c":
        return
    for pattern, (words, holds) in _DOMAINS.items():
        if re.fullmatch(pattern, name) and not holds(_known_values(value)).all():
            raise ValueError(f"jax_mta.{caller}: {name} must be {words}, not {value}")


def check_scalar(caller: str, name: str, value: Any) -> None:
    check_hyperparameter(caller, name, value)
    if value is None or callable(value) or np.ndim(value):
        raise TypeError(f"jax_mta.{caller}: {name} must be a scalar, not {value!r}")


def check_count(caller: str, name: str, value: Any, least: int) -> None:
    check_hyperparameter(caller, name, value)
    is_whole = isinstance(value, numbers.Integral) or dtype_of(value).kind in "iu"
    is_count = is_whole and not isinstance(value, bool) and np.ndim(value) == 0
    if not is_count or (not isinstance(value, jax.core.Tracer) and _known_values(value) < least):
        raise ValueError(
            f"jax_mta.{caller}: {name} must be a whole number of at least {least}, not {value!r}"
        )


def check_flag(caller: str, name: str, value: object, choices: str = "True or False") -> bool:
    if not isinstance(value, bool | np.bool_):
        kind = "the text " * isinstance(value, str)
        raise TypeError(f"jax_mta.{caller}: {name} must be {choices}, not {kind}{value!r}")
    return bool(value)


def _known_values(value: object) -> np.ndarray:
    if isinstance(value, jax.Array) and not value.is_fully_addressable:
        value = value.addressable_data(0)
    with np.errstate(over="ignore"):  # As a step will see them, for which 1 - 1e-9 is 1.
        return np.asarray(value, jax.dtypes.canonicalize_dtype(float))


def is_ruined(name: str, value: object) -> bool:
    """Whether a half type may have rounded a hyperparameter to something of another meaning."""
    dtype = dtype_of(value)
    return dtype in HALF_DTYPES and bool(re.fullmatch(_RUINED[dtype.name], name))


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
