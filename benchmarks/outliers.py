"""What 8-bit moments cost after a spike in the gradients, and in rarely used rows of an embedding.

Each figure is the relative distance of the parameters' movement from that with f32 moments.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jax_mta

SHAPE, STEPS = (512, 64), 1000
SPIKE_STEP = 100
OPTIMIZERS: dict[str, Callable[..., Any]] = {
    "adam": lambda **options: jax_mta.adam(1e-3, **options),
    "lion": lambda **options: jax_mta.lion(1e-4, weight_decay=0.0, **options),
    "momentum": lambda **options: jax_mta.sgd(1e-3, 0.9, **options),
}


def _steady(step: jax.Array) -> jax.Array:
    """A fixed mean under noise that is three times as large."""
    mean, noise = (jax.random.normal(jax.random.key(seed), SHAPE) for seed in (0, 1 + step))
    return mean + 3 * noise


def _spiked() -> jax.Array:
    """One element in each block of 32."""
    return jnp.broadcast_to(jnp.arange(SHAPE[1]) % 32 == 0, SHAPE)


def _with_a_spike(size: float, step: jax.Array) -> jax.Array:
    return _steady(step) * jnp.where((step == SPIKE_STEP) & _spiked(), size, 1)


def _rare_rows(step: jax.Array) -> jax.Array:
    """Each row has a gradient in one step of a hundred."""
    return _steady(step) * jax.random.bernoulli(jax.random.key(-1 - step), 0.01, (SHAPE[0], 1))


GRADIENTS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "steady": _steady,
    **{f"beside a spike of {x:.0e}": functools.partial(_with_a_spike, x) for x in (1e4, 1e6)},
    "rare rows": _rare_rows,
}


def movement(tx: Any, gradient: Callable[[jax.Array], jax.Array]) -> np.ndarray:
    def step(number: jax.Array, carry: Any) -> Any:
        updates, state = tx.update(gradient(number), carry[1], carry[0])
        return optax.apply_updates(carry[0], updates), state

    start = jnp.zeros(SHAPE)
    params, _ = jax.lax.fori_loop(0, STEPS, step, (start, tx.init(start)))
    return np.asarray(params[~_spiked()])


def main() -> None:
    for name, make in OPTIMIZERS.items():
        for kind, gradient in GRADIENTS.items():
            exact, ours = movement(make(), gradient), movement(make(moments="int8"), gradient)
            distance = np.linalg.norm(ours - exact) / np.linalg.norm(exact)
            print(f"{name:10} {kind:24} {distance:.1%}", flush=True)


if __name__ == "__main__":
    main()
