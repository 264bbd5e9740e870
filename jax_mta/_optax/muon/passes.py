"""Muon's work on flat leaves, up to the orthogonalized matrices.

One pass advances the momentum and measures each matrix of the direction, which is never stored.
The orthogonalization makes it again, from the gradient and the momentum, as it packs a stack.

A momentum of a half type would give another direction once it is stored, which its norm would not
fit. So there the direction is made from the old momentum, and that is advanced afterwards.
"""

import collections
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_mta._base import sharding
from jax_mta._base.dtypes import ResultType, math_dtype, widen
from jax_mta._ir.rule import rule
from jax_mta._launch.elementwise import Member
from jax_mta._launch.reduction import SUM_SQUARES, norm_from
from jax_mta._optax import deferred
from jax_mta._optax.builtin import leaf_step
from jax_mta._optax.builtin.leaf_step import Step, StepLeaf
from jax_mta._optax.grouping import LeafGroup
from jax_mta._optax.muon.dimensions import Dimensions
from jax_mta._orthogonal import primitive, settings
from jax_mta._orthogonal.primitive import MatrixLeaf, Orthogonalization
from jax_mta._orthogonal.settings import Iteration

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


class Options(NamedTuple):
    coefficients: jax.Array
    steps: ArrayLike
    eps: ArrayLike
    adaptive: bool
    preconditioning: str
    first_stage: int
    dtype: DTypeLike | None


class _Direction(NamedTuple):
    """What is to be orthogonalized: a weighted sum of `arrays`, with the batch axes in front."""

    scalars: jax.Array
    arrays: Sequence[jax.Array]
    mu: jax.Array | None  # The new one. None if it has yet to be advanced.
    stored: jax.Array | None = None  # The direction itself, in the leaf's own order of axes.


class Result(NamedTuple):
    matrices: jax.Array  # In the math dtype.
    mu: jax.Array
    dual_norm: jax.Array | None  # The factor of `adaptive`.


class _CallKey(NamedTuple):
    """What the leaves of one orthogonalization have in common."""

    sides: frozenset[int]  # Tall and wide matrices go together, as devices can share them out so.
    terms: int
    dtype: np.dtype
    math: np.dtype
    skips: deferred.IdentityTuple
    varying: sharding.Axes


def run(
    step: Step,
    options: Options,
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
        directions[i] = _from_stored(options, stored, mu, axes[i])

    calls = collections.defaultdict[_CallKey, list[int]](list)
    for i, leaf in enumerate(leaves):
        operands = [directions[i].scalars, *directions[i].arrays]
        key = _CallKey(
            frozenset(axes[i].fans(leaf.grad.shape)),
            len(directions[i].arrays),
            leaf.update_type.dtype,
            math_dtype(each.dtype for each in operands),
            deferred.origin(leaf.grad).skips,
            sharding.varying_axes(operands),
        )
        calls[key].append(i)
    matrices: dict[int, jax.Array] = {}
    for key, numbers in calls.items():
        members = [MatrixLeaf(axes[i].of_matrices(), leaves[i].name, unchecked[i]) for i in numbers]
        operands = [x for i in numbers for x in (directions[i].scalars, *directions[i].arrays)]
        matrices.update(zip(numbers, _orthogonalized(options, key, members, operands), strict=True))

    late = advanced([i for i in range(len(leaves)) if directions[i].mu is None])
    results = []
    for i, own in sorted(directions.items()):
        x, dual_norm = jnp.moveaxis(matrices[i], axes[i].leading, axes[i].batch), None
        if options.adaptive and own.stored is not None:
            dual_norm = jnp.sum(own.stored.conj().astype(x.dtype) * x)
        results.append(Result(x, late[i][1] if own.mu is None else own.mu, dual_norm))
    return results


def _orthogonalized(
    options: Options, key: _CallKey, leaves: Sequence[MatrixLeaf], operands: Sequence[jax.Array]
) -> list[jax.Array]:
    is_complex = jnp.issubdtype(key.dtype, jnp.complexfloating)
    named = None if is_complex else options.dtype
    iteration = Iteration(
        jnp.dtype(key.dtype if named is None else named).name,
        None if isinstance(options.steps, jax.core.Tracer) else int(np.asarray(options.steps)),
        options.preconditioning,
        options.first_stage,
        jax.default_matmul_precision.value,
        full_products_reason="it is the reference",
    )
    skip = functools.reduce(jnp.logical_or, key.skips) if key.skips else jnp.zeros((), bool)
    call = Orthogonalization(
        tuple(leaves),
        key.terms,
        iteration,
        has_named_dtype=named is not None,
        wide=np.promote_types(key.math, np.complex64) if is_complex else key.math,
        mostly_skips=any(map(deferred.is_mostly_set, key.skips)),
        tracked=sharding.tracked_axes(),
    )
    return primitive.run(call, [skip, *operands])


def _scalars(options: Options, weights: Sequence[ArrayLike], norms: jax.Array) -> jax.Array:
    """A row for each of the norms."""
    dtype = norms.dtype
    row = settings.scalar_row(weights, options.eps, options.steps, options.coefficients, dtype)
    if options.preconditioning != "frobenius":
        return settings.divided(row, jnp.ones_like(norms))
    return settings.divided(row, norms + row[settings.EPS])


def _from_stored(
    options: Options, stored: jax.Array, mu: jax.Array, axes: Dimensions
) -> _Direction:
    direction = jnp.moveaxis(stored, axes.batch, axes.leading)
    wide, own = widen(direction, math_dtype([stored.dtype])), range(len(axes.batch), stored.ndim)
    norms = norm_from(*(term(wide).sum(tuple(own)) for term in SUM_SQUARES.terms))
    return _Direction(_scalars(options, [1], norms), [direction], mu, stored)


def _measured(
    step: Step, options: Options, leaves: Sequence[StepLeaf], axes: Sequence[Dimensions]
) -> Iterator[tuple[int, _Direction]]:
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
    options: Options,
    group: LeafGroup,
    batch_rank: int,
    members: Mapping[int, Member],
    leaves: Sequence[StepLeaf],
) -> Iterator[tuple[int, _Direction]]:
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
    rows = jnp.unstack(_scalars(options, weights, norms), axis=batch_rank)
    for (i, member), mu, scalars in zip(members.items(), new_mus, rows, strict=True):
        grad, _, old_mu = member.arrays
        deferred.note_frozen(mu, leaves[i].moments[0], group.skips)
        yield i, _Direction(scalars, [grad, old_mu if mu is None else mu], mu)
