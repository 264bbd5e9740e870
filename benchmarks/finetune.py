"""Fine-tunes a pretrained GPT-2 in each low-memory format, beside Optax's AdamW in f32."""

import argparse
import json
import pathlib
import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jax_mta
from examples import finetune_gpt2, train_lm

# The parameters' dtype, and our options. Without any, the optimizer is Optax's.
FORMATS: dict[str, tuple[Any, dict[str, Any]]] = {
    "Optax in f32": (jnp.float32, {}),
    "Optax in bf16": (jnp.bfloat16, {}),
    "masters": (jnp.bfloat16, {"master_weights": True}),
    "stochastic rounding": (jnp.bfloat16, {"stochastic_rounding": True}),
    "int8 moments": (jnp.float32, {"moments": "int8"}),
    "masters and int8": (jnp.bfloat16, {"master_weights": True, "moments": "int8"}),
    "24 bits and int8": (jnp.bfloat16, {"master_weights": "24bit", "moments": "int8"}),
}
BATCH, CONTEXT, HELD_OUT_BATCHES = 2, 32, 32


def run(name: str, options: argparse.Namespace) -> tuple[list[float], int]:
    """Each seed's held-out loss, and the bytes that the compiled step needs at its peak."""
    dtype, settings = FORMATS[name]
    pretrained, config, tokenizer = finetune_gpt2.load(options.model)
    tokens, span = finetune_gpt2.tokens_of(tokenizer), np.arange(CONTEXT + 1)
    cut = len(tokens) * 9 // 10
    starts = np.linspace(cut, len(tokens) - span.size, BATCH * HELD_OUT_BATCHES, dtype=int)
    held_out = tokens[starts.reshape(-1, BATCH, 1) + span]

    def optimizer(seed: Any) -> optax.GradientTransformation:
        library: Any = jax_mta if settings else optax
        noise = {"seed": seed} if settings.keys() - {"master_weights"} else {}
        rate = optax.linear_schedule(5e-5, 0.0, options.steps)
        adamw = library.adamw(rate, weight_decay=0.01, mask=train_lm.matrices, **settings, **noise)
        return optax.chain(library.clip_by_global_norm(1.0), adamw)

    @jax.jit
    def loss_of(params: Any, batch: jax.Array) -> jax.Array:
        """The model computes in f32, so that only the optimizer differs."""
        logits = finetune_gpt2.logits_of(
            optax.tree.cast(params, jnp.float32), config, batch[:, :-1]
        )
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()

    @jax.jit(donate_argnums=(0, 1))
    def step(params: Any, state: Any, batch: jax.Array, seed: int) -> tuple[Any, Any]:
        updates, state = optimizer(seed).update(jax.grad(loss_of)(params, batch), state, params)
        return optax.apply_updates(params, updates), state

    losses = []
    for seed in range(options.seeds):
        params = jax.tree.map(lambda array: jnp.array(array, dtype), pretrained)
        state = optimizer(seed).init(params)
        starts = np.random.default_rng(seed).integers(
            cut - span.size, size=(options.steps, BATCH, 1)
        )
        for batch in tokens[starts + span]:
            params, state = jax.block_until_ready(step(params, state, batch, seed))
        losses.append(float(np.mean([loss_of(params, batch) for batch in held_out])))
    memory = step.lower(params, state, held_out[0], 0).compile().memory_analysis()
    assert memory is not None
    new_results = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return losses, memory.argument_size_in_bytes + memory.temp_size_in_bytes + new_results


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.finetune", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="regex for the formats")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name, or a folder")
    for name, default in {"steps": 100, "seeds": 3}.items():
        parser.add_argument(f"--{name}", type=train_lm.positive, default=default)
    parser.add_argument("--json", type=pathlib.Path, default="benchmark.json")
    options, report = parser.parse_args(), {}
    for name in (name for name in FORMATS if re.search(options.pattern, name)):
        losses, peak = run(name, options)
        report[name] = {"losses": losses, "peak_bytes": peak}
        options.json.write_text(json.dumps(report))
        seeds = np.round(losses, 4)
        print(
            f"{name:20} {np.mean(losses):.4f}   seeds: {seeds}   {peak / 1e6:,.0f} MB", flush=True
        )


if __name__ == "__main__":
    main()
