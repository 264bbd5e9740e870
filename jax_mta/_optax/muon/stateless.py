"""`orthogonalize`."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jax_mta._base.trees import FlatTree, PyTree
from jax_mta._fuse import marks
from jax_mta._fuse.marks import Mark
from jax_mta._fuse.steps import hook
from jax_mta._optax import deferred
from jax_mta._optax.matrices import dimensions, shards
from jax_mta._optax.matrices.dimensions import Dimensions
from jax_mta._optax.muon import coefficients, directions
from jax_mta._optax.muon.checks import checked
from jax_mta._optax.muon.coefficients import Coefficients
from jax_mta._optax.muon.directions import Matrices, MuonOptions
from jax_mta._optax.muon.momentum import Momentum
from jax_mta._orthogonal.iteration import first_stage


def orthogonalize(
    tree: PyTree,
    ns_coeffs: Coefficients = coefficients.STANDARD,
    ns_steps: ArrayLike = 5,
    eps: ArrayLike = 1e-8,
    *,
    preconditioning: str = "frobenius",
    weight_dimension_numbers: PyTree = None,
    iteration_dtype: DTypeLike | None = None,
    per_device_matrices: PyTree = False,
) -> PyTree:
    """Muon's Newton-Schulz iteration for each matrix of a tree, with no state and no shape factor.

    Under `jit` it may also be called leaf by leaf. The work around it is fused, as with an
    optimizer of ours.

    Args:
        tree: One array, or any tree of them.
        ns_coeffs, ns_steps, eps, preconditioning, iteration_dtype, per_device_matrices: As in
            `muon`.
        weight_dimension_numbers: As in `scale_by_muon`.

    Returns:
        A tree with the same shapes and dtypes.

    >>> result = orthogonalize(jnp.eye(2, 3), iteration_dtype="float32")
    >>> print(jnp.array_str(result.diagonal(), precision=2))
    [1.11 1.11]
    """
    hook.check()
    given = Momentum(
        ns_coeffs, ns_steps, 0, eps, None, False, False, preconditioning, iteration_dtype
    )
    own, flat = (
        checked("orthogonalize", given),
        FlatTree("orthogonalize", "tree", tree, lambda _: False),
    )
    numbers = dimensions.spread(flat, "weight_dimension_numbers", weight_dimension_numbers)
    per_device, leaves = shards.declared(flat, per_device_matrices), flat.inexact_arrays()

    def apply() -> PyTree:
        table = jnp.asarray(own.ns_coeffs)
        if table.ndim not in (1, 2) or table.shape[-1] != 3:
            raise ValueError(
                "jax_mta.orthogonalize: ns_coeffs must have the shape (3,) or (steps, 3), "
                f"not {table.shape}"
            )
        if table.ndim == 2 and isinstance(ns_steps, jax.core.Tracer):
            raise TypeError(
                "jax_mta.orthogonalize: with rows of ns_coeffs, ns_steps cannot be traced"
            )
        steps = len(table) if table.ndim == 2 else ns_steps
        stage = first_stage(own.ns_coeffs, table.shape, preconditioning)
        options = MuonOptions(table, steps, eps, False, preconditioning, stage, own.iteration_dtype)
        matrices = []
        for index, (leaf, name) in enumerate(zip(leaves, flat.names(), strict=True)):
            with flat.naming(index):
                axes = Dimensions.of(numbers[index], leaf.shape).as_in_muon()
                is_a_shard = not per_device[index] and shards.require_replicas([leaf])
            direction = directions.from_stored(options, leaf, None, axes)
            facts = leaf.shape, leaf.dtype, deferred.IdentityTuple(), name
            matrices.append(
                Matrices(direction, axes, *facts, flat.describe(index) if is_a_shard else "")
            )
        results = zip(directions.orthogonalized(options, matrices), leaves, strict=True)
        return flat.structure.unflatten(new.astype(old.dtype) for new, old in results)

    return marks.run(Mark.UPDATE, apply, flat, leaves)
