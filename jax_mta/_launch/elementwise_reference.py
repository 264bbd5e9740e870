"""Computes an elementwise call with jax.numpy, for derivatives and wherever no kernel runs."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_mta._base.dtypes import widen
from jax_mta._launch.elementwise_types import CallSpec, LeafSpec, PerArray

ResultsAndSums = tuple[Sequence[jax.Array | None], Sequence[ArrayLike]]


def of_call(
    call: CallSpec, operands: Sequence[jax.Array], of_leaf: Callable[..., ResultsAndSums]
) -> list[jax.Array]:
    scalars, leaves = call.split_operands(operands)
    with jax.numpy_dtype_promotion("standard"):
        outcomes = [of_leaf(scalars, *leaf) for leaf in zip(call.leaves, leaves, strict=True)]
    results = [
        result.cast(value)
        for spec, (values, _) in zip(call.leaves, outcomes, strict=True)
        for value, result, wanted in zip(values, spec.types, spec.wanted, strict=True)
        if wanted
    ]
    return [*results, jnp.array([x for _, x in outcomes], call.math)] if call.norms else results


def of_leaf(
    call: CallSpec, scalars: Sequence[jax.Array], spec: LeafSpec, arrays: PerArray[jax.Array]
) -> ResultsAndSums:
    pairs = list(zip(scalars, call.per_leaf, strict=True))
    given = [array for array in arrays if array is not None]
    # A tree may hold thousands of empty leaves, and there is nothing to trace in them.
    is_empty = all(array.size == 0 and array.shape == given[0].shape for array in given)
    if is_empty and all(scalar.ndim == per_leaf for scalar, per_leaf in pairs):
        results = zip(spec.types, spec.wanted, strict=True)
        return [jnp.zeros_like(given[0], t.dtype) if w else None for t, w in results], [
            0
        ] * call.sums
    own = [scalar[spec.scalar_set] if per_leaf else scalar for scalar, per_leaf in pairs]
    wide: PerArray[jax.Array] = [None if x is None else widen(x, call.math) for x in arrays]
    values = call.op.evaluate(own, spec, wide)
    return values, list(map(jnp.sum, call.terms(spec, wide, values) if call.norms else ()))
