"""Muon on the hidden matrices of a tree, and in a whole step."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any

import optax
from optax.contrib import MuonDimensionNumbers

import jax_mta
from benchmarks.cases import Case
from benchmarks.transformer import GPT2, Shapes
from benchmarks.trees import llama1b, lora, resnet50, stacked1b, width960
from examples import muon_variants

_VARIANTS = {
    "own": muon_variants.own_muon,
    "muonh": muon_variants.muon_h,
    "normuon": muon_variants.normuon,
}


def hidden_matrices(shapes: Shapes) -> Shapes:
    others = "tokens", "positions", "embedding", "bias", "norm"
    return {name: x for name, x in shapes.items() if not any(word in name for word in others)}


def _numbers(shape: tuple[int, ...]) -> MuonDimensionNumbers:
    is_a_convolution = len(shape) == 4
    return MuonDimensionNumbers((0, 1, 2) if is_a_convolution else -2, -1)


def make_muon(shapes: Shapes, contender: str) -> optax.GradientTransformation:
    hidden = hidden_matrices(shapes)
    numbers = {name: _numbers(x) if name in hidden else None for name, x in shapes.items()}
    library: Any = jax_mta if contender == "jax_mta" else optax.contrib
    schedule = optax.cosine_decay_schedule(0.02, 10_000)
    return library.muon(schedule, weight_decay=0.1, muon_weight_dimension_numbers=numbers)


@dataclasses.dataclass(frozen=True)
class MuonCase(Case):
    """`decorator` has Optax's Muon. The other contenders are those of examples/muon_variants.py."""

    rule: str = "muon"

    starts_from_zeros = False
    timed_steps = 10

    @property
    def least_bytes(self) -> None:
        return None  # The products take longer than the bytes.

    @property
    def least_flops(self) -> int | None:
        """Of five steps in the Gram form's two stages, where a symmetric product counts half."""
        if self.model or any(len(shape) > 3 for shape in self.shapes.values()):
            return None
        sides = [(math.prod(x[:-2]), *sorted(x[-2:])) for x in self.shapes.values()]
        return sum(count * n * n * (6 * m + 14 * n) for count, n, m in sides)

    def optimizer(self, contender: str) -> Any:
        if contender in _VARIANTS:
            return _VARIANTS[contender](0.02)
        tx = make_muon(self.shapes, contender)
        library: Any = optax if contender == "optax" else jax_mta
        return optax.chain(library.clip_by_global_norm(1.0), tx) if self.clip else tx

    def step(self, contender: str) -> Any:
        step = super().step(contender)
        return self.jit(jax_mta.fuse(step.__wrapped__)) if contender == "decorator" else step


def muon_cases() -> Iterator[MuonCase]:
    # PyTorch takes only leaves with two axes.
    trees: dict[str, tuple[Any, ...]] = {
        "gpt2": (GPT2.shapes(), "torch", *_VARIANTS),
        "llama1b": (llama1b(), "torch"),
        "stacked1b": (stacked1b(), *_VARIANTS),
        "width960": (width960(),),
        "resnet50": ({name: x for name, x in resnet50().items() if len(x) == 4},),
        "lora": (dict(itertools.islice(lora().items(), 112)),),
    }
    for tree, (shapes, *others) in trees.items():
        contenders = "optax", "decorator", "jax_mta", *others
        yield MuonCase(f"muon/{tree}", hidden_matrices(shapes), contenders=contenders)
    for batch, length in (1, 512), (8, 1024):
        name = f"step/gpt2/clip+muon/{batch}x{length}"
        yield MuonCase(name, GPT2.shapes(), clip=True, model=GPT2, tokens=(batch, length))
