"""The one pass over gradients that gives both their norm and whether they are finite."""

import collections
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_mta._base import sharding
from jax_mta._base.dtypes import math_dtype, safe_sqrt
from jax_mta._base.reporting import Name
from jax_mta._base.trees import FlatTree, has_values
from jax_mta._launch import reduction
from jax_mta._optax import deferred


class Measure(NamedTuple):
    norm: jax.Array  # In f32 or, if any leaf needs it, f64.
    finite: jax.Array


def norm_dtype(*leaves: jax.Array) -> np.dtype:
    return jnp.finfo(jnp.result_type(1.0, *leaves)).dtype


def global_norm(flat: FlatTree) -> jax.Array:
    leaves = flat.arrays()
    dtype = norm_dtype(*jax.tree.leaves(leaves))
    return measure(leaves, flat.names()).norm.astype(dtype)


def measure(leaves: Sequence[jax.Array | None], names: Sequence[Name]) -> Measure:
    """Reads the raw gradients behind scaled ones, so that the scaled ones need not be stored."""
    groups, dtypes = collections.defaultdict(list), []
    for leaf, name in zip(leaves, names, strict=True):
        if leaf is not None and has_values(leaf):
            origin = deferred.origin(leaf)
            declared = origin.sharding or sharding.of_concrete([leaf])
            source = reduction.Reduced(origin.raw, declared, name)
            groups[origin.factors, origin.skips, id(origin.sums)].append((origin, source))
            dtypes.append(leaf.dtype)

    math = math_dtype(dtypes)
    if not groups:
        return Measure(jnp.zeros((), math), jnp.array(True))
    norms, flags = zip(*(_measure_group(group, math) for group in groups.values()), strict=True)
    return Measure(functools.reduce(jnp.hypot, norms), functools.reduce(jnp.logical_and, flags))


def _measure_group(
    group: list[tuple[deferred.Origin, reduction.Reduced]], math: np.dtype
) -> Measure:
    """The kernel's second sum is of shrunk elements, and so is finite exactly if they all are."""
    shared, _ = group[0]
    if shared.sums is None:
        squared, shrunk = reduction.over_all(reduction.SUM_SQUARES, [source for _, source in group])
    else:
        squared, shrunk = reduction.over_rows(shared.sums, [origin.row for origin, _ in group])
    for skip in shared.skips:  # Skipped gradients count as zeros.
        squared, shrunk = jnp.where(skip, 0, squared), jnp.where(skip, 0, shrunk)
    norm, finite = reduction.norm_from(squared, shrunk), jnp.isfinite(shrunk)
    if shared.factors:
        factor = functools.reduce(jnp.multiply, (f.astype(squared.dtype) for f in shared.factors))
        # The raw norm may overflow where the scaled one would not.
        rescued = safe_sqrt(shrunk) * jnp.abs(factor / reduction.shrinkage(shrunk.dtype))
        norm = jnp.where(jnp.isinf(squared), rescued, norm * jnp.abs(factor))
        finite &= (jnp.abs(factor) <= 1) | jnp.isfinite(rescued)
    return Measure(norm.astype(math), finite)
