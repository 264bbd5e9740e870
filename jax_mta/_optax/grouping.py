"""What gradient leaves must have in common to go into one kernel call."""

import functools
from collections.abc import Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_mta._base.dtypes import widen
from jax_mta._base.sharding import Axes
from jax_mta._optax import deferred


class LeafGroup(NamedTuple):
    math: np.dtype
    factors: deferred.IdentityTuple
    skips: deferred.IdentityTuple
    mesh: Hashable  # That of the leaves' declared shardings, or None.
    varying: Axes  # The axes of an enclosing shard_map along which the results differ.
    reference_reason: str | None  # Why no kernel can take these leaves.

    def grad_scale(self, sign: float = 1.0) -> ArrayLike:
        factors: list[ArrayLike] = [sign, *(widen(x, self.math) for x in self.factors)]
        return functools.reduce(jnp.multiply, factors)

    def skip(self, also: jax.Array | None = None) -> ArrayLike:
        """Whether any of the group's skip flags is set, or `also` is."""
        flags = self.skips if also is None else (*self.skips, also)
        return functools.reduce(jnp.logical_or, flags) if flags else 0.0
