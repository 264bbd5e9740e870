"""Dynamic loss scaling, for gradients that are computed in f16."""

import numbers
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from jax_mta._base.arguments import chained, check_hyperparameter
from jax_mta._base.dtypes import dtype_of
from jax_mta._base.trees import FlatTree, PyTree, has_values, nodes_of
from jax_mta._optax import adapters, norm, scaling
from jax_mta._optax.formats.precision import PrecisionState
from jax_mta._optax.wrappers import skipping

# The scale's inverse is multiplied by a clip's factor in f32, and the product must not underflow.
_MAX_SCALE = 2.0**64
# A scale below 1 may come from a run of NaNs, and then makes sound gradients underflow to zero.
_RECOVERY_INTERVAL = 25


class LossScaleState(NamedTuple):
    """The state of `with_loss_scaling`, as a named tuple.

    Attributes:
        scale: The f32 factor for the loss.
        finite_steps: The int32 count of steps since the scale last grew or shrank.
        last_finite: Whether the last gradients were finite.
        inner_state: The state of the wrapped transformation.
    """

    scale: jax.Array
    finite_steps: jax.Array
    last_finite: jax.Array
    inner_state: optax.OptState


def with_loss_scaling(
    inner: optax.GradientTransformation,
    initial_scale: ArrayLike = 2.0**15,
    *,
    growth_factor: ArrayLike = 2.0,
    backoff_factor: ArrayLike = 0.5,
    growth_interval: ArrayLike = 2000,
    min_scale: ArrayLike = 2.0**-14,
) -> optax.GradientTransformationExtraArgs:
    """Returns a transformation that takes the gradients of `loss * loss_scale(state)`.

    For f16 parameters, `inner` gets the gradients in f32, and keeps its state in f32.

    Args:
        inner: Gets the unscaled gradients, so put a clip in here.
        initial_scale: The scale of the first step.
        growth_factor: Multiplies the scale, up to 2**64, after each `growth_interval`.
        backoff_factor: Multiplies the scale if a gradient is NaN or infinite. That step is skipped.
        growth_interval: How many finite steps in a row make the scale grow. Below 1, at most 25.
        min_scale: The least that the scale backs off to. The default is the least normal f16.

    Returns:
        A transformation whose state is a `LossScaleState`.

    Raises:
        TypeError: For a setting that is not a scalar.
        ValueError: For one that is out of range, such as a `growth_factor` below 1 or an
            `initial_scale` below `min_scale`.

    >>> tx = with_loss_scaling(optax.sgd(1.0), 1024.0)
    >>> state = tx.init(jnp.zeros(1))
    >>> updates, state = tx.update(jnp.array([512.0]), state)
    >>> print(updates, loss_scale(tx.update(jnp.array([jnp.inf]), state)[1]))
    [-0.5] 512.0
    """
    inner = adapters.taking_extras(inner)
    _check("min_scale", min_scale, 1 / _MAX_SCALE, _MAX_SCALE)
    least = min_scale if isinstance(min_scale, numbers.Real) else 1 / _MAX_SCALE
    _check("initial_scale", initial_scale, least, _MAX_SCALE)
    _check("growth_factor", growth_factor, 1, _MAX_SCALE)
    _check("backoff_factor", backoff_factor, 1 / _MAX_SCALE, 1)
    _check("growth_interval", growth_interval, 1, jnp.iinfo(jnp.int32).max)

    def init(params: optax.Params) -> LossScaleState:
        scale = jnp.array(initial_scale, jnp.float32)
        # Unscaled gradients do not fit f16, and neither do their averages. Masters see to that.
        has_f16 = any(map(_is_f16, jax.tree.leaves(params)))
        if has_f16 and not nodes_of(jax.eval_shape(inner.init, params), PrecisionState):
            params = jax.tree.map(lambda x: x.astype(np.float32) if _is_f16(x) else x, params)
        return LossScaleState(scale, jnp.zeros((), jnp.int32), jnp.array(True), inner.init(params))

    def update(updates: PyTree, state: PyTree, params: PyTree = None, **extras: object) -> PyTree:
        scale, steps, _, inner_state = chained("with_loss_scaling", state, 4)
        grads = FlatTree("with_loss_scaling", "updates", updates)
        leaves = grads.inexact_arrays()
        dtypes = _unscaled_dtypes(grads, params)
        wide = [jnp.dtype("f4") if dtype == jnp.float16 else dtype for dtype in dtypes]
        unscaled = scaling.scale(leaves, 1 / jnp.asarray(scale), wide)
        finite = norm.measure(unscaled, grads.names()).finite
        updates = grads.structure.unflatten(unscaled)
        updates, inner_state = skipping.update_unless(
            ~finite, grads.caller, inner, updates, inner_state, params, extras
        )
        if jnp.float16 in dtypes and not nodes_of(inner_state, PrecisionState):
            pairs = zip(grads.flatten_up_to("the new updates", updates), dtypes, strict=True)
            narrowed = (x.astype(to) if to == jnp.float16 else x for x, to in pairs)
            updates = grads.structure.unflatten(narrowed)

        steps = jnp.where(finite, optax.safe_increment(steps), 0)
        grows = (steps >= growth_interval) | ((scale < 1) & (steps >= _RECOVERY_INTERVAL))
        grown = jnp.where(grows, jnp.minimum(scale * growth_factor, _MAX_SCALE), scale)
        scale = jnp.where(finite, grown, jnp.maximum(scale * backoff_factor, min_scale))
        steps = jnp.where(grows, 0, steps)
        return updates, LossScaleState(scale.astype(jnp.float32), steps, finite, inner_state)

    return optax.GradientTransformationExtraArgs(init, update)


def loss_scale(state: optax.OptState) -> jax.Array:
    """Returns the factor to multiply the loss by, from the `with_loss_scaling` in an optimizer.

    Args:
        state: The state of an optimizer.

    Raises:
        ValueError: Unless `state` holds exactly one `LossScaleState`.

    >>> tx = optax.chain(with_loss_scaling(optax.sgd(0.1), 1024.0), optax.ema(0.9))
    >>> print(loss_scale(tx.init(jnp.zeros(1))))
    1024.0
    """
    found = nodes_of(state, LossScaleState)
    if len(found) != 1:
        raise ValueError(
            f"jax_mta.loss_scale: the state must hold one with_loss_scaling, not {len(found)}"
        )
    return found[0].scale


def _is_f16(leaf: object) -> bool:
    return dtype_of(leaf) == np.float16


def _check(name: str, value: ArrayLike, least: float | numbers.Real, most: float) -> None:
    check_hyperparameter("with_loss_scaling", name, value)
    if callable(value) or jnp.ndim(value) != 0:
        raise TypeError(f"jax_mta.with_loss_scaling: {name} must be a scalar")
    if not isinstance(value, jax.core.Tracer) and not float(least) <= np.asarray(value) <= most:
        raise ValueError(
            f"jax_mta.with_loss_scaling: {name} must be from {least:g} to {most:g}, not {value}"
        )


def _unscaled_dtypes(grads: FlatTree, params: optax.Params | None) -> list[np.dtype | None]:
    """Widens to the parameters' dtypes, or to f32 without them."""
    leaves = [None] * len(grads.leaves) if params is None else grads.flatten_up_to("params", params)
    least = (getattr(param, "dtype", jnp.float32) for param in leaves)
    with jax.numpy_dtype_promotion("standard"):
        pairs = zip(grads.arrays(), least, strict=True)
        return [jnp.result_type(grad, dtype) if has_values(grad) else None for grad, dtype in pairs]
