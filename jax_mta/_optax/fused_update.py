"""Marks one call of a transformation's `update`, so that the step around it is fused."""

import jax
import jax.numpy as jnp
import optax

from jax_mta._base.trees import FlatTree, PyTree
from jax_mta._fuse import marks
from jax_mta._fuse.marks import Mark
from jax_mta._fuse.steps import hook
from jax_mta._optax import deferred


def update(
    caller: str,
    tx: optax.GradientTransformationExtraArgs,
    /,
    updates: optax.Updates,
    state: optax.OptState,
    params: optax.Params | None = None,
    **extra_args: object,
) -> tuple[optax.Updates, optax.OptState]:
    """Returns what `tx.update` does."""
    hook.check()
    grads = FlatTree(caller, "updates", updates)

    def call() -> tuple[PyTree, PyTree]:
        named = marks.named(grads)
        for new, old in zip(named, grads.leaves, strict=True):
            if new is not old and (origin := deferred.find(deferred.Origin, old)):
                deferred.note(new, origin)
        updates, new_state = tx.update(
            grads.structure.unflatten(named), state, params, **extra_args
        )
        # State that is set to a gradient needs a copy, which a kernel can make in passing.
        given = {id(leaf) for leaf in named if isinstance(leaf, jax.core.Tracer)}
        if any(id(leaf) in given for leaf in jax.tree.leaves(new_state)):
            new_state = jax.tree.map(lambda x: jnp.copy(x) if id(x) in given else x, new_state)
        return updates, new_state

    return marks.run(Mark.UPDATE, call, grads, (updates, state, params, extra_args))
