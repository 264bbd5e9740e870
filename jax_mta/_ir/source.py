"""Writes the C++ of an op that is compiled at run time. No text of the user's goes into it."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from jax_mta._base.dtypes import DTYPE_CODES, HALF_DTYPES
from jax_mta._base.slots import Access, input_slot, output_slot, slot_mask
from jax_mta._ir import cases, phases
from jax_mta._ir.expressions import cpp_type, expression, half_from_bits, half_to_bits
from jax_mta._ir.kernel import Variant
from jax_mta._ir.operations import BOOL, POSITIONAL

_FLOAT_CODES = ("kF32", "kBF16", "kF16", "kF64")
PER_BLOCK = "a byte for each block"

# What a slot holds in memory: a dtype, PER_BLOCK, or None if the slot is not used.
Stored = np.dtype | str | None


class Arity(NamedTuple):
    """How many arrays, scalars and reductions an op has. A variant with fewer is padded."""

    arrays: int
    scalars: int
    sums: int
    maxima: int  # They come after the sums.
    position_words: int = 0  # They come after the scalars.

    @property
    def terms(self) -> int:
        return self.sums + self.maxima

    @property
    def fold(self) -> int:
        """As Fold in ffi/core/totals.h: a bit for each maximum."""
        return (1 << self.terms) - (1 << self.sums)

    @property
    def columns(self) -> int:
        return self.scalars + 2 * self.position_words


def _carried_type(dtype: np.dtype) -> str:
    return "CarriedBool" if dtype == BOOL else cpp_type(dtype)


def _storage(dtype: Stored) -> str:
    if isinstance(dtype, str):
        return "DType::kBytePerScaleBlock"
    if dtype in DTYPE_CODES:
        return "DType::" + _FLOAT_CODES[DTYPE_CODES[dtype]]
    return "DType::kF32" if dtype is None else f"DType::kBits{8 * dtype.itemsize}"


def _raw_slots(variant: Variant, stored: Sequence[Stored]) -> set[int]:
    """The half-precision slots that are moved as bits, as a bitcast could see a NaN's payload.

    The engine's own loads and stores are faster, but make all NaNs alike.
    """
    instructions = variant.instructions
    casts = (each for each in instructions if each.op == "bitcast")
    if not any({each.dtype, instructions[each.args[0]].dtype} & {*HALF_DTYPES} for each in casts):
        return set()
    held = {input_slot(each.detail): each.dtype for each in instructions if each.op == "array"}
    results = enumerate(variant.results)
    held |= {output_slot(array): instructions[n].dtype for array, n in results if n is not None}
    return {
        slot
        for slot, dtype in held.items()
        if dtype in HALF_DTYPES and str(stored[slot]) == dtype.name
    }


def _has_columns(variant: Variant, array: int) -> bool:
    """Otherwise the array has one value for the tile, and what follows from it needs no loop."""
    return not variant.access or bool(variant.access[input_slot(array)] & Access.COLUMN)


def _expression(
    variant: Variant, number: int, values: Sequence[str], arity: Arity, raw: set[int]
) -> str:
    """Of the instruction with this number. `values` are those of its arguments."""
    op, args, dtype, detail = variant.instructions[number]
    if op == "array":
        element = f"tile[{detail}][{'i' if _has_columns(variant, detail) else 0}]"
        if input_slot(detail) in raw:
            return half_from_bits(f"bits_of({element})", dtype)
        return element if dtype in DTYPE_CODES else f"bits_of({element})"
    if op == "scalar":
        return f"s.at[{detail}]"
    if op == "constant":
        return str(detail)
    if op == "position":
        return f"position<{arity.position_words}>(s.at + {arity.scalars}, span.index(i))"
    if op == "block_max":  # It is taken between two loops.
        return values[0]
    return expression(op, dtype, variant.instructions[args[-1]].dtype, values)


def _statements(variant: Variant, arity: Arity, raw: set[int]) -> list[str]:
    """Loops over the tile, with the maxima of blocks between them. Those need a whole tile."""
    instructions, ready, in_loop = variant.instructions, list[int](), list[int | None]()
    for op, args, _, detail in instructions:
        varies = _has_columns(variant, detail) if op == "array" else op in POSITIONAL
        varies |= any(in_loop[arg] is not None for arg in args)
        loop = max((ready[arg] for arg in args), default=0)
        in_loop.append(loop if varies else None)
        ready.append(loop + (op == "block_max"))
    last = max(ready, default=0)
    uses = [(arg, in_loop[n]) for n, each in enumerate(instructions) for arg in each.args]
    uses += [(n, last) for n in (*variant.results, *variant.sums, *variant.maxima) if n is not None]
    carried = {n for n, loop in uses if in_loop[n] not in (None, loop)}

    def value(n: int) -> str:
        return f"v{n}[i]" if n in carried else f"v{n}"

    loops: dict[int | None, list[str]] = {loop: [] for loop in (None, *range(last + 1))}
    for n, instruction in enumerate(instructions):
        code = _expression(variant, n, list(map(value, instruction.args)), arity, raw)
        code = f"static_cast<{cpp_type(instruction.dtype)}>({code})"
        loops[in_loop[n]].append(f"{'' if n in carried else 'const auto '}{value(n)} = {code};")
    for array, result in enumerate(variant.results):
        if result is not None:
            code, dtype = value(result), instructions[result].dtype
            if output_slot(array) in raw:
                code = f"holding<T>({half_to_bits(code, dtype)})"
            elif dtype not in DTYPE_CODES:
                code = f"holding<T>({code})"
            loops[last].append(f"tile[{array}][i] = {code};")
    terms = []
    for numbers, count, neutral in (
        (variant.sums, arity.sums, "0"),
        (variant.maxima, arity.maxima, "-infinity()"),
    ):
        terms += [neutral if n is None else value(n) for n in numbers]
        terms += ["0"] * (count - len(numbers))
    loops[last] += [f"tile[{arity.arrays + n}][i] = {term};" for n, term in enumerate(terms)]

    lines = loops.pop(None)
    lines += [f"{_carried_type(instructions[n].dtype)} v{n}[N];" for n in sorted(carried)]
    maxima = [n for n, each in enumerate(instructions) if each.op == "block_max"]
    for number, body in loops.items():
        lines += ["MTA_UNROLL", "for (int i = 0; i < N; ++i) {", *(f"  {x}" for x in body), "}"]
        lines += [f"span.scale_block_max(v{n});" for n in maxima if in_loop[n] == number]
    return lines


class FunctorSource:
    """Collects the leaves' expressions. Equal ones share their code."""

    def __init__(self, arity: Arity, math: np.dtype) -> None:
        self._arity, self._math = arity, math
        self._functors: dict[str, int] = {}
        self._expressions: dict[str, int] = {}
        self._is_positional = self._is_tiled = False

    def add(self, variant: Variant, stored: Sequence[Stored], in_place: Collection[int]) -> int:
        """Returns the expression's number. `stored` has an entry for each slot."""
        self._is_positional |= variant.positional
        self._is_tiled |= bool(variant.access)
        stored = [*stored, *[None] * (2 * self._arity.arrays - len(stored))]
        choice = self._choice(cases.split(variant, in_place), stored)
        return self._expressions.setdefault(choice, len(self._expressions))

    def _choice(self, case: Variant | cases.Branch, stored: Sequence[Stored]) -> str:
        if isinstance(case, cases.Branch):
            then, otherwise = (self._choice(each, stored) for each in case[1:])
            return f"Branch<Base, {case.scalar}, {then}, {otherwise}>"
        if cases.does_nothing(case):
            return "Never"
        if not case.takes_whole_rows:
            return f"Always<{self._functor(case, stored)}>"
        first, second = phases.split(case)
        stored = [*stored[: len(case.access)], *[None] * (len(first.access) - len(case.access))]
        after = f"  using Next = {self._functor(second, stored)};\n"
        after += "  static constexpr bool kHasNext = true;\n"
        return f"Always<{self._functor(first, stored, after)}>"

    def _functor(self, variant: Variant, stored: Sequence[Stored], members: str = "") -> str:
        body = members + _functor_body(variant, stored, self._arity)
        return f"V{self._functors.setdefault(body, len(self._functors))}"

    def text(self) -> str:
        arity, bodies = self._arity, self._functors.items()
        functors = "".join(f"struct V{number} : Base {{\n{body}}};\n" for body, number in bodies)
        expressions = ", ".join(
            [*(str(int(x)) for x in (self._is_positional, self._is_tiled)), *self._expressions]
        )
        return f"""\
namespace mta {{
using Math = {cpp_type(self._math)};
using Base = Generated<{arity.arrays}, {arity.columns}, {arity.terms}, Fold({arity.fold})>;
{functors}using GeneratedOp = Combo<Base, {expressions}>;
}}
"""


def _functor_body(variant: Variant, stored: Sequence[Stored], arity: Arity) -> str:
    slots, raw = slot_mask(cases.slots(variant)), _raw_slots(variant, stored)
    stored = [np.dtype(np.uint16) if slot in raw else each for slot, each in enumerate(stored)]
    all_half = all(dtype.itemsize <= 2 for dtype in stored if isinstance(dtype, np.dtype))
    has_span = variant.positional or variant.access
    span, facts = (", class Span", "Span span") if has_span else ("", "Codes")
    tiled = ""
    if variant.access:
        arity = arity._replace(arrays=len(variant.results))
        tiled = f"""\
  using Access = Accesses<{", ".join(str(int(each)) for each in variant.access)}>;
  static constexpr bool kTiled = true;
  static constexpr int kArrays = {arity.arrays};
"""
    statements = "".join(f"    {line}\n" for line in _statements(variant, arity, raw))
    return f"""\
  using Codes = FixedCodes<{slots}, {int(all_half)}, {", ".join(map(_storage, stored))}>;
  static constexpr bool kPositional = {int(variant.positional)};
{tiled}
  template <class BF16, class F16, class T, int N{span}>
  static MTA_INLINE void apply(const Scalars<T>& s, {facts}, T (&tile)[kArrays + kSums][N]) {{
{statements}  }}
"""
