"""How far Muon's direction is from that of the same iteration in f64, for each dtype.

`python -m benchmarks.orthogonality` measures made-up spectra, and momenta of the demo's model.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from optax.contrib import MuonDimensionNumbers

import jax_mta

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
