"""SOAP's matrix products: at the highest precision, by the fastest means that is about as exact."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import Precision, PrecisionLike

from jax_mta._base.dtypes import math_dtype
from jax_mta._base.sharding import Shape
from jax_mta._native.backends import BACKENDS

Axes = tuple[Shape, Shape]  # Those of each factor that are summed over.

# On these GPUs, three products in f16 take less than half the time of one in f32.
_WITH_FAST_F16 = "8.0", "9.0", "10.0", "10.3"
_LEAST_SPLIT = 512**2  # Smaller products take longer to launch than to compute.
_LEAST_APART = 64**2


def contract(x: jax.Array, y: jax.Array, axes: Axes, precision: PrecisionLike) -> jax.Array:
    dtype, size = math_dtype([x.dtype, y.dtype]), min(x.size, y.size)
    x, y = x.astype(dtype), y.astype(dtype)
    plain = functools.partial(_plain, axes, precision)
    if size < _LEAST_APART:
        return plain(x, y)
    may_split = precision == Precision.HIGHEST and dtype == np.float32 and size >= _LEAST_SPLIT
    if may_split and axes[0] and _has_fast_f16():
        return jax.lax.platform_dependent(
            x, y, cuda=functools.partial(in_halves, axes), default=plain
        )
    return _apart(axes, precision, x, y)


def _plain(axes: Axes, precision: PrecisionLike, x: jax.Array, y: jax.Array) -> jax.Array:
    dtype = math_dtype([x.dtype])
    return jax.lax.dot_general(x, y, (axes, ((), ())), precision, preferred_element_type=dtype)


def _apart(axes: Axes, precision: PrecisionLike, x: jax.Array, y: jax.Array) -> jax.Array:
    """XLA tunes each distinct product for seconds, and fused neighbours would make all distinct."""
    barrier = jax.lax.optimization_barrier
    return barrier(_plain(axes, precision, *barrier((x, y))))


def _has_fast_f16() -> bool:
    gpus = BACKENDS["cuda"].local_devices()
    return bool(gpus) and all(gpu.compute_capability in _WITH_FAST_F16 for gpu in gpus)


def _power_of_two(exponent: jax.Array) -> jax.Array:
    return jax.lax.bitcast_convert_type((exponent + 127) << 23, np.float32)


def _halves(x: jax.Array, summed: Shape) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Two f16 arrays whose sum has 22 of its bits, and the exponent that scales that back.

    Each row is scaled to the top of f16's range, so that nothing above 2^-39 of its largest
    element is lost.
    """
    exponent = jnp.clip(jnp.frexp(jnp.max(jnp.abs(x), summed))[1] - 15, -120, 120)
    scaled = x * jnp.expand_dims(_power_of_two(-exponent), summed)
    high = jax.lax.reduce_precision(scaled, 5, 10)  # XLA would drop a cast down and up again.
    return high.astype(np.float16), (scaled - high).astype(np.float16), exponent


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def in_halves(axes: Axes, x: jax.Array, y: jax.Array) -> jax.Array:
    """Three products in f16, as one. The small terms come first, as tensor cores truncate sums."""
    (x_high, x_low, x_scale), (y_high, y_low, y_scale) = map(_halves, (x, y), axes)
    left = jnp.concatenate([x_low, x_high, x_high], axes[0][0])
    right = jnp.concatenate([y_high, y_low, y_high], axes[1][0])
    rows = x_scale.reshape(x_scale.shape + (1,) * y_scale.ndim)
    columns = y_scale.reshape((1,) * x_scale.ndim + y_scale.shape)
    # In two equal steps, so that neither leaves f32's range unless the result does.
    half, product = (rows + columns) >> 1, _apart(axes, Precision.DEFAULT, left, right)
    return product * _power_of_two(half) * _power_of_two(rows + columns - half)


@in_halves.defjvp
def _in_halves_jvp(axes: Axes, primals: tuple, slopes: tuple) -> tuple[jax.Array, jax.Array]:
    return jax.jvp(functools.partial(_plain, axes, Precision.HIGHEST), primals, slopes)
