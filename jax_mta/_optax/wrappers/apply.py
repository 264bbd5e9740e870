"""Adds updates to parameters."""

from typing import Any

from jax_mta._base.trees import FlatTree
from jax_mta._optax import deferred


def apply_updates(params: Any, updates: Any) -> Any:
    """Returns `params + updates` in the parameters' dtypes, as `optax.apply_updates`.

    Optax's own is already one pass with a jax_mta optimizer, unless the updates are wider than the
    parameters, as with bf16 parameters and f32 gradients. This one is one pass then too.

    >>> import jax.numpy as jnp
    >>> params = apply_updates(jnp.ones(2, jnp.bfloat16), jnp.array([0.5, -0.25]))
    >>> print(params, params.dtype)
    [1.5 0.75] bfloat16
    """
    flat = FlatTree("apply_updates", "params", params)
    pairs = zip(flat.arrays(), flat.flatten_up_to("updates", updates), strict=True)

    def apply(index: int, param: Any, update: Any) -> Any:
        if param is None:
            return None
        new_param = deferred.applied(param, update)
        if new_param is None:
            update = flat.array(index, "updates", update)
            flat.check_shapes(index, params=param, updates=update)
            new_param = param + update
        return new_param.astype(param.dtype)

    return flat.structure.unflatten(apply(index, *pair) for index, pair in enumerate(pairs))
