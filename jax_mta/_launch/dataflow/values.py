"""Follows an MLIR value back to the operation that produces it."""

from jax.extend.mlir import ir

from jax_mta._native.backends import TARGET_PREFIX

SHARD_MAP = "sdy.manual_computation"
# Marks a call that will write in place, but gets its aliases only when XLA splits it.
IN_PLACE_MARK = "jax_mta.in_place"


def before_constraints(value: ir.Value) -> ir.Value:
    while not isinstance(value.owner, ir.Block) and value.owner.name == "sdy.sharding_constraint":
        value = value.owner.operands[0]
    return value


def producer_of(value: ir.Value) -> ir.Operation | None:
    """Looks through sharding constraints. An argument has no producer."""
    owner = before_constraints(value).owner
    return None if isinstance(owner, ir.Block) else owner.operation


def operands_of(value: ir.Value, name: str) -> list[ir.Value]:
    """The producer's operands if it is the StableHLO operation `name`, and otherwise none."""
    producer = producer_of(value)
    return list(producer.operands) if producer and producer.name == f"stablehlo.{name}" else []


def buffer_of(value: ir.Value) -> ir.Value:
    """The earliest value that is in the same memory: reshapes and constraints move nothing."""
    while reshaped := operands_of(value, "reshape"):
        value = reshaped[0]
    return before_constraints(value)


def call_target(operation: ir.Operation) -> str:
    name = operation.attributes.get("call_target_name")
    return "" if name is None else ir.StringAttr(name).value


def is_our_call(operation: ir.Operation, *, in_place: bool = False) -> bool:
    """Whether it is one of our custom calls or a shard_map around one, `in_place` if asked."""
    if operation.name == SHARD_MAP:
        body = operation.regions[0].blocks[0]
        return any(is_our_call(each.operation, in_place=in_place) for each in body)
    if not call_target(operation).startswith(TARGET_PREFIX):
        return False
    aliases = operation.attributes.get("output_operand_aliases")
    return not in_place or bool(aliases) or IN_PLACE_MARK in operation.attributes
