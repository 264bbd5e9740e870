"""What can be told while tracing about whether arrays may go to a kernel."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray

from jax_mta.runtime.custom_call import DTYPE_CODES


def math_dtype(dtypes: Iterable[np.dtype]) -> np.dtype:
    """The real dtype to compute in: f64 where anything is that precise, and otherwise f32."""
    wide = any(dtype in (jnp.float64, jnp.complex128) for dtype in dtypes)
    return np.dtype(np.float64 if wide else np.float32)


def widen(array: jax.Array, math: Any) -> jax.Array:
    """Casts to the math dtype, or to its complex counterpart."""
    return array.astype(np.promote_types(math, np.complex64) if jnp.iscomplexobj(array) else math)


def lie_alike(a: ShapedArray, b: ShapedArray) -> bool:
    """Whether two arrays have their elements in the same places."""
    return (a.shape, a.sharding.spec, a.memory_space) == (b.shape, b.sharding.spec, b.memory_space)


def reference_reason(avals: Sequence[ShapedArray]) -> str | None:
    """Why these arrays of one leaf need the reference; None if a kernel can take them."""
    for aval in avals:
        if aval.dtype not in DTYPE_CODES:
            return f"no kernel takes {aval.dtype}"
        if not lie_alike(aval, avals[0]):
            return "the leaf's arrays are broadcast against each other, or placed differently"
        if not all(isinstance(size, int) for size in aval.shape):
            return "the shape is symbolic"
        if aval.sharding.mesh.explicit_axes and aval.sharding.mesh.size > 1:
            return "the step runs on several devices"
        if aval.sharding.mesh.manual_axes:
            return "the step is inside shard_map or pmap"
        if aval.memory_space != jax.memory.Space.Device:
            return "the leaf is not in device memory"
    return None
