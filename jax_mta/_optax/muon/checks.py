"""Checks the settings of Muon's functions."""

from jax_mta._base.arguments import check_count, check_hyperparameter, check_scalar
from jax_mta._base.dtypes import DTYPE_CODES, float_dtype
from jax_mta._optax.muon import coefficients
from jax_mta._optax.muon.momentum import Momentum

_PRECONDITIONINGS = "frobenius", "spectral", "aol", "schatten"


def checked(caller: str, given: Momentum) -> Momentum:
    for name in ("nesterov", "adaptive"):
        check_hyperparameter(caller, name, getattr(given, name))
    check_count(caller, "ns_steps", given.ns_steps, least=0)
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
    numbers = coefficients.resolved(caller, given.ns_coeffs, given.ns_steps)
    return given._replace(ns_coeffs=numbers, iteration_dtype=dtype)
