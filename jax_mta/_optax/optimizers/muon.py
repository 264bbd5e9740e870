"""Muon."""

import functools
import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike, DTypeLike
from optax.contrib import MuonDimensionNumbers

from jax_mta._base import reporting
from jax_mta._base.arguments import chained, check_hyperparameter, check_scalar, needs_params
from jax_mta._base.trees import FlatTree, PyTree
from jax_mta._optax import adapters
from jax_mta._optax.builtin import COUPLED_DECAY, Recipe, built_in
from jax_mta._optax.formats.options import StateFormat
from jax_mta._optax.matrices import dimensions, shards
from jax_mta._optax.muon import coefficients
from jax_mta._optax.muon.checks import checked
from jax_mta._optax.muon.coefficients import Coefficients
from jax_mta._optax.muon.momentum import Momentum
from jax_mta._optax.optimizers import sgd
from jax_mta._optax.optimizers.adam import adamw


def scale_by_muon(
    ns_coeffs: Coefficients = coefficients.STANDARD,
    ns_steps: ArrayLike = 5,
    beta: ArrayLike = 0.95,
    eps: ArrayLike = 1e-8,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = True,
    adaptive: bool = False,
    preconditioning: str = "frobenius",
    weight_dimension_numbers: PyTree = None,
    iteration_dtype: DTypeLike | None = None,
    per_device_matrices: PyTree = False,
    seed: ArrayLike | None = None,
    moments: str | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Muon's direction, without a learning rate, as `optax.contrib.scale_by_muon`.

    A jax_mta optimizer that comes next, such as `sgd`, reads the result in its own pass.

    Args:
        ns_coeffs, ns_steps, beta, eps, nesterov: As in `muon`.
        adaptive, preconditioning, iteration_dtype, per_device_matrices: As in `muon`.
        weight_dimension_numbers: As `muon_weight_dimension_numbers`, but every leaf must be a
            matrix or have numbers.

    Returns:
        A transformation whose state is a bare `MuonState`.

    >>> tx, grads = scale_by_muon(iteration_dtype="float32"), jnp.eye(2, 3)
    >>> updates, state = tx.update(grads, tx.init(grads))
    >>> print(jnp.array_str(updates.diagonal(), precision=2))
    [1.11 1.11]
    """
    options = nesterov, adaptive, preconditioning, iteration_dtype
    caller = "scale_by_muon"
    momentum = checked(caller, Momentum(ns_coeffs, ns_steps, beta, eps, mu_dtype, *options))

    def update(updates: PyTree, state: PyTree, params: PyTree) -> tuple[PyTree, PyTree]:
        grads = FlatTree(caller, "updates", updates)
        numbers = dimensions.spread(grads, "weight_dimension_numbers", weight_dimension_numbers)
        return momentum.update(grads, state, numbers, shards.declared(grads, per_device_matrices))

    stored = StateFormat(caller, {"seed": seed, "moments": moments})
    return stored.around(adapters.transformation(momentum.init, update))


def _stock_descent(
    learning_rate: optax.ScalarOrSchedule, weight_decay: ArrayLike, mask: PyTree
) -> optax.GradientTransformationExtraArgs:
    decay = optax.add_decayed_weights(weight_decay, mask)
    return optax.chain(decay, optax.scale_by_learning_rate(learning_rate))


@built_in(_stock_descent, caller="muon")
def _descent(
    learning_rate: optax.ScalarOrSchedule, weight_decay: ArrayLike, mask: PyTree
) -> Recipe:
    """The last pass: the decay, the learning rate, and the addition to the parameter."""
    plain = Recipe(sgd.SGD, lambda step: sgd.Scalars(step.size, 0.0, 1.0), decay_flag=COUPLED_DECAY)
    return plain._replace(squares_gradients=False)


def _shape_factor(consistent_rms: ArrayLike | None, fan_in: int, fan_out: int) -> jax.Array:
    if consistent_rms is None:
        return jnp.asarray(max(1, fan_out / max(fan_in, 1)) ** 0.5)
    return jnp.asarray(max(fan_in, fan_out) ** 0.5 * consistent_rms)


def muon(
    learning_rate: optax.ScalarOrSchedule,
    ns_coeffs: Coefficients = coefficients.STANDARD,
    ns_steps: ArrayLike = 5,
    beta: ArrayLike = 0.95,
    eps: ArrayLike = 1e-8,
    weight_decay: ArrayLike = 0.0,
    weight_decay_mask: PyTree = None,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = True,
    adaptive: bool = False,
    preconditioning: str = "frobenius",
    adam_b1: ArrayLike = 0.9,
    adam_b2: ArrayLike = 0.999,
    adam_eps_root: ArrayLike = 0.0,
    adam_weight_decay: ArrayLike = 0.0,
    adam_learning_rate: optax.ScalarOrSchedule | None = None,
    muon_weight_dimension_numbers: PyTree = None,
    consistent_rms: ArrayLike | None = None,
    iteration_dtype: DTypeLike | None = None,
    per_device_matrices: PyTree = False,
    master_weights: bool | str = False,
    stochastic_rounding: bool = False,
    seed: ArrayLike | None = None,
    moments: str | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Orthogonalized momentum for matrices and AdamW for other leaves, as `optax.contrib.muon`.

        mu = beta * mu + (1 - beta) * g
        update = -learning_rate * (factor * orthogonalized(mu_hat) + weight_decay * p)

    `mu_hat` is as in `nadam`, or in `adam` without `nesterov`. The factor is
    `sqrt(max(1, fan_out / fan_in))`, or else `consistent_rms * sqrt(max(fan_in, fan_out))`.

    "polar_express" is from Amsel et al., "The Polar Express" (arXiv 2505.16932). In eight steps it
    converges for singular values down to a thousandth of the norm. To resume its checkpoint in
    Optax, give that any `ns_coeffs` of shape `(ns_steps, 3)`, as both libraries use the
    coefficients in the state. "dion" has at most five steps.

    Unlike Optax, it does not round the coefficients, the norm and the decay to a half type, and
    "schatten" conjugates a complex matrix. A gradient of any norm up to about 1e37 gives the same
    direction, and a zero one gives zero unless `eps` is 0. An MI200 flushes small f16 values, so it
    iterates in the leaf's dtype, as do f64 and complex leaves and a step under `grad`.

    Under `pmap` or `check_vma=False`, JAX does not say which leaves are replicated, so each device
    repeats the work. Such a `shard_map` has to be inside `jax.jit`. In nested `shard_map`s, only
    the innermost one's devices share the work.

    A process that loads a serialized GPU executable with Muon should first import
    `jax.experimental.pallas.mosaic_gpu`, which tells XLA where that kernel's runtime is.

    Args:
        beta: How much of `mu` a step keeps.
        eps: Added to the norm that a matrix is divided by. It is AdamW's `eps` too.
        nesterov: Whether `mu_hat` looks a step ahead.
        consistent_rms: Chooses the second form of the factor, so that AdamW's learning rate fits.
        adam_b1, adam_b2, adam_eps_root, adam_weight_decay: AdamW's settings.
        adam_learning_rate: AdamW's, if it is not `learning_rate`.
        ns_coeffs: Three numbers for all steps, three for each step, or the name of a preset:
            "standard", "dion" or "polar_express".
        ns_steps: The number of Newton-Schulz steps.
        adaptive: Whether to scale each leaf's update by its inner product with `mu_hat`.
        preconditioning: How a matrix is scaled first: "frobenius", "spectral", "aol" or "schatten".
        muon_weight_dimension_numbers: A tree like the parameters, a prefix of one, or a function
            that gives one. It has `optax.contrib.MuonDimensionNumbers` for Muon's leaves, and None
            for AdamW's. By default, Muon takes the leaves with two axes.
        iteration_dtype: The dtype of the Newton-Schulz steps. By default it is the leaf's, as in
            Optax, but float16 on a GPU, unless `jax.default_matmul_precision` asks for more.
        per_device_matrices: A mask for use inside a `shard_map` or `pmap`. It is True for the
            leaves of which each device has whole matrices of its own, as in a stack that is split
            by expert.
        master_weights, stochastic_rounding, seed, moments: As in `adam`.

    Returns:
        A transformation whose state is a `PartitionState` with "adam" and "muon". The second holds
        `MuonState(count, mu, ns_coeffs)`, `EmptyState()`, and the slots of the decay and the
        learning rate.

    Raises:
        ValueError: For an unknown preset or preconditioning, an `ns_steps` that is not a whole
            number, or an `iteration_dtype` that is not f16, bf16, f32 or f64. From `update`, for a
            leaf with too few axes, dimension numbers that name an axis twice, or a leaf that
            differs between the devices of a `shard_map` and is not in `per_device_matrices`.

    >>> tx, params = muon(1.0, iteration_dtype="float32"), jnp.zeros((2, 8))
    >>> updates, state = tx.update(jnp.eye(2, 8), tx.init(params), params)
    >>> print(jnp.array_str(updates.diagonal(), precision=2))
    [-2.22 -2.22]
    """
    options = nesterov, adaptive, preconditioning, iteration_dtype
    momentum = checked("muon", Momentum(ns_coeffs, ns_steps, beta, eps, mu_dtype, *options))
    descent = _descent(learning_rate, weight_decay, weight_decay_mask)
    adam_rate = learning_rate if adam_learning_rate is None else adam_learning_rate
    of_adam = {"learning_rate": adam_rate, "b1": adam_b1, "b2": adam_b2}
    of_adam |= {"eps_root": adam_eps_root, "weight_decay": adam_weight_decay}
    for name, value in of_adam.items():
        check_hyperparameter("muon", f"adam_{name}", value)
    if consistent_rms is not None:
        check_scalar("muon", "consistent_rms", consistent_rms)
    adam = adamw(**of_adam, eps=eps, mu_dtype=mu_dtype, nesterov=nesterov)
    factor_of = functools.partial(_shape_factor, consistent_rms)

    def partitioned(role: str, tree: PyTree) -> optax.GradientTransformationExtraArgs:
        flat = FlatTree("muon", role, tree, is_leaf=lambda _: False)
        numbers = [MuonDimensionNumbers() if np.ndim(x) == 2 else None for x in flat.leaves]
        if muon_weight_dimension_numbers is not None:
            option = "muon_weight_dimension_numbers"
            numbers = dimensions.spread(flat, option, muon_weight_dimension_numbers)
        labels = flat.structure.unflatten("adam" if x is None else "muon" for x in numbers)
        if (record := reporting.record()) and role != "params":
            record.remarks += _division(flat.paths(), numbers)
        per_device = list(itertools.compress(shards.declared(flat, per_device_matrices), numbers))
        of_matrices = _of_matrices(
            momentum, descent, [*filter(None, numbers)], per_device, factor_of
        )
        return optax.partition({"muon": of_matrices, "adam": adam}, lambda _: labels)

    def update(updates: PyTree, state: PyTree, params: PyTree) -> tuple[PyTree, PyTree]:
        if params is None:
            raise needs_params("muon")
        return partitioned("updates", updates).update(updates, state, params)

    tx = adapters.transformation(lambda params: partitioned("params", params).init(params), update)
    of_params = {"master_weights": master_weights, "stochastic_rounding": stochastic_rounding}
    return StateFormat("muon", {**of_params, "seed": seed, "moments": moments}).around(tx)


def _division(paths: list[str], numbers: list[MuonDimensionNumbers | None]) -> list[str]:
    """For `explain`. An embedding that Muon takes, or a stack that it does not, is easy to miss."""
    parts = {
        "orthogonalizes": [path for path, x in zip(paths, numbers, strict=True) if x],
        "leaves to AdamW": [path for path, x in zip(paths, numbers, strict=True) if not x],
    }
    return [f"muon {verb}: {reporting.in_brief(own)}." for verb, own in parts.items() if own]


def _of_matrices(
    momentum: Momentum,
    descent: optax.GradientTransformationExtraArgs,
    numbers: list[MuonDimensionNumbers],
    per_device: list[bool],
    factor_of: Callable[[int, int], jax.Array],
) -> optax.GradientTransformationExtraArgs:
    """Has the state of Optax's chain: the momentum, the shape's factor, the decay and the rate."""

    def update(updates: PyTree, state: PyTree, params: PyTree) -> tuple[PyTree, PyTree]:
        own, empty, *rest = chained("muon", state, 4)
        grads = FlatTree("muon", "updates", updates, is_leaf=lambda _: False)
        updates, own = momentum.update(grads, own, numbers, per_device, factor_of)
        updates, rest = descent.update(updates, tuple(rest), params)
        return updates, (own, empty, *rest)

    return adapters.transformation(
        lambda params: (momentum.init(params), optax.EmptyState(), *descent.init(params)), update
    )
