"""What is measured. A case is a workload, and each of its contenders is one row."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax

import jax_mta
from benchmarks.list_operations import LIST_OPERATIONS
from benchmarks.optimizers import PRECISIONS, RULES, STOCK, STOCK_PASSES
from benchmarks.transformer import GPT2, SMALL, Shapes, Transformer
from benchmarks.trees import TREES, mlp, ragged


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
    rule: str = "adamw"
    # What goes around the optimizer: "apply_if_finite" or "with_loss_scaling".
    guard: str | None = None
    precision: str | None = None  # A name from PRECISIONS, for our optimizer.
    command_buffers: bool = True  # A replay on a GPU does not pass through the handler.

    timed_steps = 20
    data_mean = 0.0
    data_spread = 0.02

    @property
    def starts_from_zeros(self) -> bool:
        """Whether `init` gives zeros alone, which are quicker to make directly."""
        return self.rule != "adagrad" and self.guard != "with_loss_scaling"

    @property
    def holds_an_optimizer(self) -> bool:
        """And nothing else, so that its arguments are the memory that the optimizer needs."""
        return not self.model

    @property
    def cycle(self) -> int:
        """After how many steps the work repeats."""
        return 1

    @property
    def compile_effort(self) -> int:
        """Good only for ordering the cases."""
        return len(self.shapes) * (10 if self.model else 1)

    @property
    def tree_bytes(self) -> int:
        return sum(map(math.prod, self.shapes.values())) * jnp.dtype(self.dtype).itemsize

    @property
    def least_bytes(self) -> int | None:
        if self.precision:
            return round(
                PRECISIONS[self.precision].bytes_moved
                * self.tree_bytes
                / jnp.dtype(self.dtype).itemsize
            )
        passes = RULES[self.rule].passes + self.clip
        return None if self.model or self.live else passes * self.tree_bytes

    @property
    def least_flops(self) -> int | None:
        """For a case that is bound by its matrix products."""
        return None

    def optimizer(self, contender: str) -> Any:
        options = PRECISIONS[self.precision].options if self.precision else {}
        if contender == "fuse":
            stock = dataclasses.replace(self, precision=None).optimizer("optax")
            return jax_mta.fuse(stock, **options)
        library: Any = optax if contender in ("optax", "flatten") else jax_mta
        schedule = optax.cosine_decay_schedule(3e-4, 10_000)
        mask = {name: len(shape) > 1 for name, shape in self.shapes.items()}
        if not any(mask.values()):
            mask = dict.fromkeys(mask, True)
        if contender == "packed":
            options = options | {"packed": True}
        # One flat vector has no leaves to mask.
        tx = RULES[self.rule].make(
            library, schedule, None if contender == "flatten" else mask, **options
        )
        if self.clip:
            clipper = optax if contender == "optax-clip" else library
            tx = optax.chain(clipper.clip_by_global_norm(1.0), tx)
        if contender == "flatten":
            return optax.flatten(tx)
        if self.guard == "with_loss_scaling":
            return jax_mta.with_loss_scaling(tx)
        if self.guard:
            return library.apply_if_finite(tx, 10)
        if self.live == "scale-after":
            return optax.chain(tx, optax.scale(0.5))
        return optax.MultiSteps(tx, 4) if self.live == "multisteps" else tx

    def init(self, contender: str, params: Any) -> Any:
        return self.optimizer(contender).init(params)

    def arguments(self, contender: str) -> tuple[Any, Any, Any]:
        """The shapes of the parameters, the state, and the gradients or tokens."""
        params = {k: jax.ShapeDtypeStruct(shape, self.dtype) for k, shape in self.shapes.items()}
        batch, length = self.tokens
        data = jax.ShapeDtypeStruct((batch, length + 1), jnp.int32) if self.model else params
        return params, jax.eval_shape(lambda tree: self.init(contender, tree), params), data

    def loss_and_gradients(self, params: Any, data: Any) -> tuple[Any, Any]:
        if not self.model:
            return None, data
        return jax.value_and_grad(self.model.loss)(params, data, self.cast_first)

    def step(self, contender: str) -> Any:
        tx = self.optimizer(contender)

        def step(params: Any, state: Any, data: Any) -> tuple[Any, Any, Any]:
            loss, grads = self.loss_and_gradients(params, data)
            updates, state = tx.update(grads, state, None if self.live == "no-params" else params)
            return optax.apply_updates(params, updates), state, loss

        return self.jit(step)

    def jit(self, step: Any) -> Any:
        options = None if self.command_buffers else {"xla_gpu_enable_command_buffer": ""}
        return jax.jit(step, donate_argnums=(0, 1) if self.donate else (), compiler_options=options)


@dataclasses.dataclass(frozen=True)
class StockCase(Case):
    """`rule` names one of Optax's optimizers, which runs as it is and through `fuse`."""

    starts_from_zeros = False

    @property
    def least_bytes(self) -> int:
        return STOCK_PASSES.get(self.rule, 0) * self.tree_bytes

    def optimizer(self, contender: str) -> Any:
        tx = STOCK[self.rule](3e-4)
        return jax_mta.fuse(tx) if contender == "fuse" else tx


@dataclasses.dataclass(frozen=True)
class SeedsCase(Case):
    """A scan over steps that are mapped over seeds. The shapes have the seeds' axis."""

    scan_steps = 1000
    timed_steps = 2

    @property
    def least_bytes(self) -> None:
        return None  # All of it stays in the cache.

    def arguments(self, contender: str) -> tuple[Any, Any, Any]:
        params, _, grads = super().arguments(contender)
        return params, jax.eval_shape(jax.vmap(self.optimizer(contender).init), params), grads

    def step(self, contender: str) -> Any:
        tx = self.optimizer(contender)

        def one_seed(params: Any, state: Any, grads: Any) -> tuple[Any, Any]:
            updates, state = tx.update(grads, state, params)
            return optax.apply_updates(params, updates), state

        def body(carry: Any, _: None) -> tuple[Any, None]:
            # Real gradients change, so XLA must not take their norm out of the loop.
            params, state, grads = jax.lax.optimization_barrier(carry)
            return (*jax.vmap(one_seed)(params, state, grads), grads), None

        def step(*carry: Any) -> tuple[Any, Any, None]:
            (params, state, _), _ = jax.lax.scan(body, carry, length=self.scan_steps)
            return params, state, None

        return jax.jit(step, donate_argnums=(0, 1))


@dataclasses.dataclass(frozen=True)
class ForeachCase(Case):
    """`rule` names a list operation. Its last result is donated to the next."""

    data_mean = 0.9  # Within every function's domain.
    starts_from_zeros = True
    holds_an_optimizer = False

    @property
    def least_bytes(self) -> int:
        return LIST_OPERATIONS[self.rule].passes * self.tree_bytes

    def arguments(self, contender: str) -> tuple[Any, Any, Any]:
        tree = {k: jax.ShapeDtypeStruct(shape, self.dtype) for k, shape in self.shapes.items()}
        return jax.eval_shape(LIST_OPERATIONS[self.rule].by_leaf, tree, tree), (), tree

    def step(self, contender: str) -> Any:
        _, ours, by_leaf = LIST_OPERATIONS[self.rule]

        def step(x: Any, state: Any, y: Any) -> tuple[Any, Any, None]:
            # Where the result is no tree, `x` only lends its memory.
            x = x if jax.tree.map(jnp.shape, x) == jax.tree.map(jnp.shape, y) else y
            return (by_leaf if contender == "tree_map" else ours)(x, y), state, None

        return jax.jit(step, donate_argnums=0, keep_unused=True)


def basic_cases() -> Iterator[Case]:
    optimizers = {"adamw": False, "clip+adamw": True}
    for label, clip in optimizers.items():
        for tree, shapes in TREES.items():
            contenders = ["optax", "flatten", "torch", "jax_mta"]
            if tree in ("lora", "ragged") and not clip:
                contenders.append("jax_mta-4k")
            if tree in ("resnet50", "gpt2") and clip:
                contenders.append("optax-clip")
            if tree != "llama1b":
                contenders.append("fuse")
            if tree in ("resnet50", "lora", "gpt2"):
                contenders.append("packed")
            if not (tree == "ragged" and clip):
                yield Case(f"{label}/{tree}", shapes(), clip, tuple(contenders))
    for leaves in 1000, 3000, 10_000:
        yield Case(f"leaves/{leaves}", ragged(leaves), False, ("jax_mta",), command_buffers=False)

    for tree in ("resnet50", "gpt2"):
        for rule in [rule for rule in RULES if rule not in ("adam", "adamw")]:
            # A trust ratio is each leaf's own.
            flat = ("flatten",) * (rule not in ("lamb", "lars"))
            torch = ("torch",) * (rule != "adabelief")  # PyTorch has none.
            peers: tuple[str, ...] = ("optax", *flat, *torch, "jax_mta")
            yield Case(f"{rule}/{tree}", TREES[tree](), contenders=peers, rule=rule)
        yield Case(f"if-finite/{tree}", TREES[tree](), True, guard="apply_if_finite")
        yield Case(
            f"loss-scale/{tree}", TREES[tree](), True, ("jax_mta",), guard="with_loss_scaling"
        )
        yield Case(f"bf16/{tree}", TREES[tree](), dtype=jnp.bfloat16)
        yield Case(f"undonated/{tree}", TREES[tree](), donate=False)
        for name, mode in PRECISIONS.items():
            ours: Any = {"contenders": ("jax_mta", "fuse"), "dtype": mode.dtype, "precision": name}
            yield Case(f"precision/{name}/{tree}", TREES[tree](), **ours)
    for rule in STOCK:
        for tree in ("resnet50", "gpt2")[: 1 + (rule in STOCK_PASSES)]:
            yield StockCase(
                f"fuse/{rule}/{tree}", TREES[tree](), contenders=("optax", "fuse"), rule=rule
            )
    for live in ("no-params", "scale-after", "multisteps"):
        for tree in ("resnet50", "lora", "gpt2"):
            rule = "adam" if live == "no-params" else "adamw"
            yield Case(f"live/{live}/{tree}", TREES[tree](), live=live, rule=rule)

    all_trees = [tree for tree in TREES if tree != "ragged1000"]
    for rule in LIST_OPERATIONS:
        for tree in all_trees if rule in ("copy", "add", "lerp", "norm") else ["resnet50"]:
            peers = ("tree_map", "torch", "jax_mta", *["jax_mta-4k"] * (rule == "copy"))
            yield ForeachCase(f"foreach/{rule}/{tree}", TREES[tree](), contenders=peers, rule=rule)
    seeds = {name: (64, *shape) for name, shape in mlp().items()}
    yield SeedsCase("seeds/clip+adam", seeds, clip=True, rule="adam")

    def whole(name: str, model: Transformer, tokens: tuple[int, int], **options: Any) -> Case:
        name = f"step/{name}/{tokens[0]}x{tokens[1]}"
        return Case(name, model.shapes(), model=model, tokens=tokens, **options)

    for cast, cast_first in {"cast-first": True, "cast-at-use": False}.items():
        for label, clip in optimizers.items():
            yield whole(f"gpt2/{cast}/{label}", GPT2, (4, 512), clip=clip, cast_first=cast_first)
        yield whole(f"gpt2/{cast}/adamw", GPT2, (1, 64), cast_first=cast_first)
    yield whole(
        "small/cast-at-use/clip+adamw",
        SMALL,
        (8, 128),
        clip=True,
        contenders=("optax", "jax_mta", "packed"),
    )
