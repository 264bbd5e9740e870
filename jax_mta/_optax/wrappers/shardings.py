"""Tells the kernels how leaves are split on a mesh whose axes are left to XLA."""

import jax
import optax

from jax_mta._base.declared_shardings import declared_shardings
from jax_mta._base.reporting import Name
from jax_mta._base.trees import FlatTree, PyTree
from jax_mta._fuse.interface import Label
from jax_mta._fuse.marks import label_p
from jax_mta._optax import adapters, deferred


def with_shardings(
    tx: optax.GradientTransformation, shardings: PyTree, *, grad_shardings: PyTree = None
) -> optax.GradientTransformationExtraArgs:
    """Returns `tx`, and declares to its kernels how the leaves are split on Auto axes.

    You need this only if a warning names it, as when a step's arguments are on different meshes.

    Put it around all jax_mta transformations, but inside `optax.MultiSteps`. With wrong shardings
    the values stay right, but XLA moves the leaves to match them. Under `vmap`, XLA runs the
    update.

    Args:
        tx: Any transformation. Its state and values stay the same.
        shardings: A tree like the parameters, or a prefix of one, of `NamedSharding`s, or of
            `PartitionSpec`s for the mesh of `jax.set_mesh`. Where the optimizer state is split
            further than the parameters, give the state's.
        grad_shardings: The same for the gradients, if they must be split otherwise, as when they
            are arguments of the step. Their norm is then taken on those shards.

    Raises:
        TypeError: From `update`, for what is not a sharding.
        ValueError: From `update`, for a sharding that does not divide its leaf evenly, leaves an
            axis unconstrained, or is a `PartitionSpec` outside `jax.set_mesh`.

    >>> import jax.numpy as jnp, jax_mta
    >>> mesh = jax.make_mesh((jax.device_count(),), ("data",), (jax.sharding.AxisType.Auto,))
    >>> split = jax.NamedSharding(mesh, jax.P("data"))
    >>> tx, params = with_shardings(jax_mta.sgd(0.5), split), jnp.ones(mesh.size, device=split)
    >>> updates, state = jax.jit(tx.update)(params, tx.init(params), params)
    >>> updates.tolist()[0]
    -0.5
    """
    inner = adapters.taking_extras(tx)

    def update(updates: PyTree, state: PyTree, params: PyTree = None, **extras: object) -> PyTree:
        both = shardings, grad_shardings
        if params is not None:  # Their notes outlast transformations that are not ours.
            params = with_noted_shardings(FlatTree("with_shardings", "params", params), *both)
        updates = with_noted_shardings(FlatTree("with_shardings", "updates", updates), *both)
        return inner.update(updates, state, params, **extras)

    return adapters.with_methods_of(tx, optax.GradientTransformationExtraArgs(tx.init, update))


def with_noted_shardings(flat: FlatTree, shardings: PyTree, of_grads: PyTree = None) -> PyTree:
    """Returns the tree with each leaf's declared shardings in its note."""
    leaves = list(flat.leaves)
    states = declared_shardings(flat, "shardings", shardings)
    grads = states if of_grads is None else declared_shardings(flat, "grad_shardings", of_grads)
    for index, (leaf, state, grad) in enumerate(zip(flat.leaves, states, grads, strict=True)):
        if (grad or state) and isinstance(leaf, jax.core.Tracer):
            # The label is for generated kernels, and the note for built-in ones.
            leaves[index] = label_p.bind(leaf, label=Label(Name(), state, grad))
            origin = deferred.origin(leaf)._replace(sharding=grad, state_sharding=state)
            deferred.note(leaves[index], origin)
    return flat.structure.unflatten(leaves)
