"""Trains the demo's model with parameters and state split over eight devices, as in FSDP.

The mesh has Auto axes, and nothing tells the optimizer of the shardings. A machine with fewer than
eight accelerators simulates the devices on its CPU.
"""

import argparse
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from train_lm import (  # type: ignore[import-not-found]
    Transformer,
    make_optimizer,
    positive,
    read_text,
)

import jax_mta

DEVICES, CONTEXT, WIDTH = 8, 32, 64


def split(mesh: Mesh, leaf: Any) -> NamedSharding:
    """Along the first axis that the devices divide, if there is one."""
    axes = (axis for axis, size in enumerate(leaf.shape) if size % mesh.size == 0)
    return next((NamedSharding(mesh, P(*[None] * axis, "data")) for axis in axes), whole(mesh))


def whole(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, P())


def train(library: Any, model: Transformer, mesh: Mesh, batches: Any) -> float:
    tx = make_optimizer(library, len(batches))

    def init() -> tuple[Any, Any]:
        params = model.init(jax.random.key(0), batches[0, :, :-1])
        return params, tx.init(params)

    def loss_of(params: Any, batch: jax.Array) -> jax.Array:
        params = jax.lax.with_sharding_constraint(params, whole(mesh))  # Gathered for the model.
        logits = jnp.asarray(model.apply(params, batch[:, :-1]))
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()

    shardings = jax.tree.map(lambda leaf: split(mesh, leaf), jax.eval_shape(init))

    @jax.jit(donate_argnums=0, out_shardings=(shardings, None))
    def step(state: Any, batch: jax.Array) -> tuple[Any, jax.Array]:
        params, moments = state
        loss, grads = jax.value_and_grad(loss_of)(params, batch)
        grads = jax.lax.with_sharding_constraint(grads, shardings[0])
        updates, moments = tx.update(grads, moments, params)
        logged = jnp.stack([loss, optax.tree.norm(grads)])
        return (optax.apply_updates(params, updates), moments), logged

    state = jax.jit(init, out_shardings=shardings)()
    for number, batch in enumerate(batches, 1):
        state, logged = step(state, jax.device_put(batch, split(mesh, batch)))
        loss, norm = logged.tolist()
        if number % max(1, len(batches) // 5) == 0:
            print(f"  step {number:4}  loss {loss:.4f}  gradient norm {norm:.4f}", flush=True)
    return loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=positive, default=200, help="default: 200")
    parser.add_argument("--layers", type=positive, default=2, help="default: 2")
    options = parser.parse_args()

    jax.config.update("jax_num_cpu_devices", DEVICES)
    devices = jax.devices() if jax.device_count() >= DEVICES else jax.devices("cpu")
    mesh = Mesh(devices[:DEVICES], ("data",))
    alphabet, tokens = np.unique(np.frombuffer(read_text(None), np.uint8), return_inverse=True)
    generator = np.random.default_rng(0)
    starts = generator.integers(len(tokens) - CONTEXT, size=(options.steps, DEVICES, 1))
    batches = tokens.astype(np.int32)[starts + np.arange(CONTEXT + 1)]
    model = Transformer(alphabet.size, WIDTH, options.layers)

    losses = []
    for name, library in {"optax": optax, "jax_mta": jax_mta}.items():
        print(f"{name}, on {DEVICES} x {devices[0].device_kind}", flush=True)
        losses.append(train(library, model, mesh, batches))
    print(f"final loss: optax {losses[0]:.4f}, jax_mta {losses[1]:.4f}")
    print(f"jax_mta's kernels: {jax_mta.launch_counts()}")


if __name__ == "__main__":
    main()
