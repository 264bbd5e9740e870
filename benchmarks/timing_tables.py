"""The manual's tables of times, each from one run of `python -m benchmarks`."""

import collections
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from benchmarks.timing import time_of

Figures = dict[str, Any]
Rows = Mapping[str, Figures]  # Those of one case, by contender.
Column = Callable[[Rows], str]
Cells = Iterator[list[str]]  # The header comes first.


def _cell(contender: str, text: Callable[[Figures], str]) -> Column:
    return lambda rows: text(rows[contender]) if contender in rows else ""


def _time(contender: str) -> Column:
    return _cell(contender, lambda row: f"{time_of(row):,.0f}")


def _with_kernels(contender: str) -> Column:
    return _cell(contender, lambda row: f"{time_of(row):,.0f} ({row['kernels']:,})")


def _milliseconds(contender: str) -> Column:
    return _cell(contender, lambda row: f"{row['wall_us'] / 1e3:,.1f}")


def _field(contender: str, name: str, form: str = ",.0f") -> Column:
    return _cell(contender, lambda row: format(row[name], form) if name in row else "")


def _share(contender: str) -> Column:
    return _field(contender, "of_limit", ".1%")


def _each(name: str, form: str = ",.0f") -> Column:
    """Of all contenders that JAX runs, in the order of the other columns."""
    return lambda rows: " / ".join(format(row[name], form) for row in rows.values() if name in row)


def _ours(rows: Rows) -> Figures:
    """The decorator's row, or else the swap's."""
    return rows.get("decorator", rows["jax_mta"])


def _ratio(rows: Rows) -> str:
    return f"{_ours(rows)['vs_optax']:.2f}"


def _swap(rows: Rows) -> str:
    text = _time("jax_mta")(rows)
    return f"**{text}**" if rows["jax_mta"]["vs_optax"] > 1.03 else text


def _table(run: Figures, cases: str | Mapping[str, str], columns: Mapping[str, Column]) -> Cells:
    """`cases` is a regex for their names, or has a label for each."""
    by_case = collections.defaultdict[str, dict[str, Figures]](dict)
    for row in run["rows"]:
        by_case[row["case"]][row["contender"]] = row
    if isinstance(cases, str):
        cases = {name: f"`{name}`" for name in by_case if re.fullmatch(cases, name)}
    yield ["Step", *columns]
    for name, label in cases.items():
        yield [label, *(column(by_case[name]) for column in columns.values())]


def of_steps(run: Figures) -> dict[str, Cells]:
    limit, optax = {"Limit": _field("optax", "limit_us")}, {"Optax": _with_kernels("optax")}
    decorated = {"Decorator": _with_kernels("decorator"), "Of the limit": _share("decorator")}
    memory = {"Temporary MB": _each("temporary_mb"), "Compile seconds": _each("compile_s")}
    accumulating = {
        "Optax's, decorated": _time("decorator"),
        "`jax_mta.MultiSteps`": _time("jax_mta"),
        "Of the limit": _share("jax_mta"),
    }
    whole = {"Swap": _time("jax_mta"), "Decorator": _time("decorator"), "Over Optax": _ratio}
    muon = {
        "PyTorch": _time("torch"),
        "jax_mta": _with_kernels("jax_mta"),
        "Of the rate": _field("jax_mta", "of_rate", ".0%"),
    }
    ours = {
        "Optax": _time("optax"),
        "jax_mta": lambda rows: f"{time_of(_ours(rows)):,.0f}",
        "Times as fast": lambda rows: f"{1 / _ours(rows)['vs_optax']:.2f}",
    }
    headlines = {
        "real/plain/resnet50": "clip + AdamW on ResNet-50",
        "real/plain/gpt2": "clip + AdamW on GPT-2",
        "real/plain/stacked1b": "clip + AdamW on Llama 1B, in 11 stacked leaves",
        "real/norms/gpt2": "on GPT-2, with three logged norms",
        "real/all/gpt2": "on GPT-2, with those, an average and a guard",
        "muon/gpt2": "Muon on GPT-2's hidden matrices",
        "muon/llama1b": "Muon on Llama 1B's",
        "step/gpt2/cast-at-use/clip+adamw/4x512": "a whole GPT-2 step, 4 x 512 tokens, AdamW",
        "step/gpt2/logged-norms/1x512": "the same, 1 x 512 tokens, AdamW and logged norms",
        "step/gpt2/clip+muon/8x1024": "the same, 8 x 1024 tokens, Muon",
    }
    real = limit | optax | {"Swap": _swap} | decorated
    return {
        "headlines": _table(run, headlines, ours),
        "real": _table(run, "real/(?!multisteps).*", real),
        "shares": _table(run, "share/.*", real),
        "multisteps": _table(run, "real/multisteps/.*", limit | optax | accumulating),
        "whole": _table(run, "step/.*", optax | whole | memory),
        "muon": _table(run, "muon/.*", optax | muon | memory),
    }


def of_optimizers(run: Figures) -> dict[str, Cells]:
    def beside(stock: str, title: str) -> dict[str, Column]:
        return {
            "Limit": _field("jax_mta", "limit_us"),
            title: _with_kernels(stock),
            "PyTorch": _with_kernels("torch"),
            "jax_mta": _with_kernels("jax_mta"),
            "Of the limit": _share("jax_mta"),
        }

    ways = {
        "Optax": "optax",
        "`optax.flatten`": "flatten",
        "Swap": "jax_mta",
        "Swap with Optax's clip": "optax-clip",
        "`fuse(tx)`": "fuse",
        "`packed=True`": "packed",
    }
    clipped, swapped = "clip.adamw/(resnet50|lora|gpt2)", {"Optax": _time("optax")}
    precision = {
        "Bytes held": _field("jax_mta", "bytes_per_parameter", ".2f"),
        "Limit": _field("jax_mta", "limit_us"),
        "Built in": _time("jax_mta"),
        "Of the limit": _share("jax_mta"),
        "`fuse(optax.adamw(...), ...)`": _time("fuse"),
    }
    others = "foreach|fuse|precision|live|undonated|seeds|leaves"
    tables = {"32KB": _with_kernels("jax_mta"), "4KB": _with_kernels("jax_mta-4k")}
    return {
        "alone": _table(run, f"(?!({others})/).*", beside("optax", "Optax")),
        "ways": _table(run, clipped, {title: _time(x) for title, x in ways.items()}),
        "wall": _table(run, clipped, {title: _field(x, "wall_us") for title, x in ways.items()}),
        "compile": _table(
            run, clipped, {t: _field(x, "compile_s", ".1f") for t, x in ways.items()}
        ),
        "unusual": _table(run, "(live|undonated|seeds)/.*", swapped | {"Swap": _time("jax_mta")}),
        "arguments": _table(run, "adamw/(lora|ragged)", tables),
        "fuse": _table(run, "fuse/.*", swapped | {"`fuse(tx)`": _time("fuse")}),
        "precision": _table(run, "precision/.*", precision),
        "foreach": _table(run, "foreach/.*", beside("tree_map", "`jax.tree.map`")),
    }


def of_cpu(run: Figures) -> dict[str, Cells]:
    times = {
        "Optax or `jax.tree.map`": lambda x: (
            _milliseconds("optax")(x) + _milliseconds("tree_map")(x)
        ),
        "PyTorch": _milliseconds("torch"),
        "jax_mta": _milliseconds("jax_mta"),
        "Compile seconds": _each("compile_s", ".1f"),
    }
    return {"cpu": _table(run, ".*", times)}


def of_many_leaves(run: Figures) -> dict[str, Cells]:
    columns = {
        "Wall milliseconds": _milliseconds("jax_mta"),
        "Handler microseconds": _field("jax_mta", "handler_us"),
        "Compile seconds": _field("jax_mta", "compile_s", ".1f"),
    }
    return {"leaves": _table(run, ".*", columns)}
