"""Writes the manual's tables and its chart from the raw figures in benchmarks/results."""

import argparse
import json
import pathlib
import re

import numpy as np

from benchmarks import timing_tables as tables
from benchmarks.timing_tables import Cells, Figures

ROOT = pathlib.Path(__file__).parents[1]
PAGES = ROOT / "README.md", ROOT / "docs/benchmarks.md"
CHART = "docs/speed.png"

# A comment names the paragraph that follows it.
_PARAGRAPH = re.compile(r"^(<!-- report: (\w+) -->\n\n)(?:.+\n)+", re.MULTILINE)
_MISSING = "Not measured for this version."


def _read(name: str) -> Figures:
    path = ROOT / f"benchmarks/results/{name}.json"
    return json.loads(path.read_text()) if path.exists() else {}


def _table(cells: Cells) -> str:
    header, *body = (f"| {' | '.join(row)} |" for row in cells)
    rule = "|---" * (header.count(" | ") + 1) + "|"
    return "\n".join([header, rule, *body]) if body else _MISSING


def _setup(run: Figures) -> str:
    if not run:
        return _MISSING
    versions = ", ".join(f"{name} {version}" for name, version in run["versions"].items())
    return f"Measured on {run['device']}, with {versions}."


def _finetune(run: Figures) -> Cells:
    yield ["Optimizer", "Mean held-out loss", "Each seed's"]
    for name, row in run.items():
        losses = row["losses"]
        yield [name, f"{np.mean(losses):.3f}", ", ".join(f"{loss:.3f}" for loss in losses)]


def _whole_runs(report: Figures) -> Cells:
    yield ["Run", "First", "Later", "Results without jax_mta", "With it"]
    for name, row in report.get("runs", {}).items():
        sides = row["stock"], row["ours"]
        yield [
            f"{name}, {row['steps']:,} steps",
            " / ".join(f"{side['seconds'][0]:.0f}" for side in sides),
            " / ".join(f"{np.mean(side['seconds'][1:]):.1f}" for side in sides),
            *(", ".join(f"{x:#.3g}" for x in side["results"]) for side in sides),
        ]


def _paragraphs() -> dict[str, str]:
    gpu, cpu, runs = _read("gpu"), _read("cpu"), _read("whole_runs")
    headlines = tables.measured(gpu, tables.HEADLINES)
    image = f"![The table's last column, measured on {gpu.get('device')}]({CHART})"
    return {
        "headlines": _table(tables.brief(headlines)),
        "chart": image if headlines else _MISSING,
        "gpu_setup": _setup(gpu),
        "alone": _table(tables.detailed(headlines + tables.measured(gpu, tables.OTHERS))),
        "whole_steps": _table(tables.brief(tables.measured(gpu, tables.WHOLE_STEPS))),
        "precision": _table(tables.brief(tables.measured(gpu, tables.PRECISION))),
        "runs_device": f"Measured on {runs['device']}." if runs else _MISSING,
        "whole_runs": _table(_whole_runs(runs)),
        "cpu_setup": _setup(cpu),
        "cpu": _table(tables.brief(tables.measured(cpu, tables.ON_A_CPU))),
        "finetune": _table(_finetune(_read("finetune"))),
    }


def rewritten(page: str) -> str:
    paragraphs = _paragraphs()
    return _PARAGRAPH.sub(lambda match: f"{match[1]}{paragraphs[match[2]]}\n", page)


def _draw() -> None:
    from benchmarks import chart  # It needs matplotlib, which the tables do without.

    run = _read("gpu")
    if headlines := tables.measured(run, tables.HEADLINES):
        chart.draw_speedups(headlines, run["device"]).savefig(ROOT / CHART)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    comparisons = {"gpu": tables.ON_A_GPU, "cpu": tables.ON_A_CPU}
    parser.add_argument(
        "--pattern", choices=comparisons, help="only print the regex for the rows of those tables"
    )
    if device := parser.parse_args().pattern:
        print(tables.pattern(comparisons[device]))
        return
    for page in PAGES:
        page.write_text(rewritten(page.read_text()))
    _draw()


if __name__ == "__main__":
    main()
