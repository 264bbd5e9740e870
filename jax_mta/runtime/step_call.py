"""An optimizer step over many leaves, as the primitive sees it.

A leaf's arrays are its gradient, its parameter and its moments, in that order. Its results are the
update, the new parameter and the new moments. The call's operands are the scalars, then the arrays
that each leaf has.
"""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import primitives
from jax.interpreters import mlir

from jax_mta.runtime import step_lowering
from jax_mta.runtime.backends import Backend
from jax_mta.runtime.custom_call import Operand
from jax_mta.runtime.eligibility import widen

T = TypeVar("T")


class StepOp(NamedTuple):
    """The Python side of a functor in ffi/ops."""

    name: str
    # A NamedTuple with the fields of the functor's Scalars, starting with grad_scale.
    scalars: Any
    # (scalars, flags, grad, param, *moments) -> (update, *moments), in the math dtype.
    reference: Callable[..., tuple[Any, ...]]
    # The flags under which the update depends on the parameter.
    param_flags: int = 0


class ResultType(NamedTuple):
    dtype: np.dtype
    weak: bool = False


class LeafSpec(NamedTuple):
    """Each tuple has one entry per array."""

    flags: int
    given: tuple[bool, ...]
    wanted: tuple[bool, ...]
    types: tuple[Any, ...]  # A ResultType wherever a result is wanted, and always for the update.


def _cast(array: jax.Array, result: ResultType) -> jax.Array:
    if not result.weak:
        return array.astype(result.dtype)
    # jax.numpy has no way to ask for a weak type.
    return primitives.convert_element_type_p.bind(
        array, new_dtype=result.dtype, weak_type=True, sharding=None
    )


@dataclasses.dataclass(frozen=True)
class StepCall:
    op: StepOp
    math: np.dtype
    leaves: tuple[LeafSpec, ...]
    # An eager call is compiled alone, so XLA has nothing to fuse its updates into.
    eager: bool = False

    def __repr__(self) -> str:
        return f"{self.name}[{self.leaf_count} leaves, {self.math}]"

    @property
    def name(self) -> str:
        return self.op.name

    @property
    def leaf_count(self) -> int:
        return len(self.leaves)

    @property
    def scalar_count(self) -> int:
        return len(self.op.scalars._fields)

    def split_operands(self, operands: Sequence[T]) -> tuple[Sequence[T], list[list[Any]]]:
        """The scalars, and each leaf's arrays with None for those that it lacks."""
        arrays = operands[self.scalar_count :]
        return operands[: self.scalar_count], _spread(arrays, (s.given for s in self.leaves))

    def split_results(self, results: Sequence[Any]) -> list[list[Any]]:
        return _spread(results, (spec.wanted for spec in self.leaves))

    def result_avals(self, avals: Sequence[ShapedArray]) -> list[ShapedArray]:
        return [
            aval.update(dtype=result.dtype, weak_type=result.weak)
            for spec, arrays in zip(self.leaves, self.split_operands(avals)[1], strict=True)
            for aval, result, wanted in zip(arrays, spec.types, spec.wanted, strict=True)
            if wanted
        ]

    def reference(self, *operands: jax.Array) -> list[jax.Array]:
        values, leaves = self.split_operands(operands)
        scalars = self.op.scalars(*values)
        with jax.numpy_dtype_promotion("standard"):
            return [
                result
                for spec, arrays in zip(self.leaves, leaves, strict=True)
                for result in self._leaf_reference(scalars, spec, arrays)
            ]

    def _leaf_reference(self, scalars: Any, spec: LeafSpec, arrays: list[Any]) -> Iterator[Any]:
        wide: list[Any] = [None if a is None else widen(a, self.math) for a in arrays]
        grad, param, *moments = wide
        update, *moments = self.op.reference(
            scalars, spec.flags, grad * scalars.grad_scale, param, *moments
        )
        update = _cast(update, spec.types[0])
        new_param = param + update if spec.wanted[1] else None
        results: tuple[Any, ...] = update, new_param, *moments
        for result, result_type, wanted in zip(results, spec.types, spec.wanted, strict=True):
            if wanted:
                yield _cast(result, result_type)

    def pruned(self, used_results: Sequence[bool]) -> tuple["StepCall", list[bool]]:
        leaves = []
        needed = [True] * self.scalar_count
        for spec, used in zip(self.leaves, self.split_results(used_results), strict=True):
            wanted = tuple(map(bool, used))
            given = [has and any(wanted) for has in spec.given]
            given[1] &= wanted[1] or bool(spec.flags & self.op.param_flags)
            needed += [keep for keep, had in zip(given, spec.given, strict=True) if had]
            if any(wanted):
                leaves.append(spec._replace(given=tuple(given), wanted=wanted))
        return dataclasses.replace(self, leaves=tuple(leaves)), needed

    def lower(
        self, ctx: mlir.LoweringRuleContext, backend: Backend, operands: Sequence[Operand]
    ) -> list[Any]:
        return step_lowering.lower(self, ctx, backend, operands)


def _spread(items: Iterable[Any], masks: Iterable[Sequence[bool]]) -> list[list[Any]]:
    remaining = iter(items)
    return [[next(remaining) if present else None for present in mask] for mask in masks]
