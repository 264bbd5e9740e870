"""The manual's tables of times. Each is from one run of `python -m benchmarks`."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from benchmarks.timing import time_of

Figures = dict[str, Any]
Cells = Iterator[list[str]]  # The header comes first.


class Comparison(NamedTuple):
    """One line of a table: two rows of a run, each named `<case> <contender>`."""

    label: str
    stock: str
    ours: str


class Measured(NamedTuple):
    label: str
    stock: Figures
    ours: Figures

    @property
    def speedup(self) -> float:
        return time_of(self.stock) / time_of(self.ours)


def _of(label: str, case: str, ours: str = "jax_mta", stock: str = "optax") -> Comparison:
    return Comparison(label, f"{case} {stock}", f"{case} {ours}")


def _swap(label: str, case: str) -> Comparison:
    """The README's one line: our optimizer, with Optax's clip."""
    return _of(label, case, "optax-clip")


HEADLINES = (
    _swap("clip + AdamW, ResNet-50", "real/plain/resnet50"),
    _swap("clip + AdamW, GPT-2", "real/plain/gpt2"),
    _swap("the same with logged norms, an average and a guard", "real/all/gpt2"),
    _swap("clip + AdamW, Llama 1B in 11 arrays", "real/plain/stacked1b"),
    _of("Adafactor, GPT-2", "axes/adafactor/gpt2"),
    _of("Muon, GPT-2", "muon/gpt2"),
    _of("hand-written Muon with `orthogonalize`, GPT-2", "muon/gpt2", "own"),
    _of("SOAP, GPT-2", "soap/gpt2", stock="reference"),
)
OTHERS = (
    _of("`MultiSteps` of 4, GPT-2", "real/multisteps/gpt2"),
    _of("Optax's Muon under `fuse`, GPT-2", "muon/gpt2", "decorator"),
    _of("Adan under `fuse`, ResNet-50", "fuse/adan/resnet50", "fuse"),
    _of("SOAP with TF32 products, GPT-2", "soap/gpt2", "tf32", stock="reference"),
    _of("SOAP, PINN", "soap/pinn", stock="reference"),
    _of("`foreach.lerp`, ResNet-50", "foreach/lerp/resnet50", stock="tree_map"),
)
WHOLE_STEPS = (
    _of("GPT-2, 4 x 512 tokens, AdamW", "step/gpt2/cast-at-use/clip+adamw/4x512"),
    _of("GPT-2, 8 x 1024 tokens, Muon", "step/gpt2/clip+muon/8x1024"),
    _of("PINN, SOAP", "soap/pinn-step", stock="reference"),
    _of("the same, against Adam", "soap/pinn-step", stock="adam"),
)
PRECISION = tuple(
    Comparison(label, "adamw/gpt2 optax", f"precision/{name}/gpt2 jax_mta")
    for name, label in {
        "masters": "master weights",
        "24bit+int8": "24-bit masters and 8-bit moments",
    }.items()
)
ON_A_GPU = *HEADLINES, *OTHERS, *WHOLE_STEPS, *PRECISION
ON_A_CPU = (
    _of("SGD", "sgd/resnet50"),
    _of("AdamW", "adamw/resnet50"),
    _swap("clip + AdamW", "real/plain/resnet50"),
    _of("SOAP, PINN", "soap/pinn", stock="reference"),
)


def pattern(comparisons: Iterable[Comparison]) -> str:
    """The regex with which `python -m benchmarks` measures these."""
    rows = dict.fromkeys(row for each in comparisons for row in (each.stock, each.ours))
    return "^({})$".format("|".join(rows).replace("+", "[+]"))


def measured(run: Figures, comparisons: Iterable[Comparison]) -> list[Measured]:
    """Leaves out those for which the run lacks a row."""
    rows = {f"{row['case']} {row['contender']}": row for row in run.get("rows", ())}
    return [
        Measured(label, rows[stock], rows[ours])
        for label, stock, ours in comparisons
        if stock in rows and ours in rows
    ]


def _times(line: Measured) -> list[str]:
    times = (f"{time_of(row):,.0f}" for row in (line.stock, line.ours))
    return [line.label, *times, f"{line.speedup:.2f}"]


def brief(lines: Iterable[Measured]) -> Cells:
    yield ["Step", "Without jax_mta", "With it", "Times as fast"]
    yield from map(_times, lines)


def detailed(lines: Iterable[Measured]) -> Cells:
    yield [*next(brief(())), "Of the limit", "Compile seconds"]
    for line in lines:
        share = f"{line.ours['of_limit']:.0%}" if "of_limit" in line.ours else ""
        yield [
            *_times(line),
            share,
            f"{line.stock['compile_s']:.0f} / {line.ours['compile_s']:.0f}",
        ]
