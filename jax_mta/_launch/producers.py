"""Reads from the surrounding MLIR where an operand comes from, and so how best to pass it."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy
from jax.sharding import PartitionSpec

from jax_mta._launch.custom_call import Operand
from jax_mta._native.backends import TARGET_PREFIX

_HALF_TYPES = {"bf16": jnp.bfloat16, "f16": jnp.float16}
_ARITHMETIC = {f"stablehlo.{name}" for name in ("add", "subtract", "multiply", "divide", "select")}
_ANNOTATION = "sdy.sharding_constraint"
SHARD_MAP = "sdy.manual_computation"
# On a call that XLA has yet to split, and that gets its aliases only then.
IN_PLACE_MARK = "jax_mta.in_place"
_CONVERSIONS = {"stablehlo.convert", "stablehlo.reshape"}
# Their results are in memory, whatever reads them.
_STORING = {
    *(f"stablehlo.{name}" for name in ("all_reduce", "reduce_scatter", "while", "custom_call")),
    SHARD_MAP,
}


def _unannotated(value: Any) -> Any:
    while not isinstance(value.owner, ir.Block) and value.owner.operation.name == _ANNOTATION:
        value = value.owner.operands[0]
    return value


def _producer(value: Any) -> Any:
    """None for an argument."""
    owner = _unannotated(value).owner
    return None if isinstance(owner, ir.Block) else owner.operation


def operands_of(value: Any, operation: str) -> list[Any]:
    """Those of the StableHLO operation that gives `value`, or none if another does."""
    producer = _producer(value)
    is_it = producer is not None and producer.name == f"stablehlo.{operation}"
    return list(producer.operands) if is_it else []


def is_less_than(value: Any) -> bool:
    if not operands_of(value, "compare"):
        return False
    return " LT>" in str(_producer(value).attributes["comparison_direction"])


def scalar_identity(value: Any) -> Any:
    """Equal for scalars that are surely equal. JAX repeats a constant or a cast at each use."""
    producer = _producer(value)
    if producer is not None and producer.name == "stablehlo.constant":
        return str(producer.attributes["value"])
    cast = operands_of(value, "convert")
    return (str(value.type), scalar_identity(cast[0])) if cast else value


def absorb_upcast(operand: Operand) -> Operand:
    """Looks through a cast up from a half type: the kernel converts for free, from fewer bytes."""
    sources = operands_of(operand.value, "convert")
    if not sources or operand.aval.dtype not in (jnp.float32, jnp.float64):
        return operand
    if not (dtype := _HALF_TYPES.get(str(sources[0].type.element_type))):
        return operand
    return Operand(constrained_like(sources[0], operand.value), operand.aval.update(dtype=dtype))


def constrained_like(value: Any, replaced: Any) -> Any:
    """A value that a kernel reads in another's place keeps that one's sharding constraint."""
    if _unannotated(replaced) == replaced:
        return value
    return sdy.ShardingConstraintOp(value, replaced.owner.attributes["sharding"]).result


def before_reshape(operand: Operand) -> Operand:
    """XLA copies a reshaped array that is written in place, and pmap reshapes all of them."""
    sources = operands_of(operand.value, "reshape")
    if not sources or not sources[0].type.has_static_shape:
        return operand
    source, whole = sources[0], operand.aval.sharding.update(spec=PartitionSpec())
    return Operand(source, operand.aval.update(shape=tuple(source.type.shape), sharding=whole))


def is_moved_in(operand: Operand) -> bool:
    """Whether it is an argument after a device_put, in a program that uses host memory."""
    producer = _producer(source_of(operand.value))
    is_moved = producer is not None and _target(producer) == "annotate_device_placement"
    return is_moved and _producer(producer.operands[0]) is None


def _target(operation: Any) -> str:
    attributes = operation.attributes
    return attributes["call_target_name"].value if "call_target_name" in attributes else ""


def comes_from_arithmetic(operand: Operand) -> bool:
    producer = _producer(operand.value)
    return producer is not None and producer.name in _ARITHMETIC


def needs_its_own_pass(operand: Operand) -> bool:
    """Whether it is arithmetic on stored arrays alone, so that XLA has no kernel to put it in."""
    pending, seen, has_arithmetic = [operand.value], set[Any](), False
    while pending:
        producer = _producer(pending.pop())
        if producer is None or producer.name in _STORING or _is_uniform(producer):
            continue
        if producer.name not in _ARITHMETIC | _CONVERSIONS:
            return False
        has_arithmetic |= producer.name in _ARITHMETIC
        pending += set(producer.operands) - seen
        seen.update(producer.operands)
    return has_arithmetic


def _is_uniform(operation: Any) -> bool:
    is_broadcast = operation.name == "stablehlo.broadcast_in_dim"
    return is_broadcast and math.prod(operation.operands[0].type.shape) == 1


class Declared(NamedTuple):
    mesh: Any
    shards: tuple[int, ...]  # For each axis of the array.

    @property
    def is_split(self) -> bool:
        return math.prod(self.shards) > 1


def declared_sharding(value: Any) -> Declared | None:
    """That of an argument of the program. XLA chooses the others' only when it compiles."""
    if not isinstance(value.owner, ir.Block):
        return None
    function: Any = value.owner.owner.operation
    if function.name != "func.func" or "arg_attrs" not in function.attributes:
        return None
    attributes = function.attributes["arg_attrs"][ir.BlockArgument(value).arg_number]
    if "sdy.sharding" not in attributes:
        return None
    sharding = sdy.TensorShardingAttr(attributes["sdy.sharding"])
    mesh = sharding.mesh_or_ref
    if isinstance(mesh, ir.FlatSymbolRefAttr):
        mesh = ir.SymbolTable(function.parent)[mesh.value].attributes["mesh"]
    sizes = {axis.name: axis.size for axis in map(sdy.MeshAxisAttr, sdy.MeshAttr(mesh).axes)}
    entries = map(sdy.DimensionShardingAttr, sharding.dimension_shardings)
    shards = (math.prod(sizes[sdy.AxisRefAttr(x).name] for x in entry.axes) for entry in entries)
    return Declared(mesh, tuple(shards))


def source_of(value: Any) -> Any:
    """The value whose buffer this one is."""
    while (producer := _producer(value)) is not None and producer.name == "stablehlo.reshape":
        value = producer.operands[0]
    return _unannotated(value)


def is_ours(operation: Any, in_place: bool = False) -> bool:
    """Whether it is one of our custom calls, perhaps on the shards of a mesh."""
    if operation.name == SHARD_MAP:
        return any(is_ours(each.operation, in_place) for each in operation.regions[0].blocks[0])
    if not _target(operation).startswith(TARGET_PREFIX):
        return False
    attributes = operation.attributes
    aliases = "output_operand_aliases" in attributes and len(attributes["output_operand_aliases"])
    return bool(aliases) or IN_PLACE_MARK in attributes or not in_place
