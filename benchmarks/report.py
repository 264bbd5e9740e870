"""Writes the manual's tables and charts from the raw figures in benchmarks/results."""

import argparse
import json
import pathlib
import re
from collections.abc import Callable, Mapping

import numpy as np

from benchmarks import timing_tables
from benchmarks.timing_tables import Cells, Figures

ROOT = pathlib.Path(__file__).parents[1]
PAGES = ROOT / "README.md", ROOT / "docs/benchmarks.md"

# A comment names the table that follows it.
_TABLE = re.compile(r"^(<!-- table: (\w+) -->\n\n)(?:\|.*\n)*", re.MULTILINE)


def _read(name: str) -> Figures:
    return json.loads((ROOT / f"benchmarks/results/{name}.json").read_text())


def _losses(by_seed: list[float]) -> list[str]:
    return [f"{np.mean(by_seed):.3f}", ", ".join(f"{loss:.3f}" for loss in by_seed)]


def _quality(run: Figures) -> Cells:
    yield ["Mode", "Mean held-out loss", "Each seed's"]
    yield from ([mode, *_losses([x[-1] for x in curves])] for mode, curves in run.items())


def _finetune(run: Figures) -> Cells:
    yield ["Format", "Mean held-out loss", "Each seed's", "Peak MB"]
    for name, row in run.items():
        yield [name, *_losses(row["losses"]), f"{row['peak_bytes'] / 1e6:,.0f}"]


def _orthogonality(run: Figures) -> Cells:
    yield ["Matrices", "Optax", "bf16", "f16", "f16 / bf16, at most"]
    for name, presets in run.items():
        found = presets["standard"]
        means = (f"{np.mean(found[way]):.4f}" for way in ("optax", "bf16", "float16"))
        yield [name, *means, f"{np.divide(found['float16'], found['bf16']).max():.2f}"]


def _by_layout(run: Figures, columns: Mapping[str, Callable[[Figures], float]]) -> Cells:
    yield ["Layout", *columns]
    for layout, rows in run.items():
        cells = ((figure(row) for row in rows.values()) for figure in columns.values())
        yield [layout, *(" / ".join(f"{x:,.0f}" for x in cell) for cell in cells)]


def _exchanged_mb(row: Figures) -> float:
    return sum(row["collective_bytes"].values()) / 1e6


def _tables() -> dict[str, Cells]:
    of_step: dict[str, Callable[[Figures], float]] = {
        "Leaves left to XLA": lambda row: row["leaves_left_to_xla"],
        "Collectives": lambda row: sum(row["collectives"].values()),
        "MB exchanged": _exchanged_mb,
        "Temporary MB": lambda row: row["temporary_bytes"] / 1e6,
    }
    of_muon = {"A device's GFLOP": lambda row: row["flops"] / 1e9, "MB exchanged": _exchanged_mb}
    return {
        **timing_tables.of_steps(_read("h100_steps")),
        **timing_tables.of_optimizers(_read("h100_optimizers")),
        **timing_tables.of_cpu(_read("cpu")),
        **timing_tables.of_many_leaves(_read("cpu_leaves")),
        "quality": _quality(_read("quality")),
        "quality_muon": _quality(_read("quality_muon")),
        "finetune": _finetune(_read("finetune")),
        "orthogonality": _orthogonality(_read("orthogonality")),
        "topology": _by_layout(_read("topology"), of_step),
        "topology_muon": _by_layout(_read("topology_muon"), of_muon),
    }


def _markdown(cells: Cells) -> str:
    header, *body = (f"| {' | '.join(row)} |\n" for row in cells)
    return "".join([header, "|---" * (header.count(" | ") + 1) + "|\n", *body])


def rewritten(page: str) -> str:
    tables = _tables()
    return _TABLE.sub(lambda match: match[1] + _markdown(tables[match[2]]), page)


def _draw() -> None:
    # These need matplotlib and Flax, which the tables do without.
    from benchmarks import chart, quality

    run = _read("h100_optimizers")
    rows = chart.rows_matching(run, r"^clip\+adamw/(?!ragged)\w+ (optax|torch|jax_mta)$")
    chart.draw(rows, run["device"]).savefig(ROOT / "docs/h100.png")
    quality.plot(_read("quality"), quality.STEPS, ROOT / "docs/quality.png")


def main() -> None:
    argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__).parse_args()
    for page in PAGES:
        page.write_text(rewritten(page.read_text()))
    _draw()


if __name__ == "__main__":
    main()
