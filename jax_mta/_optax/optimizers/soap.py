"""SOAP."""

import functools
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.lax import Precision, PrecisionLike
from jax.typing import ArrayLike, DTypeLike

from jax_mta._base.arguments import (
    chained,
    check_count,
    check_flag,
    check_hyperparameter,
    check_scalar,
    needs_params,
)
from jax_mta._base.dtypes import DTYPE_CODES, cast_like, float_dtype, math_dtype
from jax_mta._base.trees import PyTree
from jax_mta._optax import adapters
from jax_mta._optax.formats.options import StateFormat
from jax_mta._optax.soap import step
from jax_mta._optax.soap.matrices import Products
from jax_mta._optax.soap.state import PostDecayState, StateOptions, flattened, without_variables


def scale_by_soap(
    b1: ArrayLike = 0.95,
    b2: ArrayLike = 0.95,
    shampoo_beta: ArrayLike = -1,
    eps: ArrayLike = 1e-8,
    correct_bias: bool = True,
    precondition_frequency: ArrayLike = 10,
    max_precond_dim: int = 10000,
    precondition_1d: bool = False,
    precision: PrecisionLike = Precision.HIGHEST,
    mu_dtype: DTypeLike | None = None,
    qr_dtype: DTypeLike | None = None,
    *,
    batch_axes: PyTree = None,
) -> optax.GradientTransformationExtraArgs:
    """SOAP's direction, without a learning rate or a decay.

    Args:
        b1, b2, shampoo_beta, eps, correct_bias, precondition_frequency: As in `soap`.
        max_precond_dim, precondition_1d, precision, qr_dtype, batch_axes: As in `soap`.
        mu_dtype: The dtype of both moments.

    Returns:
        A transformation whose state is `SOAPState(count, exp_avg, exp_avg_sq, GG, Q)`.

    >>> tx, grads = scale_by_soap(), jnp.array([3.0, -0.5])
    >>> _, state = tx.update(grads, tx.init(grads))
    >>> print(jnp.round(tx.update(grads, state)[0], 3))
    [ 1. -1.]
    """
    rule = b1, b2, shampoo_beta, eps, correct_bias, precondition_frequency, precision
    layout = max_precond_dim, precondition_1d, mu_dtype, qr_dtype, batch_axes
    return StateFormat("scale_by_soap", {}).fused(_direction("scale_by_soap", *rule, *layout))


def soap(
    learning_rate: optax.ScalarOrSchedule = 3e-3,
    b1: ArrayLike = 0.95,
    b2: ArrayLike = 0.95,
    shampoo_beta: ArrayLike = -1,
    eps: ArrayLike = 1e-8,
    weight_decay: ArrayLike = 0.0,
    correct_bias: bool = True,
    precondition_frequency: ArrayLike = 10,
    max_precond_dim: int = 10000,
    precondition_1d: bool = False,
    precision: PrecisionLike = Precision.HIGHEST,
    mu_dtype: DTypeLike | None = None,
    qr_dtype: DTypeLike | None = None,
    *,
    weight_decay_mask: PyTree = None,
    batch_axes: PyTree = None,
) -> optax.GradientTransformationExtraArgs:
    """Adam in the eigenvectors of Shampoo's statistics, with the steps and state of SOAP_JAX 0.2.2.

    The first step only finds the eigenvectors, so its update is zero.

    Args:
        learning_rate: A number or a schedule.
        b1: How much of the first moment a step keeps.
        b2: The same for the second moment.
        shampoo_beta: The same for the statistics. -1 stands for `b2`.
        eps: Added to the root of the second moment.
        weight_decay: Times the learning rate, the share of a parameter that a step takes away.
        correct_bias: Whether to correct the moments for their start at zero.
        precondition_frequency: The number of steps between refreshes of the eigenvectors.
        max_precond_dim: A longer axis is not rotated.
        precondition_1d: Whether to rotate vectors. Otherwise they get Adam's step.
        precision: That of the matrix products, as in `jax.numpy.matmul`.
        mu_dtype: The dtype of both moments. By default it is the leaf's, or f32 for an f16 leaf.
        qr_dtype: The same for the statistics and their eigenvectors.
        weight_decay_mask: An Optax mask, which is True for the leaves that decay.
        batch_axes: The axes that only number matrices, such as that of scanned layers. Each such
            matrix gets statistics of its own. It is a prefix of the parameters, or a function that
            gives one, with an axis, a tuple of axes or None at each leaf.

    Returns:
        A transformation whose state is a tuple: `SOAPState(count, exp_avg, exp_avg_sq, GG, Q)`,
        the learning rate's state, and `PostDecayState(count)`, or `EmptyState()` without a decay.

    Raises:
        ValueError: For a setting outside its range, or f16 as a dtype of the state.
        TypeError: For a setting of the wrong type, or a leaf that is not real and floating-point.

    >>> tx, grads = soap(0.1), jnp.diag(jnp.array([2.0, -1.0]))
    >>> _, state = tx.update(grads, tx.init(grads))
    >>> print(jnp.round(tx.update(grads, state)[0].diagonal(), 3))
    [-0.1  0.1]
    """
    check_hyperparameter("soap", "learning_rate", learning_rate)
    check_scalar("soap", "weight_decay", weight_decay)
    rule = b1, b2, shampoo_beta, eps, correct_bias, precondition_frequency, precision
    layout = max_precond_dim, precondition_1d, mu_dtype, qr_dtype, batch_axes
    direction = _direction("soap", *rule, *layout)
    rate = optax.scale_by_learning_rate(learning_rate)
    # An array may be traced in `update` and not in `init`, so only a number decides the layout.
    decays = not (isinstance(weight_decay, numbers.Real) and weight_decay == 0)

    def init(params: PyTree) -> PyTree:
        last = PostDecayState(jnp.zeros((), jnp.int32)) if decays else optax.EmptyState()
        return direction.init(params), rate.init(params), last

    def update(updates: PyTree, state: PyTree, params: PyTree) -> tuple[PyTree, PyTree]:
        own, of_rate, of_decay = chained("soap", state, 3)
        updates, own = direction.update(updates, own)
        with jax.numpy_dtype_promotion("standard"):
            scaled, of_rate = rate.update(updates, of_rate)
        if decays:
            of_decay = PostDecayState(count := optax.safe_increment(of_decay.count))
            size = learning_rate(count) if callable(learning_rate) else learning_rate
            with jax.numpy_dtype_promotion("standard"):
                share = jnp.where(count == 1, 0, size * weight_decay)
            scaled = _decayed(scaled, params, share, weight_decay_mask)
        return jax.tree.map(cast_like, scaled, updates), (own, of_rate, of_decay)

    return StateFormat("soap", {}).fused(adapters.transformation(init, update))


def _decayed(updates: PyTree, params: PyTree, share: jax.Array, mask: PyTree) -> PyTree:
    if params is None:
        raise needs_params("soap")
    flat = flattened("soap", "updates", updates)
    olds, leaves = flat.flatten_up_to("params", without_variables(params)), list(flat.leaves)
    for index, decays in enumerate(flat.mask(True if mask is None else without_variables(mask))):
        if decays:
            dtype, old = math_dtype([leaves[index].dtype]), flat.array(index, "params", olds[index])
            leaves[index] = leaves[index].astype(dtype) - share.astype(dtype) * old.astype(dtype)
    return jax.tree.unflatten(jax.tree.structure(updates), leaves)


def _direction(
    caller: str,
    b1: Any,
    b2: Any,
    shampoo_beta: Any,
    eps: Any,
    correct_bias: bool,
    frequency: Any,
    precision: PrecisionLike,
    max_precond_dim: Any,
    precondition_1d: bool,
    mu_dtype: DTypeLike | None,
    qr_dtype: DTypeLike | None,
    batch_axes: PyTree,
) -> optax.GradientTransformationExtraArgs:
    for name, value in {"b1": b1, "b2": b2, "shampoo_beta": shampoo_beta, "eps": eps}.items():
        check_scalar(caller, name, value)
    if (
        not isinstance(eps, jax.core.Tracer)
        and np.asarray(eps, np.float32) < np.finfo(np.float32).tiny
    ):
        raise ValueError(f"jax_mta.{caller}: eps must be above 0 in f32, as gradients can be zero")
    frequency = _count(caller, "precondition_frequency", frequency)
    max_precond_dim = _count(caller, "max_precond_dim", max_precond_dim)
    dtypes = _state_dtype(caller, "mu_dtype", mu_dtype), _state_dtype(caller, "qr_dtype", qr_dtype)
    for_vectors = check_flag(caller, "precondition_1d", precondition_1d)
    layout = StateOptions(caller, max_precond_dim, for_vectors, *dtypes, batch_axes)
    rule = b1, b2, shampoo_beta, eps, check_flag(caller, "correct_bias", correct_bias), frequency
    settings = step.Settings(caller, *rule, _products(caller, precision), batch_axes)
    return adapters.transformation(layout.init, lambda g, state, _: step.update(settings, g, state))


def _count(caller: str, name: str, value: Any) -> Any:
    """People write 1e4, and infinity or a huge number for "never"."""
    if type(value) in (int, float) and (value := min(value, 2**31 - 1)) % 1 == 0:
        value = int(value)
    check_count(caller, name, value, least=1)
    return value


def _state_dtype(caller: str, name: str, given: DTypeLike | None) -> np.dtype | None:
    dtype = float_dtype(caller, name, given)
    if dtype is not None and (dtype == np.float16 or dtype not in DTYPE_CODES):
        raise ValueError(
            f"jax_mta.{caller}: {name} cannot be {dtype}, in which the square of a small gradient "
            "is zero. Use bfloat16 or float32."
        )
    return dtype


def _products(caller: str, precision: PrecisionLike) -> Products:
    square = jax.ShapeDtypeStruct((1, 1), np.float32)
    try:
        jax.eval_shape(functools.partial(jnp.dot, precision=precision), square, square)
    except (TypeError, ValueError) as error:
        raise ValueError(f"jax_mta.{caller}: precision cannot be {precision!r}: {error}") from error
    return Products(Precision.HIGHEST if precision in ("highest", "float32") else precision)
