"""Reads from a compiled program which of our calls are left, and what XLA copies around them."""

import collections
import math
import re
from typing import NamedTuple

from jax_mta._launch.custom_call import AUXILIARY
from jax_mta._native.backends import TARGET_PREFIX

_INSTRUCTION = re.compile(r"^\s+(?:ROOT )?%(\S+) = (.*?) ([a-z-]+)\((.*?)\)(.*)", re.MULTILINE)
_COPY_FUSION = re.compile(r"wrapped_copy|(bitcast_)?copy_(bitcast_)?fusion")
_FLOAT_ARRAY = re.compile(r"b?f(\d+)\[([\d,]+)]")


class _HloInstruction(NamedTuple):
    shape: str
    opcode: str
    operands: list[str]
    op: str | None  # Our op's name, if it is one of our custom calls.


class CompiledModule:
    def __init__(self, text: str) -> None:
        self._instructions = {}
        for name, shape, opcode, operands, rest in _INSTRUCTION.findall(text):
            target = re.search(rf'custom_call_target="{TARGET_PREFIX}(\w+)"', rest)
            # A copy may stand alone in a fusion, which XLA then names after it.
            is_copy = opcode == "fusion" and _COPY_FUSION.match(name)
            self._instructions[name] = _HloInstruction(
                shape,
                "copy" if is_copy else opcode,
                re.findall(r"%([^\s,]+)", operands),
                target[1] if target and f"{AUXILIARY} = 1" not in rest else None,
            )

    def call_counts(self) -> collections.Counter[str]:
        return collections.Counter(each.op for each in self._instructions.values() if each.op)

    def copied_bytes(self) -> int:
        """The size of the leaves that are copied on their way into our calls or out of them."""
        by_name = self._instructions
        calls = (each for each in by_name.values() if each.op)
        into = {self._source(name) for call in calls for name in call.operands}
        total = 0
        for name, each in by_name.items():
            array = each.opcode == "copy" and _FLOAT_ARRAY.match(each.shape)
            sources = (by_name[self._source(operand)] for operand in each.operands)
            if array and (name in into or any(source.op for source in sources)):
                total += int(array[1]) // 8 * math.prod(map(int, array[2].split(",")))
        return total

    def _source(self, name: str) -> str:
        while self._instructions[name].opcode in ("bitcast", "get-tuple-element"):
            name = self._instructions[name].operands[0]
        return name
