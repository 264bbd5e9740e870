"""The one pass over gradients that gives both their norm and whether they are finite."""

import collections
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_mta._base import sharding
from jax_mta._base.dtypes import math_dtype
from jax_mta._base.reporting import Name
from jax_mta._base.trees import FlatTree, has_values
from jax_mta._launch import reduction
from jax_mta._optax import deferred


class Measure(NamedTuple):
    squared_norm: jax.Array  # In f32 or, if any leaf needs it, f64.
    finite: jax.Array


def norm_dtype(*leaves: jax.Array) -> Any:
    return jnp.finfo(jnp.result_type(1.0, *leaves)).dtype


def global_norm(flat: FlatTree) -> jax.Array:
    leaves = flat.arrays()
    dtype = norm_dtype(*jax.tree.leaves(leaves))
    return jnp.sqrt(measure(leaves, flat.names()).squared_norm).astype(dtype)


def measure(leaves: Sequence[Any], names: Sequence[Name]) -> Measure:
    """Reads the raw gradients behind scaled ones. A leaf may be None."""
    groups = collections.defaultdict(list)
    for leaf, name in zip(leaves, names, strict=True):
        if has_values(leaf):
            origin = deferred.origin(leaf)
            told = origin.sharding or sharding.of_concrete([leaf])
            table, row = origin.sums or (None, None)
            key = origin.factors, origin.skips, deferred.Scalars().plus(table)
            groups[key].append(reduction.Source(origin.raw, told, name) if row is None else row)

    math = math_dtype(leaf.dtype for leaf in leaves if has_values(leaf))
    parts = [
        _measure_scaled(*_sums(members, *table), factors, skips, math)
        for (factors, skips, table), members in groups.items()
    ]
    if not parts:
        return Measure(jnp.zeros((), math), jnp.array(True))
    squares, flags = zip(*parts, strict=True)
    return Measure(functools.reduce(jnp.add, squares), functools.reduce(jnp.logical_and, flags))


def _sums(members: Sequence[Any], table: jax.Array | None = None) -> tuple[jax.Array, jax.Array]:
    """Of these rows of the table, or without one, of these sources."""
    if table is None:
        squared, shrunk = reduction.over_all(reduction.SUM_SQUARES, members)
    else:
        squared, shrunk = reduction.over_rows(table, members)
    return squared, shrunk


def _measure_scaled(
    squared: jax.Array,
    shrunk: jax.Array,
    factors: deferred.Scalars,
    skips: deferred.Scalars,
    math: Any,
) -> Measure:
    for skip in skips:  # The leaves stand for zeros then.
        squared, shrunk = jnp.where(skip, 0, squared), jnp.where(skip, 0, shrunk)
    finite = jnp.isfinite(shrunk)
    if factors:
        factor = functools.reduce(jnp.multiply, (f.astype(squared.dtype) for f in factors))
        # The raw squares may overflow where the scaled ones would not.
        restored = factor / reduction.shrinkage(shrunk.dtype)
        overflowed = jnp.isinf(squared)
        squared = jnp.where(overflowed, shrunk, squared)
        weight = jnp.where(overflowed, restored, factor)
        squared = squared * weight * weight
        finite &= (jnp.abs(factor) <= 1) | jnp.isfinite(jnp.sqrt(shrunk) * restored)
    return Measure(squared.astype(math), finite)
