"""Tells whose buffer an operand is, and so whether a kernel may write into it."""

import enum
import functools
import math

from jax.extend.mlir import ir
from jax.interpreters import mlir

from jax_mta._launch.custom_call import Operand
from jax_mta._launch.dataflow import enclosing
from jax_mta._launch.dataflow.values import SHARD_MAP, buffer_of, is_our_call


class Owner(enum.Enum):
    KEPT = "an argument of the program that the caller keeps"
    DONATED = "an argument of the program that the caller has donated"
    CARRIED = "an argument of a loop or an inner function, or a result of our own in-place call"
    COMPUTED = "any other value"


class Ownership:
    def __init__(self, ctx: mlir.LoweringRuleContext) -> None:
        self._module = ctx.module_context.module

    def of(self, operand: Operand) -> Owner:
        value = buffer_of(operand.value)
        while isinstance(value.owner, ir.Block):
            parent, index = value.owner.owner.operation, ir.BlockArgument(value).arg_number
            if parent.name == SHARD_MAP:
                value = buffer_of(parent.operands[index])
            elif _is_main(parent):
                return Owner.DONATED if index in self._donated else Owner.KEPT
            else:
                return Owner.CARRIED if self._may_be_donated(value.type) else Owner.KEPT
        is_carried = is_our_call(value.owner.operation, in_place=True)
        return Owner.CARRIED if is_carried else Owner.COMPUTED

    def _may_be_donated(self, argument: ir.RankedTensorType) -> bool:
        """Guesses for an inner function's argument, as the function does not show its callers.

        JAX lowers the bodies of shard_map, pmap, cond and jit as such functions. Outside of a loop,
        the argument can be overwritten only if it is a donated array, or a shard of one.
        """
        size, sizes = math.prod(argument.shape), self._donated_sizes.get(argument.element_type, ())
        # The look-up spares most leaves the search, which is quadratic over a tree.
        return self._is_in_a_loop or size in sizes or any(each % size == 0 for each in sizes)

    @functools.cached_property
    def _is_in_a_loop(self) -> bool:
        return enclosing.is_in_a_loop()

    @functools.cached_property
    def _donated_sizes(self) -> dict[ir.Type, set[int]]:
        sizes: dict[ir.Type, set[int]] = {}
        for each in self._donated.values():
            sizes.setdefault(each.element_type, set()).add(math.prod(each.shape))
        return sizes

    @functools.cached_property
    def _donated(self) -> dict[int, ir.RankedTensorType]:
        """The types of the program's donated arguments, by their numbers."""
        main = next((each for each in self._module.body if _is_main(each.operation)), None)
        if main is None or "arg_attrs" not in main.attributes:
            return {}
        arguments, attributes = main.regions[0].blocks[0].arguments, main.attributes["arg_attrs"]
        return {
            number: arguments[number].type
            for number, marks in enumerate(map(ir.DictAttr, ir.ArrayAttr(attributes)))
            if "tf.aliasing_output" in marks or "jax.buffer_donor" in marks
        }


def _is_main(op: ir.Operation) -> bool:
    return op.name == "func.func" and ir.StringAttr(op.attributes["sym_name"]).value == "main"
