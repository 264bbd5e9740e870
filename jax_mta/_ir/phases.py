"""Splits a variant that needs the totals of rows in two: before they are known, and after.

A thread block holds whole rows, and keeps what the second phase needs of the first. So a row is
summed and scaled in one pass over memory.
"""

from collections.abc import Iterable

from jax_mta._base.slots import Access, input_slot, output_slot
from jax_mta._ir import cases
from jax_mta._ir.kernel import Instruction, Variant
from jax_mta._ir.operations import ROW_TOTALS


def split(variant: Variant) -> tuple[Variant, Variant]:
    """What passes between the two becomes further arrays. No total may depend on another."""
    code, late, varying = variant.instructions, set[int](), set[int]()
    totals = [number for number, each in enumerate(code) if each.op in ROW_TOTALS]
    loads = {
        number
        for number, each in enumerate(code)
        if each.op == "array" and variant.access[input_slot(each.detail)] == Access.FULL
    }
    for number, each in enumerate(code):
        late.update([number] * (number in totals or not late.isdisjoint(each.args)))
        varying.update([number] * (number in loads or not varying.isdisjoint(each.args)))

    def needed(roots: Iterable[int], known: set[int]) -> set[int]:
        found = set(roots)
        for number in reversed(range(len(code))):
            found.update(code[number].args if number in found - known else ())
        return found

    ends = {n for n in (*variant.results, *variant.sums, *variant.maxima) if n is not None}
    early = needed([*(ends - late), *(code[number].args[0] for number in totals)], set())
    # An early result may overwrite any of the arrays, unless it is only summed.
    results = enumerate(variant.results)
    stored = {n for array, n in results if variant.access[output_slot(array)] == Access.FULL}
    if stored - late - {None}:
        early |= loads
    early &= varying
    kept = sorted(needed(ends & late, {*early, *totals}) & early)

    def phase(instructions: Iterable[Instruction], *, is_late: bool) -> Variant:
        def own(numbers: Iterable[int | None]) -> tuple[int | None, ...]:
            return tuple(n if (n in late) == is_late else None for n in numbers)

        passed = [*kept, *(code[number].args[0] for number in totals)]
        outputs = (*own(variant.results), *([None] * len(passed) if is_late else passed))
        folds = (Access.MAXIMA * (ROW_TOTALS[code[number].op] == "max") for number in totals)
        kinds = [Access.KEPT] * len(kept) + [Access.ROW_TOTAL | fold for fold in folds]
        access = [*variant.access, *(kind for kind in kinds for _ in range(2))]
        for array in (array for array, result in enumerate(outputs) if result is None):
            access[output_slot(array)] = Access.FULL
        ends = own(variant.sums), own(variant.maxima)
        new = Variant(tuple(instructions), outputs, *ends, (), (), variant.positional, (*access,))
        return cases.without_dead_code(new)

    arrays = {number: len(variant.results) + i for i, number in enumerate([*kept, *totals])}
    second = (
        Instruction("array", (), each.dtype, arrays[number]) if number in arrays else each
        for number, each in enumerate(code)
    )
    return phase(code, is_late=False), phase(second, is_late=True)
