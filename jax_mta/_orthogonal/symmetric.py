"""Products of stacked matrices whose result is symmetric: in full by XLA, or half by a kernel.

The kernel is in Pallas, for Hopper GPUs. A thread block computes one tile on or below the diagonal,
and stores it twice, the second time transposed.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_mta._base.dtypes import HALF_DTYPES, math_dtype, widen
from jax_mta._base.sharding import Shape

_TILE, _DEPTH = 128, 64
_STAGES = (
    3  # Tiles that are loading. With three, two thread blocks fit a multiprocessor's shared memory.
)
_MAX_WASTE = 1.2  # The kernel also saves a pass over the result, so its tiles may be a bit more.
_LEAST_TILES = 64  # With fewer, half of the GPU would idle, while XLA can split the sums too.


class SymmetricProduct(NamedTuple):
    """`scale * P + added * right + diagonal * I`, with each factor named by its column of scalars.

    `P` is `left @ right`. With no `right`, it is `left @ left.T`, or `left.T @ left` if `is_tall`.
    """

    is_tall: bool = False
    scale: int | None = None
    added: int | None = None
    diagonal: int | None = None


def in_full(
    product: SymmetricProduct, scalars: jax.Array, left: jax.Array, right: jax.Array | None = None
) -> jax.Array:
    if right is None:
        axes = "...ji,...jk->...ik" if product.is_tall else "...ij,...kj->...ik"
        return jnp.einsum(axes, left, left.conj())
    math = math_dtype([left.dtype])
    total = widen(left @ right, math)

    def factor(column: int) -> jax.Array:
        return scalars[..., column, None, None].astype(math)

    if product.scale is not None:
        total *= factor(product.scale)
    if product.added is not None:
        total += factor(product.added) * widen(right, math)
    if product.diagonal is not None:
        total = plus_diagonal(total, scalars, product.diagonal)
    return total.astype(left.dtype)


def plus_diagonal(stack: jax.Array, scalars: jax.Array, column: int) -> jax.Array:
    """Adds that column of the scalars to each matrix's diagonal, in the math dtype."""
    math = math_dtype([stack.dtype])
    eye = jnp.expand_dims(jnp.eye(stack.shape[-1], dtype=math), range(stack.ndim - 2))
    return widen(stack, math) + scalars[..., column, None, None].astype(math) * eye


def reason_against(shape: Shape, dtype: str) -> str | None:
    """Why `by_halves` should not take the products of a stack of this shape."""
    side = min(shape[-2:])
    if jnp.dtype(dtype) not in HALF_DTYPES:
        return f"the kernel does not take {dtype}"
    if _tile_count(side) * _TILE**2 > _MAX_WASTE * side**2:
        return f"the short side fills too little of the kernel's tiles of {_TILE}"
    return "the stack is small" if shape[0] * _tile_count(side) < _LEAST_TILES else None


def _tile_count(side: int) -> int:
    tiles = -(-side // _TILE)
    return tiles * (tiles + 1) // 2


def is_padded(stack: jax.Array) -> bool:
    """A tile may reach past a matrix, but only by whole rows of the GPU's copies."""
    return not any(side % _DEPTH for side in stack.shape[1:])


def padded(stack: jax.Array) -> jax.Array:
    """Rows and columns of zeros stay so. The long side alone is not worth a copy."""
    widths = [(0, 0), *((0, -side % _DEPTH) for side in stack.shape[1:])]
    return jnp.pad(stack, widths) if min(stack.shape[1:]) % _DEPTH else stack


def by_halves(
    product: SymmetricProduct, scalars: jax.Array, left: jax.Array, right: jax.Array | None = None
) -> jax.Array:
    """As `in_full`, for a `right` that is symmetric, and that commutes with `left`."""
    # The columns are an operand, so that products share kernels, each of which is slow to compile.
    columns = np.array([-1 if each is None else each for each in product[1:]], np.int32)
    operands = columns, scalars.astype(np.float32), left, left if right is None else right
    with jax.enable_x64(False):
        return _launch(*operands, is_tall=product.is_tall, adds=product.added is not None)


@functools.partial(jax.jit, static_argnames=("is_tall", "adds"))
def _launch(
    columns: jax.Array,
    scalars: jax.Array,
    left: jax.Array,
    right: jax.Array,
    *,
    is_tall: bool,
    adds: bool,
) -> jax.Array:
    # Pallas takes half a second to import, and only Muon on one kind of GPU needs it.
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import mosaic_gpu as gpu

    count, (side, length) = len(left), sorted(left.shape[1:])
    swizzled = gpu.TilingTransform((8, _DEPTH)), gpu.SwizzleTransform(2 * _DEPTH)

    def panel(number: jax.Array) -> Any:
        """The rows of a factor that one tile of the result needs, or its columns if it is tall."""
        spec = functools.partial(gpu.BlockSpec, transforms=swizzled, delay_release=1)
        if is_tall:
            return spec((_DEPTH, _TILE), lambda step: (step, number))
        return spec((_TILE, _DEPTH), lambda step: (number, step))

    def block(columns: Any, scalars: Any, left: Any, right: Any, result: Any) -> None:
        matrix, (i, j) = lax.axis_index("matrix"), _place_in_triangle(lax.axis_index("tile"))
        down, across = pl.ds(i * _TILE, _TILE), pl.ds(j * _TILE, _TILE)

        def factor(number: int, default: float) -> jax.Array:
            column = columns[number]
            return lax.select(column < 0, np.float32(default), scalars[matrix, lax.max(column, 0)])

        scale, added = factor(0, default=1), factor(1, default=0)
        diagonal = lax.select(i == j, factor(2, default=0), np.float32(0))

        def multiply(total: Any) -> jax.Array:
            def step(_: object, a: Any, b: Any) -> None:
                a, b = (a.transpose((1, 0)), b) if is_tall else (a, b.transpose((1, 0)))
                gpu.wgmma(total, a, b)
                gpu.wgmma_wait(1)

            specs, steps = [panel(i), panel(j)], (length // _DEPTH,)
            run = gpu.emit_pipeline(step, grid=steps, in_specs=specs, max_concurrent_steps=_STAGES)
            run(left.at[matrix], right.at[matrix])
            return total[...]

        def finish(total: jax.Array, tile: Any, mirrored: Any, loaded: Any) -> None:
            total *= scale
            if adds:
                gpu.copy_gmem_to_smem(right.at[matrix, down, across], tile, loaded)
                gpu.barrier_wait(loaded)
                total += added * tile[...].astype(np.float32)
            row, column = (
                gpu.broadcasted_iota(np.int32, total.shape, axis, layout=gpu.Layout.WGMMA)
                for axis in (0, 1)
            )
            total = jnp.where(row == column, total + diagonal, total)
            tile[...] = rounded = total.astype(result.dtype)
            gpu.commit_smem()
            gpu.copy_smem_to_gmem(tile, result.at[matrix, down, across])

            @pl.when(i != j)
            def _() -> None:
                transposed = gpu.layout_cast(rounded, gpu.Layout.WGMMA_TRANSPOSED)
                mirrored.transpose((1, 0))[...] = transposed
                gpu.commit_smem()
                gpu.copy_smem_to_gmem(mirrored, result.at[matrix, across, down])

            gpu.wait_smem_to_gmem(0, wait_read_only=True)

        # The second scope takes over the shared memory of the first.
        total = pl.run_scoped(multiply, gpu.ACC((_TILE, _TILE), np.dtype(np.float32)))
        staging = gpu.SMEM((_TILE, _TILE), result.dtype, transforms=swizzled)
        pl.run_scoped(functools.partial(finish, total), staging, staging, gpu.Barrier())

    return gpu.kernel(
        block,
        out_type=jax.ShapeDtypeStruct((count, side, side), left.dtype),
        grid=(count, _tile_count(side)),
        grid_names=("matrix", "tile"),
        compiler_params=gpu.CompilerParams(lowering_semantics=gpu.LoweringSemantics.Lane),
    )(columns, scalars, left, right)


def _place_in_triangle(tile: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The tiles are numbered row by row. With 1 for 1.5, a rounded root could be too small."""
    row = ((jnp.sqrt(8 * tile.astype(np.float32) + 1.5) - 1) / 2).astype(np.int32)
    return row, tile - lax.div(row * (row + 1), 2)
