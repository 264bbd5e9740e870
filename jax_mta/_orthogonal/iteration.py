"""The Newton-Schulz iteration on a stack of whole matrices.

A step is `X = Z X`, with `Z = a I + b R + c R R` and `R = X X^T`. The *Gram* form groups the
steps into *stages*. A stage computes `R` from `X`, takes its steps on the small, square `R` alone,
as `R = Z R Z`, and then multiplies `X` by the product of their `Z`s.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_mta._base.dtypes import HALF_DTYPES
from jax_mta._base.sharding import Shape
from jax_mta._orthogonal import symmetric
from jax_mta._orthogonal.settings import COEFFICIENTS, EPS, STEPS, Iteration
from jax_mta._orthogonal.symmetric import SymmetricProduct

# From this ratio of the sides on, the Gram form takes fewer operations.
_GRAM_ASPECT = 1.5
# The steps in a stage. Each step amplifies the rounding errors of `R`. With three in the last
# stage, a tall matrix with rows of uneven size would come out less exact than in bf16.
_STAGE = 2
# The first stage may have a third step, if its first two multiply a small singular value by at most
# this much. The standard coefficients give 11.9, and those of the Polar Express 33.
_MILD_GROWTH = 12
_MAX_DIVISOR = 2.0**120  # XLA may multiply by its reciprocal, which must not be flushed to zero.
_LEAST_SCALE = 1e-8  # Optax's bound in the AOL and Schatten preconditionings, whatever `eps` is.


def takes_gram_form(iteration: Iteration, shape: Shape) -> bool:
    """In bf16, that form would be much further from the exact result than the standard one."""
    is_oblong = max(shape[-2:]) >= _GRAM_ASPECT * min(shape[-2:])
    return is_oblong and iteration.dtype != "bfloat16" and (iteration.steps or 0) > 1


def first_stage(coefficients: object, stored: Shape, preconditioning: str) -> int:
    """How many steps the first stage may have. Three save a tenth of the time of five steps.

    The errors of `R` grow with its norm, which is least after a division by the Frobenius norm. The
    coefficients that run are a checkpoint's, of which only the `stored` shape is known. A table may
    be as steep as it likes, but three numbers that serve every step cannot be.
    """
    first = jax.tree.leaves(coefficients)[0]
    if preconditioning != "frobenius" or len(stored) > 1 or isinstance(first, jax.core.Tracer):
        return 1
    return _STAGE + 1 if np.ravel(first)[0] ** 2 <= _MILD_GROWTH else 1


def full_products_reason(iteration: Iteration, shape: Shape) -> str | None:
    return iteration.full_products_reason or symmetric.reason_against(shape, iteration.dtype)


def orthogonalize(
    iteration: Iteration, stacks: Sequence[jax.Array], scalars: Sequence[jax.Array]
) -> list[jax.Array]:
    """Returns the stacks in the iteration's dtype. Each has a row of scalars for each matrix.

    Several stacks must take the Gram form, and have one short side.
    """
    with jax.numpy_dtype_promotion("standard"):
        if iteration.preconditioning != "frobenius":
            with jax.default_matmul_precision(iteration.precision):
                scale = functools.partial(_preconditioned, iteration.preconditioning)
                stacks = list(map(scale, stacks, scalars))
        xs, shape = [stack.astype(iteration.dtype) for stack in stacks], stacks[0].shape
        if not full_products_reason(iteration, (sum(x.shape[0] for x in xs), *shape[1:])):
            xs = list(map(symmetric.padded, xs))
        with _precision(iteration):
            if iteration.steps is None:
                xs = [_traced_steps(iteration, xs[0], scalars[0])]
            for steps in _stages(iteration, iteration.steps or 0, shape):
                xs = _stage(iteration, xs, scalars, steps)
    # After a barrier, the last pass can read its leaves in the stack.
    return [
        x if x.shape == old.shape else lax.optimization_barrier(x[tuple(map(slice, old.shape))])
        for x, old in zip(xs, stacks, strict=True)
    ]


def _precision(iteration: Iteration) -> contextlib.AbstractContextManager:
    """A precision is about wide operands, and XLA refuses some of them for half types."""
    is_half = jnp.dtype(iteration.dtype) in HALF_DTYPES
    return jax.default_matmul_precision(None if is_half else iteration.precision)


def _stages(iteration: Iteration, steps: int, shape: Shape) -> Iterator[range]:
    """The steps of each stage. In the standard form, a stage has one."""
    starts = list(range(steps))
    if takes_gram_form(iteration, shape):
        first = max(1, min(iteration.first_stage, steps - _STAGE))
        starts = [0, *range(first, steps, _STAGE)]
    return map(range, starts, [*starts[1:], steps])


def _traced_steps(iteration: Iteration, stack: jax.Array, scalars: jax.Array) -> jax.Array:
    steps = scalars[..., STEPS, None, None].astype(np.int32)

    def step(number: jax.Array, stack: jax.Array) -> jax.Array:
        return jnp.where(number < steps, _stage(iteration, [stack], [scalars], range(1))[0], stack)

    return lax.fori_loop(np.int32(0), steps.max(), step, stack)


def _multiplier(iteration: Iteration, stack: jax.Array) -> Callable[..., jax.Array]:
    is_full = full_products_reason(iteration, stack.shape) or not symmetric.is_padded(stack)
    return symmetric.in_full if is_full else symmetric.by_halves


def _stage(
    iteration: Iteration, xs: Sequence[jax.Array], rows: Sequence[jax.Array], steps: range
) -> list[jax.Array]:
    are_tall = [x.shape[-2] > x.shape[-1] for x in xs]
    triples = zip(xs, rows, are_tall, strict=True)
    r = jnp.concatenate(
        [_multiplier(iteration, x)(SymmetricProduct(tall), own, x) for x, own, tall in triples]
    )
    q = _factor(_multiplier(iteration, r), r, jnp.concatenate(rows), steps)
    qs = jnp.split(q, np.cumsum([len(x) for x in xs[:-1]])) if xs[1:] else [q]
    return [
        jnp.einsum("...ij,...kj->...ik", x, q) if is_tall else jnp.matmul(q, x)
        for x, q, is_tall in zip(xs, qs, are_tall, strict=True)
    ]


def _factor(
    product: Callable[..., jax.Array], r: jax.Array, scalars: jax.Array, steps: range
) -> jax.Array:
    """The product of the steps' `Z`s."""
    q: Any = None
    for step in steps:
        first = COEFFICIENTS + 3 * step % (scalars.shape[-1] - COEFFICIENTS)
        a, b, c = range(first, first + 3)  # The columns of the scalars that hold them.
        # The size of `a I` would swamp the rest of `z` in f16, so each product with `z` adds `a`
        # times the other factor instead. The first step of a short stage is exact enough as it is.
        omits_diagonal = q is not None or len(steps) > _STAGE
        z = product(
            SymmetricProduct(scale=c, added=b, diagonal=None if omits_diagonal else a),
            scalars,
            r,
            r,
        )
        times_z = SymmetricProduct(added=a if omits_diagonal else None)
        if q is not None:
            q = product(times_z, scalars, z, q)
        else:
            q = symmetric.plus_diagonal(z, scalars, a).astype(z.dtype) if omits_diagonal else z
        if step != steps[-1]:
            r = product(times_z, scalars, z, product(times_z, scalars, z, r))
    return q


def _preconditioned(preconditioning: str, x: jax.Array, scalars: jax.Array) -> jax.Array:
    """Scales each matrix so that no singular value is above 1."""
    if x.shape[-2] > x.shape[-1]:
        return _preconditioned(preconditioning, x.mT, scalars).mT
    # This changes no result, but the products of a huge matrix would overflow.
    largest = lax.stop_gradient(jnp.abs(x).max((-2, -1), keepdims=True).clip(1, _MAX_DIVISOR))
    small = x / largest
    if preconditioning == "spectral":
        norm = jnp.linalg.matrix_norm(small, ord=2, keepdims=True)
        return small / (norm + scalars[..., EPS, None, None] / largest)
    gram = small @ small.conj().mT
    if preconditioning == "aol":
        bound = jnp.abs(gram).sum(-1, keepdims=True)
    else:
        bound = jnp.linalg.matrix_norm(gram, keepdims=True)
    least = (_LEAST_SCALE / largest / largest).clip(jnp.finfo(bound.dtype).tiny)
    # In Optax, these two are a part of the first step.
    return jnp.where(scalars[..., STEPS, None, None] > 0, small * lax.rsqrt(bound.clip(least)), x)
