"""Runs one call of a transformation's `update` as a program."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_mta._base.arguments import warn_if_traced_without_params
from jax_mta._base.eligibility import lies_within
from jax_mta._base.trees import FlatTree
from jax_mta._fuse.interface import Input, Role
from jax_mta._fuse.tracing import Result, run_fused
from jax_mta._optax import deferred, freezing, scaling


def update(
    caller: str, tx: Any, /, updates: Any, state: Any, params: Any = None, **extra_args: Any
) -> tuple[Any, Any]:
    step = _Step(caller, tx, updates, state, params, extra_args)
    # One that keeps no arrays, such as a clip, is seldom the last before the parameters.
    if params is None and any(np.size(leaf) > 1 for leaf in jax.tree.leaves(state)):
        warn_if_traced_without_params(step.grads)
    values = run_fused(caller, step.trace, step.described())
    return (
        tx.update(updates, state, params, **extra_args) if values is None else step.finish(values)
    )


def _redone(leaf: Any) -> Any:
    """The leaf, made again from its origin, so that the program has that work too."""
    origin = deferred.origin(leaf)
    if origin.raw is leaf:
        return leaf
    value = scaling.multiply(origin.raw, origin.factors, leaf.dtype)
    for skip in origin.skips:
        value = jnp.where(skip, 0, value)
    deferred.note_derived(value, leaf)
    return value


def _applied(param: Any, update: Any) -> Any:
    """`param + update` in the parameter's dtype, if that is worth having at hand."""
    # Nothing would drop an unused new parameter from an eager call.
    if not isinstance(param, jax.core.Tracer) or not isinstance(update, jax.Array):
        return None
    if not all(jnp.issubdtype(x.dtype, jnp.inexact) for x in (param, update)):
        return None
    if (new_param := deferred.applied(param, update)) is not None:
        return new_param
    avals = jax.typeof(param), jax.typeof(update)
    if not lies_within(avals[0], avals[1:]) and not lies_within(avals[1], avals[:1]):
        return None
    with jax.numpy_dtype_promotion("standard"):
        total = param + update
    return total if total.dtype == param.dtype else total.astype(param.dtype)


class _Step:
    """One call of `update`. Its results are the updates, the new parameters, and the new state."""

    def __init__(
        self, caller: str, tx: Any, updates: Any, state: Any, params: Any, extras: Mapping[str, Any]
    ) -> None:
        self._tx, self._state, self._extras = tx, state, extras
        self.grads = FlatTree(caller, "updates", updates)
        self._params = FlatTree(caller, "params", params)
        # A wrapper that may skip this step would select every result, unless the program has.
        self._skips = freezing.shared_skips(self.grads.leaves)

    def described(self) -> list[tuple[Any, Input]]:
        inputs = [(leaf, Input()) for leaf in jax.tree.leaves((self._state, self._extras))]
        for flat, is_grad in ((self._params, False), (self.grads, True)):
            for leaf, name in zip(flat.leaves, flat.names(), strict=True):
                origin = deferred.origin(leaf)
                if leaf is not None:
                    shardings = origin.state_sharding, origin.sharding
                    inputs.append((origin.raw, Input(name, is_grad, is_grad, *shardings)))
        return inputs

    def trace(self) -> list[Result]:
        grads, params = (
            flat.structure.unflatten(map(_redone, flat.leaves))
            for flat in (self.grads, self._params)
        )
        updates, state = self._tx.update(grads, self._state, params, **self._extras)
        flat = FlatTree(self.grads.caller, "updates", updates)
        updates, self._updates_structure = flat.leaves, flat.structure
        self._state_structure: Any
        state, self._state_structure = jax.tree.flatten(state)
        self._olds, structure = jax.tree.flatten(self._state)
        if self._state_structure != structure:
            self._olds, self._skips = [None] * len(state), deferred.Scalars()
        for skip in self._skips:
            updates = freezing.frozen(skip, [None] * len(updates), updates)
            state = freezing.frozen(skip, self._olds, state)

        self._targets: Sequence[Any] = [None] * len(updates)
        with contextlib.suppress(ValueError):  # Optax need not look at them.
            self._targets = flat.structure.flatten_up_to(self._params.tree)
        self._targets = list(map(deferred.plain, self._targets))
        self._lands = list(map(deferred.lands, updates))
        return [
            *(Result(update, Role.UPDATE) for update in updates),
            *(
                Result(_applied(param, update), Role.REPLACEMENT, param)
                for param, update in zip(self._targets, updates, strict=True)
            ),
            *(Result(a, Role.REPLACEMENT, b) for a, b in zip(state, self._olds, strict=True)),
        ]

    def finish(self, values: Sequence[Any]) -> tuple[Any, Any]:
        count = len(self._targets)
        updates, new_params, state = values[:count], values[count : 2 * count], values[2 * count :]
        rows = zip(updates, self._targets, new_params, self._lands, strict=True)
        for update, param, new_param, lands in rows:
            if new_param is not None:
                deferred.note_applied(update, param, new_param, lands)
            deferred.note_frozen(update, None, self._skips)
        for new, old in zip(state, self._olds, strict=True):
            if new is not old:
                deferred.note_frozen(new, old, self._skips)
        return self._updates_structure.unflatten(updates), self._state_structure.unflatten(state)
