"""Trains one model in two processes under jax.distributed, and compares with one process.

Both run on this machine's CPU and talk over loopback. The parameters and the optimizer state are
split over four devices, two in each process, and each device runs the kernels on its own shards.
"""

import multiprocessing
import socket
import sys
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.experimental import multihost_utils
from jax.sharding import PartitionSpec as P

import jax_mta

PROCESSES, DEVICES_EACH = 2, 2
STEPS, BATCH, WIDTH = 50, 32, 64
TOLERANCE = 1e-4


def loss_of(params: dict[str, Any], x: jax.Array) -> jax.Array:
    params = jax.sharding.reshard(params, P())  # Each layer needs all of its weights.
    predicted = jnp.tanh(x @ params["hidden"] + params["bias"]) @ params["out"]
    return jnp.mean((predicted - jnp.sin(x[:, 0])) ** 2)


def train(library: Any) -> tuple[list[float], dict[str, np.ndarray]]:
    """Returns the losses and the final parameters, on however many devices there are."""
    tx = optax.chain(library.clip_by_global_norm(1.0), library.adamw(1e-2))

    @jax.jit(donate_argnums=(0, 1))
    def step(params: Any, state: Any, x: jax.Array) -> tuple[Any, Any, jax.Array]:
        loss, grads = jax.value_and_grad(loss_of)(params, x)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss

    generator = np.random.default_rng(0)  # Every process draws the same numbers.
    mesh = jax.make_mesh((jax.device_count(),), ("data",))

    def split_random(*shape: int) -> jax.Array:
        whole = generator.standard_normal(shape, np.float32) / shape[0] ** 0.5
        sharding = jax.NamedSharding(mesh, P("data"))
        return jax.make_array_from_callback(shape, sharding, whole.__getitem__)

    with jax.set_mesh(mesh):
        params = {name: split_random(WIDTH) for name in ("bias", "out")}
        params["hidden"] = split_random(8, WIDTH)
        state, losses = tx.init(params), []
        for _ in range(STEPS):
            params, state, loss = step(params, state, 4 * split_random(BATCH, 8))
            losses.append(float(loss))
    return losses, multihost_utils.process_allgather(params, tiled=True)


def worker(address: str, index: int) -> tuple[list[float], Any, jax_mta.LaunchCounts]:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", DEVICES_EACH)
    jax.distributed.initialize(
        address, PROCESSES, index, coordinator_bind_address=address, initialization_timeout=60
    )
    result = train(jax_mta)
    jax.distributed.shutdown()
    return *result, jax_mta.launch_counts()


def main() -> None:
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    with ProcessPoolExecutor(PROCESSES, multiprocessing.get_context("spawn")) as pool:
        results = list(pool.map(worker, [address] * PROCESSES, range(PROCESSES)))

    jax.config.update("jax_platforms", "cpu")
    expected_losses, expected = train(optax)
    print(f"one process, optax: loss {expected_losses[0]:.6f} to {expected_losses[-1]:.6f}")
    for index, (losses, params, launches) in enumerate(results):
        difference = np.max([np.max(np.abs(params[name] - expected[name])) for name in expected])
        print(f"process {index}, jax_mta: loss {losses[0]:.6f} to {losses[-1]:.6f}")
        print(f"  parameters differ by {difference:.1e}; {launches}")
        if not difference <= TOLERANCE:
            sys.exit(f"the parameters differ by more than {TOLERANCE}")


if __name__ == "__main__":
    main()
