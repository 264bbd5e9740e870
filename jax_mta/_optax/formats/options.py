"""The options that change how an optimizer's state is stored, checked when it is made."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jax_mta._base.dtypes import float_dtype
from jax_mta._optax import fused_update
from jax_mta._optax.formats.packed import packing
from jax_mta._optax.formats.precision import Precision

_DTYPE_OPTIONS = {"mu": "mu_dtype", "nu": "nu_dtype", "trace": "accumulator_dtype"}


def fused(caller: str, tx: Any, packed: bool) -> optax.GradientTransformationExtraArgs:
    tx = packing(caller, tx) if _flag(caller, "packed", packed) else tx
    update = functools.partial(fused_update.update, caller, tx)
    return optax.GradientTransformationExtraArgs(tx.init, update)


def packed_if(caller: str, tx: Any, packed: bool) -> optax.GradientTransformationExtraArgs:
    return fused(caller, tx, packed) if _flag(caller, "packed", packed) else tx


def _flag(caller: str, name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"jax_mta.{caller}: {name} must be True or False, not {value!r}")
    return bool(value)


class Options:
    """`dtypes` has each of the optimizer's moments, with the dtype that was asked for, or None."""

    def __init__(
        self,
        caller: str,
        dtypes: Mapping[str, Any],
        master_weights: bool,
        stochastic_rounding: bool,
        seed: Any,
        moments: str | None,
        packed: bool,
    ) -> None:
        self._caller, self._dtypes, self._packed = caller, dtypes, packed
        self._masters = _flag(caller, "master_weights", master_weights)
        self._stochastic = _flag(caller, "stochastic_rounding", stochastic_rounding)
        if moments is not None and not (isinstance(moments, str) and moments == "int8"):
            raise ValueError(f'jax_mta.{caller}: moments must be None or "int8", not {moments!r}')
        self._quantizes = moments is not None
        self._is_precise = self._masters or self._stochastic or self._quantizes
        self._seed = 0 if seed is None else self._checked_seed(seed)
        if problem := self._conflict(has_seed=seed is not None):
            raise ValueError(f"jax_mta.{caller}: {problem}")

    def _checked_seed(self, seed: Any) -> Any:
        is_integer = hasattr(seed, "dtype") and jnp.issubdtype(seed.dtype, jnp.integer)
        if not (type(seed) is int or (is_integer and seed.shape == ())):
            raise TypeError(f"jax_mta.{self._caller}: seed must be an integer, not {seed!r}")
        if not isinstance(seed, jax.Array) and not 0 <= seed < 2**32:
            raise ValueError(f"jax_mta.{self._caller}: seed must be from 0 to 2**32 - 1")
        return seed

    def _conflict(self, has_seed: bool) -> str | None:
        if has_seed and not self._stochastic and not self._quantizes:
            return "seed does nothing without stochastic_rounding or moments"
        if self._quantizes and not self._dtypes:
            return "moments does nothing without momentum"
        for name, option in _DTYPE_OPTIONS.items():
            if (dtype := self._dtypes.get(name)) is None or not self._is_precise:
                continue
            if self._quantizes:
                return f"moments cannot be combined with {option}"
            dtype = float_dtype(self._caller, option, dtype)
            if self._stochastic and dtype == jnp.float16:
                return f"stochastic_rounding is for bfloat16, and {option} is float16"
        return None

    @property
    def least_dtype(self) -> Any:
        """Of the optimizer's own updates, which f32 moments otherwise see to."""
        return np.dtype(np.float32) if self._is_precise else None

    def own(self, moment: str) -> Any:
        """The dtype that the optimizer itself stores the moment in."""
        return None if self._is_precise else self._dtypes.get(moment)

    def around(self, tx: Any) -> optax.GradientTransformationExtraArgs:
        if not self._is_precise:
            return packed_if(self._caller, tx, self._packed)
        modes = self._masters, self._stochastic, self._quantizes
        precise = Precision(self._caller, tx, self._dtypes, *modes, self._seed)
        return fused(self._caller, precise, self._packed)
