"""Steps as people write them in stock JAX and Optax: with logs, an average, a guard, and so on."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax

import jax_mta
from benchmarks.cases import Case
from benchmarks.transformer import GPT2
from benchmarks.trees import TREES, llama1b, stacked1b

MICRO_STEPS = 4


def _all_finite(tree: Any) -> jax.Array:
    return jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]).all()


def _layer_norms(tree: Any) -> Any:
    def norms(name: str, leaf: jax.Array) -> jax.Array:
        is_stacked = name != "embedding" and leaf.ndim > 1
        return (jax.vmap(optax.tree.norm) if is_stacked else optax.tree.norm)(leaf)

    return {name: norms(name, leaf) for name, leaf in tree.items()}


@dataclasses.dataclass(frozen=True)
class RealCase(Case):
    """`decorator` is Optax's very step under `fuse`. `optax-clip` swaps the optimizer alone, and
    `jax_mta` swaps the clip and any wrapper too."""

    clip: bool = True
    contenders: tuple[str, ...] = ("optax", "optax-clip", "jax_mta", "decorator")
    logs_norms: bool = False
    logs_layers: bool = False  # Those norms are of each layer of a stacked weight.
    averages: bool = False
    # What keeps a step with an infinite gradient from counting: "where" or "cond".
    skips_by: str | None = None
    accumulates: bool = False

    holds_an_optimizer = False

    @property
    def cycle(self) -> int:
        return MICRO_STEPS if self.accumulates else 1

    @property
    def least_bytes(self) -> int | None:
        if self.model:
            return None
        # Three micro-steps make 3 passes each, and the last makes 11. A norm or a guard needs none
        # of its own, and the average is read and written.
        return (5 if self.accumulates else 8 + 2 * self.averages) * self.tree_bytes

    def optimizer(self, contender: str) -> Any:
        tx = super().optimizer("optax" if contender == "decorator" else contender)
        if not self.accumulates or contender == "fuse":  # That one is built from Optax's row.
            return tx
        library: Any = jax_mta if contender == "jax_mta" else optax
        return library.MultiSteps(tx, MICRO_STEPS)

    def init(self, contender: str, params: Any) -> Any:
        """The optimizer's state, and the average if there is one."""
        return super().init(contender, params), params if self.averages else None

    def step(self, contender: str) -> Any:
        tx = self.optimizer(contender)

        def apply(params: Any, state: Any, grads: Any) -> tuple[Any, Any]:
            inner, average = state
            updates, inner = tx.update(grads, inner, None if self.live == "no-params" else params)
            params = optax.apply_updates(params, updates)
            if self.averages:
                average = optax.incremental_update(params, average, 0.001)
            return (params, (inner, average)), updates if self.logs_norms else None

        def skip(params: Any, state: Any, grads: Any) -> tuple[Any, Any]:
            return (params, state), optax.tree.zeros_like(grads) if self.logs_norms else None

        def step(params: Any, state: Any, data: Any) -> tuple[Any, Any, Any]:
            loss, grads = self.loss_and_gradients(params, data)
            if self.skips_by == "cond":
                new, updates = jax.lax.cond(_all_finite(grads), apply, skip, params, state, grads)
            else:
                new, updates = apply(params, state, grads)
            if self.skips_by == "where":
                choose = functools.partial(jnp.where, _all_finite(grads))
                new = jax.tree.map(choose, new, (params, state))
            params, state = new
            logged = (grads, updates, params) if self.logs_norms else ()
            norm = _layer_norms if self.logs_layers else optax.tree.norm
            return params, state, (loss, *map(norm, logged))

        return self.jit(jax_mta.fuse(step) if contender == "decorator" else step)


STEPS: dict[str, dict[str, Any]] = {
    "plain": {},
    "no-params": {"live": "no-params", "rule": "adam"},
    "norms": {"logs_norms": True},
    "average": {"averages": True},
    "where": {"skips_by": "where"},
    "cond": {"skips_by": "cond"},
    "all": {"logs_norms": True, "averages": True, "skips_by": "where"},
    "multisteps": {"accumulates": True, "contenders": (*RealCase.contenders, "fuse")},
}


def real_cases() -> Iterator[RealCase]:
    trees = {tree: TREES[tree]() for tree in ("resnet50", "gpt2")} | {"stacked1b": stacked1b()}
    for name, options in STEPS.items():
        for tree, shapes in trees.items():
            yield RealCase(f"real/{name}/{tree}", shapes, **options)
    yield RealCase("real/layer-norms/stacked1b", stacked1b(), logs_norms=True, logs_layers=True)
    for ways in 8, 64:  # One device's share under FSDP.
        shapes = {name: (rows // ways, *rest) for name, (rows, *rest) in llama1b().items()}
        yield RealCase(f"share/llama1b/{ways}", shapes, logs_norms=True)
    yield RealCase(
        "step/gpt2/logged-norms/1x512", GPT2.shapes(), model=GPT2, tokens=(1, 512), logs_norms=True
    )
