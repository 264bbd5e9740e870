"""Lets a kernel on a shard know each element's index in the whole leaf.

It gets 32-bit *words* after each leaf's scalars, in halves that a float holds exactly. The first is
the index of the shard's first element. A pair (n, m) follows for each split axis but the first,
from the last one on: after every n elements of this shard come m of other shards.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jax_mta._base.sharding import Shape

Key = TypeVar("Key", bound=Hashable)


def word_count(leaves: Iterable[Sequence[bool]]) -> int:
    """Takes for each leaf which of its axes may be split. 0 if none is."""
    return max((1 + 2 * sum(split[1:]) for split in leaves if any(split)), default=0)


def appended(
    table: jax.Array,
    leaves: Mapping[int, tuple[Shape, Sequence[tuple[int, Key]]]],
    count: int,
    shard_number: Callable[[Key], jax.Array],
) -> jax.Array:
    """Adds this device's words to the table. `leaves` maps a set of scalars to its leaf's shape,
    and for each axis the number of shards and the key by which `shard_number` finds this one."""
    sets = table.shape[-2]
    fixed = np.zeros((sets, count), np.uint32)
    fixed[:, 1::2] = 1
    by_key: dict[Key, np.ndarray] = {}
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
