"""Fine-tunes a pretrained GPT-2 twice, with Optax and with jax_mta, and compares the losses."""

import argparse
import json
import pathlib
import sys
from pydoc_data.topics import topics
from typing import Any

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import optax
import safetensors.numpy
import tokenizers

import jax_mta

BATCH, CONTEXT = 2, 32
TOLERANCE = 1e-3

Params = dict[str, Any]


def load(model: str) -> tuple[Params, dict[str, Any], tokenizers.Tokenizer]:
    files = ["model.safetensors", "config.json", "tokenizer.json"]
    weights, config, tokenizer = (
        pathlib.Path(model, name)
        if pathlib.Path(model).is_dir()
        else pathlib.Path(huggingface_hub.hf_hub_download(model, name))
        for name in files
    )
    params = {
        name.removeprefix("transformer."): array
        for name, array in safetensors.numpy.load_file(weights).items()
        if not name.endswith(".attn.bias")  # The causal mask, which is no parameter.
    }
    return params, json.loads(config.read_text()), tokenizers.Tokenizer.from_file(str(tokenizer))


def logits_of(params: Params, config: dict[str, Any], tokens: jax.Array) -> jax.Array:
    def dense(name: str, x: jax.Array) -> jax.Array:
        return x @ params[f"{name}.weight"] + params[f"{name}.bias"]

    def norm(name: str, x: jax.Array) -> jax.Array:
        x = jax.nn.standardize(x, epsilon=config["layer_norm_epsilon"])
        return x * params[f"{name}.weight"] + params[f"{name}.bias"]

    x = params["wte.weight"][tokens] + params["wpe.weight"][: tokens.shape[1]]
    for block in (f"h.{layer}" for layer in range(config["n_layer"])):
        packed = dense(f"{block}.attn.c_attn", norm(f"{block}.ln_1", x))
        query, key, value = jnp.split(packed.reshape(*tokens.shape, 3 * config["n_head"], -1), 3, 2)
        attended = jax.nn.dot_product_attention(query, key, value, is_causal=True)
        x += dense(f"{block}.attn.c_proj", attended.reshape(x.shape))
        hidden = jax.nn.gelu(dense(f"{block}.mlp.c_fc", norm(f"{block}.ln_2", x)))
        x += dense(f"{block}.mlp.c_proj", hidden)
    return norm("ln_f", x) @ params["wte.weight"].T


def tokens_of(tokenizer: tokenizers.Tokenizer) -> np.ndarray:
    """The text is the help topics that ship with Python."""
    text = " ".join(" ".join(topics.values()).split())
    return np.array(tokenizer.compile().encode(text).ids, np.int32)


def finetune(library: Any, params: Params, config: Any, batches: np.ndarray) -> list[float]:
    """`library` is optax or jax_mta. Nothing else differs between the two runs."""
    decayed = {name: array.ndim > 1 for name, array in params.items()}
    adamw = library.adamw(5e-5, weight_decay=0.01, mask=decayed)
    tx = optax.chain(library.clip_by_global_norm(1.0), adamw)

    def loss_of(params: Params, batch: jax.Array) -> jax.Array:
        logits = logits_of(params, config, batch[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()

    @jax.jit(donate_argnums=(0, 1))
    def step(params: Params, state: Any, batch: jax.Array) -> tuple[Params, Any, jax.Array]:
        loss, grads = jax.value_and_grad(loss_of)(params, batch)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss

    print(f"\nFine-tuning with {library.__name__}", flush=True)
    params = jax.tree.map(jnp.array, params)
    state, losses = tx.init(params), []
    if library is jax_mta:
        jax_mta.explain(step, params, state, batches[0])
    for batch in batches:
        params, state, loss = step(params, state, batch)
        losses.append(float(loss))
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="distilbert/distilgpt2", help="a name on Hugging Face, or a folder"
    )
    parser.add_argument("--steps", type=int, default=20)
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    try:
        params, config, tokenizer = load(options.model)
    except (OSError, ValueError) as error:
        parser.error(f"cannot load {options.model}: {error}")

    # On a GPU, the default would multiply with ten bits of precision, and blur the comparison.
    jax.config.update("jax_default_matmul_precision", "highest")
    tokens = tokens_of(tokenizer)
    starts = np.random.default_rng(0).integers(
        tokens.size - CONTEXT, size=(options.steps, BATCH, 1)
    )
    batches = np.take(tokens, starts + np.arange(CONTEXT + 1))
    theirs, ours = (finetune(library, params, config, batches) for library in (optax, jax_mta))

    print(f"\n{'step':>4}{'optax':>12}{'jax_mta':>12}")
    for number, pair in enumerate(zip(theirs, ours, strict=True), 1):
        print(f"{number:4}{pair[0]:12.6f}{pair[1]:12.6f}")
    difference = np.max(np.abs(np.subtract(theirs, ours)))
    print(f"largest difference: {difference:.1e}; jax_mta's kernels: {jax_mta.launch_counts()}")
    sys.exit(0 if difference <= TOLERANCE else f"the losses differ by more than {TOLERANCE}")


if __name__ == "__main__":
    main()
