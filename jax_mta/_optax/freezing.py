"""Keeps the old values on a skipped step, wherever a kernel has not already done so."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_mta._base.dtypes import ResultType
from jax_mta._base.trees import has_values
from jax_mta._optax import deferred


@functools.partial(jax.jit, inline=True)
def _select(skip: jax.Array, kept: Sequence[Any], new: Sequence[Any]) -> list[Any]:
    """Zero stands in for a kept leaf that is None."""

    def select(kept: Any, new: Any) -> Any:
        if kept is None:
            kept = jnp.zeros_like(new)
        if jax.typeof(kept).sharding.spec != jax.typeof(new).sharding.spec:  # As in ZeRO-1.
            kept = jax.sharding.reshard(kept, jax.typeof(new).sharding)
        return jnp.where(skip, kept if kept.dtype == new.dtype else kept.astype(new.dtype), new)

    return list(map(select, kept, new))


def frozen(skip: jax.Array, kept: Sequence[Any], new: list[Any]) -> list[Any]:
    """A `where` around a kernel's result would copy it, so it is only for all the others."""
    others = [
        index
        for index, (a, b) in enumerate(zip(kept, new, strict=True))
        if a is not b and has_values(b) and not deferred.is_frozen(b, a, skip)
    ]
    selected = _select(skip, [kept[i] for i in others], [new[i] for i in others])
    replaced = dict(zip(others, selected, strict=True))
    return [replaced.get(index, leaf) for index, leaf in enumerate(new)]


def typed_like(new: Any, old: Any) -> Any:
    """A `cond` gives a leaf the weak type that it had. Any other would make jit trace again."""
    if not (isinstance(new, jax.Array) and isinstance(old, jax.Array)):
        return new
    ours, theirs = jax.typeof(new), jax.typeof(old)
    if ours.dtype != theirs.dtype or ours.weak_type == theirs.weak_type:
        return new
    result = ResultType(theirs.dtype, theirs.weak_type).cast(new)
    deferred.note_same(result, new)
    return result


def shared_skips(grads: Sequence[Any]) -> deferred.Scalars:
    """The flags under which a wrapper is going to skip the step of all these gradients."""
    skips = {deferred.origin(leaf).skips for leaf in grads if isinstance(leaf, jax.Array)}
    return skips.pop() if len(skips) == 1 else deferred.Scalars()


def honouring(skips: deferred.Scalars, kept: Sequence[Any], new: list[Any]) -> list[Any]:
    """Does that wrapper's selecting for it, and notes so."""
    for skip in skips:
        new = frozen(skip, kept, new)
    for result, old in zip(new, kept, strict=True):
        if result is not old:
            deferred.note_frozen(result, old, skips)
    return new
