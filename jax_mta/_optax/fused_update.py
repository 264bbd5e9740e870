"""Fuses one call of a transformation's `update` with the addition to the parameters."""

import contextlib
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jax_mta._base.arguments import warn_if_traced_without_params
from jax_mta._base.eligibility import lies_within
from jax_mta._base.trees import FlatTree, PyTree
from jax_mta._fuse.interface import Input, Role
from jax_mta._fuse.tracing import Result, run_fused
from jax_mta._optax import deferred, freezing, scaling


def update(
    caller: str,
    tx: optax.GradientTransformationExtraArgs,
    /,
    updates: optax.Updates,
    state: optax.OptState,
    params: optax.Params | None = None,
    **extra_args: object,
) -> tuple[optax.Updates, optax.OptState]:
    """Returns what `tx.update` does, with the new parameters noted on the updates."""
    grads, flat_params = FlatTree(caller, "updates", updates), FlatTree(caller, "params", params)
    # A transformation without arrays in its state, such as a clip, is seldom the last in a chain.
    if params is None and any(np.size(leaf) > 1 for leaf in jax.tree.leaves(state)):
        warn_if_traced_without_params(grads)
    inputs = _state_inputs(caller, state) + [(x, Input()) for x in jax.tree.leaves(extra_args)]
    inputs += _inputs(flat_params, is_grad=False) + _inputs(grads, is_grad=True)
    call = _FlatUpdate(lambda *args: tx.update(*args, **extra_args), grads, state, flat_params)
    if (values := run_fused(caller, call.trace, inputs)) is None:
        return tx.update(updates, state, params, **extra_args)
    return call.finish(values)


def _state_inputs(caller: str, state: optax.OptState) -> list[tuple[jax.Array, Input]]:
    flat = FlatTree(caller, "state", state, is_leaf=lambda _: False)
    pairs = zip(flat.leaves, flat.names(prefix="state"), strict=True)
    return [(leaf, Input(name, is_state=True)) for leaf, name in pairs]


def _inputs(flat: FlatTree, *, is_grad: bool) -> list[tuple[jax.Array, Input]]:
    like = Input(is_leaf=is_grad, is_spare=is_grad)
    return [
        (x.raw, like._replace(name=name, sharding=x.state_sharding, own_sharding=x.sharding))
        for x, name in zip(map(deferred.origin, flat.leaves), flat.names(), strict=True)
        if x.raw is not None
    ]


def _recomputed(leaf: jax.Array) -> jax.Array:
    """Scales and zeroes the raw leaf again, inside the trace, so that this work is fused too."""
    origin = deferred.origin(leaf)
    if origin.raw is leaf:
        return leaf
    value = scaling.multiply(origin.raw, origin.factors, leaf.dtype)
    for skip in origin.skips:
        value = jnp.where(skip, 0, value)
    deferred.note(value, origin)
    return value


def _new_param(param: object, update: object) -> jax.Array | None:
    """`param + update` in the parameter's dtype, or None if the caller had better add them."""
    # Nothing would drop an unused new parameter from an eager call.
    if not isinstance(param, jax.core.Tracer) or not isinstance(update, jax.Array):
        return None
    if not all(jnp.issubdtype(x.dtype, jnp.inexact) for x in (param, update)):
        return None
    if (new_param := deferred.new_param_of(param, update)) is not None:
        return new_param
    avals = jax.typeof(param), jax.typeof(update)
    if not lies_within(avals[0], avals[1:]) and not lies_within(avals[1], avals[:1]):
        return None
    with jax.numpy_dtype_promotion("standard"):
        total = param + update
    return total if total.dtype == param.dtype else total.astype(param.dtype)


class _FlatUpdate:
    """`trace` lists the updates, new parameters and new state. `finish` makes trees of them."""

    def __init__(self, update: Callable, grads: FlatTree, state: PyTree, params: FlatTree) -> None:
        self._update, self._grads, self._state, self._params = update, grads, state, params
        # A wrapper that may skip this step would otherwise copy every result through a `where`.
        self._skips = freezing.shared_skips(grads.leaves)

    def trace(self) -> list[Result]:
        grads, params = (
            flat.structure.unflatten(map(_recomputed, flat.leaves))
            for flat in (self._grads, self._params)
        )
        updates, state = self._update(grads, self._state, params)
        flat = FlatTree(self._grads.caller, "updates", updates)
        updates, self._updates_structure = flat.leaves, flat.structure
        self._state_structure: PyTree
        state, self._state_structure = jax.tree.flatten(state)
        self._olds, structure = jax.tree.flatten(self._state)
        if self._state_structure != structure:  # Then no new leaf can be paired with an old one.
            self._olds, self._skips = [None] * len(state), deferred.IdentityTuple()
        for skip in self._skips:
            updates = freezing.freeze(skip, updates)
            state = freezing.freeze(skip, state, self._olds)

        params = [None] * len(updates)
        with contextlib.suppress(ValueError):  # Optax allows parameters of another structure.
            params = flat.structure.flatten_up_to(self._params.tree)
        self._raw_params = [deferred.param_origin(param).raw for param in params]
        self._are_differences = list(map(deferred.is_difference, updates))
        new_params = map(_new_param, self._raw_params, updates)
        replacements = zip([*new_params, *state], self._raw_params + self._olds, strict=True)
        results = [Result(update, Role.UPDATE) for update in updates]
        return results + [Result(new, Role.REPLACEMENT, old) for new, old in replacements]

    def finish(self, values: Sequence[jax.Array]) -> tuple[optax.Updates, optax.OptState]:
        """Also makes the notes again, as those made in `trace` were on the inner tracers."""
        count = len(self._raw_params)
        updates, new_params, state = values[:count], values[count : 2 * count], values[2 * count :]
        rows = zip(updates, self._raw_params, new_params, self._are_differences, strict=True)
        for update, param, new_param, is_difference in rows:
            if new_param is not None:
                deferred.note_applied(update, param, new_param, is_difference=is_difference)
            deferred.note_frozen(update, None, self._skips)
        for new, old in zip(state, self._olds, strict=True):
            if new is not old:
                deferred.note_frozen(new, old, self._skips)
        return self._updates_structure.unflatten(updates), self._state_structure.unflatten(state)
