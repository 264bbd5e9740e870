"""Lets a kernel on a shard know each element's index in the whole leaf.

The kernel gets words for it, as halves, after each leaf's scalars. The first is the index of the
shard's first element. A pair follows for each split axis but the first, from the last one on: after
every so many elements of the shard, so many of other shards are passed over.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

# How an axis is split: into how many shards, and a key by which a device finds which is its own.
Split = tuple[int, Hashable]


def word_count(leaves: Iterable[Sequence[bool]]) -> int:
    """Takes for each leaf which of its axes may be split. 0 if none is."""
    return max((1 + 2 * sum(split[1:]) for split in leaves if any(split)), default=0)


def appended(
    table: jax.Array,
    leaves: Mapping[int, tuple[Sequence[int], Sequence[Split]]],
    count: int,
    shard_number: Callable[[Any], jax.Array],
) -> jax.Array:
    """Runs on each device. `leaves` has their shapes and splits, by their sets of scalars."""
    sets = table.shape[-2]
    fixed = np.zeros((sets, count), np.uint32)
    fixed[:, 1::2] = 1
    by_key: dict[Hashable, np.ndarray] = {}
    for own, (shape, splits) in leaves.items():
        pairs = []
        for axis, (shards, key) in reversed(list(enumerate(splits))):
            if shards > 1:
                inner = math.prod(shape[axis + 1 :])
                stride = -(-shape[axis] // shards) * inner
                pairs += [stride, shape[axis] * inner - stride] * (axis > 0)
                by_key.setdefault(key, np.zeros_like(fixed))[own, 0] = stride
        fixed[own, 1 : 1 + len(pairs)] = pairs
    words = jnp.asarray(fixed)
    for key, strides in by_key.items():
        words += shard_number(key).astype(jnp.uint32) * jnp.asarray(strides)
    halves = jnp.stack([words >> 16, words & 0xFFFF], -1).reshape(sets, -1).astype(table.dtype)
    return jnp.concatenate([table, jnp.broadcast_to(halves, (*table.shape[:-1], 2 * count))], -1)
