"""Freezes results on a skipped step: the state keeps its old values, and the updates are zero."""

import functools
from collections.abc import Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp

from jax_mta._base.trees import has_values
from jax_mta._optax import deferred

T = TypeVar("T")


@functools.partial(jax.jit, inline=True)
def _select(skip: jax.Array, olds: list[jax.Array | None], new: list[jax.Array]) -> list[jax.Array]:
    def select(old: jax.Array | None, new: jax.Array) -> jax.Array:
        old = jnp.zeros_like(new) if old is None else old
        if jax.typeof(old).sharding.spec != jax.typeof(new).sharding.spec:  # As in ZeRO-1.
            old = jax.sharding.reshard(old, jax.typeof(new).sharding)
        return jnp.where(skip, old if old.dtype == new.dtype else old.astype(new.dtype), new)

    return list(map(select, olds, new))


def _needs_select(skip: jax.Array, leaf: object, old: object) -> bool:
    frozen = deferred.find(deferred.Frozen, leaf)
    is_frozen = frozen and frozen.old is old and any(flag is skip for flag in frozen.skips)
    return leaf is not old and has_values(leaf) and not is_frozen


def freeze(skip: jax.Array, leaves: list[T], olds: Sequence[object] = ()) -> list[T]:
    """Returns the leaves, or if `skip` is set, their old values. Those are zero by default.

    A leaf that a kernel has frozen already is returned as it is, as a `where` would copy it.
    """
    olds = olds or [None] * len(leaves)
    todo = [index for index, leaf in enumerate(leaves) if _needs_select(skip, leaf, olds[index])]
    selected = _select(skip, [olds[i] for i in todo], [leaves[i] for i in todo])
    replaced = dict(zip(todo, selected, strict=True))
    return [replaced.get(index, leaf) for index, leaf in enumerate(leaves)]
