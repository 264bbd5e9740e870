"""Reads from the surrounding MLIR where an operand comes from, and so how best to pass it."""

import math
import re
from typing import Any

import jax.numpy as jnp
from jax.extend.mlir import ir
from jax.sharding import PartitionSpec

from jax_mta.runtime.backends import TARGET_PREFIX
from jax_mta.runtime.custom_call import Operand

_HALF_TYPES = {"bf16": jnp.bfloat16, "f16": jnp.float16}
_ARITHMETIC = {f"stablehlo.{name}" for name in ("add", "subtract", "multiply", "divide", "select")}
_ANNOTATION = "sdy.sharding_constraint"
SHARD_MAP = "sdy.manual_computation"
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
    source = sources[0]
    dtype = _HALF_TYPES.get(str(source.type.element_type))
    return operand if dtype is None else Operand(source, operand.aval.update(dtype=dtype))


def before_reshape(operand: Operand) -> Operand:
    """XLA copies a reshaped array that is written in place, and pmap reshapes all of them."""
    sources = operands_of(operand.value, "reshape")
    if not sources or not sources[0].type.has_static_shape:
        return operand
    source, whole = sources[0], operand.aval.sharding.update(spec=PartitionSpec())
    return Operand(source, operand.aval.update(shape=tuple(source.type.shape), sharding=whole))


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


def is_split_argument(value: Any) -> bool:
    """Whether it is an argument of the program, of which each device has only a part."""
    if not isinstance(value.owner, ir.Block):
        return False
    function: Any = value.owner.owner.operation
    index = ir.BlockArgument(value).arg_number
    if function.name != "func.func" or "arg_attrs" not in function.attributes:
        return False
    attributes = str(function.attributes["arg_attrs"][index])
    if not (found := re.search(r"#sdy\.sharding<mesh<\[(.*?)].*?>, \[(.*?)]", attributes)):
        return False
    return any(f"{axis}=1," not in found[1] + "," for axis in re.findall(r'"[^"]*"', found[2]))


def source_of(value: Any) -> Any:
    """The value whose buffer this one is."""
    while (producer := _producer(value)) is not None and producer.name == "stablehlo.reshape":
        value = producer.operands[0]
    return _unannotated(value)


def is_ours(operation: Any, in_place: bool = False) -> bool:
    """Whether it is one of our custom calls, perhaps on the shards of a mesh."""
    if operation.name == SHARD_MAP:
        return any(is_ours(each.operation, in_place) for each in operation.regions[0].blocks[0])
    attributes = operation.attributes
    if "call_target_name" not in attributes:
        return False
    aliases = "output_operand_aliases" in attributes and len(attributes["output_operand_aliases"])
    return attributes["call_target_name"].value.startswith(TARGET_PREFIX) and (
        bool(aliases) or not in_place
    )
