"""Measures jax_mta beside the copy limit, Optax and PyTorch. Prints a table and writes JSON."""

import argparse
import json
import os
import pathlib
import re
from typing import Any

import jax
import optax

import jax_mta
from benchmarks import runner, timing
from benchmarks.axes import axes_cases
from benchmarks.cases import basic_cases
from benchmarks.muon import muon_cases
from benchmarks.real_steps import real_cases
from benchmarks.soap import soap_cases

COLUMNS = {
    "device_us": "{:,.0f}",
    "kernels": "{}",
    "of_limit": "{:.1%}",
    "of_rate": "{:.1%}",
    "vs_optax": "{:.3f}",
    "wall_us": "{:,.0f}",
    "queued_us": "{:,.0f}",
    "handler_us": "{:,.0f}",
    "compile_s": "{:.1f}",
    "temporary_mb": "{:.0f}",
    "bytes_per_parameter": "{:.2f}",
}


def print_line(case: str, contender: str, cells: Any) -> None:
    print(f"{case:40} {contender:10}", *(f"{cell:>9}" for cell in cells), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="regex for '<case> <contender>'")
    parser.add_argument("--list", action="store_true", help="name the rows and stop")
    parser.add_argument("--json", type=pathlib.Path, default="benchmark.json")
    parser.add_argument(
        "--jobs", type=int, default=1, help="rows compiled at once; above 1, compile_s is inflated"
    )
    parser.add_argument(
        "--rounds", type=int, default=1, help="turns of a case's rows and the copy; for noisy hosts"
    )
    options = parser.parse_args()
    if min(options.jobs, options.rounds) < 1:
        parser.error("--jobs and --rounds must be positive")
    rows = {
        name: (case, contender)
        for case in (*basic_cases(), *real_cases(), *axes_cases(), *muon_cases(), *soap_cases())
        for contender in case.contenders
        if re.search(options.pattern, name := f"{case.name} {contender}")
    }
    if not rows:
        parser.error(f"no row matches {options.pattern!r}; see --list")
    if options.list:
        print(*rows, sep="\n")
        return

    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The workers share the GPU.
    bandwidth = max(timing.copy_meter()() for _ in range(3))
    report: dict[str, Any] = {
        "device": jax.devices()[0].device_kind,
        "versions": {module.__name__: module.__version__ for module in (jax, optax, jax_mta)},
        "copy_gb_per_s": bandwidth / 1e3,
        "compile_jobs": options.jobs,
        "pattern": options.pattern,
        "rows": [],
    }
    print(f"{report['device']}: a copy moves {bandwidth / 1e3:,.0f} GB/s")
    if jax.default_backend() != "cpu" and any(case.least_flops for case, _ in rows.values()):
        report["tflop_per_s"] = timing.product_rate() / 1e6
        print(f"A product in f16 runs at {report['tflop_per_s']:,.0f} TFLOP/s")
    print_line("case", "contender", COLUMNS)
    optax_times = {}
    for (case, contender), figures in runner.run(list(rows.values()), options.jobs, options.rounds):
        time = timing.time_of(figures)
        if contender in ("optax", "tree_map", "reference"):
            optax_times[case.name] = time
        if case.name in optax_times:
            figures["vs_optax"] = time / optax_times[case.name]
        if case.least_bytes:
            gb_per_s = figures.get("copy_gb_per_s", report["copy_gb_per_s"])
            figures["limit_us"] = case.least_bytes / gb_per_s / 1e3
            figures["of_limit"] = figures["limit_us"] / time
        if case.least_flops and "tflop_per_s" in report:
            figures["of_rate"] = case.least_flops / time / 1e6 / report["tflop_per_s"]
        cells = [form.format(figures[k]) if k in figures else "" for k, form in COLUMNS.items()]
        print_line(case.name, contender, cells)
        report["rows"].append({"case": case.name, "contender": contender, **figures})
        options.json.write_text(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
