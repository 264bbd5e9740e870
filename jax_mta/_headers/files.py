"""The text of each file in ffi/rules."""

import functools
import textwrap
from collections.abc import Iterable

import jax

from jax_mta._foreach import table
from jax_mta._headers.tracing import Tracer
from jax_mta._ir.rule import FLAG_MASK, RULES, Rule

_MAX_MOMENTS = 4  # kMaxCodedArrays of ffi/core/op.h, less the gradient and the parameter.


def files() -> dict[str, str]:
    texts = {"foreach.h": _header(table.__name__, "portable", map(_table, table.OPS))}
    rows = ["# Written by `make rules`. Do not edit."]
    for name, rule in sorted(RULES.items()):
        ops = {name: ""} | ({f"{name}_norms": ", /*Norms=*/true"} if rule.has_norms else {})
        steps = [f"using {_camel(op)} = Step<{_camel(name)}Rule{ops[op]}>;" for op in ops]
        try:
            parts = [_rule(rule), "\n".join(steps)]
        except ValueError as error:
            raise ValueError(f"jax_mta: the rule {name} cannot be a kernel: {error}") from error
        texts[f"{name}.h"] = _header(rule.update.__module__, "step", parts)
        rows += [f"jax_mta_op({op} {_camel(op)} rules/{name}.h cpu cuda hip)" for op in ops]
    return texts | {"op_table.cmake": "\n".join(rows) + "\n"}


def _header(module: str, include: str, parts: Iterable[str]) -> str:
    source = f"// Written by `make rules` from {module.replace('.', '/')}.py. Do not edit."
    top = [f"{source}\n// clang-format off\n#pragma once", f'#include "core/{include}.h"']
    return "\n\n".join([*top, "namespace mta::ops {", *parts, "}  // namespace mta::ops\n"])


def _camel(name: str) -> str:
    return name.title().replace("_", "")


def _indented(lines: Iterable[str], depth: int) -> str:
    return textwrap.indent("\n".join(lines), "  " * depth)


def _rule(rule: Rule) -> str:
    if len(rule.moments) > _MAX_MOMENTS or not {*rule.flags.values()} <= {1, 2, 4, 8}:
        raise ValueError(f"it may have {_MAX_MOMENTS} moments, and the flags 1, 2, 4 and 8")
    scalars = [f"s.{name}" for name in rule.scalar_names]
    moments = [f"old_{name}" for name in rule.moments]
    tests = {bit: f"bool(flags & k{_camel(name)})" for name, bit in rule.flags.items()}
    tracer = Tracer(scalars, ["grad", "param", *moments], list(tests.values()))

    def update(flags: int, *inputs: jax.Array) -> tuple[jax.Array, ...]:
        results = rule.update(rule.scalars(*inputs[: len(scalars)]), flags, *inputs[len(scalars) :])
        if not isinstance(results, tuple) or len(jax.tree.leaves(results)) != 1 + len(moments):
            raise ValueError("it must return a tuple of the update and each moment")
        return results

    forms = [functools.partial(update, flags) for flags in range(FLAG_MASK + 1)]
    traces = list(map(tracer.trace, forms))
    for form in forms:
        tracer.check_generic(form)
    outputs = [tracer.merged(dict(enumerate(each)), tests) for each in zip(*traces, strict=True)]
    lines, (result, *new) = tracer.statements(outputs)
    # A leaf may lack the last moments if they stay as they are without any flag.
    changed = [n for n, name in enumerate(moments, 1) if traces[0][n] is not tracer.inputs[name]]
    constants = [f"int kMoments = {len(moments)}", f"int kRequiredMoments = {max([0, *changed])}"]
    constants += [f"uint32_t k{_camel(name)} = {bit}" for name, bit in rule.flags.items()]
    body = [f"const T {name} = moments[{n}];" for n, name in enumerate(moments)] + lines
    body += [*(f"moments[{n}] = {code};" for n, code in enumerate(new)), f"return {result};"]
    return f"""\
struct {_camel(rule.name)}Rule {{
{_indented((f"static constexpr {each};" for each in constants), 1)}

  template <class T>
  struct Scalars {{
{_indented(textwrap.wrap(f"T {', '.join(rule.scalar_names)};", 96), 2)}
  }};

  template <class T>
  static MTA_INLINE T update(const Scalars<T>& s, [[maybe_unused]] uint32_t flags, T grad,
                             [[maybe_unused]] T param, T* moments) {{
{_indented(body, 2)}
  }}
}};"""


def _case(label: str, row: table.ListOperation) -> str:
    body = f"x[i] = {row.cpp};"
    if not row.cpp:
        tracer = Tracer(["alpha"], ["x[i]", "y[i]", "z[i]"][: row.operands], [])
        traced = tracer.trace(lambda alpha, *x: [row.formula(*x, *[alpha] * row.has_alpha)])
        lines, (value,) = tracer.statements(traced)
        body = " ".join([*lines, f"x[i] = {value};"])
    return f"case k{_camel(label)}: MTA_UNROLL for (int i = 0; i < N; ++i) {{ {body} }} break;"


def _table(name: str) -> str:
    rows = table.OPS[name]
    codes = ", ".join(f"k{_camel(label)}" for label in rows)
    reads = [f"code != k{_camel(label)}" for label, row in rows.items() if not row.reads_inputs]
    mask = (1 << (len(rows) - 1).bit_length()) - 1
    flags = table.SCALAR_FLAGS[: max(row.operands for row in rows.values()) - 1]
    assert not mask & sum(flags), f"the codes of {name} reach the flags of its scalar operands"
    constants = ", ".join(f"kScalar{'YZ'[n]} = {flag}" for n, flag in enumerate(flags))
    return f"""\
struct {_camel(name)}Table {{
  enum Code {{
{_indented(textwrap.wrap(codes, 96), 2)}
  }};
  static constexpr uint32_t kCodeMask = {mask}, {constants};

  static MTA_INLINE bool reads([[maybe_unused]] uint32_t code) {{
    return {" && ".join(reads) or "true"};
  }}

  template <int N, class T>
  static MTA_INLINE void evaluate(uint32_t code, T* x, const T* y, [[maybe_unused]] const T* z,
                                  [[maybe_unused]] T alpha) {{
    switch (code) {{
{_indented((_case(*each) for each in rows.items()), 3)}
    }}
  }}
}};"""
