"""Reads from the surrounding MLIR where an operand comes from, and so how best to pass it."""

import enum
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
_SHARD_MAP = "sdy.manual_computation"


def _producer(value: Any) -> Any:
    """None for an argument."""
    while not isinstance(value.owner, ir.Block):
        if value.owner.operation.name != _ANNOTATION:
            return value.owner.operation
        value = value.owner.operands[0]
    return None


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


def optax_function_behind(operand: Operand) -> str | None:
    """The Optax transformation that has computed an operand, going by its source location."""
    producer = _producer(operand.value)
    if producer is None or producer.name in ("stablehlo.custom_call", _SHARD_MAP):
        return None
    innermost = re.search(
        r'"(\w+)\.<locals>\.update\w*[^"]*"\("[^"]*/optax/', str(producer.location)
    )
    return innermost and innermost[1]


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


class Owner(enum.Enum):
    KEPT = "an argument of the program that the caller keeps"
    DONATED = "an argument of the program that the caller has donated"
    CARRIED = "an argument of a loop or an inner function, or what we have put in a buffer's place"
    COMPUTED = "any other value"


class Ownership:
    """Tells whose buffer an operand is."""

    def __init__(self) -> None:
        self._donated: set[int] | None = None

    def of(self, operand: Operand) -> Owner:
        value = operand.value
        while True:
            if isinstance(value.owner, ir.Block):
                parent, index = value.owner.owner.operation, ir.BlockArgument(value).arg_number
                if parent.name != _SHARD_MAP:
                    return self._of_argument(parent, index)
                value = parent.operands[index]
            elif value.owner.operation.name in (_ANNOTATION, "stablehlo.reshape"):
                value = value.owner.operands[0]
            else:
                return Owner.CARRIED if _is_ours_in_place(value.owner.operation) else Owner.COMPUTED

    def _of_argument(self, parent: Any, index: int) -> Owner:
        attributes = parent.attributes
        if parent.name != "func.func" or attributes["sym_name"].value != "main":
            return Owner.CARRIED
        if self._donated is None:
            arguments = attributes["arg_attrs"] if "arg_attrs" in attributes else ()  # noqa: SIM401
            self._donated = {
                number
                for number, argument in enumerate(arguments)
                if "tf.aliasing_output" in argument or "jax.buffer_donor" in argument
            }
        return Owner.DONATED if index in self._donated else Owner.KEPT


def _is_ours_in_place(operation: Any) -> bool:
    if operation.name == _SHARD_MAP:
        return any(map(_is_ours_in_place, operation.regions[0].blocks[0]))
    attributes = operation.attributes
    return (
        "call_target_name" in attributes
        and attributes["call_target_name"].value.startswith(TARGET_PREFIX)
        and "output_operand_aliases" in attributes
        and len(attributes["output_operand_aliases"]) > 0
    )
