"""Lets shardings pass through a split call as they would through Optax's arithmetic.

XLA propagates through arithmetic first, and through a custom call only later, along with the
model's products. It also resolves conflicts differently there. So for each leaf the call takes a
*tie*, which is just the sum of the leaf's arrays, and whose values it ignores. XLA gives the tie a
sharding in its usual way, the call's results take that, and the tie is then dropped as dead code.
"""

import collections
import functools
from collections.abc import Collection, Hashable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy

from jax_mta._base.sharding import Shape


class Follower(NamedTuple):
    """An operand or a result, whose `shared` axes are split like those of a leaf's tie."""

    shape: Shape
    leaf: int = 0
    shared: Collection[int] = ()


def ties(
    operands: Sequence[jax.Array],
    leaves: Sequence[int | None],
    replaced: Collection[int],
    by_member: jax.Array | None,
) -> Iterator[jax.Array]:
    """One tie for each leaf. `leaves` gives the leaf of each operand that has a leaf's shape.

    `replaced` are the operands that results replace. `by_member` has only the axes of a vmap.
    """
    by_leaf = collections.defaultdict(list)
    for number, leaf in enumerate(leaves):
        if leaf is not None:
            by_leaf[leaf].append(number)
    for _, numbers in sorted(by_leaf.items()):
        # The state should win over a gradient that is split in another way. XLA settles some
        # conflicts for the first term of a sum, and leaves others to the term that follows.
        state = [number for number in numbers if number in replaced][-1:]
        terms = [operands[number].astype(np.float32) for number in (*state, *numbers, *state)]
        if by_member is not None:
            shape, axes = terms[0].shape, range(by_member.ndim)
            terms.insert(0, jax.lax.broadcast_in_dim(by_member.astype(np.float32), shape, axes))
        yield functools.reduce(jnp.add, terms)


def sharding_rule(operands: Sequence[Follower], results: Sequence[Follower]) -> ir.Attribute:
    """In Shardy's terms, axes that are split alike have the same *factor*."""
    factors: dict[Hashable, int] = {}
    sizes: list[int] = []

    def mapping(name: Hashable, array: Follower) -> ir.Attribute:
        numbers = []
        for axis, size in enumerate(array.shape):
            key = array.leaf if axis in array.shared else name, axis
            if key not in factors:
                factors[key] = len(sizes)
                sizes.append(size)
            numbers.append(factors[key])
        return sdy.TensorMappingAttr.get([sdy.DimMappingAttr.get([each]) for each in numbers])

    # From the end, so that the ties give the shared factors their sizes.
    inputs = [mapping(("operand", i), each) for i, each in enumerate(reversed(operands))][::-1]
    outputs = [mapping(("result", i), each) for i, each in enumerate(results)]
    return sdy.OpShardingRuleAttr.get(sizes, inputs, outputs, is_custom=True)
