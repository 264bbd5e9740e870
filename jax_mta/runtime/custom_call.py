"""Emits FFI calls, and reads from the surrounding MLIR how best to pass their operands."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.mlir import ir
from jax.interpreters import mlir

from jax_mta.runtime.backends import TARGET_PREFIX

# As in ffi/core/dtype.h.
DTYPE_CODES = {
    np.dtype(dtype): code
    for code, dtype in enumerate((jnp.float32, jnp.bfloat16, jnp.float16, jnp.float64))
}

_HALF_TYPES = {"bf16": jnp.bfloat16, "f16": jnp.float16}
_ARITHMETIC = {f"stablehlo.{name}" for name in ("add", "subtract", "multiply", "divide", "select")}


class Operand(NamedTuple):
    value: Any
    aval: ShapedArray


def _producer(value: Any) -> Any:
    owner = value.owner
    return None if isinstance(owner, ir.Block) else owner.operation


def absorb_upcast(operand: Operand) -> Operand:
    """Looks through a cast up from a half type: the kernel converts for free, from fewer bytes."""
    producer = _producer(operand.value)
    if producer is None or producer.name != "stablehlo.convert" or operand.aval.dtype.itemsize < 4:
        return operand
    source = producer.operands[0]
    dtype = _HALF_TYPES.get(str(source.type.element_type))
    return operand if dtype is None else Operand(source, operand.aval.update(dtype=dtype))


def comes_from_arithmetic(operand: Operand) -> bool:
    producer = _producer(operand.value)
    return producer is not None and producer.name in _ARITHMETIC


class Ownership:
    """Tells the arguments of `main` that the caller has donated from those that it keeps."""

    def __init__(self) -> None:
        self._block = ir.InsertionPoint.current.block
        owner = self._block.owner.operation
        attributes = owner.attributes
        self._in_main = owner.name == "func.func" and attributes["sym_name"].value == "main"
        has_attributes = self._in_main and "arg_attrs" in attributes
        self._donated = {
            index
            for index, argument in enumerate(attributes["arg_attrs"] if has_attributes else ())
            if "tf.aliasing_output" in argument or "jax.buffer_donor" in argument
        }

    def _argument_index(self, operand: Operand) -> int | None:
        if not self._in_main or _producer(operand.value) is not None:
            return None
        return ir.BlockArgument(operand.value).arg_number

    def is_donated(self, operand: Operand) -> bool:
        return self._argument_index(operand) in self._donated

    def is_kept(self, operand: Operand) -> bool:
        index = self._argument_index(operand)
        return index is not None and index not in self._donated


def emit_call(
    ctx: mlir.LoweringRuleContext,
    op: str,
    operands: Sequence[Operand],
    results: Sequence[ShapedArray],
    aliases: Mapping[int, int] | None = None,
    **attributes: Sequence[int],
) -> list[Any]:
    rule = jax.ffi.ffi_lowering(TARGET_PREFIX + op, operand_output_aliases=aliases)
    call_ctx = ctx.replace(avals_in=[operand.aval for operand in operands], avals_out=results)
    arrays = {name: np.asarray(values, np.int32) for name, values in attributes.items()}
    return list(rule(call_ctx, *(operand.value for operand in operands), **arrays))


def emit_jax(ctx: mlir.LoweringRuleContext, fun: Any, operands: Sequence[Operand]) -> list[Any]:
    """Lowers a JAX function that returns a list."""
    avals = [operand.aval for operand in operands]
    fun_ctx = ctx.replace(avals_in=avals, avals_out=None, tokens_out=None)
    return list(mlir.lower_fun(fun)(fun_ctx, *(operand.value for operand in operands)))
