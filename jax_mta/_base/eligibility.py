"""Decides from their types, while tracing, whether a kernel can take a leaf's arrays."""

from collections.abc import Sequence

import jax
from jax.core import ShapedArray

from jax_mta._base import sharding
from jax_mta._base.dtypes import DTYPE_CODES

EMPTY = "the leaf is empty"
SYMBOLIC = "the shape is symbolic"
PLACED_APART = "the leaf's results are not all placed alike"


def placement_reason(aval: ShapedArray) -> str | None:
    if aval.memory_space != jax.memory.Space.Device:
        return "the leaf is not in device memory"
    if any(of.reduced or of.unreduced for of in (aval.sharding.spec, aval.manual_axis_type)):
        return "the leaf is reduced or unreduced over a mesh axis"
    return None


def reference_reason(avals: Sequence[ShapedArray]) -> str | None:
    """Why these arrays of one leaf need the reference; None if a kernel can take them."""
    for aval in avals:
        if aval.dtype not in DTYPE_CODES:
            return f"no kernel takes {aval.dtype}"
        if aval.shape != avals[0].shape:
            return "the leaf's arrays are broadcast against each other"
        if not all(isinstance(size, int) for size in aval.shape):
            return SYMBOLIC
        if aval.size == 0:
            return EMPTY
        if reason := placement_reason(aval):
            return reason
    if sharding.merged_spec(avals) is None:
        return "the leaf's arrays are split in conflicting ways"
    return None
