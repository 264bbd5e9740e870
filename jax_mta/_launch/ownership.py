"""Tells whose buffer an operand is, and so whether a kernel may write into it."""

import enum
import functools
import math
import traceback
from typing import Any

from jax.extend.core import primitives
from jax.extend.mlir import ir
from jax.interpreters import mlir

from jax_mta._launch.custom_call import Operand
from jax_mta._launch.producers import SHARD_MAP, is_ours, source_of


class Owner(enum.Enum):
    KEPT = "an argument of the program that the caller keeps"
    DONATED = "an argument of the program that the caller has donated"
    CARRIED = "an argument of a loop or an inner function, or what we have put in a buffer's place"
    COMPUTED = "any other value"


class Ownership:
    def __init__(self, ctx: mlir.LoweringRuleContext) -> None:
        self._module = ctx.module_context.module

    def of(self, operand: Operand) -> Owner:
        value = source_of(operand.value)
        while isinstance(value.owner, ir.Block):
            parent, index = value.owner.owner.operation, ir.BlockArgument(value).arg_number
            if parent.name == SHARD_MAP:
                value = source_of(parent.operands[index])
            elif _is_main(parent):
                return Owner.DONATED if index in self._donated else Owner.KEPT
            else:
                return Owner.CARRIED if self._may_be_free(value.type) else Owner.KEPT
        return Owner.CARRIED if is_ours(value.owner.operation, in_place=True) else Owner.COMPUTED

    def _may_be_free(self, of_value: Any) -> bool:
        """For an argument of an inner function, which does not show what it will be called with.

        JAX lowers the bodies of shard_map, pmap, cond and jit as such functions. Outside of a loop,
        the argument can be free only if it is a donated array, or a shard of one.
        """
        size = math.prod(of_value.shape)
        return self._is_in_a_loop or any(
            each.element_type == of_value.element_type and math.prod(each.shape) % size == 0
            for each in self._donated_types
        )

    @functools.cached_property
    def _is_in_a_loop(self) -> bool:
        """The loop is not in the module yet. Only the running lowering rules know of it."""
        values = (v for frame, _ in traceback.walk_stack(None) for v in frame.f_locals.values())
        rules = (value for value in values if type(value) is mlir.LoweringRuleContext)
        return any(rule.primitive in (primitives.scan_p, primitives.while_p) for rule in rules)

    @functools.cached_property
    def _donated_types(self) -> set[Any]:
        return set(self._donated.values())

    @functools.cached_property
    def _donated(self) -> dict[int, Any]:
        """The types of the program's donated arguments, by their numbers."""
        main: Any = next((each for each in self._module.body if _is_main(each.operation)), None)
        if main is None or "arg_attrs" not in main.attributes:
            return {}
        pairs = zip(main.attributes["arg_attrs"], main.arguments, strict=True)
        return {
            number: argument.type
            for number, (attributes, argument) in enumerate(pairs)
            if "tf.aliasing_output" in attributes or "jax.buffer_donor" in attributes
        }


def _is_main(operation: Any) -> bool:
    return operation.name == "func.func" and operation.attributes["sym_name"].value == "main"
