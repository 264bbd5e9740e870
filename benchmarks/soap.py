"""SOAP beside its leaf-by-leaf reference, alone and in a step of a physics-informed network."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import optax

import jax_mta
from benchmarks import soap_reference
from benchmarks.cases import Case
from benchmarks.muon import hidden_matrices
from benchmarks.transformer import GPT2
from examples import pinn


@dataclasses.dataclass(frozen=True)
class SoapCase(Case):
    """`tf32` is ours with `precision="high"`."""

    contenders: tuple[str, ...] = ("reference", "jax_mta")
    frequency: int = 2

    timed_steps = 10

    @property
    def cycle(self) -> int:
        return self.frequency

    @property
    def least_bytes(self) -> None:
        return None  # The products take longer than the bytes.

    def optimizer(self, contender: str) -> Any:
        if contender == "adam":
            return optax.adam(1e-3)
        library: Any = soap_reference if contender == "reference" else jax_mta
        precision = "high" if contender == "tf32" else "highest"
        return library.soap(1e-3, precondition_frequency=self.frequency, precision=precision)


@dataclasses.dataclass(frozen=True)
class PinnCase(SoapCase):
    contenders: tuple[str, ...] = ("reference", "adam", "jax_mta")

    starts_from_zeros = False
    holds_an_optimizer = False

    def optimizer(self, contender: str) -> Any:
        averaged = optax.contrib.schedule_free(super().optimizer(contender), 1e-3)
        return optax.chain(optax.clip_by_global_norm(1.0), averaged)

    def arguments(self, contender: str) -> tuple[Any, Any, Any]:
        points = jax.ShapeDtypeStruct((pinn.DEFAULTS["points"], 2), self.dtype)
        return *super().arguments(contender)[:2], points

    def loss_and_gradients(self, params: Any, data: Any) -> tuple[Any, Any]:
        return jax.value_and_grad(pinn.loss)(params, data)


def soap_cases() -> Iterator[SoapCase]:
    shapes = pinn.shapes(pinn.DEFAULTS["width"], pinn.DEFAULTS["blocks"])
    yield SoapCase("soap/pinn", shapes)
    yield PinnCase("soap/pinn-step", shapes)
    contenders = "reference", "jax_mta", "tf32"
    yield SoapCase("soap/gpt2", hidden_matrices(GPT2.shapes()), contenders=contenders, frequency=10)
