"""Adds updates to parameters."""

import optax

from jax_mta._base.trees import FlatTree


def apply_updates(params: optax.Params, updates: optax.Updates) -> optax.Params:
    """Returns `params + updates` in the parameters' dtypes, as `optax.apply_updates`.

    Optax's function is just as fast. This one also names the leaf in its errors.

    Args:
        params: A tree of arrays. A leaf that is None stays None.
        updates: A tree like `params`, from an optimizer's `update`.

    >>> import jax.numpy as jnp
    >>> params = apply_updates(jnp.ones(2, jnp.bfloat16), jnp.array([0.5, -0.25]))
    >>> print(params, params.dtype)
    [1.5 0.75] bfloat16
    """
    flat = FlatTree("apply_updates", "params", params)
    leaves, update_leaves = flat.arrays(), flat.flatten_up_to("updates", updates)
    for index, (param, update) in enumerate(zip(leaves, update_leaves, strict=True)):
        if param is not None:
            update = flat.array(index, "updates", update)
            flat.check_shapes(index, params=param, updates=update)
            leaves[index] = (param + update).astype(param.dtype)
    return flat.structure.unflatten(leaves)
