"""Trains a small character-level transformer twice: with Optax's optimizer, then with ours."""

import argparse
import pathlib
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import jax_mta

HEAD_WIDTH = 32
DEFAULTS = {"steps": 1500, "batch": 4, "context": 64, "width": 128, "layers": 6}


class Transformer(nn.Module):
    vocabulary: int
    width: int
    layers: int

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        positions = jnp.arange(tokens.shape[1])
        x = nn.Embed(self.vocabulary, self.width)(tokens)
        x += nn.Embed(positions.size, self.width)(positions)
        causal = nn.make_causal_mask(tokens)
        for _ in range(self.layers):
            attention = nn.MultiHeadAttention(self.width // HEAD_WIDTH)
            x += attention(nn.LayerNorm()(x), mask=causal)
            x += nn.Dense(self.width)(nn.gelu(nn.Dense(4 * self.width)(nn.LayerNorm()(x))))
        return nn.Dense(self.vocabulary)(nn.LayerNorm()(x))


def matrices(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.ndim > 1, tree)


def make_optimizer(library: Any, steps: int, **options: Any) -> optax.GradientTransformation:
    """`library` is optax or jax_mta, whose optimizers take the same arguments."""
    schedule = optax.warmup_cosine_decay_schedule(0.0, 2e-3, steps // 10, steps)
    adamw = library.adamw(schedule, weight_decay=0.1, mask=matrices, **options)
    return optax.chain(library.clip_by_global_norm(1.0), adamw)


def hidden_matrices(tree: Any) -> Any:
    """Muon's dimension numbers. The embeddings, the last layer and the vectors are AdamW's."""
    last = f"Dense_{sum(name.startswith('Dense_') for name in tree['params']) - 1}"

    def numbers(path: Any, leaf: Any) -> Any:
        *_, layer, kind = (key.key for key in path)
        if kind != "kernel" or layer == last:
            return None
        # Attention has an axis for the heads, on the input's side only in its last projection.
        axes = ((0, 1), 2) if layer == "out" else (0, tuple(range(1, leaf.ndim)))
        return optax.contrib.MuonDimensionNumbers(*axes)

    return jax.tree.map_with_path(numbers, tree)


def make_muon(library: Any, steps: int, **options: Any) -> optax.GradientTransformation:
    schedule = optax.warmup_cosine_decay_schedule(0.0, 2e-3, steps // 10, steps)
    muon = (optax.contrib if library is optax else library).muon(
        schedule,
        weight_decay=0.1,
        muon_weight_dimension_numbers=hidden_matrices,
        consistent_rms=0.2,  # The size of AdamW's updates, so that one learning rate fits both.
        **options,
    )
    return optax.chain(library.clip_by_global_norm(1.0), muon)


class State(NamedTuple):
    params: Any
    optimizer: Any
    average: Any


class Result(NamedTuple):
    loss: float
    average_loss: float
    step_ms: float
    compile_s: float


def trainer(tx: Any, model: nn.Module, steps: int) -> Callable[..., Result]:
    window = max(1, steps // 10)

    def loss_of(params: Any, batch: jax.Array) -> jax.Array:
        logits = jnp.asarray(model.apply(params, batch[:, :-1]))
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()

    @jax.jit(donate_argnums=0)
    def step(state: State, batch: jax.Array) -> tuple[State, jax.Array]:
        loss, grads = jax.value_and_grad(loss_of)(state.params, batch)
        updates, optimizer = tx.update(grads, state.optimizer, state.params)
        params = optax.apply_updates(state.params, updates)
        average = optax.incremental_update(params, state.average, 1 / window)
        # In one array, so that one transfer brings them to the host.
        logged = jnp.stack([loss, optax.tree.norm(grads), optax.tree.norm(updates)])
        return State(params, optimizer, average), logged

    init, evaluate = jax.jit(model.init), jax.jit(loss_of)

    def train(batches: np.ndarray, seed: int = 0) -> Result:
        params = init(jax.random.key(seed), batches[0, :, :-1])
        # The average starts as a copy, because one buffer cannot be donated twice.
        state = State(params, tx.init(params), jax.tree.map(jnp.copy, params))
        start = time.perf_counter()
        compiled = step.lower(state, batches[0]).compile()
        compile_s = time.perf_counter() - start

        logs, seconds = [], []
        for number, batch in enumerate(batches, 1):
            start = time.perf_counter()
            state, logged = compiled(state, batch)
            logs.append(logged.tolist())
            seconds.append(time.perf_counter() - start)
            if number % window == 0:
                loss, gradient_norm, update_norm = np.mean(logs[-window:], axis=0)
                norms = f"gradient norm {gradient_norm:.4f}  update norm {update_norm:.4f}"
                print(f"  step {number:5}/{steps}  loss {loss:.4f}  {norms}", flush=True)

        return Result(
            statistics.fmean(loss for loss, *_ in logs[-window:]),
            statistics.fmean(float(evaluate(state.average, batch)) for batch in batches[-window:]),
            1e3 * statistics.median(seconds),
            compile_s,
        )

    return train


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def read_text(path: pathlib.Path | None) -> bytes:
    if path:
        return path.read_bytes()
    from pydoc_data.topics import topics

    return "\n".join(topics.values()).encode()


def batches_of(text: bytes, steps: int, batch: int, context: int, seed: int = 0) -> np.ndarray:
    _, tokens = np.unique(np.frombuffer(text, np.uint8), return_inverse=True)
    starts = np.random.default_rng(seed).integers(len(tokens) - context, size=(steps, batch, 1))
    return tokens.astype(np.int32)[starts + np.arange(context + 1)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "text", nargs="?", type=pathlib.Path, help="default: the help topics that ship with Python"
    )
    for name, default in DEFAULTS.items():
        parser.add_argument(f"--{name}", type=positive, default=default, help=f"default: {default}")
    parser.add_argument("--optimizer", choices=["adamw", "muon"], default="adamw")
    options = parser.parse_args()
    if options.width % HEAD_WIDTH:
        parser.error(f"--width must be a multiple of {HEAD_WIDTH}")
    try:
        text = read_text(options.text)
    except OSError as error:
        parser.error(f"cannot read {options.text}: {error.strerror}")
    if len(text) <= options.context:
        parser.error(f"the text has {len(text)} bytes; it needs more than --context")

    batches = batches_of(text, options.steps, options.batch, options.context)
    model = Transformer(len(set(text)), options.width, options.layers)
    print(f"{len(text):,} bytes of text, on {jax.devices()[0].device_kind}")

    make = make_muon if options.optimizer == "muon" else make_optimizer
    stock, swapped = make(optax, options.steps), make(jax_mta, options.steps)
    print("optax: compiling", flush=True)
    theirs = trainer(stock, model, options.steps)(batches)
    print("jax_mta: compiling", flush=True)
    ours = trainer(swapped, model, options.steps)(batches)
    print(f"\n{'':18}{'optax':>10}{'jax_mta':>10}")
    print(f"{'final loss':18}{theirs.loss:10.4f}{ours.loss:10.4f}")
    print(f"{'loss of average':18}{theirs.average_loss:10.4f}{ours.average_loss:10.4f}")
    print(f"{'step time, ms':18}{theirs.step_ms:10.2f}{ours.step_ms:10.2f}")
    print(f"{'compile time, s':18}{theirs.compile_s:10.2f}{ours.compile_s:10.2f}")
    print(f"\njax_mta's kernels: {jax_mta.launch_counts()}")


if __name__ == "__main__":
    main()
