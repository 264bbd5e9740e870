"""Inside a shard_map, makes sure that a device's block of a leaf holds whole matrices.

A block's type says along which mesh axes it differs, but not which of its own axes they split. So
only the user can tell a stack that is split by expert from one whose matrices are cut.
"""

from collections.abc import Sequence

import jax
from jax.typing import ArrayLike

from jax_mta._base import reporting, sharding
from jax_mta._base.trees import FlatTree, PyTree


def declared(flat: FlatTree, per_device_matrices: PyTree) -> list[bool]:
    """For each leaf, whether the user has said that its block holds whole matrices."""
    if text := [x for x in jax.tree.leaves(per_device_matrices) if isinstance(x, str)]:
        raise TypeError(
            f"jax_mta.{flat.caller}: per_device_matrices takes bools, not the text {text[0]!r}"
        )
    return flat.mask(per_device_matrices)


def require_replicas(arrays: Sequence[ArrayLike]) -> None:
    """Raises if a leaf's arrays differ between devices, and warns if their types cannot tell."""
    mesh = jax.sharding.get_abstract_mesh()
    manual = {axis for axis in mesh.manual_axes if mesh.shape[axis] > 1}
    if varying := manual & sharding.varying_axes(arrays):
        raise ValueError(
            f"its block of shape {jax.typeof(arrays[0]).shape} differs along "
            f"{sorted(map(str, varying))} of a shard_map, so it may hold only shards of matrices. "
            "Call the optimizer outside the shard_map. If each device has whole matrices of its "
            "own, as in a stack that is split by expert, say so with per_device_matrices."
        )
    if manual and not sharding.tracked_axes():
        reporting.warn_once(
            "under pmap, or a shard_map without check_vma, replicas repeat all of Muon's products, "
            "and a shard of a matrix would be taken for the whole. Call the optimizer under jit, "
            "or turn check_vma on. If each device has whole matrices of its own, say so with "
            "per_device_matrices."
        )
