"""Skips steps whose gradients are not finite, with no branch: the kernel does the skipping."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jax_mta._base.arguments import chained
from jax_mta._base.trees import FlatTree
from jax_mta._optax import deferred, norm, stock
from jax_mta._optax.freezing import frozen, typed_like


def update_unless(
    skip: jax.Array,
    inner: optax.GradientTransformationExtraArgs,
    grads: FlatTree,
    state: Any,
    params: Any,
    extra_args: Mapping[str, Any],
) -> tuple[Any, Any]:
    """Runs `inner`. If `skip` is set, the updates are zero and the state stays as it is."""
    # Our optimizers look through this. Others see zeros, and so never meet a NaN.
    leaves = grads.arrays()
    guarded = frozen(skip, [None] * len(leaves), leaves)
    for result, leaf in zip(guarded, leaves, strict=True):
        if result is not leaf:
            deferred.note_derived(result, leaf, skip=skip)
    updates, new_state = inner.update(
        grads.structure.unflatten(guarded), state, params, **extra_args
    )

    flat = FlatTree(grads.caller, "updates", updates)
    updates = flat.structure.unflatten(frozen(skip, [None] * len(flat.leaves), flat.leaves))
    flat = FlatTree(grads.caller, "the new inner state", new_state)
    new_state = flat.structure.unflatten(
        frozen(skip, flat.flatten_up_to("the old", state), flat.leaves)
    )
    return updates, new_state


def apply_if_finite(
    inner: optax.GradientTransformation, max_consecutive_errors: int
) -> optax.GradientTransformationExtraArgs:
    """Skips a step if any gradient is NaN or infinite, as `optax.apply_if_finite`.

    A skipped step gives updates of zero and leaves the inner state alone. After more than
    `max_consecutive_errors` such steps in a row it gives up, and takes the step anyway.

    >>> tx = apply_if_finite(optax.sgd(0.1), 3)
    >>> updates, state = tx.update(jnp.array([1.0, jnp.inf]), tx.init(jnp.zeros(2)))
    >>> print(updates, state.notfinite_count)
    [0. 0.] 1
    """
    inner = optax.with_extra_args_support(inner)

    def update(updates: Any, state: Any, params: Any = None, **extra_args: Any) -> tuple[Any, Any]:
        errors, _, total, inner_state = chained("apply_if_finite", state, 4)
        grads = FlatTree("apply_if_finite", "updates", updates)
        finite = norm.measure(grads.arrays(), grads.names()).finite
        errors = jnp.where(finite, jnp.zeros((), jnp.int32), optax.safe_increment(errors))
        total = jnp.where(finite, total, optax.safe_increment(total))
        skip = ~(finite | (errors > max_consecutive_errors))
        updates, new = update_unless(skip, inner, grads, inner_state, params, extra_args)
        flat = FlatTree("apply_if_finite", "the new inner state", new)
        leaves = map(typed_like, flat.leaves, flat.flatten_up_to("the old", inner_state))
        new = flat.structure.unflatten(leaves)
        return updates, optax.ApplyIfFiniteState(errors, finite, total, new)

    original = stock.apply_if_finite(inner, max_consecutive_errors)
    return optax.GradientTransformationExtraArgs(original.init, update)
