"""What is measured. A case is a workload, and each of its contenders is one row."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax

import jax_mta
from benchmarks.transformer import GPT2, SMALL, Shapes, Transformer
from benchmarks.trees import TREES


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    shapes: Shapes
    clip: bool = False
    contenders: tuple[str, ...] = ("optax", "jax_mta")
    dtype: Any = jnp.float32
    donate: bool = True
    # How other code comes to read the updates: "no-params", "scale-after" or "multisteps".
    live: str | None = None
    model: Transformer | None = None
    tokens: tuple[int, int] = (0, 0)
    cast_first: bool = False

    @property
    def least_bytes(self) -> int | None:
        """Seven passes over the tree, and one more for the norm."""
        if self.model or self.live:
            return None
        elements = sum(map(math.prod, self.shapes.values()))
        return (7 + self.clip) * elements * jnp.dtype(self.dtype).itemsize

    def optimizer(self, contender: str) -> Any:
        library: Any = optax if contender == "optax" else jax_mta
        schedule = optax.cosine_decay_schedule(3e-4, 10_000)
        mask = {name: len(shape) > 1 for name, shape in self.shapes.items()}
        if not any(mask.values()):
            mask = dict.fromkeys(mask, True)
        tx = (
            library.adam(schedule)
            if self.live == "no-params"
            else library.adamw(schedule, mask=mask)
        )
        if self.clip:
            clipper = optax if contender == "optax-clip" else library
            tx = optax.chain(clipper.clip_by_global_norm(1.0), tx)
        if self.live == "scale-after":
            return optax.chain(tx, optax.scale(0.5))
        return optax.MultiSteps(tx, 4) if self.live == "multisteps" else tx

    def arguments(self, contender: str) -> tuple[Any, Any, Any]:
        """The shapes of the parameters, the state, and the gradients or tokens."""
        params = {k: jax.ShapeDtypeStruct(shape, self.dtype) for k, shape in self.shapes.items()}
        batch, length = self.tokens
        data = jax.ShapeDtypeStruct((batch, length + 1), jnp.int32) if self.model else params
        return params, jax.eval_shape(self.optimizer(contender).init, params), data

    def step(self, contender: str) -> Any:
        tx = self.optimizer(contender)

        def step(params: Any, state: Any, data: Any) -> tuple[Any, Any, Any]:
            loss, grads = None, data
            if self.model:
                loss, grads = jax.value_and_grad(self.model.loss)(params, data, self.cast_first)
            updates, state = tx.update(grads, state, None if self.live == "no-params" else params)
            return optax.apply_updates(params, updates), state, loss

        return jax.jit(step, donate_argnums=(0, 1) if self.donate else ())


def all_cases() -> Iterator[Case]:
    optimizers = {"adamw": False, "clip+adamw": True}
    for label, clip in optimizers.items():
        for tree, shapes in TREES.items():
            contenders = ["optax", "torch", "jax_mta"]
            if tree in ("lora", "ragged") and not clip:
                contenders.append("jax_mta-4k")
            if tree in ("resnet50", "gpt2") and clip:
                contenders.append("optax-clip")
            if not (tree == "ragged" and clip):
                yield Case(f"{label}/{tree}", shapes(), clip, tuple(contenders))

    for tree in ("resnet50", "gpt2"):
        yield Case(f"bf16/{tree}", TREES[tree](), dtype=jnp.bfloat16)
        yield Case(f"undonated/{tree}", TREES[tree](), donate=False)
    for live in ("no-params", "scale-after", "multisteps"):
        for tree in ("resnet50", "lora", "gpt2"):
            yield Case(f"live/{live}/{tree}", TREES[tree](), live=live)

    def whole(name: str, model: Transformer, tokens: tuple[int, int], **options: Any) -> Case:
        name = f"step/{name}/{tokens[0]}x{tokens[1]}"
        return Case(name, model.shapes(), model=model, tokens=tokens, **options)

    for cast, cast_first in {"cast-first": True, "cast-at-use": False}.items():
        for label, clip in optimizers.items():
            yield whole(f"gpt2/{cast}/{label}", GPT2, (4, 512), clip=clip, cast_first=cast_first)
        yield whole(f"gpt2/{cast}/adamw", GPT2, (1, 64), cast_first=cast_first)
    yield whole("small/cast-at-use/clip+adamw", SMALL, (8, 128), clip=True)
