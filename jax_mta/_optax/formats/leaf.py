"""One leaf of an optimizer with precision options: from its stored arrays to f32, and back."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from jax_mta._base import sharding
from jax_mta._base.dtypes import HALF_DTYPES, dtype_of
from jax_mta._ir import intrinsics
from jax_mta._optax.formats import quantized, rounding
from jax_mta._optax.formats.quantized import Quantized
from jax_mta._optax.formats.rounding import Noise, NoNoise


def master_dtype(param: object, bits: int) -> np.dtype:
    """f16 has a narrower exponent than f32, so it is no half of one."""
    if bits and dtype_of(param) == jnp.bfloat16:
        return np.dtype(np.int8 if bits == 24 else np.int16)
    return np.dtype(np.float32) if bits and dtype_of(param) == np.float16 else dtype_of(None)


def new_master(param: Any, bits: int) -> jax.Array | None:
    if (dtype := master_dtype(param, bits)) == dtype_of(None):
        return None
    return param.astype(dtype) if dtype == np.float32 else jnp.zeros_like(param, dtype)


def _split(
    value: jax.Array, dtype: np.dtype, noise: Noise | NoNoise
) -> tuple[jax.Array, jax.Array]:
    if dtype == np.float32:
        return rounding.nearest_f16(value).astype(np.float16), value
    return rounding.split_master(value, dtype, noise)


@functools.partial(jax.jit, static_argnums=1)
def with_master(value: jax.Array, dtype: np.dtype) -> tuple[jax.Array, jax.Array]:
    """The parameter, and its master of this dtype."""
    return _split(jnp.array(value, np.float32), dtype, NoNoise())


@jax.jit
def master_value(param: jax.Array, master: jax.Array) -> jax.Array:
    if master.dtype != np.float32:
        return rounding.join_master(param, master)
    is_current = rounding.nearest_f16(master) == widened(param)  # Other code may have changed it.
    return sharding.where(is_current, master, widened(param))


def is_infinite(param: jax.Array) -> jax.Array:
    return jnp.abs(widened(param)) == np.inf


def widened(array: Any) -> Any:
    return jnp.asarray(array, np.float32) if dtype_of(array) in HALF_DTYPES else array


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

    def decode(self, *, stochastic: bool) -> list[Any]:
        """The parameter and the moments, for the optimizer."""
        self._stored = [
            codes if scales is None else Quantized(codes, intrinsics.spread.bind(scales, codes)[0])
            for codes, scales in zip(self.moments, self.scales, strict=True)
        ]
        self._stochastic = stochastic
        # Then the stored parameter is computed here, and the update is only the difference to it.
        self._sets_param = self.master is not None or (
            stochastic and dtype_of(self.param) == jnp.bfloat16
        )
        return _decode(self.param, self.master, self._stored, hides_infinity=self._sets_param)

    def encode(
        self,
        wide_param: Any,
        step: Any,
        moments: Sequence[Any],
        key: tuple[jax.Array, Any],
        threshold: jax.Array | None,
    ) -> Encoded:
        """Takes the optimizer's results. The key is in two parts, which are added.

        With a `threshold`, moments of a half type are rounded at that, unless they get noise.
        """
        if step is None:
            return Encoded(None, self.master, self.moments, self.scales)
        sets_param, stochastic = self._sets_param, self._stochastic
        olds = (self.param if sets_param else None), self.master, self._stored
        target = _stepped(self.param, wide_param, step) if sets_param else None
        param, master, stored = _encode(
            self.grad, target, moments, olds, key, threshold, stochastic=stochastic
        )
        if sets_param:
            (update,) = intrinsics.difference.bind(param, self.param)
        else:
            dtype = dtype_of(self.grad if self.param is None else self.param)
            update = step.astype(dtype) if dtype in HALF_DTYPES else step

        scales = list(self.scales)
        for index, moment in enumerate(stored):
            if isinstance(moment, Quantized):
                (scales[index],) = intrinsics.first_of_blocks.bind(moment.scales)
        moments = [each.codes if isinstance(each, Quantized) else each for each in stored]
        return Encoded(update, master, moments, scales)


@jax.jit
def _stepped(param: jax.Array, wide_param: jax.Array, step: jax.Array) -> jax.Array:
    """An infinite parameter, as in a mask of logits, stays so."""
    target = wide_param + step
    return sharding.where(is_infinite(param), widened(param).astype(target.dtype), target)


@functools.partial(jax.jit, static_argnames="hides_infinity")
def _decode(param: Any, master: Any, moments: Sequence[Any], *, hides_infinity: bool) -> list[Any]:
    value = widened(param) if master is None else master_value(param, master)
    if hides_infinity:  # Through a decay or a norm, it would spoil the moments or other elements.
        value = sharding.where(is_infinite(param), jnp.zeros_like(value), value)
    wide = (quantized.decode(x) if isinstance(x, Quantized) else widened(x) for x in moments)
    return [value, *wide]


@functools.partial(jax.jit, static_argnames="stochastic")
def _encode(
    grad: jax.Array,
    target: Any,
    moments: Sequence[Any],
    olds: Any,
    key: Any,
    threshold: Any,
    *,
    stochastic: bool,
) -> Any:
    """The new parameter, master and moments, each stored as its old one is."""
    old_param, old_master, old_moments = olds
    noise = Noise(key[0] + key[1], next(iter(jax.tree.leaves(olds)), grad))

    def store(values: jax.Array, old: Any) -> Any:
        if old is None:
            return None
        if isinstance(old, Quantized):
            return quantized.encode(_by_bits(values), old.codes.dtype, noise)
        if stochastic and old.dtype == jnp.bfloat16:
            return rounding.round_stochastically(_by_bits(values), noise)
        if threshold is not None and old.dtype in HALF_DTYPES:
            values = rounding.round_at(old.dtype, threshold, values)
        return values.astype(old.dtype)

    if coded := [i for i, old in enumerate(old_moments) if isinstance(old, Quantized)]:
        finite = dict(zip(coded, quantized.restarted([moments[i] for i in coded]), strict=True))
        moments = [finite.get(index, moment) for index, moment in enumerate(moments)]
    stored = list(map(store, moments, old_moments))
    if old_master is None:
        return None if target is None else store(target, old_param), None, stored
    return *_split(_by_bits(target), old_master.dtype, noise), stored


@jax.custom_jvp
def _by_bits(values: jax.Array) -> jax.Array:
    return values.astype(np.float32)


@_by_bits.defjvp
def _refuse_derivative(*_: object) -> NoReturn:
    # JAX would give zero, as it does for all work on bits.
    raise TypeError(
        "jax_mta: a step with master_weights, stochastic_rounding or moments has no derivative"
    )
