"""The options that change how an optimizer's state is stored, checked when it is made."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from optax import GradientTransformationExtraArgs as Transformation

from jax_mta._base.dtypes import float_dtype
from jax_mta._base.trees import PyTree
from jax_mta._optax import fused_update
from jax_mta._optax.formats.packed import packing
from jax_mta._optax.formats.precision import Precision

# The option that sets the dtype of each moment.
DTYPE_OPTIONS = {
    "mu": "mu_dtype",
    "nu": "nu_dtype",
    "nu_max": "nu_dtype",
    "trace": "accumulator_dtype",
}


def fused(caller: str, tx: Transformation, *, packed: bool) -> Transformation:
    tx = packing(caller, tx) if _flag(caller, "packed", packed) else tx

    def update(updates: PyTree, state: PyTree, params: PyTree = None, **extras: object) -> PyTree:
        return fused_update.update(caller, tx, updates, state, params, **extras)

    return Transformation(lambda params: tx.init(params), update)  # Functions, for `deepcopy`.


def packed_if(caller: str, tx: Transformation, packed: bool) -> Transformation:
    return fused(caller, tx, packed=True) if _flag(caller, "packed", packed) else tx


def _flag(caller: str, name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"jax_mta.{caller}: {name} must be True or False, not {value!r}")
    return bool(value)


class StateFormat:
    """Takes the names of an optimizer's moments, and the arguments of its factory."""

    def __init__(self, caller: str, moments: Sequence[str], arguments: Mapping[str, Any]) -> None:
        self._caller, self._packed = caller, arguments.get("packed", False)
        asked = {
            **arguments,
            "nu_dtype": float_dtype(caller, "nu_dtype", arguments.get("nu_dtype")),
        }
        self.dtypes = {name: asked.get(DTYPE_OPTIONS.get(name, "")) for name in moments}
        self._masters, self._stochastic = (
            _flag(caller, name, arguments.get(name, False))
            for name in ("master_weights", "stochastic_rounding")
        )
        stored, seed = arguments.get("moments"), arguments.get("seed")
        if stored is not None and not (isinstance(stored, str) and stored == "int8"):
            raise ValueError(f'jax_mta.{caller}: moments must be None or "int8", not {stored!r}')
        self._quantizes = stored is not None
        # Then `Precision` stores the moments, and the optimizer within sees them in f32.
        self.is_precise = self._masters or self._stochastic or self._quantizes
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

    def _conflict(self, *, has_seed: bool) -> str | None:
        if has_seed and not self._stochastic and not self._quantizes:
            return "seed does nothing without stochastic_rounding or moments"
        if self._quantizes and not self.dtypes:
            return "moments does nothing without momentum"
        for name, option in DTYPE_OPTIONS.items():
            if (dtype := self.dtypes.get(name)) is None or not self.is_precise:
                continue
            if self._quantizes:
                return f"moments cannot be combined with {option}"
            dtype = float_dtype(self._caller, option, dtype)
            if self._stochastic and dtype == jnp.float16:
                return f"stochastic_rounding is for bfloat16, and {option} is float16"
        return None

    def around(self, tx: Transformation) -> Transformation:
        if not self.is_precise:
            return packed_if(self._caller, tx, self._packed)
        modes = self._masters, self._stochastic, self._quantizes
        precise = Precision(self._caller, tx, self.dtypes, *modes, self._seed)
        return fused(self._caller, precise, packed=self._packed)
