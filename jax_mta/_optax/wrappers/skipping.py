"""Skips steps whose gradients are not finite, with no branch: the kernel does the skipping."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import optax

from jax_mta._base.arguments import chained, check_hyperparameter
from jax_mta._base.dtypes import ResultType
from jax_mta._base.trees import FlatTree, PyTree
from jax_mta._optax import deferred, norm, stock
from jax_mta._optax.freezing import freeze


def update_unless(
    skip: jax.Array,
    caller: str,
    inner: optax.GradientTransformationExtraArgs,
    updates: optax.Updates,
    state: optax.OptState,
    params: optax.Params | None,
    extras: Mapping[str, object],
) -> tuple[optax.Updates, optax.OptState]:
    """Runs `inner`. If `skip` is set, the updates are zero and the state stays as it is."""
    # Our optimizers find the raw gradients in the notes. Others get zeros, and so never a NaN.
    grads = FlatTree(caller, "updates", updates)
    leaves = grads.arrays()
    zeroed = freeze(skip, leaves)
    for result, leaf in zip(zeroed, leaves, strict=True):
        if result is not leaf:
            deferred.note(result, deferred.origin(leaf).skipped_if(skip))
    updates, new_state = inner.update(grads.structure.unflatten(zeroed), state, params, **extras)

    flat = FlatTree(caller, "updates", updates)
    updates = flat.structure.unflatten(freeze(skip, flat.leaves))
    flat = FlatTree(caller, "the new inner state", new_state)
    frozen = freeze(skip, flat.leaves, flat.flatten_up_to("the old", state))
    return updates, flat.structure.unflatten(frozen)


def apply_if_finite(
    inner: optax.GradientTransformation, max_consecutive_errors: int
) -> optax.GradientTransformationExtraArgs:
    """Returns `inner`, skipping steps with NaN or infinite gradients, as `optax.apply_if_finite`.

    Our optimizers skip inside their kernel. Any other `inner` still runs in a skipped step, on
    gradients of zero, so a callback in it still fires.

    Args:
        inner: Any transformation. A skipped step leaves its state alone, and gives updates of zero.
        max_consecutive_errors: After skipping this many steps in a row, it takes the next anyway.

    Returns:
        A transformation whose state is `ApplyIfFiniteState(notfinite_count, last_finite,
        total_notfinite, inner_state)`.

    >>> tx = apply_if_finite(optax.sgd(0.1), 3)
    >>> updates, state = tx.update(jnp.array([1.0, jnp.inf]), tx.init(jnp.zeros(2)))
    >>> print(updates, state.notfinite_count)
    [0. 0.] 1
    """
    check_hyperparameter("apply_if_finite", "max_consecutive_errors", max_consecutive_errors)
    inner = optax.with_extra_args_support(inner)

    def update(updates: PyTree, state: PyTree, params: PyTree = None, **extras: object) -> PyTree:
        errors, _, total, old = chained("apply_if_finite", state, 4)
        grads = FlatTree("apply_if_finite", "updates", updates)
        finite = norm.measure(grads.arrays(), grads.names()).finite
        errors = jnp.where(finite, jnp.zeros((), jnp.int32), optax.safe_increment(errors))
        total = jnp.where(finite, total, optax.safe_increment(total))
        skip = ~(finite | (errors > max_consecutive_errors))
        updates, new = update_unless(skip, grads.caller, inner, updates, old, params, extras)
        flat = FlatTree(grads.caller, "the new inner state", new)
        olds = flat.flatten_up_to("the old", old)
        new = flat.structure.unflatten(map(_keep_weak_type, flat.leaves, olds))
        return updates, optax.ApplyIfFiniteState(errors, finite, total, new)

    original = stock.apply_if_finite(inner, max_consecutive_errors)
    return optax.GradientTransformationExtraArgs(original.init, update)


def _keep_weak_type(new: object, old: object) -> object:
    """Optax's `cond` keeps each leaf's weak type. Changing it would make jit trace again."""
    if not (isinstance(new, jax.Array) and isinstance(old, jax.Array)):
        return new
    if new.dtype != old.dtype or jax.typeof(new).weak_type == jax.typeof(old).weak_type:
        return new
    result = ResultType(old.dtype, jax.typeof(old).weak_type).cast(new)
    if frozen := deferred.find(deferred.Frozen, new):
        deferred.note(result, frozen)
    return result
