"""Makes a call that writes in place wait for the earlier readers of its operands.

XLA copies an array that is overwritten, unless the writer depends on all of its readers. A penalty
in the loss reads the parameters, and yet the optimizer does not depend on the loss. So a call takes
such values as operands that it ignores, and gives a scalar that later calls can wait for.
"""

import math
from collections.abc import Iterable

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from jax_mta._launch.dataflow.values import buffer_of, is_our_call


def _size(value: ir.Value) -> int | None:
    is_known = isinstance(value.type, ir.RankedTensorType) and value.type.has_static_shape
    return math.prod(value.type.shape) if is_known else None


def earlier_readers(overwritten: Iterable[ir.Value]) -> list[ir.Value]:
    """An f32 scalar for each call of ours, and each unused scalar, that comes from these arrays.

    The search follows only values of the array's own size, and scalars. So it stops at the model,
    whose work the gradients wait for anyway.
    """
    block, found = ir.InsertionPoint.current.block, dict[ir.Value, None]()
    pending = list(map(buffer_of, overwritten))
    seen = set(pending)
    while pending:
        value = pending.pop()
        users = (use.owner.operation for use in value.uses)
        for user in (each for each in users if each.block == block):
            if is_our_call(user) and _size(user.results[-1]) == 1:
                found[user.results[-1]] = None
                continue
            for result in user.results:
                if result not in seen and _size(result) in (1, _size(value) or 1):
                    seen.add(result)
                    pending.append(result)
                    if _size(result) == 1 and not any(result.uses):
                        found[result] = None
    return list(map(_as_f32_scalar, found))


def _as_f32_scalar(value: ir.Value) -> ir.Value:
    if value.type.rank:
        value = stablehlo.reshape(ir.RankedTensorType.get([], value.type.element_type), value)
    scalar = ir.RankedTensorType.get([], ir.F32Type.get())
    return value if value.type == scalar else stablehlo.convert(scalar, value)
