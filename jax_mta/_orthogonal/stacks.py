"""What one device runs: it packs its tiles into stacks, iterates on its share, and unpacks them."""

import collections
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_mta._base.dtypes import DTYPE_CODES, widen
from jax_mta._base.sharding import Shape
from jax_mta._base.slots import input_slot, output_slot, slot_mask
from jax_mta._launch.custom_call import launch
from jax_mta._launch.kernel_call import IN_PLACE
from jax_mta._launch.partitioning import tiling
from jax_mta._launch.partitioning.tiling import Tiling
from jax_mta._native.backends import PACK
from jax_mta._orthogonal.iteration import orthogonalize
from jax_mta._orthogonal.settings import WEIGHT_COUNT, Iteration, MatrixAxes
from jax_mta._orthogonal.teams import Mosaic, Team

# A device holds at most this many elements of a stack, unless its one matrix is larger. The
# iteration needs two such arrays. Smaller stacks would leave a GPU idle at the end of each product.
MAX_STACK_ELEMENTS = 1 << 28


class Program(NamedTuple):
    """Its operands are a skip flag, and for each leaf its scalars and its `terms` arrays."""

    iteration: Iteration
    axes: Sequence[MatrixAxes]  # For each leaf.
    terms: int
    packs_by_kernel: bool
    mostly_skips: bool

    def split(self, operands: Sequence) -> list[Sequence]:
        """Each leaf's operands."""
        size = 1 + self.terms
        return [operands[1 + size * leaf :][:size] for leaf in range(len(self.axes))]


class Piece(NamedTuple):
    """Adjacent matrices of one leaf."""

    leaf: int
    start: int
    stop: int
    mosaic: Mosaic

    @property
    def size(self) -> int:
        return self.stop - self.start


class Stack(NamedTuple):
    team: Team
    matrix: Shape
    pieces: Sequence[Piece]

    @property
    def size(self) -> int:
        return sum(piece.size for piece in self.pieces)

    @property
    def shape(self) -> Shape:
        """On each device. Where the team does not divide the matrices, some devices get zeros."""
        return (_ceil_div(self.size, self.team.size), *self.matrix)


def _ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def plan(
    axes: Sequence[MatrixAxes], shapes: Sequence[Shape], tilings: Sequence[Tiling], devices: int
) -> Iterator[Stack]:
    """A tiling may have further cuts before the leaf's own, which set devices apart."""
    matrices = collections.defaultdict[tuple[Team, Shape], list](list)
    for leaf, (own, shape, cuts) in enumerate(zip(axes, shapes, tilings, strict=True)):
        tile = tiling.tile_shape(shape, cuts[-len(shape) :])
        of = functools.partial(Mosaic.of, tile[own.batch_rank :], cuts, devices=devices)
        team, mosaic = of((*own.rows, *own.columns))
        rows, columns = own.matrix_shape(shape)
        # A team is divided more evenly if tall and wide matrices share its stacks.
        if team.size > 1 and rows > columns:
            (team, mosaic), rows, columns = of((*own.columns, *own.rows)), columns, rows
        numbers = range(math.prod(tile[: own.batch_rank]))
        matrices[team, (rows, columns)] += [(leaf, mosaic, number) for number in numbers]
    for (team, matrix), members in matrices.items():
        # As few stacks as the bound allows, and of nearly equal size.
        per_device = _ceil_div(len(members), team.size)
        at_most = max(1, MAX_STACK_ELEMENTS // (math.prod(matrix) * len(team.replicas[0])))
        step = team.size * _ceil_div(per_device, _ceil_div(per_device, at_most))
        for first in range(0, len(members), step):
            pieces = []
            for _, run in itertools.groupby(members[first : first + step], lambda x: x[0]):
                (leaf, mosaic, start), *rest = run
                pieces.append(Piece(leaf, start, start + 1 + len(rest), mosaic))
            yield Stack(team, matrix, pieces)


def run(program: Program, stacks: Sequence[Stack], *operands: jax.Array) -> list[jax.Array]:
    """Takes and returns this device's tiles. Last is a scalar to wait for, as `launch` gives."""
    skip, leaves = operands[0], program.split(operands)
    parts, done = collections.defaultdict(list), jnp.zeros((), np.float32)
    for stack in stacks:
        scalars = jnp.concatenate([_rows(program, leaves, each, 0) for each in stack.pieces])
        if program.packs_by_kernel:
            tiles, packed = _pack_by_kernel(program, stack, leaves, scalars, skip)
            done += packed
        else:
            tiles = jnp.concatenate([_pack(program, leaves, each) for each in stack.pieces])
        work = functools.partial(_orthogonalized, program.iteration, stack)
        if program.mostly_skips:
            shape = stack.shape[0] * stack.team.size, tiles.shape[1]
            zeros = functools.partial(_zeros, shape, program.iteration.dtype)
            work = functools.partial(jax.lax.cond, skip, zeros, work)
        tiles, start = work(tiles, scalars), 0
        for piece in stack.pieces:
            parts[piece.leaf].append(jax.lax.slice_in_dim(tiles, start, start + piece.size))
            start += piece.size
    results = (jnp.concatenate(parts[i]).reshape(own[-1].shape) for i, own in enumerate(leaves))
    return [*results, done]


def _zeros(shape: Shape, dtype: str, *_: jax.Array) -> jax.Array:
    return jnp.zeros(shape, dtype)


def packed_dtype(iteration: Iteration, math_dtype: np.dtype) -> np.dtype:
    """A matrix that has yet to be scaled may not fit the iteration's dtype."""
    return jnp.dtype(iteration.dtype) if iteration.preconditioning == "frobenius" else math_dtype


def _orthogonalized(
    iteration: Iteration, stack: Stack, tiles: jax.Array, scalars: jax.Array
) -> jax.Array:
    """Takes and returns a row for each matrix, with this device's tile of it."""
    team, padding = stack.team, stack.shape[0] * stack.team.size - stack.size
    if padding:
        tiles = jnp.pad(tiles, ((0, padding), (0, 0)))
        scalars = jnp.pad(scalars, ((0, padding), (0, 0)), "edge")

    mosaics = list(dict.fromkeys(piece.mosaic for piece in stack.pieces))
    kinds = [mosaics.index(each.mosaic) for each in stack.pieces for _ in range(each.size)]

    def by_kind(choices: Sequence[jax.Array], axis: int) -> jax.Array:
        """All devices run one program, though the matrices of each may be cut in their own way."""
        if len(choices) == 1:
            return choices[0]
        own = team.own(np.array(kinds + [0] * padding, np.int32))
        return jax.lax.select_n(jax.lax.broadcast_in_dim(own, choices[0].shape, [axis]), *choices)

    by_holder = team.collect(tiles)
    whole = by_kind([each.join(by_holder, stack.matrix) for each in mosaics], 0)
    whole = orthogonalize(iteration, whole, team.own(scalars))
    return team.hand_back(by_kind([each.cut(whole) for each in mosaics], 1))


def _rows(program: Program, leaves: Sequence[Sequence], piece: Piece, operand: int) -> jax.Array:
    array = leaves[piece.leaf][operand]
    count = math.prod(array.shape[: program.axes[piece.leaf].batch_rank])
    return jax.lax.slice_in_dim(array.reshape(count, -1), piece.start, piece.stop)


def weighted_sum(scalars: jax.Array, arrays: Sequence[jax.Array]) -> jax.Array:
    """The arrays have the first axes of `scalars`, and then their own."""
    own_axes = range(scalars.ndim - 1, arrays[0].ndim)
    weights = (jnp.expand_dims(scalars[..., term], own_axes) for term in range(len(arrays)))
    with jax.numpy_dtype_promotion("standard"):
        terms = (w * widen(x, scalars.dtype) for w, x in zip(weights, arrays, strict=True))
        return functools.reduce(jnp.add, terms)


def _pack(program: Program, leaves: Sequence[Sequence], piece: Piece) -> jax.Array:
    scalars, *arrays = (_rows(program, leaves, piece, i) for i in range(1 + program.terms))
    return weighted_sum(scalars, arrays).astype(packed_dtype(program.iteration, scalars.dtype))


def _pack_by_kernel(
    program: Program, stack: Stack, leaves: Sequence[Sequence], scalars: jax.Array, skip: jax.Array
) -> list[jax.Array]:
    """Each matrix is a leaf of the call, as it has weights of its own."""
    dtype = packed_dtype(program.iteration, scalars.dtype)
    is_weight = (jnp.arange(WEIGHT_COUNT + 1) < WEIGHT_COUNT)[None]
    operands = [jnp.where(is_weight, scalars[:, : WEIGHT_COUNT + 1], skip.astype(scalars.dtype))]
    views = []
    for piece in stack.pieces:
        _, *arrays = leaves[piece.leaf]
        count = math.prod(arrays[0].shape[: program.axes[piece.leaf].batch_rank])
        for number, array in itertools.product(range(piece.start, piece.stop), arrays):
            views += [len(operands), number, number + 1, count]
            operands.append(array)
    slots = slot_mask([*map(input_slot, range(program.terms)), output_slot(0)])
    attributes = {
        "flags": [IN_PLACE * program.mostly_skips] * stack.size,
        "slots": [slots] * stack.size,
        "result_dtypes": [DTYPE_CODES[dtype]] * stack.size,
        "scalar_sets": list(range(stack.size)),
        "views": views,
        "stacked": 1,
    }
    result = jax.ShapeDtypeStruct((stack.size, math.prod(stack.pieces[0].mosaic.tile)), dtype)
    return launch(PACK, operands, [result], attributes, batch_rank=0)
