"""Gives a kernel an earlier value in an operand's place, to bypass work that XLA would do."""

from typing import NamedTuple

import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy
from jax.sharding import PartitionSpec

from jax_mta._launch.custom_call import Operand
from jax_mta._launch.dataflow.values import before_constraints, buffer_of, operands_of, producer_of

_HALF_DTYPES = {ir.BF16Type: jnp.bfloat16, ir.F16Type: jnp.float16}


def before_upcast(operand: Operand) -> Operand:
    """Bypasses a cast up from a half type. The kernel converts for free, from fewer bytes."""
    sources = operands_of(operand.value, "convert")
    if not sources or operand.aval.dtype not in (jnp.float32, jnp.float64):
        return operand
    if not (dtype := _HALF_DTYPES.get(type(sources[0].type.element_type))):
        return operand
    return Operand(constrained_like(sources[0], operand.value), operand.aval.update(dtype=dtype))


def before_reshape(operand: Operand) -> Operand:
    """Bypasses a reshape, as XLA would copy it to write in place. pmap reshapes every array."""
    sources = operands_of(operand.value, "reshape")
    if not sources or not sources[0].type.has_static_shape:
        return operand
    source, whole = sources[0], operand.aval.sharding.update(spec=PartitionSpec())
    return Operand(source, operand.aval.update(shape=tuple(source.type.shape), sharding=whole))


class RowSlice(NamedTuple):
    """The rows from `start` to before `stop` of an array."""

    whole: Operand
    start: int
    stop: int


def before_slice(operand: Operand) -> RowSlice | None:
    """Bypasses a slice of whole rows of a product, such as Muon's stack, as XLA would copy it."""
    slicing = producer_of(buffer_of(operand.value))
    if slicing is None or slicing.name != "stablehlo.slice":
        return None
    source, names = slicing.operands[0], ("start_indices", "limit_indices", "strides")
    starts, stops, strides = (list(ir.DenseI64ArrayAttr(slicing.attributes[x])) for x in names)
    if any(starts[1:]) or stops[1:] != source.type.shape[1:] or set(strides) != {1}:
        return None
    # Under MultiSteps the product is in a branch. XLA could fuse anything else with the slice, and
    # never store the whole.
    producer = producer_of(buffer_of(source))
    stored = "stablehlo.dot_general", "stablehlo.case", "stablehlo.optimization_barrier"
    if producer is None or producer.name not in stored:
        return None
    whole = ShapedArray(tuple(source.type.shape), operand.aval.dtype)
    return RowSlice(Operand(source, whole), starts[0], stops[0])


def constrained_like(value: ir.Value, replaced: ir.Value) -> ir.Value:
    """Gives `value` the sharding constraint of the value that it replaces, if that has one."""
    if before_constraints(replaced) == replaced:
        return value
    sharding = ir.OpResult(replaced).owner.attributes["sharding"]
    return sdy.ShardingConstraintOp(value, sharding).result
