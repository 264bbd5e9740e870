"""8-bit moments: small floats with three bits of mantissa, above an exponent that a block shares.

A code's magnitude, plus eight times its block's scale, is the leading 11 bits of an f32's
magnitude. So a scale is a power of two, and nothing is ever divided by it.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jax_mta._base import sharding, windows
from jax_mta._ir import intrinsics
from jax_mta._optax.formats import stamps
from jax_mta._optax.formats.rounding import Noise, NoNoise, bits_of, from_bits

# Smaller leaves, such as biases and gains, hold little of the memory.
MIN_ELEMENTS = 4096
CODE_DTYPES = np.int8, np.uint8

_DROPPED_BITS = 20
_SIGN = np.int32(-(2**31))


class Quantized(NamedTuple):
    codes: jax.Array  # int8, or uint8 for a moment that cannot be negative.
    scales: jax.Array  # uint8, with each block's repeated for all of its elements.


def decode(moment: Quantized) -> jax.Array:
    codes, is_signed = moment.codes.astype(np.int32), moment.codes.dtype == np.int8
    magnitude = lax.abs(codes) if is_signed else codes
    bits = (magnitude << _DROPPED_BITS) + (moment.scales.astype(np.int32) << 23)
    bits = bits | (codes & _SIGN) if is_signed else bits
    return from_bits(jnp.where(codes == 0, 0, bits))


def restarted(moments: Sequence[jax.Array]) -> list[jax.Array]:
    """Gives an element moments of zero if one of them has overflowed, or is about to.

    Its block's scale would leave no precision for the others, and a code cannot say "infinite".
    """
    fits = functools.reduce(jnp.logical_and, (jnp.abs(x) < 2.0**127 for x in moments))
    return [sharding.where(fits, x, jnp.zeros_like(x)) for x in moments]


def encode(values: jax.Array, dtype: np.dtype, noise: Noise | NoNoise) -> Quantized:
    """Takes finite values. A step of a thousandth would never reach the next code without noise."""
    is_signed, bits = dtype == np.int8, bits_of(values)
    magnitude = bits & np.uint32(2**31 - 1) if is_signed else bits
    rounded = ((magnitude + noise.draw(_DROPPED_BITS)) >> _DROPPED_BITS).astype(np.int32)
    largest = intrinsics.block_max.bind(rounded)[0]
    scales = jnp.maximum((largest >> 3) - (np.iinfo(dtype).max >> 3), 0)
    codes = rounded - (scales << 3)
    if is_signed:
        codes = jnp.maximum(codes, 0)
        codes = jnp.where(bits.astype(np.int32) < 0, -codes, codes)
    else:  # A second moment that fell to zero beside an outlier would make the next step huge.
        codes = jnp.minimum(jnp.maximum(codes, 1), rounded)
    return Quantized(codes.astype(dtype), scales.astype(np.uint8))


def full_scales(like: jax.Array, scale: jax.Array) -> jax.Array:
    """For a moment of this array's shape, and split as it is."""
    return _placed(jnp.full(windows.blocks_shape(like.shape), scale, np.uint8), like)


def _placed(scales: jax.Array, like: jax.Array) -> jax.Array:
    placed, spec = sharding.of_array(like) if isinstance(like, jax.Array) else None, None
    if isinstance(placed, jax.NamedSharding):
        spec = windows.blocks_spec(like.shape, placed.spec, placed.mesh.shape)
    return stamps.on_mesh_of(like, scales, spec)


@functools.partial(jax.jit, static_argnums=1)
def of_constant(value: jax.Array, dtype: DTypeLike) -> tuple[jax.Array, jax.Array]:
    """The code and the scale of a moment that has one value throughout."""
    codes, scales = _to_nearest(jnp.full(windows.BLOCK, value), dtype)
    return codes[0], scales[0]


@functools.partial(jax.jit, static_argnums=1)
def _to_nearest(values: jax.Array, dtype: np.dtype) -> tuple[jax.Array, jax.Array]:
    codes, scales = encode(values.astype(np.float32), dtype, NoNoise())
    return codes, intrinsics.first_of_blocks.bind(scales)[0]


def to_nearest(values: jax.Array, dtype: np.dtype) -> tuple[jax.Array, jax.Array]:
    """The codes and the scales as they are stored."""
    codes, scales = _to_nearest(values, dtype)
    return _placed_as(codes, values), _placed(scales, values)


@jax.jit
def _from_stored(codes: jax.Array, scales: jax.Array) -> jax.Array:
    return decode(Quantized(codes, intrinsics.spread.bind(scales, codes)[0]))


def from_stored(codes: jax.Array, scales: jax.Array) -> jax.Array:
    return _placed_as(_from_stored(codes, scales), codes)


def _placed_as(array: jax.Array, like: jax.Array) -> jax.Array:
    """Where shards cut through blocks, XLA may have split the result in another way."""
    declared = sharding.of_concrete([like])
    return jax.device_put(array, like.sharding) if declared else array
