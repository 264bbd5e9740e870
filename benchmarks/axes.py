"""Steps that sum along some of a leaf's axes."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax

import jax_mta
from benchmarks.cases import Case
from benchmarks.trees import TREES, stacked1b

# The least bytes for each element, and the trees.
STEPS = {
    "adafactor": (24, ("resnet50", "gpt2", "stacked1b")),
    "unit-rows": (32, ("gpt2", "stacked1b")),
    "unit-columns": (40, ("gpt2", "stacked1b")),
    "adaptive-clip": (36, ("resnet50", "gpt2")),
    "adamh": (52, ("stacked1b",)),
}


def hyperball(rate: float) -> optax.GradientTransformation:
    """Steps by `rate` of each matrix's norm, and scales the matrix back to that norm."""

    def norm(x: jax.Array) -> jax.Array:
        return jnp.linalg.norm(x, axis=(-2, -1), keepdims=True)

    def update(direction: jax.Array, param: Any) -> jax.Array:
        if param.ndim < 2:
            return -rate * direction
        stepped = param - rate * direction * (norm(param) / jnp.maximum(norm(direction), 1e-10))
        return stepped * (norm(param) / norm(stepped)) - param

    return optax.stateless_with_tree_map(update)


@dataclasses.dataclass(frozen=True)
class AxesCase(Case):
    """`jax_mta` swaps Adam, or else gives the optimizer to `fuse`. `decorator` has Optax's step."""

    contenders: tuple[str, ...] = ("optax", "jax_mta", "decorator")

    holds_an_optimizer = False

    @property
    def least_bytes(self) -> int:
        return STEPS[self.rule][0] * self.tree_bytes // 4

    def optimizer(self, contender: str) -> Any:
        library: Any = jax_mta if contender == "jax_mta" else optax
        if self.rule == "adafactor":
            tx = optax.adafactor(3e-4)
            return jax_mta.fuse(tx) if library is jax_mta else tx
        if self.rule == "adamh":
            return optax.chain(library.scale_by_adam(), hyperball(0.01))
        is_adaptive = self.rule == "adaptive-clip"
        clip = optax.adaptive_grad_clip(0.01) if is_adaptive else optax.clip_by_global_norm(1.0)
        return optax.chain(clip, library.adamw(3e-4))

    def step(self, contender: str) -> Any:
        tx, axis = self.optimizer(contender), {"unit-rows": -1, "unit-columns": -2}.get(self.rule)

        def to_unit_length(x: jax.Array) -> jax.Array:
            return x / jnp.linalg.norm(x, axis=axis, keepdims=True) if axis and x.ndim > 1 else x

        def step(params: Any, state: Any, grads: Any) -> tuple[Any, Any, None]:
            updates, state = tx.update(grads, state, params)
            return jax.tree.map(to_unit_length, optax.apply_updates(params, updates)), state, None

        return self.jit(jax_mta.fuse(step) if contender == "decorator" else step)


def axes_cases() -> Iterator[AxesCase]:
    for rule, (_, trees) in STEPS.items():
        contenders = (*AxesCase.contenders, *["torch"] * (rule == "adafactor"))
        for tree in trees:
            shapes = (TREES | {"stacked1b": stacked1b})[tree]()
            yield AxesCase(f"axes/{rule}/{tree}", shapes, contenders=contenders, rule=rule)
