"""Fits the sharding annotations that Flax's boxes hand on from a parameter to its 8-bit scales.

The scales are 32 times shorter on one axis, which a mesh axis may then no longer divide.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax

from jax_mta._base import sharding, windows
from jax_mta._base.trees import PyTree

# A wrong guess leaves scales whole on each device, which is at most a megabyte up to this size.
_MAX_GUESSED_ELEMENTS = 1 << 25
_FIELDS = "names", "out_sharding", "sharding_names"  # Linen's, NNX's, and an older NNX's.


def _field(node: object) -> str | None:
    is_a_box = hasattr(node, "replace") and len(jax.tree.leaves(node, lambda x: x is not node)) == 1
    fields = (x for x in _FIELDS if is_a_box and isinstance(getattr(node, x, 0), tuple | jax.P))
    return next(fields, None)


def fitted(scales: PyTree, params: PyTree) -> PyTree:
    """`scales`, without the annotations of axes on which a shard may end within a block."""

    def fit(param: Any, box: Any) -> Any:
        if not (field := _field(param)) or not jax.tree.leaves(box):
            return box
        names, shape = tuple(getattr(box, field)), jax.tree.leaves(param)[0].shape
        axes = [f"axis {axis}" for axis in range(len(names))]
        counts: dict = {x: _shards(box, names[i], shape, i) for i, x in enumerate(axes)}
        kept = len(windows.blocks_spec(shape, axes, counts))
        if not any(names[kept:]):
            return box
        return box.replace(**{field: (*names[:kept], *[None] * len(names[kept:]))})

    return jax.tree.map(fit, params, scales, is_leaf=lambda x: x is None or bool(_field(x)))


def _shards(box: object, name: str | Sequence[str] | None, shape: sharding.Shape, axis: int) -> int:
    """A logical name, or one of a mesh that comes later, may stand for all devices."""
    mesh = getattr(box, "mesh", None) or jax.sharding.get_abstract_mesh()
    axes = sharding.axes_of([name])
    if axes <= {*mesh.shape}:
        return math.prod(mesh.shape[each] for each in axes)
    if math.prod(shape) > _MAX_GUESSED_ELEMENTS:
        return 1
    return math.gcd(shape[axis], mesh.size if mesh.shape else jax.device_count())
