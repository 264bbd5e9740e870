"""The QR factorization of a stack on a GPU, where JAX's batched one is slower than a loop."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Jaxpr

from jax_mta._ir import jaxprs
from jax_mta._native.backends import BACKENDS, QR, TARGET_PREFIX
from jax_mta._stacks import plain

_NATIVE = BACKENDS["cpu"].native
_MAX_BATCHED_SIDE = 64  # Up to here, JAX's batched form still beats a loop.
# Each column's largest element. No sum of squares overflows, and few squares underflow.
_COLUMN_SCALE = 2.0**40


def reason_against(matrices: ShapedArray, *, pivoting: bool) -> str | None:
    """Why the kernel of ffi/gpu/qr.cuh cannot take these."""
    rows, columns = matrices.shape[-2:]
    if rows != columns or not 0 < rows <= _NATIVE.MAX_QR_SIDE:
        return f"the kernel takes square matrices with a side of at most {_NATIVE.MAX_QR_SIDE}"
    if pivoting or matrices.dtype not in (np.float32, np.float64):
        return "the kernel takes f32 and f64, and does not pivot"
    return None


def normalized(array: jax.Array, axis: int | None) -> jax.Array:
    """Divided by its largest magnitude along the axis. Zeros stay zeros."""
    largest = jnp.max(jnp.abs(array), axis, keepdims=True)
    # XLA multiplies by the reciprocal, which is zero or infinite at the ends of the range.
    factor = jnp.where(largest > 1, 2.0**-64, 2.0**64).astype(array.dtype)
    is_extreme = (largest > 2.0**100) | (largest < 2.0**-100)
    array, largest = (jnp.where(is_extreme, x * factor, x) for x in (array, largest))
    return array / jnp.where(largest < jnp.finfo(array.dtype).tiny, 1, largest)


def orthonormal(matrices: jax.Array) -> jax.Array:
    """The Q of each, with LAPACK's signs. The scale of a column does not change it."""
    side, scaled = matrices.shape[-1], normalized(matrices, -2) * _COLUMN_SCALE
    padded = jnp.pad(scaled, [(0, 0)] * (matrices.ndim - 2) + [(0, -side % _NATIVE.QR_PANEL)] * 2)
    identities = jnp.broadcast_to(jnp.eye(padded.shape[-1], dtype=padded.dtype), padded.shape)
    _, q, _ = jax.ffi.ffi_call(
        TARGET_PREFIX + QR,
        [jax.ShapeDtypeStruct(padded.shape, padded.dtype)] * 3,
        input_output_aliases={0: 0, 1: 1},
        vmap_method="broadcast_all",
    )(padded, identities)
    return q[..., :side, :side]


def on_a_gpu(matrices: jax.Array, *, by_kernel: bool, **params: Any) -> Sequence[jax.Array]:
    """Stands in for JAX's primitive, whose parameters it takes."""
    if by_kernel and not reason_against(jax.typeof(matrices), pivoting=params["pivoting"]):
        q = orthonormal(matrices)
        return [q, jnp.triu(jnp.matmul(q.mT, matrices, precision="highest"))]
    if min(matrices.shape[-2:]) <= _MAX_BATCHED_SIDE:
        return jax.lax.linalg.qr_p.bind(matrices, **params)
    return plain.in_turn(jax.lax.linalg.qr_p, matrices, **params)


def routes(jaxpr: Jaxpr, *, by_kernel: bool) -> Iterator[str]:
    """For `explain`."""
    for eqn in jaxprs.all_eqns(jaxpr):
        if eqn.primitive is jax.lax.linalg.qr_p:
            (matrices,) = jaxprs.avals(eqn.invars)
            reason = reason_against(matrices, pivoting=eqn.params["pivoting"])
            reason = reason if by_kernel else "the built-in kernels do not run here"
            route = f"JAX's, because {reason}" if reason else "a kernel"
            yield f"The QR of {matrices.str_short()} is {route}."
