"""Solves Burgers' equation with a physics-informed network, with Adam and with SOAP.

    u_t + u u_x = 0.01 / pi * u_xx,    u(0, x) = -sin(pi x),    u(t, -1) = u(t, 1) = 0

It plots the error against time. Without a GPU, try `--width 32 --blocks 1 --points 256`.
"""

import argparse
import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jax_mta

VISCOSITY = 0.01 / np.pi
DEFAULTS = {"steps": 3000, "width": 256, "blocks": 3, "points": 4096}
Params = dict[str, jax.Array]
Curve = list[tuple[float, float]]  # Seconds and errors.


def shapes(width: int, blocks: int) -> dict[str, tuple[int, ...]]:
    """Two gates, three layers in each residual block, and the output."""
    layers = {f"layer{number}": (width, width) for number in range(2 + 3 * blocks)}
    layers["output"] = width, 1
    return layers | {f"{name}_bias": shape[1:] for name, shape in layers.items()}


def initial(seed: int, width: int, blocks: int) -> Params:
    random = np.random.default_rng(seed).standard_normal
    return {
        name: jnp.asarray(random(shape) * (len(shape) - 1) / width**0.5, jnp.float32)
        for name, shape in shapes(width, blocks).items()
    }


def solution(params: Params, t: jax.Array, x: jax.Array) -> jax.Array:
    """The network at one point. The initial and boundary values hold by construction."""

    def dense(name: str, h: jax.Array) -> jax.Array:
        return jnp.dot(h, params[name], precision="highest") + params[f"{name}_bias"]

    frequencies = 2 * np.random.default_rng(0).standard_normal((2, len(params["output"]) // 2))
    phases = t * np.float32(frequencies[0]) + x * np.float32(frequencies[1])
    h = jnp.concatenate([jnp.cos(phases), jnp.sin(phases)])
    u, v = jnp.tanh(dense("layer0", h)), jnp.tanh(dense("layer1", h))
    for first in range(2, len(params) // 2 - 1, 3):
        inner = h
        for number in first, first + 1:
            gate = jnp.tanh(dense(f"layer{number}", inner))
            inner = gate * u + (1 - gate) * v
        h = (h + jnp.tanh(dense(f"layer{first + 2}", inner))) / 2
    return t * (1 - x * x) * dense("output", h)[0] - jnp.sin(np.pi * x)


def loss(params: Params, points: jax.Array) -> jax.Array:
    """The equation's mean squared residual. Each point is two numbers from 0 to 1."""

    def residual(t: jax.Array, x: jax.Array) -> jax.Array:
        def with_slope(x: jax.Array) -> tuple[jax.Array, jax.Array]:
            return jax.jvp(functools.partial(solution, params, t), [x], [jnp.ones_like(x)])

        (u, u_x), (_, u_xx) = jax.jvp(with_slope, [x], [jnp.ones_like(x)])
        _, u_t = jax.jvp(lambda t: solution(params, t, x), [t], [jnp.ones_like(t)])
        return u_t + u * u_x - VISCOSITY * u_xx

    return jnp.mean(jax.vmap(residual)(points[:, 0], 2 * points[:, 1] - 1) ** 2)


@functools.cache
def exact() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Times, places and values on a grid, by the Cole-Hopf transformation."""
    t, x = (each.ravel() for each in np.meshgrid(np.linspace(0, 1, 21), np.linspace(-1, 1, 256)))
    nodes, weights = np.polynomial.hermite.hermgauss(200)
    angles = np.pi * (x[:, None] - np.sqrt(4 * VISCOSITY * t[:, None]) * nodes)
    weights = weights * np.exp(-np.cos(angles) / (2 * np.pi * VISCOSITY))
    return np.float32(t), np.float32(x), -(weights * np.sin(angles)).sum(1) / weights.sum(1)  # type: ignore[return-value]


@jax.jit
def error(params: Params) -> jax.Array:
    t, x, u = exact()
    found = jax.vmap(functools.partial(solution, params))(jnp.asarray(t), jnp.asarray(x))
    return jnp.linalg.norm(found - np.float32(u)) / float(np.linalg.norm(u))


def optimizers(steps: int, width: int, soap: Callable[..., Any] = jax_mta.soap) -> dict[str, Any]:
    rate = 1e-3 * 256 / width  # A narrower layer needs larger steps to change its output as much.
    schedule = optax.warmup_cosine_decay_schedule(0.0, rate, steps // 10, steps)
    return {
        "Adam": jax_mta.adam(schedule),
        "SOAP": soap(schedule, b1=0.9, b2=0.99, precondition_frequency=2),
    }


def trainer(tx: Any, steps: int, points: int) -> Callable[[Params], Curve]:
    tx = optax.chain(optax.clip_by_global_norm(1.0), tx)

    @jax.jit(donate_argnums=(0, 1))
    def step(params: Params, state: Any, number: int) -> tuple[Any, Any]:
        grads = jax.grad(loss)(params, jax.random.uniform(jax.random.key(number), (points, 2)))
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    def train(params: Params) -> Curve:
        """The time includes any compilation, but not the measuring of errors."""
        state, seconds, curve = tx.init(params), 0.0, []
        for numbers in np.array_split(np.arange(steps), min(steps, 20)):
            start = time.perf_counter()
            for number in numbers.tolist():
                params, state = step(params, state, number)
            jax.block_until_ready(params)
            seconds += time.perf_counter() - start
            curve.append((seconds, float(error(params))))
        return curve

    return train


def main() -> None:
    from matplotlib.figure import Figure

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    for name, default in DEFAULTS.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", default="pinn.png", help="default: pinn.png")
    options = parser.parse_args()
    if min(getattr(options, name) for name in DEFAULTS) < 1 or options.width % 2:
        parser.error("the sizes must be at least 1, and --width must be even")

    figure = Figure(layout="constrained")
    axes = figure.add_subplot(xlabel="seconds", ylabel="relative error", yscale="log")
    for name, tx in optimizers(options.steps, options.width).items():
        params = initial(options.seed, options.width, options.blocks)
        curve = trainer(tx, options.steps, options.points)(params)
        print(f"{name}: error {curve[-1][1]:.2e} after {curve[-1][0]:.1f} s", flush=True)
        axes.plot(*zip(*curve, strict=True), label=name)
    axes.legend()
    figure.savefig(options.plot)


if __name__ == "__main__":
    main()
