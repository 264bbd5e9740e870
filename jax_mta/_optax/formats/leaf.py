"""One leaf of an optimizer with precision options: from its stored arrays to f32, and back."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from jax_mta._base import sharding
from jax_mta._base.dtypes import HALF_DTYPES
from jax_mta._ir import intrinsics
from jax_mta._optax import deferred, freezing
from jax_mta._optax.formats import quantized, rounding
from jax_mta._optax.formats.quantized import Quantized

# By the parameter's dtype. f16 has a narrower exponent, so it is no half of an f32.
MASTER_DTYPES: dict[np.dtype, np.dtype] = {
    np.dtype(jnp.bfloat16): np.dtype(np.int16),
    np.dtype(jnp.float16): np.dtype(np.float32),
}


def dtype_of(leaf: object) -> np.dtype:
    """None has a dtype of its own here, as NumPy would take a bare None for f64."""
    return getattr(leaf, "dtype", np.dtype(np.void))


def new_master(param: jax.Array) -> jax.Array | None:
    if param.dtype == jnp.bfloat16:
        return jnp.zeros_like(param, np.int16)
    return param.astype(np.float32) if param.dtype == jnp.float16 else None


def _widened(array: Any) -> Any:
    return array.astype(np.float32) if dtype_of(array) in HALF_DTYPES else array


class Encoded(NamedTuple):
    update: jax.Array | None
    master: jax.Array | None
    moments: Sequence[jax.Array | None]
    scales: Sequence[jax.Array | None]


class StoredLeaf:
    """Any of its arrays may be None."""

    def __init__(
        self, grad: Any, param: Any, master: Any, moments: Sequence[Any], scales: Sequence[Any]
    ) -> None:
        self.grad, self.param, self.master = grad, param, master
        self.moments, self.scales = moments, scales

    def decode(self) -> list[Any]:
        """The parameter and the moments, for the optimizer."""
        self._stored = [
            codes if scales is None else Quantized(codes, intrinsics.spread.bind(scales, codes)[0])
            for codes, scales in zip(self.moments, self.scales, strict=True)
        ]
        return _decode(self.param, self.master, self._stored)

    def encode(
        self,
        wide_param: Any,
        step: Any,
        moments: Sequence[Any],
        key: tuple[jax.Array, Any],
        skips: deferred.IdentityTuple,
        *,
        stochastic: bool,
    ) -> Encoded:
        """Takes the optimizer's results. The key is in two parts, which are added."""
        if step is None:
            return Encoded(None, self.master, self.moments, self.scales)
        is_rounded = stochastic and dtype_of(self.param) == jnp.bfloat16
        # Then the stored parameter is computed here, and the update is only the difference to it.
        sets_param = self.master is not None or is_rounded
        olds = (self.param if sets_param else None), self.master, self._stored
        target = wide_param + step if sets_param else None
        structure: Any
        flat, structure = jax.tree.flatten(
            _encode(self.grad, target, moments, olds, key, stochastic=stochastic)
        )
        flat = freezing.freeze_and_note(skips, flat, jax.tree.leaves(olds))
        param, master, stored = structure.unflatten(flat)

        if sets_param:  # The `where` keeps an infinite parameter from becoming NaN.
            update = jnp.where(param == self.param, 0, _widened(param) - _widened(self.param))
        else:
            dtype = dtype_of(self.grad if self.param is None else self.param)
            update = step.astype(dtype) if dtype in HALF_DTYPES else step
        (update,) = freezing.freeze_and_note(skips, [update], [None])
        if sets_param:
            deferred.note_applied(update, self.param, param, is_difference=True)

        scales = list(self.scales)
        for index, moment in enumerate(stored):
            if isinstance(moment, Quantized):
                (scales[index],) = intrinsics.first_of_runs.bind(moment.scales)
                deferred.note_frozen(scales[index], self.scales[index], skips)
        moments = [each.codes if isinstance(each, Quantized) else each for each in stored]
        return Encoded(update, master, moments, scales)


@jax.jit
def _decode(param: Any, master: Any, moments: Sequence[Any]) -> list[Any]:
    if dtype_of(master) == np.int16:
        param = rounding.join_master(param, master)
    elif master is not None:  # Other code may have changed the parameter.
        is_current = rounding.nearest_f16(master) == _widened(param)
        param = jnp.where(is_current, *sharding.align([master, _widened(param)], frozenset()))
    wide = (quantized.decode(x) if isinstance(x, Quantized) else _widened(x) for x in moments)
    return [_widened(param), *wide]


@functools.partial(jax.jit, static_argnames="stochastic")
def _encode(
    grad: jax.Array, target: Any, moments: Sequence[Any], olds: Any, key: Any, *, stochastic: bool
) -> Any:
    """The new parameter, master and moments, each stored as its old one is."""
    old_param, old_master, old_moments = olds
    noise = rounding.Noise(key[0] + key[1], grad)

    def store(values: jax.Array, old: Any) -> Any:
        if isinstance(old, Quantized):
            return quantized.encode(_by_bits(values), old.codes.dtype, noise)
        if stochastic and old.dtype == jnp.bfloat16:
            return rounding.round_stochastically(_by_bits(values), noise)
        return values.astype(old.dtype)

    stored = list(map(store, moments, old_moments))
    if old_master is None:
        return None if target is None else store(target, old_param), None, stored
    if old_master.dtype == np.int16:
        return *rounding.split_master(_by_bits(target)), stored
    master = _by_bits(target)
    return rounding.nearest_f16(master).astype(np.float16), master, stored


@jax.custom_jvp
def _by_bits(values: jax.Array) -> jax.Array:
    return values.astype(np.float32)


@_by_bits.defjvp
def _refuse_derivative(*_: object) -> NoReturn:
    # JAX would give zero, as it does for all work on bits.
    raise TypeError(
        "jax_mta: a step with master_weights, stochastic_rounding or moments has no derivative"
    )
