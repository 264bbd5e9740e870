"""Runs an elementwise op over many leaves, and gives the primitive its rules for such a call."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.mlir import ir
from jax.typing import ArrayLike

from jax_mta._base import sharding
from jax_mta._base.dtypes import widen
from jax_mta._launch import elementwise_lowering, elementwise_reference, kernel_call, primitive
from jax_mta._launch.custom_call import Attributes, Operand, Target
from jax_mta._launch.elementwise_types import CallSpec, LeafSpec, Op, PerArray, PlacedLeaf
from jax_mta._launch.kernel_call import IN_PLACE as IN_PLACE


class Member(NamedTuple):
    """A leaf with its arrays."""

    spec: LeafSpec
    arrays: Sequence[jax.Array | Any]

    @classmethod
    def of(cls, flags: int, arrays: Sequence[Any], types: Sequence[object], **spec: Any) -> Self:
        """Takes None for an array that the leaf lacks, and for a result that it does not want."""
        given, wanted = (tuple(x is not None for x in each) for each in (arrays, types))
        return cls(LeafSpec(flags, given, wanted, tuple(types), **spec), arrays)


class PerLeaf(NamedTuple):
    """Marks a scalar as a vector, which `LeafSpec.scalar_set` indexes."""

    values: ArrayLike


class ElementwiseCall(CallSpec):
    """See `primitive.Call` for what its methods do."""

    @property
    def needs_x64(self) -> bool:
        return self.math == np.float64

    def result_avals(self, avals: Sequence[ShapedArray]) -> list[ShapedArray]:
        scalars, leaves = self.split_operands(avals)
        firsts = [next(filter(None, arrays)) for arrays in leaves]
        results = [
            first.update(dtype=result.dtype, weak_type=result.weak)
            for spec, first in zip(self.leaves, firsts, strict=True)
            for result, wanted in zip(spec.types, spec.wanted, strict=True)
            if wanted
        ]
        results += itertools.compress(scalars[len(scalars) - len(self.buffers) :], self.buffers)
        results += (
            x for each in zip(self.leaves, firsts, strict=True) for x in self.axis_sum_avals(*each)
        )
        if self.norms:
            results.append(self.norms_aval(firsts))
        return results

    def pruned(self, used_results: Sequence[bool]) -> tuple[Self, list[bool]] | None:
        if self.buffers or self.leaves[0].matrices:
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
            needed += itertools.compress(given, spec.given)
            if any(given):
                leaves.append(spec._replace(given=given))
        return dataclasses.replace(self, leaves=tuple(leaves), norms=norms), needed

    def batched(self, *, mapped_scalars: bool) -> Self:
        if mapped_scalars or self.batch_rank or self.norms or self.is_positional:
            return dataclasses.replace(self, batch_rank=self.batch_rank + 1)
        return self  # If vmap maps no scalar, its axis is just a part of each leaf.

    def reference(self, *operands: jax.Array) -> list[jax.Array]:
        if self.batch_rank:
            member = dataclasses.replace(self, batch_rank=self.batch_rank - 1)
            return jax.vmap(member.reference)(*sharding.with_one_leading_split(operands))
        return elementwise_reference.of_call(self, operands, self._leaf_reference)

    def _leaf_reference(
        self, scalars: Sequence[jax.Array], spec: LeafSpec, arrays: PerArray[jax.Array]
    ) -> elementwise_reference.ResultsAndSums:
        return elementwise_reference.of_leaf(self, scalars, spec, arrays)

    def scalar_table(self, target: Target, scalars: Sequence[Operand]) -> Operand:
        return kernel_call.stack_scalars(self, target, scalars)

    def attributes(
        self, target: Target, batches: Sequence[Sequence[PlacedLeaf]]
    ) -> Callable[[Sequence[PlacedLeaf]], Attributes]:
        return lambda leaves: kernel_call.built_in_attributes(self, leaves)

    def lower(self, target: Target, operands: Sequence[Operand]) -> list[ir.Value]:
        return elementwise_lowering.lower(self, target, operands)


def run(
    op: Op,
    math: np.dtype,
    scalars: Sequence[ArrayLike | PerLeaf],
    members: Sequence[Member],
    reference_reason: str | None = None,
    *,
    norms: bool = False,
    kind: type[ElementwiseCall] = ElementwiseCall,
) -> tuple[list[PerArray[jax.Array]], jax.Array | Any]:
    """Returns each member's results, and the norms or None. With a reason, the reference runs."""
    per_leaf = tuple(isinstance(scalar, PerLeaf) for scalar in scalars)
    values = (s.values if isinstance(s, PerLeaf) else s for s in scalars)
    operands = [widen(jnp.asarray(value), math) for value in values]
    varying = sharding.varying_axes(operands)
    for member in members:
        arrays = [array for array in member.arrays if array is not None]
        operands += arrays if reference_reason else sharding.align(arrays, varying)
    call = kind(op, math, tuple(m.spec for m in members), per_leaf, norms)
    results = primitive.run(call, operands, reference_reason)
    return call.split_results(results), results[-1] if norms else None
