"""Draws the rows of a benchmark's JSON as bars, in multiples of their bandwidth limit."""

import argparse
import json
import pathlib
import re
from collections.abc import Sequence
from typing import Any

from matplotlib.figure import Figure

from benchmarks.timing import time_of
from benchmarks.timing_tables import Measured

_CONTENDERS = {
    "optax": ("Optax", "#9aa5b1"),
    "tree_map": ("jax.tree.map", "#616e7c"),
    "flatten": ("optax.flatten", "#cbd2d9"),
    "torch": ("PyTorch", "#f0b429"),
    "fuse": ("jax_mta.fuse", "#5ba3e0"),
    "jax_mta": ("jax_mta", "#0b69a3"),
    "decorator": ("@jax_mta.fuse", "#199473"),
}


def rows_matching(report: dict[str, Any], pattern: str) -> list[dict[str, Any]]:
    """Of those that can be drawn."""
    return [
        row
        for row in report["rows"]
        if "limit_us" in row
        and row["contender"] in _CONTENDERS
        and re.search(pattern, f"{row['case']} {row['contender']}")
    ]


def draw(rows: list[dict[str, Any]], device: str) -> Figure:
    limits = {row["case"]: row["limit_us"] for row in rows}
    cases = list(limits)
    contenders = [name for name in _CONTENDERS if any(row["contender"] == name for row in rows)]
    figure = Figure(figsize=(max(6, 2 + 0.35 * len(rows)), 3.4), layout="constrained")
    axes, width = figure.subplots(), 0.8 / len(contenders)
    for place, contender in enumerate(contenders):
        own = [row for row in rows if row["contender"] == contender]
        label, color = _CONTENDERS[contender]
        bars = axes.bar(
            [cases.index(row["case"]) + (place + 0.5) * width - 0.4 for row in own],
            [time_of(row) / limits[row["case"]] for row in own],
            width,
            label=label,
            color=color,
        )
        axes.bar_label(bars, fmt="%.1f", fontsize=8)
    axes.axhline(1, color="black", linewidth=0.8, linestyle="--", zorder=0)
    axes.set_xticks(range(len(cases)), [case.replace("/", "\n") for case in cases])
    axes.set(ylabel="time over the bandwidth limit", title=f"A step on {device}; lower is better")
    axes.margins(y=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    return figure


def draw_speedups(lines: Sequence[Measured], device: str) -> Figure:
    """The README's table."""
    figure = Figure(figsize=(8, 1.2 + 0.32 * len(lines)), layout="constrained")
    axes, labels = figure.subplots(), [line.label.replace("`", "") for line in lines]
    bars = axes.barh(labels, [line.speedup for line in lines], color=_CONTENDERS["jax_mta"][1])
    axes.bar_label(bars, fmt="%.2f", padding=3)
    axes.axvline(1, color="black", linewidth=0.8, linestyle="--", zorder=0)
    axes.set(xlabel="times as fast with jax_mta", title=device)
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("json", type=pathlib.Path)
    parser.add_argument("image", type=pathlib.Path)
    parser.add_argument("pattern", nargs="?", default="", help="regex for '<case> <contender>'")
    options = parser.parse_args()
    try:
        report = json.loads(options.json.read_text())
    except (OSError, ValueError) as error:
        parser.error(f"cannot read {options.json}: {error}")
    rows = rows_matching(report, options.pattern)
    if not rows:
        parser.error(f"no row with a limit matches {options.pattern!r}")
    draw(rows, report["device"]).savefig(options.image)


if __name__ == "__main__":
    main()
