"""Writes the C++ functors of a generated op. Only numbers and the tables' own words go into it."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jax_mta._base.dtypes import DTYPE_CODES
from jax_mta._ir import cases, operations
from jax_mta._ir.kernel import Variant
from jax_mta._ir.operations import BOOL, INTEGERS

# A value of a half type is held in a float, and rounded after each operation, as JAX defines it.
_CODECS = {np.dtype(jnp.bfloat16): "BF16", np.dtype(jnp.float16): "F16"}
_FLOAT_CODES = ("kF32", "kBF16", "kF16", "kF64")
PER_RUN = "a byte for each run"


class Shape(NamedTuple):
    """What all variants of an op have, by padding if need be."""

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


def _type(dtype: np.dtype) -> str:
    if dtype in DTYPE_CODES:
        return "double" if dtype.itemsize == 8 else "float"
    return "bool" if dtype == BOOL else f"{dtype.name}_t"


def _carried_type(dtype: np.dtype) -> str:
    return "CarriedBool" if dtype == BOOL else _type(dtype)


def _storage(dtype: Any) -> str:
    if dtype is PER_RUN:
        return "DType::kBytePerRun"
    if dtype in DTYPE_CODES:
        return "DType::" + _FLOAT_CODES[DTYPE_CODES[dtype]]
    return "DType::kF32" if dtype is None else f"DType::kBits{8 * dtype.itemsize}"


def _rounded(code: str, dtype: np.dtype) -> str:
    return f"rounded<{_CODECS[dtype]}>({code})" if dtype in _CODECS else code


def _convert(value: str, source: np.dtype, dtype: np.dtype) -> str:
    if dtype == BOOL:
        return f"{value} != 0"
    if dtype in INTEGERS and source in DTYPE_CODES:
        limits = np.iinfo(dtype)
        return f"saturated<{_type(dtype)}>({value}, {limits.min}, {limits.max})"
    return _rounded(value, dtype)


def _bitcast(value: str, source: np.dtype, dtype: np.dtype) -> str:
    if source in _CODECS:
        value = f"static_cast<uint16_t>({_CODECS[source]}::encode({value}))"
    if dtype in _CODECS:
        return f"{_CODECS[dtype]}::decode(unsigned_bits({value}))"
    return f"bit_cast<{_type(dtype)}>({value})"


def _expression(variant: Variant, number: int, values: Sequence[str], shape: Shape) -> str:
    """Of the instruction with this number. `values` are those of its arguments."""
    op, args, dtype, detail = variant.instructions[number]
    if op == "array":
        element = f"tile[{detail}][i]"
        return element if dtype in DTYPE_CODES else f"bits_of({element})"
    if op == "scalar":
        return f"s.at[{detail}]"
    if op == "constant":
        return str(detail)
    if op == "position":
        return f"position<{shape.position_words}>(s.at + {shape.scalars}, span.first + i)"
    if op == "run_max":  # It is taken between two loops.
        return values[0]
    operand = variant.instructions[args[-1]].dtype
    if op in ("convert", "bitcast"):
        return (_convert if op == "convert" else _bitcast)(values[0], operand, dtype)
    template = operations.template(op, operand)
    assert template, "the partition lets no such instruction through"
    code = template.format(*values, f="" if operand.itemsize == 8 else "f")
    return code if operations.OPERATIONS[op].exact else _rounded(code, dtype)


def _statements(variant: Variant, shape: Shape) -> list[str]:
    """Loops over the tile, with the maxima of runs between them. Those need a whole tile."""
    instructions, ready, in_loop = variant.instructions, list[int](), list[int | None]()
    for op, args, *_ in instructions:
        varies = op == "array" or any(in_loop[arg] is not None for arg in args)
        loop = max((ready[arg] for arg in args), default=0)
        in_loop.append(loop if varies else None)
        ready.append(loop + (op == "run_max"))
    last = max(ready, default=0)
    uses = [(arg, in_loop[n]) for n, each in enumerate(instructions) for arg in each.args]
    uses += [(n, last) for n in (*variant.results, *variant.sums, *variant.maxima) if n is not None]
    carried = {n for n, loop in uses if in_loop[n] not in (None, loop)}

    def value(n: int) -> str:
        return f"v{n}[i]" if n in carried else f"v{n}"

    loops: dict[int | None, list[str]] = {loop: [] for loop in (None, *range(last + 1))}
    for n, instruction in enumerate(instructions):
        code = _expression(variant, n, list(map(value, instruction.args)), shape)
        declared = value(n) if n in carried else f"const auto v{n}"
        loops[in_loop[n]].append(f"{declared} = static_cast<{_type(instruction.dtype)}>({code});")
    for array, result in enumerate(variant.results):
        if result is not None:
            form = "{}" if instructions[result].dtype in DTYPE_CODES else "holding<T>({})"
            loops[last].append(f"tile[{array}][i] = {form.format(value(result))};")
    terms = []
    for numbers, count in ((variant.sums, shape.sums), (variant.maxima, shape.maxima)):
        terms += [*map(value, numbers), *["0"] * (count - len(numbers))]
    loops[last] += [f"tile[{shape.arrays + n}][i] = {term};" for n, term in enumerate(terms)]

    lines = loops.pop(None)
    lines += [f"{_carried_type(instructions[n].dtype)} v{n}[N];" for n in sorted(carried)]
    maxima = [n for n, each in enumerate(instructions) if each.op == "run_max"]
    for number, body in loops.items():
        lines += ["MTA_UNROLL", "for (int i = 0; i < N; ++i) {", *(f"  {x}" for x in body), "}"]
        lines += [f"span.run_max(v{n});" for n in maxima if in_loop[n] == number]
    return lines


class Source:
    """Collects the leaves' expressions. Equal ones share their code."""

    def __init__(self, shape: Shape, math: np.dtype) -> None:
        self._shape, self._math = shape, math
        self._functors: dict[str, int] = {}
        self._expressions: dict[str, int] = {}
        self._is_positional = False

    def add(self, variant: Variant, stored: Sequence[Any], in_place: Collection[int]) -> int:
        """Returns the expression's number.

        `stored` has the dtype in memory of each slot, or None where the slot is not used.
        """
        self._is_positional |= variant.positional
        stored = [*stored, *[None] * (2 * self._shape.arrays - len(stored))]
        expression = self._choice(cases.split(variant, in_place), stored)
        return self._expressions.setdefault(expression, len(self._expressions))

    def _choice(self, case: Variant | cases.Branch, stored: Sequence[Any]) -> str:
        if isinstance(case, cases.Branch):
            then, otherwise = (self._choice(each, stored) for each in case[1:])
            return f"Branch<Base, {case.scalar}, {then}, {otherwise}>"
        if cases.does_nothing(case):
            return "Never"
        body = _functor_body(case, stored, self._shape)
        return f"Always<V{self._functors.setdefault(body, len(self._functors))}>"

    def text(self) -> str:
        shape, bodies = self._shape, self._functors.items()
        functors = "".join(f"struct V{number} : Base {{\n{body}}};\n" for body, number in bodies)
        expressions = ", ".join(self._expressions)
        return f"""\
namespace mta {{
using Math = {_type(self._math)};
using Base = Generated<{shape.arrays}, {shape.columns}, {shape.terms}, Fold({shape.fold})>;
{functors}using GeneratedOp = Combo<Base, {int(self._is_positional)}, {expressions}>;
}}
"""


def _functor_body(variant: Variant, stored: Sequence[Any], shape: Shape) -> str:
    slots = sum(1 << slot for slot in cases.slots(variant))
    all_half = all(x is None or x is PER_RUN or x.itemsize <= 2 for x in stored)
    span, facts = (", class Span", "Span span") if variant.positional else ("", "uint32_t, DType")
    statements = "".join(f"    {line}\n" for line in _statements(variant, shape))
    return f"""\
  using Codes = FixedCodes<{slots}, {int(all_half)}, {", ".join(map(_storage, stored))}>;
  static constexpr bool kPositional = {int(variant.positional)};

  template <class BF16, class F16, class T, int N{span}>
  static MTA_INLINE void apply(const Scalars<T>& s, {facts}, T (&tile)[kArrays + kSums][N]) {{
{statements}  }}
"""
