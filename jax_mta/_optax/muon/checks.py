"""Checks the settings of Muon's functions."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_mta._base.arguments import check_hyperparameter
from jax_mta._base.dtypes import DTYPE_CODES, float_dtype
from jax_mta._optax.muon import coefficients
from jax_mta._optax.muon.momentum import Momentum

_PRECONDITIONINGS = "frobenius", "spectral", "aol", "schatten"


def check_scalar(caller: str, name: str, value: Any) -> None:
    check_hyperparameter(caller, name, value)
    if value is None or callable(value) or np.ndim(value):
        raise TypeError(f"jax_mta.{caller}: {name} must be a scalar, not {value!r}")


def checked(caller: str, given: Momentum) -> Momentum:
    for name in ("ns_steps", "nesterov", "adaptive"):
        check_hyperparameter(caller, name, getattr(given, name))
    steps = given.ns_steps
    is_count = steps is not None and np.ndim(steps) == 0 and jnp.result_type(steps).kind in "iu"
    if not is_count or (not isinstance(steps, jax.core.Tracer) and np.asarray(steps) < 0):
        raise ValueError(f"jax_mta.{caller}: ns_steps must be a whole number, not {steps!r}")
    check_scalar(caller, "beta", given.beta)
    check_scalar(caller, "eps", given.eps)
    if given.preconditioning not in _PRECONDITIONINGS:
        raise ValueError(
            f"jax_mta.{caller}: preconditioning must be one of {', '.join(_PRECONDITIONINGS)}, "
            f"not {given.preconditioning!r}"
        )
    dtype = float_dtype(caller, "iteration_dtype", given.iteration_dtype)
    if dtype is not None and dtype not in DTYPE_CODES:
        raise ValueError(
            f"jax_mta.{caller}: iteration_dtype cannot be {dtype}, which is too coarse"
        )
    numbers = coefficients.resolved(caller, given.ns_coeffs, steps)
    return given._replace(ns_coeffs=numbers, iteration_dtype=dtype)
