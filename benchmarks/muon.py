"""Muon on the hidden matrices of a tree, and in a whole step."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import optax
from optax.contrib import MuonDimensionNumbers

import jax_mta
from benchmarks.cases import Case
from benchmarks.transformer import GPT2, Shapes
from benchmarks.trees import llama1b, stacked1b


def hidden_matrices(shapes: Shapes) -> Shapes:
    others = "tokens", "positions", "embedding", "bias", "norm"
    return {name: x for name, x in shapes.items() if not any(word in name for word in others)}


def make_muon(shapes: Shapes, contender: str) -> optax.GradientTransformation:
    hidden = hidden_matrices(shapes)
    numbers = {name: MuonDimensionNumbers(-2, -1) if name in hidden else None for name in shapes}
    library: Any = optax.contrib if contender == "optax" else jax_mta
    schedule = optax.cosine_decay_schedule(0.02, 10_000)
    return library.muon(schedule, weight_decay=0.1, muon_weight_dimension_numbers=numbers)


@dataclasses.dataclass(frozen=True)
class MuonCase(Case):
    rule: str = "muon"

    starts_from_zeros = False
    timed_steps = 10

    @property
    def least_bytes(self) -> None:
        return None  # The products take longer than the bytes.

    @property
    def least_flops(self) -> int | None:
        """Of five steps in the Gram form's two stages, where a symmetric product counts half."""
        if self.model:
            return None
        sides = [(math.prod(x[:-2]), *sorted(x[-2:])) for x in self.shapes.values()]
        return sum(count * n * n * (6 * m + 14 * n) for count, n, m in sides)

    def optimizer(self, contender: str) -> Any:
        tx = make_muon(self.shapes, contender)
        library: Any = optax if contender == "optax" else jax_mta
        return optax.chain(library.clip_by_global_norm(1.0), tx) if self.clip else tx


def muon_cases() -> Iterator[MuonCase]:
    for tree, shapes in {"gpt2": GPT2.shapes(), "llama1b": llama1b()}.items():
        contenders = "optax", "torch", "jax_mta"
        yield MuonCase(f"muon/{tree}", hidden_matrices(shapes), contenders=contenders)
    yield MuonCase("muon/stacked1b", hidden_matrices(stacked1b()))  # PyTorch takes only two axes.
    for batch, length in (1, 512), (8, 1024):
        name = f"step/gpt2/clip+muon/{batch}x{length}"
        yield MuonCase(name, GPT2.shapes(), clip=True, model=GPT2, tokens=(batch, length))
