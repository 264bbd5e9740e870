"""Tells the kernels how leaves are split on a mesh whose axes are left to XLA."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from jax_mta._base.declared_shardings import declared_shardings
from jax_mta._base.trees import FlatTree
from jax_mta._optax import adapters, deferred


def with_shardings(
    tx: optax.GradientTransformation, shardings: Any, *, grad_shardings: Any = None
) -> optax.GradientTransformationExtraArgs:
    """Tells the jax_mta transformations in `tx` how the leaves are split on a mesh with Auto axes.

    Without it, XLA splits their kernels itself. A warning says so in the few cases where it cannot.

    `shardings` is a tree like the parameters, or a prefix of one, of `NamedSharding`s, or of
    `PartitionSpec`s for the mesh of `jax.set_mesh`. Where the optimizer state is split further than
    the parameters, give the state's. If gradients are then bound to lie otherwise, as arguments of
    the step do, `grad_shardings` says how, and their norm is taken there.

    The state and the values are those of `tx`.

    >>> import jax_mta
    >>> mesh = jax.make_mesh((jax.device_count(),), ("data",), (jax.sharding.AxisType.Auto,))
    >>> split = jax.NamedSharding(mesh, jax.P("data"))
    >>> tx, params = with_shardings(jax_mta.sgd(0.5), split), jnp.ones(mesh.size, device=split)
    >>> updates, state = jax.jit(tx.update)(params, tx.init(params), params)
    >>> updates.tolist()[0]
    -0.5
    """
    inner = adapters.taking_extras(tx)
    both = shardings, shardings if grad_shardings is None else grad_shardings

    def update(updates: Any, state: Any, params: Any = None, **extra_args: Any) -> tuple[Any, Any]:
        # The parameters carry the note too, past transformations that are not ours.
        if params is not None:
            params = noted(FlatTree("with_shardings", "params", params), *both)
        updates = noted(FlatTree("with_shardings", "updates", updates), *both)
        return inner.update(updates, state, params, **extra_args)

    return adapters.with_methods_of(tx, optax.GradientTransformationExtraArgs(tx.init, update))


def noted(flat: FlatTree, shardings: Any, grad_shardings: Any) -> Any:
    """The tree, with leaves that tell a jax_mta function how they lie."""
    leaves = list(flat.leaves)
    columns = (
        declared_shardings(flat, "shardings", shardings),
        declared_shardings(flat, "grad_shardings", grad_shardings),
    )
    for index, (leaf, of_state, own) in enumerate(zip(flat.leaves, *columns, strict=True)):
        if (own or of_state) and isinstance(leaf, jax.core.Tracer):
            leaves[index] = jnp.copy(leaf)  # A note goes by identity, and the caller keeps `leaf`.
            deferred.note_derived(leaves[index], leaf, sharding=own, state_sharding=of_state)
    return flat.structure.unflatten(leaves)
