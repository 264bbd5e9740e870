"""Operations that are plain JAX to everyone else, and that a generated kernel does in passing."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import AbstractValue
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jax_mta._base import windows

T = TypeVar("T")
Arrays = Sequence[jax.Array]
# For each array in a flat buffer, its offset and its shape.
Parts = tuple[tuple[int, tuple[int, ...]], ...]

INTRINSICS: dict[Primitive, Callable[..., list[jax.Array]]] = {}  # Each with its plain function.


def over_batch(function: Callable[..., T], batch_rank: int) -> Callable[..., T]:
    """Maps `function` over that many leading axes of all its arguments."""
    return functools.reduce(lambda inner, _: jax.vmap(inner), range(batch_rank), function)


def _intrinsic(function: Callable[..., list[jax.Array]]) -> Primitive:
    """Makes a primitive that acts as `function` does, and that `fuse` can recognize in a jaxpr."""

    def mapped(*operands: jax.Array, batch_rank: int = 0, **params: Any) -> list[jax.Array]:
        return over_batch(functools.partial(function, **params), batch_rank)(*operands)

    def abstract(*avals: AbstractValue, **params: Any) -> list[AbstractValue]:
        return jax.make_jaxpr(functools.partial(mapped, **params))(*avals).out_avals

    def batch(
        operands: Arrays, axes: Sequence[int | None], batch_rank: int = 0, **params: Any
    ) -> tuple[Arrays, list]:
        leading = jax.vmap(lambda *xs: xs, tuple(axes))(*operands)
        results = new.bind(*leading, batch_rank=batch_rank + 1, **params)
        return results, [0] * len(results)

    def jvp(primals: Arrays, tangents: Arrays, **params: Any) -> tuple[Arrays, Arrays]:
        tangents = list(map(ad.instantiate_zeros, tangents))
        return jax.jvp(functools.partial(mapped, **params), list(primals), tangents)

    new = Primitive(f"jax_mta_{function.__name__}")
    new.multiple_results = True
    new.def_impl(mapped)
    new.def_abstract_eval(abstract)
    batching.primitive_batchers[new] = batch
    ad.primitive_jvps[new] = jvp
    mlir.register_lowering(new, mlir.lower_fun(mapped))
    INTRINSICS[new] = mapped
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
def difference(new: jax.Array, old: jax.Array) -> list[jax.Array]:
    """The update that turns a parameter into `new`, which is already rounded and so is final.

    It is in f32. The `where` keeps an infinite parameter from becoming NaN.
    """
    return [jnp.where(new == old, 0, new.astype(np.float32) - old.astype(np.float32))]


@_intrinsic
def block_max(array: jax.Array) -> list[jax.Array]:
    return [windows.block_max(array)]


@_intrinsic
def spread(blocks: jax.Array, like: jax.Array) -> list[jax.Array]:
    return [windows.spread(blocks, like.shape, jax.typeof(like).sharding.spec)]


@_intrinsic
def first_of_blocks(array: jax.Array) -> list[jax.Array]:
    """Takes an array that has one value throughout each block."""
    return [windows.first_of_blocks(array)]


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
