"""Muon's work on flat leaves, up to the orthogonalized matrices.

One pass advances the momentum and measures each matrix of the direction, which is never stored.
The orthogonalization makes it again, from the gradient and the new momentum, as it packs a stack.
"""

import collections
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_mta._base import sharding
from jax_mta._base.dtypes import ResultType, abs_square, math_dtype, widen
from jax_mta._ir.rule import rule
from jax_mta._launch.elementwise import Member
from jax_mta._optax import deferred
from jax_mta._optax.builtin import leaf_step
from jax_mta._optax.builtin.leaf_step import Step, StepLeaf
from jax_mta._optax.grouping import LeafGroup
from jax_mta._optax.muon.dimensions import Dimensions
from jax_mta._orthogonal import primitive, settings
from jax_mta._orthogonal.primitive import MatrixLeaf, Orthogonalization
from jax_mta._orthogonal.settings import Iteration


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
    dtype: DTypeLike | None


class _Direction(NamedTuple):
    """What is to be orthogonalized: a weighted sum of `arrays`, with the batch axes in front."""

    scalars: jax.Array
    arrays: Sequence[jax.Array]
    mu: jax.Array
    stored: jax.Array | None = None  # The direction itself, in the leaf's own order of axes.


class Result(NamedTuple):
    matrices: jax.Array  # In the math dtype.
    mu: jax.Array
    dual_norm: jax.Array | None  # The factor of `adaptive`.


def run(
    step: Step, options: Options, leaves: Sequence[StepLeaf], axes: Sequence[Dimensions]
) -> list[Result]:
    directions = dict(_measured(step, options, leaves, axes))
    others = {i: leaf for i, leaf in enumerate(leaves) if i not in directions}
    for i, (whole, mu) in zip(others, leaf_step.run_step(step, [*others.values()]), strict=True):
        directions[i] = _from_stored(options, whole, mu, axes[i])

    calls = collections.defaultdict[tuple, list[int]](list)
    for i, leaf in enumerate(leaves):
        own = directions[i]
        # Tall and wide matrices are in one call, as devices can share them out together.
        shape = frozenset(axes[i].of_matrices().matrix_shape(own.arrays[0].shape))
        math = math_dtype(x.dtype for x in (*own.arrays, own.scalars))
        skips, varying = (
            deferred.origin(leaf.grad).skips,
            sharding.varying_axes([*own.arrays, own.scalars]),
        )
        calls[len(own.arrays), leaf.update_type.dtype, math, skips, varying, shape].append(i)

    results = {}
    for (*key, _), numbers in calls.items():
        members = [MatrixLeaf(axes[i].of_matrices(), leaves[i].name) for i in numbers]
        operands = [x for i in numbers for x in (directions[i].scalars, *directions[i].arrays)]
        for i, x in zip(numbers, _orthogonalized(options, members, operands, *key), strict=True):
            x, stored, dual = (
                jnp.moveaxis(x, axes[i].leading, axes[i].batch),
                directions[i].stored,
                None,
            )
            if options.adaptive and stored is not None:
                dual = jnp.sum(stored.conj().astype(x.dtype) * x)
            results[i] = Result(x, directions[i].mu, dual)
    return [results[i] for i in range(len(leaves))]


def _orthogonalized(
    options: Options,
    leaves: Sequence[MatrixLeaf],
    operands: Sequence[jax.Array],
    terms: int,
    dtype: np.dtype,
    math: np.dtype,
    skips: deferred.IdentityTuple,
    varying: sharding.Axes,
) -> list[jax.Array]:
    is_complex = jnp.issubdtype(dtype, jnp.complexfloating)
    named = None if is_complex else options.dtype
    steps = None if isinstance(options.steps, jax.core.Tracer) else int(options.steps)  # type: ignore[arg-type]
    precision = jax.default_matmul_precision.value
    iteration = Iteration(
        jnp.dtype(dtype if named is None else named).name,
        steps,
        options.preconditioning,
        precision,
        "it is the reference",
    )
    skip = functools.reduce(jnp.logical_or, skips) if skips else jnp.zeros((), bool)
    call = Orthogonalization(
        tuple(leaves),
        terms,
        iteration,
        has_named_dtype=named is not None,
        wide=np.promote_types(math, np.complex64) if is_complex else math,
        mostly_skips=any(map(deferred.is_mostly_set, skips)),
        invariant=sharding.tracked_axes() - varying - sharding.varying_axes([skip]),
    )
    return primitive.run(call, [skip, *operands])


def _scalars(options: Options, weights: Sequence[ArrayLike], squared_norms: jax.Array) -> jax.Array:
    """A row for each of the norms."""
    dtype = squared_norms.dtype
    row = settings.scalar_row(weights, options.eps, options.steps, options.coefficients, dtype)
    if options.preconditioning != "frobenius":
        return settings.divided(row, jnp.ones_like(squared_norms))
    # The inner `where` keeps the derivative finite at a norm of zero.
    is_zero = squared_norms == 0
    norms = jnp.where(is_zero, 0, jnp.sqrt(jnp.where(is_zero, 1, squared_norms)))
    return settings.divided(row, norms + row[settings.EPS])


def _from_stored(
    options: Options, stored: jax.Array, mu: jax.Array, axes: Dimensions
) -> _Direction:
    direction = jnp.moveaxis(stored, axes.batch, axes.leading)
    squares = abs_square(widen(direction, math_dtype([stored.dtype])))
    norms = squares.sum(tuple(range(len(axes.batch), stored.ndim)))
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
            # A momentum that is rounded when it is stored would not give the same direction again.
            is_exact = leaf.moment_types[0].dtype == leaf.update_type.dtype  # type: ignore[union-attr]
            if is_exact and axes[i].batch == axes[i].leading:
                grad, mu = sharding.align([member.arrays[0], member.arrays[2]], group.varying)
                batch = mu.shape[:rank], jax.typeof(mu).sharding.spec[:rank]
                types = None, None, *leaf.moment_types
                declared = None if rank else member.spec.sharding
                own = Member.of(0, (grad, None, mu), types, sharding=declared, name=leaf.name)
                types = ResultType(group.math), *types[1:]
                by_batch[batch][i] = own._replace(spec=own.spec._replace(types=types))
        for (batch, _), own_members in by_batch.items():
            yield from _measure(step, options, group, len(batch), own_members, leaves)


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
        return [mu for *_, mu in results], sums[:, 0]

    for _ in range(batch_rank):  # Each matrix has its own norm.
        advance = jax.vmap(advance)
    new_mus, norms = advance([member.arrays for member in members.values()])
    with jax.numpy_dtype_promotion("standard"):
        weights = step.scalars.grad_weight * group.grad_scale(), step.scalars.mu_weight
    rows = jnp.unstack(_scalars(options, weights, norms), axis=batch_rank)
    for (i, member), mu, scalars in zip(members.items(), new_mus, rows, strict=True):
        deferred.note_frozen(mu, leaves[i].moments[0], group.skips)
        yield i, _Direction(scalars, [member.arrays[0], mu], mu)
