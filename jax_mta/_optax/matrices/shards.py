"""Inside a shard_map, makes sure that a device's shard of a leaf holds whole matrices.

A shard's type says along which mesh axes it differs, but not which of its own axes they split. So
only the user can tell a stack that is split by expert from one whose matrices are cut.
"""

from collections.abc import Sequence

import jax
from jax.interpreters.partial_eval import DynamicJaxprTracer
from jax.typing import ArrayLike

from jax_mta._base import sharding
from jax_mta._base.trees import FlatTree, PyTree


def declared(flat: FlatTree, per_device_matrices: PyTree) -> list[bool]:
    """For each leaf, whether the user has said that its shard holds whole matrices."""
    if text := [x for x in jax.tree.leaves(per_device_matrices) if isinstance(x, str)]:
        raise TypeError(
            f"jax_mta.{flat.caller}: per_device_matrices takes bools, not the text {text[0]!r}"
        )
    return flat.mask(per_device_matrices)


def require_replicas(arrays: Sequence[ArrayLike]) -> bool:
    """Raises if a leaf's arrays differ between devices. Returns whether any device has a shard.

    Types may not tell, so `_fuse/steps/shards.py` looks at such a leaf again in the finished step.
    """
    mesh = jax.sharding.get_abstract_mesh()
    manual = {axis for axis in mesh.manual_axes if mesh.shape[axis] > 1}
    if varying := manual & sharding.varying_axes(arrays):
        raise ValueError(sharding.holds_shards(jax.typeof(arrays[0]).shape, varying))
    is_unchecked = manual and not sharding.tracked_axes()
    if is_unchecked and not isinstance(jax.lax.iota("int32", 1), DynamicJaxprTracer):
        raise ValueError(
            "in a shard_map without check_vma, only jax.jit shows whether its shard holds whole "
            "matrices. Put that around the shard_map, or say so with per_device_matrices."
        )
    return bool(manual)
