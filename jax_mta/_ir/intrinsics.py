"""Operations that are plain JAX to everyone else, and that a generated kernel does in passing."""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import AbstractValue
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jax_mta._base import windows

Arrays = Sequence[jax.Array]
# For each array in a flat buffer, its offset and its shape.
Parts = tuple[tuple[int, tuple[int, ...]], ...]


def _intrinsic(function: Callable[..., list[jax.Array]]) -> Primitive:
    """Makes a primitive that acts as `function` does, and that `fuse` can recognize in a jaxpr."""

    def abstract(*avals: AbstractValue, **params: object) -> list[AbstractValue]:
        return jax.make_jaxpr(functools.partial(function, **params))(*avals).out_avals

    def batch(
        operands: Arrays, axes: Sequence[int | None], **params: object
    ) -> tuple[Arrays, list]:
        results = jax.vmap(functools.partial(function, **params), tuple(axes))(*operands)
        return results, [0] * len(results)

    def jvp(primals: Arrays, tangents: Arrays, **params: object) -> tuple[Arrays, Arrays]:
        tangents = list(map(ad.instantiate_zeros, tangents))
        return jax.jvp(functools.partial(function, **params), list(primals), tangents)

    new = Primitive(f"jax_mta_{function.__name__}")
    new.multiple_results = True
    new.def_impl(function)
    new.def_abstract_eval(abstract)
    batching.primitive_batchers[new] = batch
    ad.primitive_jvps[new] = jvp
    mlir.register_lowering(new, mlir.lower_fun(function))
    return new


def row_major_index(like: jax.Array) -> jax.Array:
    """Each element's index in the flattened array, as a uint32."""
    placed = jax.typeof(like).sharding
    split = placed if placed.mesh.explicit_axes else None
    index = jnp.zeros_like(like, jnp.uint32)
    for axis in range(like.ndim):
        stride = np.uint32(math.prod(like.shape[axis + 1 :]) % 2**32)
        index += stride * jax.lax.broadcasted_iota(np.uint32, like.shape, axis, out_sharding=split)
    return index


@_intrinsic
def position(like: jax.Array) -> list[jax.Array]:
    return [row_major_index(like)]


@_intrinsic
def run_max(array: jax.Array) -> list[jax.Array]:
    return [windows.run_max(array)]


@_intrinsic
def spread(runs: jax.Array, like: jax.Array) -> list[jax.Array]:
    return [windows.spread(runs, like.shape, jax.typeof(like).sharding.spec)]


@_intrinsic
def first_of_runs(array: jax.Array) -> list[jax.Array]:
    """Takes an array that has one value throughout each run."""
    return [windows.first_of_runs(array)]


@_intrinsic
def unpack(buffer: jax.Array, *, parts: Parts) -> list[jax.Array]:
    return [windows.cut_out(buffer, *part) for part in parts]


@_intrinsic
def pack(*arrays: jax.Array, parts: Parts, size: int) -> list[jax.Array]:
    pieces: list[jax.Array | np.ndarray] = []
    ends = [*(offset for offset, _ in parts[1:]), size]
    for array, (offset, _), end in zip(arrays, parts, ends, strict=True):
        gap = end - offset - array.size
        pieces += [array.ravel(), *[np.zeros(gap, array.dtype)] * (gap > 0)]
    return [jnp.concatenate(pieces)]
