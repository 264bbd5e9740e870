"""Trains the example's model in each precision mode and with Muon, and compares held-out losses."""

import argparse
import json
import pathlib
import re
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jax_mta
from examples import train_lm

# The parameters' dtype, and AdamW's options.
MODES: dict[str, tuple[Any, dict[str, Any]]] = {
    "f32": (jnp.float32, {}),
    "plain bf16": (jnp.bfloat16, {}),
    "master weights": (jnp.bfloat16, {"master_weights": True}),
    "stochastic rounding": (jnp.bfloat16, {"stochastic_rounding": True}),
    "8-bit moments": (jnp.float32, {"moments": "int8"}),
    "masters and 8 bits": (jnp.bfloat16, {"master_weights": True, "moments": "int8"}),
}
# Whose Muon, and its options. The parameters are in f32.
MUONS: dict[str, tuple[Any, dict[str, Any]]] = {
    "Optax's Muon": (optax, {}),
    "Muon in f16": (jax_mta, {"iteration_dtype": "float16"}),
}
STEPS, EVALUATIONS = 2000, 10
HELD_OUT_SEQUENCES = 256


def checkpoints(mode: str, options: argparse.Namespace) -> Iterator[tuple[float, Any]]:
    """The held-out loss and the optimizer's state at each evaluation, for one seed after another.

    The model computes in f32, so only the optimizer differs between modes.
    """
    dtype, settings = MODES.get(mode, MODES["f32"])
    alphabet, tokens = np.unique(np.frombuffer(train_lm.read_text(None), np.uint8), False, True)
    model = train_lm.Transformer(alphabet.size, options.width, options.layers)
    span = np.arange(train_lm.DEFAULTS["context"] + 1)
    cut = len(tokens) * 9 // 10
    starts = np.linspace(cut, len(tokens) - span.size, HELD_OUT_SEQUENCES, dtype=int)
    held_out = tokens[starts[:, None] + span]

    def optimizer(seed: Any) -> Any:
        if mode in MUONS:
            return train_lm.make_muon(MUONS[mode][0], options.steps, **MUONS[mode][1])
        is_random = settings.keys() & {"stochastic_rounding", "moments"}
        seeded = settings | ({"seed": seed} if is_random else {})
        return train_lm.make_optimizer(jax_mta, options.steps, **seeded)

    @jax.jit
    def loss_of(params: Any, batch: jax.Array) -> jax.Array:
        logits = jnp.asarray(model.apply(optax.tree.cast(params, jnp.float32), batch[:, :-1]))
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()

    @jax.jit(donate_argnums=(0, 1))
    def step(params: Any, state: Any, batch: jax.Array, seed: int) -> tuple[Any, Any]:
        updates, state = optimizer(seed).update(jax.grad(loss_of)(params, batch), state, params)
        return optax.apply_updates(params, updates), state

    for seed in range(options.seeds):
        params = optax.tree.cast(model.init(jax.random.key(seed), held_out[:1, :-1]), dtype)
        state = optimizer(seed).init(params)
        shape = options.steps, train_lm.DEFAULTS["batch"], 1
        batches = tokens[np.random.default_rng(seed).integers(cut - span.size, size=shape) + span]
        for stretch in np.array_split(batches, EVALUATIONS):
            for batch in stretch:
                params, state = step(params, state, batch, seed)
            yield float(loss_of(params, held_out)), state


def plot(losses: dict[str, Any], steps: int, path: pathlib.Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    absolute, relative = figure.subplots(1, 2)
    x = np.linspace(0, steps, EVALUATIONS + 1)[1:]
    for mode, by_seed in losses.items():
        mean = np.mean(by_seed, 0)
        absolute.plot(x, mean, label=mode)
        relative.plot(x, 100 * (mean / np.mean(losses["f32"], 0) - 1))
    absolute.set(xlabel="step", ylabel="mean held-out loss")
    relative.set(xlabel="step", ylabel="above f32, %")
    absolute.legend()
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quality", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="regex for the modes beside f32")
    sizes = {name: train_lm.DEFAULTS[name] for name in ("width", "layers")}
    for name, default in {"steps": STEPS, "seeds": 3, **sizes}.items():
        parser.add_argument(f"--{name}", type=train_lm.positive, default=default)
    parser.add_argument("--json", type=pathlib.Path, default="benchmark.json")
    parser.add_argument("--plot", type=pathlib.Path, help="an image to draw; needs matplotlib")
    options = parser.parse_args()

    losses = {}
    for mode in (
        mode for mode in MODES | MUONS if mode == "f32" or re.search(options.pattern, mode)
    ):
        flat = [loss for loss, _ in checkpoints(mode, options)]
        losses[mode] = np.reshape(flat, (options.seeds, EVALUATIONS)).tolist()
        options.json.write_text(json.dumps(losses))
        last, of_f32 = (np.array(losses[each])[:, -1] for each in (mode, "f32"))
        change = last.mean() / of_f32.mean() - 1
        print(f"{mode:20} {last.mean():.4f} {change:+7.2%}   seeds: {last.round(4)}", flush=True)
    if options.plot:
        plot(losses, options.steps, options.plot)


if __name__ == "__main__":
    main()
