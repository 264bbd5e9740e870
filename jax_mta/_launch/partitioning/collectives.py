"""Collectives over groups of devices. JAX's own need the axes of a mesh, and there is none here."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

Groups = tuple[tuple[int, ...], ...]  # Of the devices' numbers in the whole program.


def own(by_device: np.ndarray) -> jax.Array:
    """The entry of the device that runs this code."""
    device = _emit(ShapedArray((), np.uint32), lambda *_: stablehlo.partition_id())
    return jax.lax.dynamic_index_in_dim(jnp.asarray(by_device), device, keepdims=False)


def all_reduce(array: jax.Array, groups: Groups, *, is_max: bool) -> jax.Array:
    def emit(result: ir.RankedTensorType, channel: ir.Attribute, value: ir.Value) -> ir.Value:
        operation = stablehlo.AllReduceOp(
            [result], [value], _table(groups), channel_handle=channel, use_global_device_ids=True
        )
        scalar = ir.RankedTensorType.get([], result.element_type)
        body = operation.regions[0].blocks.append(scalar, scalar)
        with ir.InsertionPoint(body):
            stablehlo.return_([(stablehlo.maximum if is_max else stablehlo.add)(*body.arguments)])
        return operation.results[0]

    return _emit(jax.typeof(array), emit, array)


def all_to_all(array: jax.Array, groups: Groups) -> jax.Array:
    """Sends entry `i` of the first axis to the group's member `i`."""

    def emit(result: ir.Type, channel: ir.Attribute, value: ir.Value) -> ir.Value:
        return stablehlo.AllToAllOp(
            [value], 0, 0, len(array), _table(groups), channel_handle=channel
        ).results[0]

    return _emit(jax.typeof(array), emit, array) if len(groups[0]) > 1 else array


def all_gather(array: jax.Array, groups: Groups) -> jax.Array:
    """Concatenates the arrays of the group's members."""

    def emit(result: ir.Type, channel: ir.Attribute, value: ir.Value) -> ir.Value:
        return stablehlo.AllGatherOp(
            [result], [value], 0, _table(groups), channel_handle=channel, use_global_device_ids=True
        ).results[0]

    gathered = ShapedArray((len(groups[0]) * len(array), *array.shape[1:]), array.dtype)
    return _emit(gathered, emit, array) if len(groups[0]) > 1 else array


def _table(groups: Groups) -> ir.Attribute:
    longest = max(map(len, groups))
    padded = np.array([[*group, *[-1] * (longest - len(group))] for group in groups], np.int64)
    return ir.DenseIntElementsAttr.get(padded.data)


def _emit(result: ShapedArray, emit: Callable[..., Any], *operands: jax.Array) -> jax.Array:
    """Traces `emit(result's type, a new channel, *operands)`, which makes a StableHLO operation."""
    return _collective_p.bind(*operands, result=result, emit=emit)


def _lower(
    ctx: mlir.LoweringRuleContext, *values: ir.Value, result: ShapedArray, emit: Callable[..., Any]
) -> Sequence[ir.Value]:
    channel = stablehlo.ChannelHandle.get(ctx.module_context.new_channel(), 1)
    element = mlir.dtype_to_ir_type(result.dtype)
    return [emit(ir.RankedTensorType.get(result.shape, element), channel, *values)]


_collective_p = Primitive("jax_mta_collective")
_collective_p.def_abstract_eval(lambda *avals, result, emit: result)
mlir.register_lowering(_collective_p, _lower, cacheable=False)
