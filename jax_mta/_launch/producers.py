"""Reads from the lowered program where an operand lies: in host memory, or split over devices."""

import math
from typing import NamedTuple

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy

from jax_mta._launch.custom_call import Operand
from jax_mta._launch.dataflow.values import buffer_of, call_target, producer_of


def is_moved_in(operand: Operand) -> bool:
    """Whether it is an argument after a device_put, in a program that uses host memory."""
    producer = producer_of(buffer_of(operand.value))
    if producer is None or call_target(producer) != "annotate_device_placement":
        return False
    return producer_of(producer.operands[0]) is None


class ArgumentSharding(NamedTuple):
    mesh: ir.Attribute
    shards: tuple[int, ...]  # For each axis of the array.

    @property
    def is_split(self) -> bool:
        return math.prod(self.shards) > 1


def declared_sharding(value: ir.Value) -> ArgumentSharding | None:
    """The sharding of a function's argument. XLA chooses the others only when it compiles."""
    if not isinstance(value.owner, ir.Block):
        return None
    function = value.owner.owner.operation
    if function.name != "func.func" or "arg_attrs" not in function.attributes:
        return None
    number = ir.BlockArgument(value).arg_number
    attributes = ir.DictAttr(ir.ArrayAttr(function.attributes["arg_attrs"])[number])
    if "sdy.sharding" not in attributes:
        return None
    sharding = sdy.TensorShardingAttr(attributes["sdy.sharding"])
    mesh = sharding.mesh_or_ref
    if isinstance(mesh, ir.FlatSymbolRefAttr) and function.parent:
        mesh = ir.SymbolTable(function.parent)[mesh.value].attributes["mesh"]
    sizes = {axis.name: axis.size for axis in map(sdy.MeshAxisAttr, sdy.MeshAttr(mesh).axes)}
    entries = map(sdy.DimensionShardingAttr, sharding.dimension_shardings)
    shards = (math.prod(sizes[sdy.AxisRefAttr(x).name] for x in entry.axes) for entry in entries)
    return ArgumentSharding(mesh, tuple(shards))
