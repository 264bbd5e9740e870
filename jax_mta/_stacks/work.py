"""What one device runs: it packs its shards into stacks, works on its share, and unpacks them."""

import abc
import collections
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jax_mta._base.dtypes import DTYPE_CODES
from jax_mta._base.slots import input_slot, output_slot, slot_mask
from jax_mta._launch.custom_call import launch
from jax_mta._launch.kernel_call import IN_PLACE
from jax_mta._native.backends import PACK
from jax_mta._stacks import plan
from jax_mta._stacks.layout import Layout
from jax_mta._stacks.plan import Piece, Placed, Stack
from jax_mta._stacks.teams import Devices, Mosaic

Arrays = dict[int, jax.Array]  # A stack of each of the function's inputs, by its number.


class Source(NamedTuple):
    """This device's shards of one stack's inputs."""

    stack: Stack
    items: Sequence[Placed]
    inputs: Sequence[Sequence[jax.Array]]  # By item.

    def _count(self, piece: Piece) -> int:
        placed = self.items[piece.item]
        return math.prod(placed.shard_shape(0)[: len(placed.batch)])

    def rows(self, piece: Piece, number: int) -> jax.Array:
        """A row for each of the piece's matrices."""
        array = self.inputs[piece.item][number].reshape(self._count(piece), -1)
        return jax.lax.slice_in_dim(array, piece.start, piece.stop)

    def joined(self, number: int) -> jax.Array:
        return jnp.concatenate([self.rows(piece, number) for piece in self.stack.pieces])

    def by_kernel(
        self, numbers: Sequence[int], scalars: jax.Array, dtype: np.dtype, *, mostly_skips: bool
    ) -> jax.Array:
        """Weighted sums of one or two inputs. Each matrix has the `scalars` of ffi/ops/pack.h."""
        operands, views, size = [scalars], [], self.stack.size
        for piece in self.stack.pieces:
            for member in range(piece.start, piece.stop):
                for number in numbers:
                    views += [len(operands), member, member + 1, self._count(piece)]
                    operands.append(self.inputs[piece.item][number])
        attributes = {
            "flags": [IN_PLACE * mostly_skips] * size,
            "slots": [slot_mask([*map(input_slot, range(len(numbers))), output_slot(0)])] * size,
            "result_dtypes": [DTYPE_CODES[dtype]] * size,
            "scalar_sets": list(range(size)),
            "views": views,
            "stacked": 1,
        }
        length = math.prod(self.stack.pieces[0].mosaics[numbers[0]].shard)
        result = jax.ShapeDtypeStruct((size, length), dtype)
        return launch(PACK, operands, [result], attributes, batch_rank=0)[0]


class Work(abc.ABC):
    """What is done to the stacks of a call."""

    op: ClassVar[str]
    may_transpose: ClassVar[bool] = False  # Whether it treats rows and columns alike.

    @property
    @abc.abstractmethod
    def dtypes(self) -> Sequence[np.dtype]:
        """Those of the outputs."""

    @abc.abstractmethod
    def to_json(self) -> Any:
        """Data that stands for all that it does, as JAX's persistent cache sees nothing else."""

    @classmethod
    @abc.abstractmethod
    def from_json(cls, fields: Any) -> Self: ...

    @abc.abstractmethod
    def pack(self, shared: Sequence[jax.Array], source: Source) -> Arrays:
        """A row for each matrix, of those inputs that `apply` needs."""

    @abc.abstractmethod
    def apply(
        self, shared: Sequence[jax.Array], stacks: Sequence[Arrays]
    ) -> Sequence[Sequence[jax.Array]]:
        """Each stack's outputs."""

    def scratch(self) -> int:
        return 0

    def skip(self, shared: Sequence[jax.Array]) -> jax.Array | None:
        """A flag that says that nothing will read the results."""
        return None

    def waves(self, stacks: Sequence[Stack]) -> Iterable[Sequence[Stack]]:
        """The stacks that `apply` gets together."""
        return ([each] for each in stacks)

    def plan(self, items: Sequence[Placed], devices: Devices) -> list[Stack]:
        return list(plan.stacks(items, devices, self.scratch(), may_transpose=self.may_transpose))


def run(
    work: Work, layout: Layout, items: Sequence[Placed], devices: Devices, *operands: jax.Array
) -> list[jax.Array]:
    """Takes and returns this device's shards."""
    shared, inputs = operands[: layout.shared], layout.inputs(operands)
    parts, first = collections.defaultdict(list), len(inputs[0])
    for wave in work.waves(work.plan(items, devices)):
        packed = [work.pack(shared, Source(stack, items, inputs)) for stack in wave]
        do: Callable = functools.partial(_applied, work, wave, first)
        if (skip := work.skip(shared)) is not None:
            zeros = functools.partial(_zeros, wave, work.dtypes, first)
            do = functools.partial(jax.lax.cond, skip, zeros, do)
        for stack, results in zip(wave, do(shared, packed), strict=True):
            ends = np.cumsum([0, *(piece.size for piece in stack.pieces)]).tolist()
            for piece, start, stop in zip(stack.pieces, ends, ends[1:], strict=False):
                for array, rows in enumerate(results, first):
                    parts[piece.item, array].append(jax.lax.slice_in_dim(rows, start, stop))
    return [
        jnp.concatenate(own).reshape(items[item].shard_shape(array))
        for (item, array), own in sorted(parts.items())
    ]


def _zeros(
    wave: Sequence[Stack], dtypes: Sequence[np.dtype], first: int, *_: object
) -> list[list[jax.Array]]:
    def of(stack: Stack, mosaic: Mosaic, dtype: np.dtype) -> jax.Array:
        return jnp.zeros((stack.share * stack.team.size, math.prod(mosaic.shard)), dtype)

    return [
        [of(stack, *each) for each in zip(stack.pieces[0].mosaics[first:], dtypes, strict=True)]
        for stack in wave
    ]


def _applied(
    work: Work,
    wave: Sequence[Stack],
    first: int,
    shared: Sequence[jax.Array],
    packed: Sequence[Arrays],
) -> list[list[jax.Array]]:
    """Takes and returns a row for each matrix, with this device's shard of it."""
    pairs = zip(wave, packed, strict=True)
    whole = [{i: _collected(stack, i, rows) for i, rows in own.items()} for stack, own in pairs]
    return [
        [_handed_back(stack, *each) for each in enumerate(results, first)]
        for stack, results in zip(wave, work.apply(shared, whole), strict=True)
    ]


def _collected(stack: Stack, array: int, rows: jax.Array) -> jax.Array:
    # A copy of the last matrix is sure to suit the function, which zeros might not.
    if padding := stack.share * stack.team.size - stack.size:
        rows = jnp.concatenate([rows, jnp.broadcast_to(rows[-1:], (padding, rows.shape[1]))])
    by_holder = stack.team.collect(rows, is_whole=stack.pieces[0].mosaics[array].is_whole)
    return _by_mosaic(stack, array, lambda x: x.join(by_holder, stack.shapes[array]), 0)


def _handed_back(stack: Stack, array: int, whole: jax.Array) -> jax.Array:
    by_holder = _by_mosaic(stack, array, lambda mosaic: mosaic.cut(whole), 1)
    return stack.team.hand_back(by_holder, is_whole=stack.pieces[0].mosaics[array].is_whole)


def _by_mosaic(
    stack: Stack, array: int, move: Callable[[Mosaic], jax.Array], axis: int
) -> jax.Array:
    """All devices run one program, though the matrices of each may be cut in their own way."""
    mosaics = list(dict.fromkeys(piece.mosaics[array] for piece in stack.pieces))
    choices = list(map(move, mosaics))
    if len(choices) == 1:
        return choices[0]
    kinds = [mosaics.index(x.mosaics[array]) for x in stack.pieces for _ in range(x.size)]
    kinds += kinds[-1:] * (stack.share * stack.team.size - stack.size)
    own = stack.team.own(np.array(kinds, np.int32))
    return jax.lax.select_n(jax.lax.broadcast_in_dim(own, choices[0].shape, [axis]), *choices)
