"""Splits a variant by the scalars that decide which arrays it has to move.

A skipped step, or one that only accumulates, leaves most arrays as they are. A scalar is the same
for all elements, so a kernel can look at it first, and then neither load nor store those.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from jax_mta._base.dtypes import widens
from jax_mta._base.slots import input_slot, output_slot
from jax_mta._ir.kernel import Instruction, Variant
from jax_mta._ir.operations import BOOL

_MAX_DEPTH = 2  # Each case is compiled apart, and there are up to four.


class Branch(NamedTuple):
    scalar: int
    then: "Variant | Branch"  # If that scalar is not zero.
    otherwise: "Variant | Branch"


def split(variant: Variant, in_place: Collection[int], depth: int = 0) -> Variant | Branch:
    """Branches on the scalar that saves most. `in_place` has the arrays that are overwritten."""
    best, least = None, len(slots(variant))
    for number, scalar in _conditions(variant).items() if depth < _MAX_DEPTH else ():
        cases = [_specialized(variant, number, value, in_place) for value in (1, 0)]
        if (moved := min(len(slots(case)) for case in cases)) < least:
            best, least = (scalar, cases), moved
    if best is None:
        return variant
    return Branch(best[0], *(split(case, in_place, depth + 1) for case in best[1]))


def slots(variant: Variant) -> set[int]:
    """The slots that it loads or stores."""
    loads = {input_slot(each.detail) for each in variant.instructions if each.op == "array"}
    return loads | {
        output_slot(a) for a, result in enumerate(variant.results) if result is not None
    }


def does_nothing(variant: Variant) -> bool:
    adds_zeros = all(_is_zero(variant.instructions[n]) for n in variant.sums if n is not None)
    return adds_zeros and not variant.maxima and not slots(variant)


def _conditions(variant: Variant) -> dict[int, int]:
    """The instructions that make a boolean of a scalar, with the number of that scalar."""
    instructions = variant.instructions
    return {
        number: instructions[each.args[0]].detail
        for number, each in enumerate(instructions)
        if each.op == "convert" and each.dtype == BOOL and instructions[each.args[0]].op == "scalar"
    }


def _is_zero(instruction: Instruction) -> bool:
    return instruction.op == "constant" and instruction.detail == 0


def _specialized(variant: Variant, flag: int, value: int, in_place: Collection[int]) -> Variant:
    """The variant, simplified for one value of the instruction `flag`."""
    instructions: list[Instruction] = []
    renamed: list[int] = []
    for number, each in enumerate(variant.instructions):
        each = each._replace(args=tuple(renamed[arg] for arg in each.args))
        if number == flag:
            each = Instruction("constant", (), BOOL, value)
        elif each.op == "convert" and _is_zero(instructions[each.args[0]]):
            each = Instruction("constant", (), each.dtype)
        renamed.append(number if (same := _same_as(each, instructions)) is None else same)
        instructions.append(each)

    def result(array: int, number: int | None) -> int | None:
        if number is None:
            return None
        source = instructions[renamed[number]]
        is_unchanged = (source.op, source.detail) == ("array", array) and array in in_place
        return None if is_unchanged else renamed[number]

    return without_dead_code(
        variant._replace(
            instructions=tuple(instructions),
            results=tuple(result(*each) for each in enumerate(variant.results)),
            sums=_renamed(variant.sums, renamed),
            maxima=_renamed(variant.maxima, renamed),
        )
    )


def _renamed(
    numbers: Sequence[int | None], new: Sequence[int] | Mapping[int, int]
) -> tuple[int | None, ...]:
    return tuple(None if old is None else new[old] for old in numbers)


def _same_as(each: Instruction, earlier: list[Instruction]) -> int | None:
    """The number of an earlier instruction that has the same value."""
    args = [earlier[arg] for arg in each.args]
    if each.op == "select" and args[0].op == "constant":
        return each.args[1 if args[0].detail else 2]
    if each.op in ("add", "sub") and _is_zero(args[1]):
        return each.args[0]
    if each.op == "add" and _is_zero(args[0]):
        return each.args[1]
    if each.op == "convert" and args[0].op == "convert":
        source = args[0].args[0]
        if earlier[source].dtype == each.dtype and widens(each.dtype, args[0].dtype):
            return source
    return None


def without_dead_code(variant: Variant) -> Variant:
    live = {n for n in (*variant.results, *variant.sums, *variant.maxima) if n is not None}
    for number in reversed(range(len(variant.instructions))):
        if number in live:
            live.update(variant.instructions[number].args)
    new = {old: number for number, old in enumerate(sorted(live))}
    kept = (variant.instructions[old] for old in new)
    return variant._replace(
        instructions=tuple(x._replace(args=tuple(new[arg] for arg in x.args)) for x in kept),
        results=_renamed(variant.results, new),
        sums=_renamed(variant.sums, new),
        maxima=_renamed(variant.maxima, new),
    )
