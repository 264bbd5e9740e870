"""An elementwise op over many leaves, as the primitive sees it.

A leaf has some of the op's arrays, and a result for some. The call's operands are the scalars, then
the arrays that each leaf has. Its results are each leaf's, and then the norms, if it takes them.
"""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.sharding import NamedSharding

from jax_mta._base import sharding
from jax_mta._base.dtypes import DTYPE_CODES, abs_square, widen
from jax_mta._base.reporting import Name
from jax_mta._base.windows import Window
from jax_mta._launch import elementwise_lowering, primitive
from jax_mta._launch.custom_call import Operand, Target, emit_jax
from jax_mta._launch.kernel_call import PlacedLeaf

T = TypeVar("T")

IN_PLACE = 1 << 4  # The flag kInPlace of ffi/core/op.h.


class LeafSpec(NamedTuple):
    """Each tuple has one entry per array."""

    flags: int
    given: tuple[bool, ...]
    wanted: tuple[bool, ...]
    types: tuple[Any, ...]  # A ResultType wherever a result is wanted, and always for the first.
    scalar_set: int = 0  # The leaf's entry in the scalars that are per leaf.
    sharding: NamedSharding | None = None  # On a mesh where types do not tell.
    name: Name = Name()
    windows: tuple[tuple[int, Window], ...] = ()  # With their slots. They are not `given`.


class Op(Protocol):
    """The Python side of a functor in ffi/ops."""

    @property
    def name(self) -> str: ...

    @property
    def is_step(self) -> bool: ...

    @property
    def reads_inputs(self) -> bool: ...

    @property
    def calls_libm(self) -> bool: ...

    @property
    def gradient(self) -> int | None:
        """The array that an optimizer's op takes its gradient in. None for any other op."""

    @property
    def mostly_skips(self) -> bool:
        """Whether a scalar skips the op in most steps, which leaves the arrays as they are."""

    def evaluate(self, scalars: Sequence[Any], spec: LeafSpec, arrays: list[Any]) -> Sequence[Any]:
        """A leaf's results from its arrays, in the math dtype."""

    def needs(self, spec: LeafSpec, array: int) -> bool:
        """Whether the wanted results call for this array."""


class Member(NamedTuple):
    spec: LeafSpec
    arrays: Sequence[Any]

    @classmethod
    def of(cls, flags: int, arrays: Sequence[Any], types: Sequence[Any], **more: Any) -> "Member":
        """Takes None for an array that the leaf lacks, and for a result that it does not want."""
        given, wanted = (tuple(x is not None for x in each) for each in (arrays, types))
        return cls(LeafSpec(flags, given, wanted, tuple(types), **more), arrays)


@dataclasses.dataclass(frozen=True)
class ElementwiseCall:
    op: Op
    math: np.dtype
    leaves: tuple[LeafSpec, ...]
    # For each scalar, whether it is a vector that leaves take their own entry of.
    per_leaf: tuple[bool, ...]
    # The last result holds, for each leaf, the sums of its `terms`.
    norms: bool = False
    # An eager call is compiled alone, so XLA has nothing to fuse its results into.
    eager: bool = False
    # How many axes vmap has put before every operand, the scalars too.
    batch_rank: int = 0
    # The last of the scalars are these buffers, which windows look into. Each that is written, as
    # noted here, comes back after the leaves' results.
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
    def needs_x64(self) -> bool:
        return self.math == np.float64

    @property
    def scalar_count(self) -> int:
        return len(self.per_leaf)

    @property
    def sums(self) -> int:
        return 2 * self.norms

    @property
    def maxima(self) -> int:
        """How many of the last of its sums are maxima."""
        return 0

    @property
    def is_positional(self) -> bool:
        return False

    @property
    def frees_gradients(self) -> bool:
        return self.is_step

    def roles(self, spec: LeafSpec) -> tuple[Sequence[int], Sequence[int]]:
        """The arrays that their results replace, and those whose buffers other results may take."""
        arrays = range(len(spec.given))
        return (arrays[1:], arrays[:1]) if self.is_step else ((), arrays)

    def split_operands(self, operands: Sequence[T]) -> tuple[Sequence[T], list[list[Any]]]:
        """The scalars, and each leaf's arrays with None for those that it lacks."""
        arrays = operands[self.scalar_count :]
        return operands[: self.scalar_count], _spread(arrays, (s.given for s in self.leaves))

    def split_results(self, results: Sequence[Any]) -> list[list[Any]]:
        return _spread(results, (spec.wanted for spec in self.leaves))

    def result_avals(self, avals: Sequence[ShapedArray]) -> list[ShapedArray]:
        likes = [next(filter(None, arrays)) for arrays in self.split_operands(avals)[1]]
        results = [
            like.update(dtype=result.dtype, weak_type=result.weak)
            for spec, like in zip(self.leaves, likes, strict=True)
            for result, wanted in zip(spec.types, spec.wanted, strict=True)
            if wanted
        ]
        buffers = avals[self.scalar_count - len(self.buffers) : self.scalar_count]
        results += [aval for aval, written in zip(buffers, self.buffers, strict=True) if written]
        if self.norms:
            results.append(
                sharding.reduced(likes, self.batch_rank, self.math, (len(likes), self.sums))
            )
        return results

    def reference(self, *operands: jax.Array) -> list[jax.Array]:
        if self.batch_rank:
            member = dataclasses.replace(self, batch_rank=self.batch_rank - 1)
            return jax.vmap(member.reference)(*operands)
        scalars, leaves = self.split_operands(operands)
        with jax.numpy_dtype_promotion("standard"):
            pairs = zip(self.leaves, leaves, strict=True)
            outcomes = [self._leaf_reference(scalars, spec, arrays) for spec, arrays in pairs]
        results = [
            result.cast(value)
            for spec, (values, _) in zip(self.leaves, outcomes, strict=True)
            for value, result, wanted in zip(values, spec.types, spec.wanted, strict=True)
            if wanted
        ]
        if self.norms:
            results.append(jnp.array([norms for _, norms in outcomes], self.math))
        return results

    def _leaf_reference(
        self, scalars: Sequence[Any], spec: LeafSpec, arrays: list[Any]
    ) -> tuple[Sequence[Any], list[Any]]:
        pairs = list(zip(scalars, self.per_leaf, strict=True))
        given = [array for array in arrays if array is not None]
        # A tree may hold thousands of empty leaves, and there is nothing to trace in them.
        is_empty = all(array.size == 0 and array.shape == given[0].shape for array in given)
        if is_empty and all(scalar.ndim == per_leaf for scalar, per_leaf in pairs):
            results = zip(spec.types, spec.wanted, strict=True)
            return [jnp.zeros_like(given[0], t.dtype) if w else None for t, w in results], [0, 0]
        own = [scalar[spec.scalar_set] if per_leaf else scalar for scalar, per_leaf in pairs]
        wide: list[Any] = [None if array is None else widen(array, self.math) for array in arrays]
        values = self.op.evaluate(own, spec, wide)
        return values, list(map(jnp.sum, self.terms(spec, wide, values) if self.norms else ()))

    def terms(self, spec: LeafSpec, arrays: Sequence[Any], results: Sequence[Any]) -> list[Any]:
        """Those of a leaf's two norms: the squares of its first result and of its second array."""
        return [abs_square(results[0]), abs_square(arrays[1])]

    def pruned(self, used_results: Sequence[bool]) -> tuple["ElementwiseCall", list[bool]] | None:
        if self.buffers:
            return None
        norms = self.norms and used_results[-1]
        leaves = []
        needed = [True] * self.scalar_count
        for spec, used in zip(self.leaves, self.split_results(used_results), strict=True):
            spec = spec._replace(wanted=tuple(map(bool, used)))
            given = tuple(
                has and (norms or (any(spec.wanted) and self.op.needs(spec, array)))
                for array, has in enumerate(spec.given)
            )
            needed += [keep for keep, had in zip(given, spec.given, strict=True) if had]
            if any(given):
                leaves.append(spec._replace(given=given))
        return dataclasses.replace(self, leaves=tuple(leaves), norms=norms), needed

    def batched(self, mapped_scalars: bool) -> "ElementwiseCall":
        if mapped_scalars or self.batch_rank or self.norms or self.is_positional:
            return dataclasses.replace(self, batch_rank=self.batch_rank + 1)
        return self  # Members that share their scalars are just larger leaves.

    def scalar_table(self, target: Target, scalars: Sequence[Operand]) -> Operand:
        """One array, by member of the batch, by set, and by scalar."""

        def stack(*values: jax.Array) -> list[jax.Array]:
            sets = [
                v if own else v[..., None] for v, own in zip(values, self.per_leaf, strict=True)
            ]
            # On a GPU, a concatenation would take its branches, and wait for their loads, in turn.
            stacked = sets[0][..., None]
            for index, value in enumerate(sets[1:], 1):
                stacked = jnp.where(jnp.arange(len(sets)) == index, value[..., None], stacked)
            return [stacked]

        sets = max(
            s.aval.shape[-1] if own else 1 for s, own in zip(scalars, self.per_leaf, strict=True)
        )
        avals = [scalar.aval for scalar in scalars]
        aval = sharding.reduced(avals, self.batch_rank, self.math, (sets, len(scalars)))
        return Operand(emit_jax(target.ctx, stack, scalars)[0], aval)

    def is_numbered(self, spec: LeafSpec) -> bool:
        """Whether the kernel needs each element's index in the leaf. See positions.py."""
        return False

    def position_words(self, attributes: dict[str, Any]) -> int:
        return 0

    def attributes(
        self, target: Target, batches: Sequence[Sequence[PlacedLeaf]]
    ) -> Callable[[Sequence[PlacedLeaf]], dict[str, Any]]:
        """A function that gives the op's own attributes for one of these custom calls."""
        in_place = IN_PLACE * self.op.mostly_skips
        return lambda leaves: {
            "flags": [leaf.spec.flags | in_place * self._is_in_place(leaf) for leaf in leaves],
            "result_dtypes": [DTYPE_CODES[leaf.spec.types[0].dtype] for leaf in leaves],
        }

    def _is_in_place(self, leaf: PlacedLeaf) -> bool:
        replaced = self.roles(leaf.spec)[0]
        wanted = (array for array, is_wanted in enumerate(leaf.spec.wanted) if is_wanted)
        return all(array in replaced and leaf.homes[array] == array for array in wanted)

    def lower(self, target: Target, operands: Sequence[Operand]) -> list[Any]:
        return elementwise_lowering.lower(self, target, operands)


class PerLeaf(NamedTuple):
    """Marks a scalar as a vector, which `LeafSpec.scalar_set` indexes."""

    values: Any


def run(
    op: Op,
    math: np.dtype,
    scalars: Sequence[Any],
    members: Sequence[Member],
    reference_reason: str | None = None,
    norms: bool = False,
    kind: type[ElementwiseCall] = ElementwiseCall,
) -> tuple[list[list[Any]], Any]:
    """Returns each member's results, with None for those that it does not want, and the norms."""
    per_leaf = tuple(isinstance(scalar, PerLeaf) for scalar in scalars)
    operands = [s.values if isinstance(s, PerLeaf) else s for s in scalars]
    operands = [widen(jnp.asarray(operand), math) for operand in operands]
    varying = sharding.varying_axes(operands)
    for member in members:
        arrays = [array for array in member.arrays if array is not None]
        operands += arrays if reference_reason else sharding.align(arrays, varying)
    eager = not any(isinstance(operand, jax.core.Tracer) for operand in operands)
    call = kind(op, math, tuple(m.spec for m in members), per_leaf, norms, eager)
    results = primitive.run(call, operands, reference_reason)
    return call.split_results(results), results[-1] if norms else None


def _spread(items: Iterable[Any], masks: Iterable[Sequence[bool]]) -> list[list[Any]]:
    remaining = iter(items)
    return [[next(remaining) if present else None for present in mask] for mask in masks]
