"""Decides where a moment cannot have the half type that Optax would give it.

A slow average stalls if it is rounded to the nearest. With a step count it is rounded without bias
instead. Without one, a steady gradient would give the same bits in every step, so it needs f32.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_mta._base.dtypes import HALF_DTYPES, dtype_of
from jax_mta._base.trees import PyTree
from jax_mta._optax.builtin.recipe import Recipe
from jax_mta._optax.formats import rounding
from jax_mta._optax.formats.options import DTYPE_OPTIONS


class MomentDtypes(NamedTuple):
    caller: str
    recipe: Recipe
    has_count: bool
    asked: Mapping[str, np.dtype]  # The moments whose dtype the user has named.

    def _stalls(self, name: str, dtype: np.dtype) -> bool:
        return not self.has_count and rounding.stalls(self.recipe.decays.get(name), dtype)

    def needs_f32(self, name: str, dtype: np.dtype) -> bool:
        lacks_range = dtype == np.float16 and not self.recipe.fits_f16
        is_unfit = lacks_range or name in self.recipe.cancelling or self._stalls(name, dtype)
        return is_unfit and name not in self.asked

    def check(self) -> None:
        for name, dtype in self.asked.items():
            start = f"jax_mta.{self.caller}: {DTYPE_OPTIONS[name]} cannot be {dtype}"
            if dtype == np.float16 and DTYPE_OPTIONS[name] == "nu_dtype":
                raise ValueError(
                    f"{start}, in which the square of a small gradient is zero. Use bfloat16."
                )
            decay: Any = self.recipe.decays.get(name)
            if isinstance(decay, jax.core.Tracer) or self.has_count:
                continue
            if rounding.stalls(float(np.max(decay)), dtype):
                raise ValueError(
                    f"{start} with a momentum of {decay}, which would stall in it. Leave the "
                    "option out, or give the learning rate as a schedule: its count lets jax_mta "
                    "round without bias."
                )

    def initial(self, name: str, tree: PyTree) -> PyTree:
        def stored(leaf: Any) -> Any:
            is_half = dtype_of(leaf) in HALF_DTYPES
            return leaf.astype(np.float32) if is_half and self.needs_f32(name, leaf.dtype) else leaf

        return jax.tree.map(stored, tree)
