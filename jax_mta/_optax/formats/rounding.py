"""Noise that depends on seed, step, leaf and element alone, and the roundings of f32 to halves."""

import functools
import itertools
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_mta._base import sharding
from jax_mta._base.dtypes import HALF_DTYPES
from jax_mta._ir import intrinsics

QUIET_NAN = np.uint32(0x7FC00000)
_ODD = 0x9E3779B9


def bits_of(values: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(values, np.uint32)


def from_bits(bits: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(bits, np.float32)


def _mix(word: Any) -> Any:
    """A bijection in which every bit affects all others. The constants are MurmurHash3's."""
    for shift, factor in (16, 0x85EBCA6B), (13, 0xC2B2AE35):
        word = (word ^ (word >> np.uint32(shift))) * np.uint32(factor)
    return word ^ (word >> np.uint32(16))


def step_key(seed: Any, step: jax.Array) -> jax.Array:
    seed = np.uint32(seed) if isinstance(seed, int) else seed
    return _mix(_mix(jnp.asarray(seed).astype(np.uint32) + np.uint32(_ODD)) + step)


def leaf_offsets(count: int) -> np.ndarray:
    """What each leaf adds to the step's key."""
    return _mix(np.arange(count, dtype=np.uint32))


class Noise:
    """Uniform integers for the elements of one leaf. Two draws share a hash."""

    def __init__(self, key: jax.Array, like: jax.Array) -> None:
        self._key, self._like, self._draws = key, like, itertools.count()

    def draw(self, bits: int) -> jax.Array:
        number, is_second = divmod(next(self._draws), 2)
        if is_second:
            return self._word & np.uint32(2**bits - 1)
        key = self._key + np.uint32(number * _ODD % 2**32) if number else self._key
        self._word: jax.Array = _mix(intrinsics.position.bind(self._like)[0] + key)
        return self._word >> np.uint32(32 - bits)

    def spare_byte(self) -> jax.Array:
        """Eight more random bits with no further hash. A draw has them only as its lowest."""
        return _mix(intrinsics.position.bind(self._like)[0] + self._key) & np.uint32(0xFF)


class NoNoise:
    """In the place of `Noise`, it makes a rounding go to the nearest."""

    def draw(self, bits: int) -> np.uint32:
        return np.uint32(1 << (bits - 1))

    def spare_byte(self) -> np.uint32:
        return self.draw(8)


def _guarded_bits(values: jax.Array) -> jax.Array:
    """Adding to some NaNs would carry into the sign, and others have nothing in their high half."""
    return jnp.where(values != values, QUIET_NAN, bits_of(values))


def _high_half(bits: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type((bits >> np.uint32(16)).astype(np.uint16), jnp.bfloat16)


def round_stochastically(values: jax.Array, noise: Noise) -> jax.Array:
    return _high_half(_guarded_bits(values) + noise.draw(16))


def threshold(count: jax.Array) -> jax.Array:
    """16 bits for a step. Any run of steps covers their range evenly, as with the golden ratio."""
    return (count.astype(np.uint32) * np.uint32(_ODD)) >> np.uint32(16)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def round_at(dtype: np.dtype, threshold: jax.Array, values: jax.Array) -> jax.Array:
    """Rounds away from zero if the bits that a half type drops carry when `threshold` is added.

    Over the steps that has no bias, and one number serves all elements. See ffi/core/dtype.h.
    """
    unused, narrow = np.uint32(0 if dtype == jnp.bfloat16 else 3), values.astype(np.float32)
    bits = bits_of(narrow) + (threshold.astype(np.uint32) >> unused)
    rounded = from_bits(bits & ~(np.uint32(0xFFFF) >> unused))
    return sharding.where(narrow != narrow, narrow, rounded).astype(values.dtype)


round_at.defjvp(lambda dtype, primals, slopes: (round_at(dtype, *primals), slopes[1]))


def stalls(decay: object, dtype: np.dtype) -> bool:
    """Whether an average that is rounded to the nearest can stop over a tenth short of its goal.

    An array counts as unknown, so that `init` and a traced `update` come to the same answer.
    """
    if dtype not in HALF_DTYPES:
        return False
    return not isinstance(decay, numbers.Real) or float(decay) > 1 - 5 * float(jnp.finfo(dtype).eps)


def nearest_f16(values: jax.Array) -> jax.Array:
    """As an f32. On a GPU, XLA would drop a cast down and up again."""
    bits = bits_of(values)
    exponent = jnp.clip(bits & np.uint32(0xFF << 23), np.uint32(113 << 23), np.uint32(143 << 23))
    # Floats of this size lie as far apart as those f16 values do, so the addition rounds.
    large = from_bits(exponent + np.uint32(13 << 23))
    return from_bits(bits_of(jnp.abs(values) + large - large) | (bits & np.uint32(1 << 31)))


def split_master(
    values: jax.Array, dtype: np.dtype, noise: Noise | NoNoise
) -> tuple[jax.Array, jax.Array]:
    """The nearest bf16, with ties away from zero, and the signed distance from it.

    An int16 has that in steps of f32, and an int8 in 256 of them, rounded with the noise.
    """
    bits = _guarded_bits(values)
    if dtype == np.int16:
        return _high_half(bits + np.uint32(0x8000)), bits.astype(np.int16)
    bits += noise.spare_byte()
    return _high_half(bits + np.uint32(0x8000)), (bits >> np.uint32(8)).astype(np.int8)


def join_master(param: jax.Array, rest: jax.Array) -> jax.Array:
    high = lax.bitcast_convert_type(param.astype(np.float32), np.int32)
    steps = rest.astype(np.int32)
    joined = from_bits(high + (steps << 8 if rest.dtype == np.int8 else steps))
    # Other code may have set a parameter to zero or infinity, and a step beyond those is a NaN.
    return sharding.where(joined != joined, from_bits(high), joined)
