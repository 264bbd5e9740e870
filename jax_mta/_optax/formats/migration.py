"""Opens a checkpoint in version 1 of the precision format, for which `init` is no target."""

from collections.abc import Callable

import jax
import optax

from jax_mta._base.trees import PyTree, nodes_of
from jax_mta._optax.formats import stamps
from jax_mta._optax.formats.packed import PackedState, is_packed, pack_state, unpack_state
from jax_mta._optax.formats.precision import VERSION_1, PrecisionState, check_stamp


def restore_version_1(restore: Callable[[PyTree], PyTree], like: PyTree, only: str = "") -> PyTree:
    """Restores a checkpoint whose `PrecisionState` has format version 1, as version 2.

    Only the stamp changes. Version 1 does not record the parameters' dtypes, so make `like` for
    those that the checkpoint was saved with.

    Args:
        restore: Gets a target like `like`, but in version 1, and returns the checkpoint.
        like: The result of `tx.init` or its `jax.eval_shape`, or any tree that holds it.
        only: For a checkpoint that has both versions: text that is in the paths of those in version
            1, such as their label in `optax.partition`.

    Returns:
        The checkpoint, with the structure of `like`.

    Raises:
        ValueError: If the checkpoint was made with other options.

    >>> import jax.numpy as jnp, jax_mta
    >>> like = jax_mta.adamw(0.1, master_weights=True).init(jnp.ones(2, jnp.bfloat16))
    >>> def restore(target):  # Stands for a checkpoint library.
    ...     print(next(iter(target.format))[:12])
    ...     return like
    >>> state = restore_version_1(restore, like)
    precision_v1
    """
    return jax.tree.map(_upgraded, like, restore(_in_version_1(like, only)), is_leaf=_is_ours)


def _is_ours(node: object) -> bool:
    return isinstance(node, PrecisionState | PackedState)


def _in_version_1(like: PyTree, only: str = "") -> PyTree:
    def convert(path: tuple, node: PyTree) -> PyTree:
        if only not in jax.tree_util.keystr(path):
            return node
        if is_packed(node):
            return _repacked(node) if nodes_of(node, PrecisionState) else node
        if not _is_ours(node):
            return node
        stamp = VERSION_1.type_of(stamps.digest_of(node.format))
        return node._replace(format=_placed_like(next(iter(node.format.values())), stamp))

    return jax.tree.map_with_path(convert, like, is_leaf=_is_ours)


def _repacked(like: PackedState) -> PackedState:
    """The stamp lies in a buffer, so the layout changes with it."""
    shapes = jax.eval_shape(lambda x: pack_state(_in_version_1(unpack_state(x))), like)
    return _placed_like(like.buffers[0], shapes)


def _placed_like(array: PyTree, shapes: PyTree) -> PyTree:
    """Orbax reads a target's shardings, and none of its values."""
    placed = getattr(array, "sharding", None)
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=placed), shapes)


def _upgraded(like: PyTree, state: optax.OptState) -> optax.OptState:
    if is_packed(like) and nodes_of(like, PrecisionState):
        unpacked = jax.eval_shape(unpack_state, like), unpack_state(state)
        return pack_state(jax.tree.map(_upgraded, *unpacked, is_leaf=_is_ours), like)
    if not isinstance(like, PrecisionState):
        return state
    check_stamp("restore_version_1", state.format)
    if stamps.digest_of(state.format) != stamps.digest_of(like.format):
        raise ValueError("jax_mta.restore_version_1: the checkpoint was made with other options")
    return state._replace(format=stamps.filled(like.format, *state.format.values()))
