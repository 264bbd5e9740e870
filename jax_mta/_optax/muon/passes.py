"""Muon's work on flat leaves, up to the orthogonalized matrices.

One pass advances the momentum and measures each matrix of the direction, which is never stored.
The orthogonalization makes it again, from the gradient and the momentum, as it packs a stack.

A momentum of a half type would give another direction once it is stored, which its norm would not
fit. So there the direction is made from the old momentum, and that is advanced afterwards.
"""

import collections
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_mta._base import sharding
from jax_mta._base.dtypes import ResultType
from jax_mta._ir.rule import rule
from jax_mta._launch.elementwise import Member
from jax_mta._launch.reduction import norm_from
from jax_mta._optax import deferred
from jax_mta._optax.builtin import leaf_step
from jax_mta._optax.builtin.leaf_step import Step, StepLeaf
from jax_mta._optax.grouping import LeafGroup
from jax_mta._optax.matrices.dimensions import Dimensions
from jax_mta._optax.muon.directions import (
    Direction,
    Matrices,
    MuonOptions,
    from_stored,
    orthogonalized,
    scalars,
)

# In a smaller matrix, the two terms of the direction may well cancel in all elements at once. What
# is left is then rounding error, which would differ between the norm and the stack.
_LEAST_ELEMENTS = 8


class Scalars(NamedTuple):
    """The two weights hold the bias corrections and Nesterov's look-ahead."""

    beta: ArrayLike
    one_minus_beta: ArrayLike
    mu_weight: ArrayLike
    grad_weight: ArrayLike


@rule("muon", Scalars, has_norms=True)
def _rule(s: Scalars, flags: int, grad: jax.Array, param: jax.Array, mu: jax.Array) -> tuple:
    mu = s.one_minus_beta * grad + s.beta * mu
    return s.mu_weight * mu + s.grad_weight * grad, mu


MUON = _rule


class Result(NamedTuple):
    matrices: jax.Array  # In the math dtype.
    mu: jax.Array
    dual_norm: jax.Array | None  # The factor of `adaptive`.


def run(
    step: Step,
    options: MuonOptions,
    leaves: Sequence[StepLeaf],
    axes: Sequence[Dimensions],
    unchecked: Sequence[str],
) -> list[Result]:
    def advanced(numbers: list[int]) -> dict[int, tuple[jax.Array, ...]]:
        return dict(
            zip(numbers, leaf_step.run_step(step, [leaves[i] for i in numbers]), strict=True)
        )

    directions = dict(_measured(step, options, leaves, axes))
    for i, (stored, mu) in advanced([i for i in range(len(leaves)) if i not in directions]).items():
        directions[i] = from_stored(options, stored, mu, axes[i])

    matrices = [
        Matrices(
            directions[i],
            axes[i],
            leaf.grad.shape,
            leaf.update_type.dtype,
            deferred.origin(leaf.grad).skips,
            leaf.name,
            unchecked[i],
        )
        for i, leaf in enumerate(leaves)
    ]
    orthogonal = orthogonalized(options, matrices)

    late = advanced([i for i in range(len(leaves)) if directions[i].mu is None])
    results = []
    for i, own in sorted(directions.items()):
        x, dual_norm = orthogonal[i], None
        if options.adaptive and own.stored is not None:
            dual_norm = jnp.sum(own.stored.conj().astype(x.dtype) * x)
        results.append(Result(x, late[i][1] if own.mu is None else own.mu, dual_norm))
    return results


def _measured(
    step: Step, options: MuonOptions, leaves: Sequence[StepLeaf], axes: Sequence[Dimensions]
) -> Iterator[tuple[int, Direction]]:
    """Takes the leaves whose direction need not be stored."""
    if options.adaptive:
        return
    for group, members in leaf_step.grouped(step, leaves).items():
        by_batch = collections.defaultdict[tuple, dict[int, Member]](dict)
        for i, member in members.items() if group.reference_reason is None else ():
            leaf, rank = leaves[i], len(axes[i].batch)
            is_large = math.prod(axes[i].fans(leaf.grad.shape)) >= _LEAST_ELEMENTS
            if is_large and axes[i].batch == axes[i].leading:
                grad, mu = sharding.align([member.arrays[0], member.arrays[2]], group.varying)
                mu_type = member.spec.types[2]
                advances = mu_type.dtype == group.math
                spec = member.spec._replace(
                    given=(True, False, True),
                    wanted=(False, False, advances),
                    types=(ResultType(group.math), None, mu_type),
                    sharding=None if rank else member.spec.sharding,  # It has no axes of a vmap.
                )
                batch = mu.shape[:rank], jax.typeof(mu).sharding.spec[:rank]
                by_batch[batch, advances][i] = Member(spec, (grad, None, mu))
        for ((shape, _), _), own in by_batch.items():
            yield from _measure(step, options, group, len(shape), own, leaves)


def _measure(
    step: Step,
    options: MuonOptions,
    group: LeafGroup,
    batch_rank: int,
    members: Mapping[int, Member],
    leaves: Sequence[StepLeaf],
) -> Iterator[tuple[int, Direction]]:
    run = leaf_step.runner(step, group)

    def advance(arrays: Sequence[Sequence[jax.Array]]) -> tuple[list[jax.Array], jax.Array]:
        own = [Member(x.spec, each) for x, each in zip(members.values(), arrays, strict=True)]
        results, sums = run(step.scalars, own, norms=True)
        return [mu for *_, mu in results], norm_from(sums[:, 0], sums[:, 1])

    for _ in range(batch_rank):  # Each matrix has its own norm.
        advance = jax.vmap(advance)
    new_mus, norms = advance([member.arrays for member in members.values()])
    beta, one_minus_beta, mu_weight, grad_weight = step.scalars
    with jax.numpy_dtype_promotion("standard"):
        if new_mus[0] is None:
            grad_weight, mu_weight = grad_weight + mu_weight * one_minus_beta, mu_weight * beta
        weights = grad_weight * group.grad_scale(), mu_weight
    rows = jnp.unstack(scalars(options, weights, norms), axis=batch_rank)
    for (i, member), mu, row in zip(members.items(), new_mus, rows, strict=True):
        grad, _, old_mu = member.arrays
        deferred.note_frozen(mu, leaves[i].moments[0], group.skips)
        yield i, Direction(row, [grad, old_mu if mu is None else mu], mu)
