"""The options that change how an optimizer's state is stored, checked when it is made."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from optax import GradientTransformationExtraArgs as Transformation

from jax_mta._base.arguments import check_flag
from jax_mta._base.dtypes import float_dtype
from jax_mta._base.trees import PyTree
from jax_mta._optax import fused_update
from jax_mta._optax.formats.packed import packing
from jax_mta._optax.formats.precision import NO_MOMENTS, Modes, Precision

# The option that sets the dtype of each moment.
DTYPE_OPTIONS = {
    "mu": "mu_dtype",
    "nu": "nu_dtype",
    "nu_max": "nu_dtype",
    "trace": "accumulator_dtype",
}


class StateFormat:
    """Takes the arguments of a factory. A built-in optimizer also names its `Moments`."""

    def __init__(
        self, caller: str, arguments: Mapping[str, Any], moments: Sequence[str] | None = None
    ) -> None:
        self._caller, self._is_built_in = caller, moments is not None
        self._packed = check_flag(caller, "packed", arguments.get("packed", False))
        self.nu_dtype = float_dtype(caller, "nu_dtype", arguments.get("nu_dtype"))
        self._dtypes = {name: arguments.get(DTYPE_OPTIONS[name]) for name in moments or ()}
        masters, stored = arguments.get("master_weights", False), arguments.get("moments")
        is_24 = isinstance(masters, str) and masters == "24bit"
        choices = 'True or False, or "24bit"'
        if stored is not None and not (isinstance(stored, str) and stored == "int8"):
            raise ValueError(f'jax_mta.{caller}: moments must be None or "int8", not {stored!r}')
        self._modes = Modes(
            24 if is_24 else 32 * check_flag(caller, "master_weights", masters, choices),
            check_flag(caller, "stochastic_rounding", arguments.get("stochastic_rounding", False)),
            stored is not None,
        )
        # Then `Precision` stores the moments, and the optimizer within sees them in f32.
        self.is_precise = any(self._modes)
        seed = arguments.get("seed")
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
        master_bits, stochastic, quantizes = self._modes
        if has_seed and not (stochastic or quantizes or master_bits == 24):
            return "seed does nothing without stochastic_rounding, moments or a 24-bit master"
        if quantizes and self._is_built_in and not self._dtypes:
            return NO_MOMENTS
        for name, option in DTYPE_OPTIONS.items():
            if (dtype := self._dtypes.get(name)) is None or not self.is_precise:
                continue
            if quantizes:
                return f"moments cannot be combined with {option}"
            dtype = float_dtype(self._caller, option, dtype)
            if stochastic and dtype == jnp.float16:
                return f"stochastic_rounding is for bfloat16, and {option} is float16"
        return None

    def around(self, tx: Transformation) -> Transformation:
        """Returns `tx` itself if no option is on."""
        return self.fused(tx) if self.is_precise or self._packed else tx

    def fused(self, tx: Transformation) -> Transformation:
        caller, modes = self._caller, self._modes
        if self.is_precise:
            tx = Precision(caller, tx, modes, self._seed, self._is_built_in, self._dtypes)
        tx = packing(caller, tx) if self._packed else tx

        def update(updates: PyTree, state: PyTree, params: PyTree = None, **more: object) -> PyTree:
            return fused_update.update(caller, tx, updates, state, params, **more)

        return Transformation(lambda params: tx.init(params), update)  # Functions, for `deepcopy`.
