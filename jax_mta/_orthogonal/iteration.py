"""The Newton-Schulz iteration on a stack of whole matrices.

A step is `X = Z X`, with `Z = a I + b R + c R R` and `R = X X^T`. The *Gram* form takes several
steps on the small, square `R` alone, as `R = Z R Z`, and applies the product of their `Z`s at once.
"""

import contextlib
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from jax_mta._base.dtypes import HALF_DTYPES
from jax_mta._base.sharding import Shape
from jax_mta._orthogonal import symmetric
from jax_mta._orthogonal.settings import COEFFICIENTS, EPS, STEPS, Iteration
from jax_mta._orthogonal.symmetric import Product

# From this ratio of the sides on, the Gram form takes fewer operations.
_GRAM_ASPECT = 1.5
# Rounding gives `R` negative eigenvalues, which each step makes worse. So `R` is computed afresh
# after this many steps. The first step has the largest coefficients. Runs of 2 and 3 save a tenth
# of the time, but leave a tall matrix with rows of uneven size further off than bf16 does.
_FIRST_RUN, _LATER_RUNS = 1, 2
_LEAST_SCALE = 1e-8  # Optax's bound in the AOL and Schatten preconditionings, whatever `eps` is.


def takes_gram_form(iteration: Iteration, shape: Shape) -> bool:
    """In bf16, that form would be much further from the exact result than the standard one."""
    is_oblong = max(shape[-2:]) >= _GRAM_ASPECT * min(shape[-2:])
    return is_oblong and iteration.dtype != "bfloat16" and (iteration.steps or 0) > 1


def full_products_reason(iteration: Iteration, shape: Shape) -> str | None:
    return iteration.full_products_reason or symmetric.reason_against(shape, iteration.dtype)


def orthogonalize(iteration: Iteration, stack: jax.Array, scalars: jax.Array) -> jax.Array:
    """Returns the stack in the iteration's dtype. `scalars` has a row for each matrix."""
    with jax.numpy_dtype_promotion("standard"):
        if iteration.preconditioning != "frobenius":
            with jax.default_matmul_precision(iteration.precision):
                stack = _preconditioned(iteration.preconditioning, stack, scalars)
        stack = stack.astype(iteration.dtype)
        with _precision(iteration):
            if iteration.steps is None:
                return _traced_steps(iteration, stack, scalars)
            for steps in _runs(iteration.steps, is_gram=takes_gram_form(iteration, stack.shape)):
                stack = _run(iteration, stack, scalars, steps)
            return stack


def _precision(iteration: Iteration) -> contextlib.AbstractContextManager:
    """A precision is about wide operands, and XLA refuses some of them for half types."""
    is_half = jnp.dtype(iteration.dtype) in HALF_DTYPES
    return jax.default_matmul_precision(None if is_half else iteration.precision)


def _runs(steps: int, *, is_gram: bool) -> Iterator[range]:
    """The steps that share one product with the stack. In the standard form, each has its own."""
    starts = [0, *range(_FIRST_RUN, steps, _LATER_RUNS)] if is_gram else list(range(steps))
    return map(range, starts, [*starts[1:], steps])


def _traced_steps(iteration: Iteration, stack: jax.Array, scalars: jax.Array) -> jax.Array:
    steps = scalars[..., STEPS, None, None].astype(np.int32)

    def step(number: jax.Array, stack: jax.Array) -> jax.Array:
        return jnp.where(number < steps, _run(iteration, stack, scalars, range(1)), stack)

    return jax.lax.fori_loop(np.int32(0), steps.max(), step, stack)


def _run(iteration: Iteration, x: jax.Array, scalars: jax.Array, steps: range) -> jax.Array:
    is_tall = x.shape[-2] > x.shape[-1]
    product = symmetric.in_full if full_products_reason(iteration, x.shape) else symmetric.by_halves
    r, q = product(Product(is_tall), scalars, x), None
    for step in steps:
        first = COEFFICIENTS + 3 * step % (scalars.shape[-1] - COEFFICIENTS)
        a, b, c = range(first, first + 3)  # The columns of the scalars that hold them.
        # After a run's first step, `z` leaves out `a I`, whose size would swamp the rest in f16.
        # Each product with it then adds `a` times the other factor.
        z = product(Product(scale=c, added=b, diagonal=a if q is None else None), scalars, r, r)
        times_z = Product(added=None if q is None else a)
        q = z if q is None else product(times_z, scalars, z, q)
        if step != steps[-1]:
            r = product(times_z, scalars, z, product(times_z, scalars, z, r))
    return jnp.einsum("...ij,...kj->...ik", x, q) if is_tall else jnp.matmul(q, x)  # type: ignore[arg-type]


def _preconditioned(preconditioning: str, x: jax.Array, scalars: jax.Array) -> jax.Array:
    """Scales each matrix so that no singular value is above 1."""
    if x.shape[-2] > x.shape[-1]:
        return _preconditioned(preconditioning, x.mT, scalars).mT
    # This changes no result, but the products of a huge matrix would overflow.
    largest = jax.lax.stop_gradient(jnp.abs(x).max((-2, -1), keepdims=True).clip(1))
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
    return jnp.where(
        scalars[..., STEPS, None, None] > 0, small * jax.lax.rsqrt(bound.clip(least)), x
    )
