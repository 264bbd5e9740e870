"""What the leaves of one call on gradients have in common."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_mta._base.dtypes import widen
from jax_mta._optax import deferred


class Group(NamedTuple):
    math: np.dtype
    factors: deferred.Scalars
    skips: deferred.Scalars
    mesh: Any
    varying: frozenset[Any]
    reference_reason: str | None

    def grad_scale(self, sign: float = 1.0) -> Any:
        factors: list[Any] = [sign, *(widen(x, self.math) for x in self.factors)]
        return functools.reduce(jnp.multiply, factors)

    def skip(self, also: jax.Array | None = None) -> Any:
        """Whether any of the group's flags is set, or this further one."""
        flags = self.skips.plus(also)
        return functools.reduce(jnp.logical_or, flags) if flags else 0.0
