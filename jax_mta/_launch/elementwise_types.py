"""Describes an elementwise call as data: its op, its leaves, its operands and its results.

An op has numbered *arrays*, such as a step's gradient, parameter and moments. Each leaf reads some
of them and writes some. The call's operands are the scalars, and then what each leaf reads. Its
results are what each leaf writes, the shared buffers that are written, any sums along axes, and the
norms if any.
"""

import abc
import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.mlir import ir
from jax.sharding import NamedSharding, PartitionSpec

from jax_mta._base import sharding
from jax_mta._base.reporting import Name
from jax_mta._base.windows import Window
from jax_mta._launch.custom_call import Attributes, Operand, Target
from jax_mta._launch.reduction import SUM_SQUARES
from jax_mta._launch.tiles import TiledLeaf

T = TypeVar("T")
# An entry for each of the op's arrays, with None for those that a leaf does not have. Which those
# are depends on the op, so a type checker cannot tell.
PerArray = list[T | Any]


class LeafSpec(NamedTuple):
    """One leaf of a call. `given`, `wanted` and `types` have an entry for each array."""

    flags: int
    given: tuple[bool, ...]  # Which arrays are operands.
    wanted: tuple[bool, ...]  # Which arrays have a result.
    types: tuple[Any, ...]  # A ResultType wherever a result is wanted, and always for the first.
    scalar_set: int = 0  # The leaf's entry in the scalars that are per leaf.
    sharding: NamedSharding | None = None  # Declared on Auto axes, where types do not have it.
    name: Name = Name()
    windows: tuple[tuple[int, Window], ...] = ()  # With their slots. They are not `given`.
    matrices: TiledLeaf | None = None  # In a tiled call. Its sums along axes are not `wanted`.


class Op(abc.ABC):
    """The Python side of a functor."""

    name: str
    is_step = False
    reads_inputs = True
    calls_libm = False
    gradient: int | None = None  # The array that an optimizer's op takes its gradient in.
    mostly_skips = False  # A scalar skips it in most steps, which leaves the arrays as they are.

    @abc.abstractmethod
    def evaluate(self, scalars: Sequence[jax.Array], spec: LeafSpec, arrays: PerArray) -> PerArray:
        """A leaf's results from its arrays, in the math dtype."""

    def needs(self, spec: LeafSpec, array: int) -> bool:
        """Whether the wanted results depend on this array."""
        return True


@dataclasses.dataclass
class PlacedLeaf:
    """A leaf during lowering, with its MLIR values and what has been decided about it."""

    spec: LeafSpec
    operands: PerArray[Operand]
    result_avals: PerArray[ShapedArray]
    aliases: Sequence[int | None] = ()  # For each result, the array whose buffer it overwrites.
    results: list[ir.Value] = dataclasses.field(default_factory=list)
    axis_sums: list[ir.Value] = dataclasses.field(default_factory=list)
    is_undonated: bool = False  # A result could be in place, if the caller donated an array.

    @property
    def first(self) -> Operand:
        return next(filter(None, self.operands))

    @property
    def partition(self) -> PartitionSpec:
        return sharding.spec_of(self.first.aval, self.spec.sharding)

    def splittable(self, target: Target) -> list[bool]:
        """For each axis, whether it is split over devices, or may yet be."""
        if target.is_split_by_xla:
            return [size > 1 for size in self.first.aval.shape]
        return [count > 1 for count in sharding.shard_counts(self.partition, target.axis_sizes)]


@dataclasses.dataclass(frozen=True)
class CallSpec(abc.ABC):
    """All that the lowering needs of a call. `ElementwiseCall` adds the primitive's rules."""

    op: Op
    math: np.dtype
    leaves: tuple[LeafSpec, ...]
    per_leaf: tuple[bool, ...]  # For each scalar, whether it is a vector that `scalar_set` indexes.
    norms: bool = False  # Whether the last result holds each leaf's sums of its `terms`.
    batch_rank: int = 0  # How many axes vmap has put before every operand, the scalars too.
    # The last scalars may be buffers that windows look into. For each, whether it is written.
    buffers: tuple[bool, ...] = ()

    def __repr__(self) -> str:
        return f"{self.name}[{len(self.leaves)} leaves, {self.math}]"

    @property
    def name(self) -> str:
        return self.op.name + "_norms" * (self.norms and self.op.gradient is not None)

    @property
    def is_step(self) -> bool:
        return self.op.is_step

    @property
    def scalar_count(self) -> int:
        return len(self.per_leaf)

    @property
    def sums(self) -> int:
        return 4 * self.norms

    @property
    def maxima(self) -> int:
        """How many of the last of its sums are maxima."""
        return 0

    @property
    def is_positional(self) -> bool:
        """Whether results depend on where elements lie, so a batch is not just a larger leaf."""
        return False

    @property
    def frees_gradients(self) -> bool:
        return self.is_step

    def roles(self, spec: LeafSpec) -> tuple[Sequence[int], Sequence[int]]:
        """The arrays that their results replace, and those whose buffers other results may take."""
        arrays = range(len(spec.given))
        return (arrays[1:], arrays[:1]) if self.is_step else ((), arrays)

    def terms(self, spec: LeafSpec, arrays: PerArray, results: Sequence[Any]) -> list[jax.Array]:
        """What a leaf's norms add up: both sums of squares of its first result and second array."""
        second = jnp.zeros((), self.math) if arrays[1] is None else arrays[1]
        return [term(x) for x in (results[0], second) for term in SUM_SQUARES.terms]

    def norms_aval(self, leaves: Sequence[ShapedArray]) -> ShapedArray:
        return sharding.reduced(leaves, self.batch_rank, self.math, (len(leaves), self.sums))

    def axis_sum_avals(self, spec: LeafSpec, like: ShapedArray) -> list[ShapedArray]:
        if not (own := spec.matrices):
            return []
        splits = (PartitionSpec(*own.kept(each, like.sharding.spec, None)) for each in own.sums)
        return [
            like.update(
                shape=own.kept(each, like.shape),
                dtype=np.dtype(each.dtype),
                weak_type=False,
                sharding=like.sharding.update(spec=split),
            )
            for each, split in zip(own.sums, splits, strict=True)
        ]

    def is_numbered(self, spec: LeafSpec) -> bool:
        """Whether the kernel needs each element's index in the leaf. See positions.py."""
        return False

    def position_words(self, attributes: Attributes) -> int:
        return 0

    def split_operands(self, operands: Sequence[T]) -> tuple[Sequence[T], list[PerArray[T]]]:
        """The scalars, and each leaf's arrays."""
        arrays = operands[self.scalar_count :]
        return operands[: self.scalar_count], _spread(arrays, (s.given for s in self.leaves))

    def split_results(self, results: Sequence[T]) -> list[PerArray[T]]:
        return _spread(results, (spec.wanted for spec in self.leaves))

    @abc.abstractmethod
    def reference(self, *operands: jax.Array) -> list[jax.Array]: ...

    @abc.abstractmethod
    def scalar_table(self, target: Target, scalars: Sequence[Operand]) -> Operand:
        """The kernel's first operand, with axes for vmap's batch, the set and the scalar."""

    @abc.abstractmethod
    def attributes(
        self, target: Target, batches: Sequence[Sequence[PlacedLeaf]]
    ) -> Callable[[Sequence[PlacedLeaf]], Attributes]:
        """Takes the leaves of every custom call. The function gives the op's attributes for one."""


def _spread(items: Iterable[T], masks: Iterable[Sequence[bool]]) -> list[PerArray[T]]:
    remaining = iter(items)
    return [[next(remaining) if present else None for present in mask] for mask in masks]
