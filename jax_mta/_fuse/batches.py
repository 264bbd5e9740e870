"""Finds the leading axes that only number things: a vmap's members, or the layers of a stack.

A value that has just those axes is a scalar for each member. The engine takes each member of an
array as a row, with its own scalars and its own sums. Any choice of such *batches* gives the right
values. It only decides what is a scalar, and so what the kernels can do.
"""

import math
from collections.abc import Iterator

from jax.extend.core import Jaxpr, JaxprEqn

from jax_mta._base.sharding import Shape
from jax_mta._ir import jaxprs
from jax_mta._ir.intrinsics import INTRINSICS, difference
from jax_mta._launch.primitive import multi_tensor_p

# Leaves share a launch only if their batches are equal. So an axis that is longer than this is
# taken for one of a matrix, unless all leaves have it.
_MAX_LAYERS = 256


def without_trailing_ones(shape: Shape) -> Shape:
    while shape and shape[-1] == 1:
        shape = shape[:-1]
    return shape


def find(jaxpr: Jaxpr) -> frozenset[Shape]:
    shapes = [x.shape for x in jaxprs.avals(jaxpr.outvars) if getattr(x, "size", 1) != 1]
    given = {getattr(x, "shape", ()) for x in jaxprs.avals(jaxpr.invars, jaxpr.outvars)}
    found, guessed, numbered, crossed = (set[Shape]() for _ in range(4))
    for eqn in jaxprs.all_eqns(jaxpr):
        if eqn.primitive in INTRINSICS and eqn.primitive is not difference:
            numbered.add(jaxprs.avals(eqn.invars)[0].shape[: eqn.params.get("batch_rank", 0)])
        elif eqn.primitive is multi_tensor_p:
            found.add(jaxprs.avals(eqn.invars)[0].shape[: eqn.params["call"].batch_rank])
        elif eqn.primitive.name.startswith("reduce_") and (axes := eqn.params.get("axes")):
            # What is summed over, while later axes are kept, is no batch.
            shape = jaxprs.avals(eqn.invars)[0].shape
            kept = (axis for axis, size in enumerate(shape) if axis not in axes and size > 1)
            crossed.update(shape[: rank + 1] for rank in range(min(axes), max(kept, default=0)))
        for shape, rank in _kept_axes(eqn):
            batch, has_matrices = without_trailing_ones(shape[:rank]), len(shape) - rank > 1
            if batch not in guessed and (
                (has_matrices and math.prod(batch) <= _MAX_LAYERS)
                or (
                    (has_matrices or batch in given)
                    and all(x[:rank] == shape[:rank] for x in shapes)
                )
            ):
                guessed.add(batch)
    found |= guessed - crossed
    # A kernel numbers the elements of a row, so no row may be less than what an intrinsic numbers.
    if numbered:
        found = {batch[: rank + 1] for batch in numbered for rank in range(len(batch))}
    return frozenset(map(without_trailing_ones, found))


def _kept_axes(eqn: JaxprEqn) -> Iterator[tuple[Shape, int]]:
    """Yields an array's shape, and how many leading axes a smaller operand or result has of it."""
    name, operands = eqn.primitive.name, jaxprs.avals(eqn.invars)
    if name.startswith("reduce_") and "axes" in eqn.params:
        shape, axes = operands[0].shape, eqn.params["axes"]
        if 0 < min(axes, default=0) == len(shape) - len(axes):
            yield shape, min(axes)
    elif name == "dot_general":
        axes = tuple(range(jaxprs.avals(eqn.outvars)[0].ndim))
        if axes and all(tuple(own) == axes for own in eqn.params["dimension_numbers"][1]):
            yield operands[0].shape, len(axes)
    elif name == "broadcast_in_dim":
        shape, rank = eqn.params["shape"], len(without_trailing_ones(operands[0].shape))
        if 0 < rank < len(shape) and eqn.params["broadcast_dimensions"][rank - 1] == rank - 1:
            yield shape, rank
