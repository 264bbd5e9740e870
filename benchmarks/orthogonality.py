"""How far Muon's direction is from that of the same iteration in f64, for each dtype.

`python -m benchmarks.orthogonality` measures made-up spectra, and momenta of the demo's model.
"""

import argparse
import collections
import json
import pathlib
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from optax.contrib import MuonDimensionNumbers

import jax_mta
from benchmarks import quality
from examples import train_lm

_STACKED = MuonDimensionNumbers(1, 2)


def synthetic(rows: int, columns: int) -> dict[str, np.ndarray]:
    """In the spectra, singular value `i` is `i ** -d`."""
    generator, side = np.random.default_rng(0), min(rows, columns)
    left, right = (np.linalg.qr(generator.normal(size=(n, side)))[0] for n in (rows, columns))
    spectra = {f"d = {d}": left * np.arange(1.0, side + 1) ** -d @ right.T for d in (0, 1, 2)}
    uneven = generator.normal(size=(rows, columns)) * generator.lognormal(0, 1.5, (rows, 1))
    return spectra | {"uneven rows": uneven}


def _exact(matrix: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
    if len(matrix) > len(matrix.T):
        return _exact(matrix.T, coefficients).T
    x = matrix / np.linalg.norm(matrix)
    for a, b, c in np.broadcast_to(coefficients, (5, 3)):
        gram = x @ x.T
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x


def distances(stack: np.ndarray, preset: str, dtypes: Sequence[str]) -> dict[str, np.ndarray]:
    """Each matrix's relative distance: ours in each of `dtypes`, Optax's, and plain bf16's."""
    stack = (stack / np.linalg.norm(stack, axis=(1, 2), keepdims=True)).astype(np.float32)
    options: dict[str, Any] = {"beta": 0.0, "weight_dimension_numbers": _STACKED}
    ours = {x: jax_mta.scale_by_muon(preset, iteration_dtype=x, **options) for x in dtypes}
    coefficients = np.asarray(jax_mta.scale_by_muon(preset).init(()).ns_coeffs, np.float64)
    stock = optax.contrib.scale_by_muon(coefficients, **options)
    exact = np.stack([_exact(matrix.astype(np.float64), coefficients) for matrix in stack])
    results = {}
    with jax.default_matmul_precision(None):
        for name, tx in (ours | {"optax": stock}).items():
            results[name] = jax.jit(tx.update)(stack, tx.init(stack))[0]
        results["bf16"] = jax.jit(jax.vmap(_in_bf16, (0, None)))(stack, coefficients)
    return {
        name: np.linalg.norm(np.float64(x) - exact, axis=(1, 2))
        / np.linalg.norm(exact, axis=(1, 2))
        for name, x in results.items()
    }


def _in_bf16(matrix: jax.Array, coefficients: jax.Array) -> jax.Array:
    """As PyTorch computes it: each product and the sum after it are rounded once."""
    if len(matrix) > len(matrix.T):
        return _in_bf16(matrix.T, coefficients).T

    def rounded(x: jax.Array) -> jax.Array:
        return jax.lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7)

    x = rounded(matrix)
    for a, b, c in jnp.broadcast_to(coefficients, (5, 3)):
        gram = rounded(x @ x.T)
        x = rounded(a * x + rounded(b * gram + c * (gram @ gram)) @ x)
    return x


def momenta(options: argparse.Namespace) -> Iterator[tuple[str, np.ndarray]]:
    """Stacks of each shape, from ten points along a run of the demo's model with Optax's Muon."""
    by_shape = collections.defaultdict(list)
    for _, state in quality.checkpoints("Optax's Muon", options):
        mu = state[1].inner_states["muon"].inner_state[0].mu
        for path, leaf in jax.tree.leaves_with_path(mu):
            rows = leaf.size // leaf.shape[-1] if path[-2].key == "out" else len(leaf)
            by_shape[rows, leaf.size // rows].append(np.array(leaf).reshape(rows, -1))
    return ((f"momenta {shape}", np.stack(each)) for shape, each in by_shape.items())


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.orthogonality", description=__doc__)
    sizes = {name: train_lm.DEFAULTS[name] for name in ("width", "layers")}
    for name, default in {"steps": 500, "side": 768, **sizes}.items():
        parser.add_argument(f"--{name}", type=train_lm.positive, default=default)
    parser.add_argument("--json", type=pathlib.Path, default="benchmark.json")
    options = parser.parse_args(namespace=argparse.Namespace(seeds=1))
    # Four of each, as a GPU has a kernel for the products of stacks from that size on.
    made_up = synthetic(options.side, 4 * options.side).items()
    stacks = {name: np.stack([matrix] * 4) for name, matrix in made_up}
    stacks["uneven rows, tall"] = np.stack(
        [synthetic(4 * options.side, options.side)["uneven rows"]] * 4
    )
    stacks |= dict(momenta(options))
    report = collections.defaultdict[str, dict](dict)
    for preset in "standard", "polar_express":
        for name, stack in stacks.items():
            found = distances(stack, preset, ["float16"])
            report[name][preset] = {way: each.tolist() for way, each in found.items()}
            options.json.write_text(json.dumps(report))
            means = "  ".join(f"{way} {each.mean():.4f}" for way, each in found.items())
            worst = (found["float16"] / found["bf16"]).max()
            print(f"{preset:14} {name:20} {means}  f16 / bf16 at most {worst:.2f}", flush=True)


if __name__ == "__main__":
    main()
