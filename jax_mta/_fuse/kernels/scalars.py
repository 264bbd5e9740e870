"""Writes a step's many scalar results in one launch, where XLA would take a kernel for each.

Such are the logged norms of all leaves, and the zeros that Adafactor has for each leaf.
"""

import collections
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jax_mta._base.dtypes import DTYPE_CODES
from jax_mta._base.slots import input_slot, output_slot, slot_mask
from jax_mta._fuse.graph import Node
from jax_mta._fuse.kernels.values import Values
from jax_mta._launch.custom_call import AUXILIARY, launch
from jax_mta._native.backends import PACK

MANY = 8


def written_together(
    values: Values, results: Mapping[int, Node]
) -> Iterator[tuple[int, jax.Array]]:
    """Takes those results that are one float each, and that XLA would not compute in passing."""
    by_dtype = collections.defaultdict[np.dtype, list[int]](list)
    for index, node in results.items():
        is_ready = node.op == "constant" or node in values.elements
        if is_ready and not node.batch and node.dtype in (np.float32, np.float64):
            by_dtype[node.dtype].append(index)
    for dtype, indices in by_dtype.items():
        if (count := len(indices)) < MANY:
            continue
        vector: Any = values.vector([results[index] for index in indices], ())
        attributes = {
            "flags": [0] * count,
            "slots": [slot_mask([input_slot(0), output_slot(0)])] * count,
            "result_dtypes": [DTYPE_CODES[dtype]] * count,
            "scalar_sets": [0] * count,
            "views": [x for i in range(count) for x in (1 + i, i, i + 1, count)],
            AUXILIARY: 1,
        }
        weights: Any = np.array([1, -0.0, 0], dtype)  # Adding -0 changes no bit.
        types = [jax.ShapeDtypeStruct((), dtype)] * count
        yield from zip(
            indices, launch(PACK, [weights, *[vector] * count], types, attributes, 0), strict=False
        )
