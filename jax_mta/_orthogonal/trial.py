"""Tries the kernel for symmetric products once, while there is still a way back.

Pallas is experimental, and compiles the kernel on the user's machine with the user's JAX. So the
kernel has to lower, and where there is a GPU for it, to give the right numbers.
"""

import concurrent.futures
import functools

import jax
import numpy as np

from jax_mta._orthogonal import symmetric
from jax_mta._orthogonal.symmetric import SymmetricProduct


@functools.cache
def kernel_problem(device: jax.Device | None) -> str | None:
    """Why the kernel should not be used. Without a device, it is only lowered."""
    # A new thread is outside of the caller's traces, mesh and other settings.
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        trial = pool.submit(is_right, device)
    version = f"Pallas of JAX {jax.__version__}"
    if error := trial.exception():
        return f"{version} does not take the kernel ({error!r:.200})"
    return None if trial.result() else f"the kernel gives wrong products with {version}"


def is_right(device: jax.Device | None) -> bool:
    # Sums of such small integers are exact in f16. There are more steps than the pipeline holds.
    tall = np.random.default_rng(0).integers(-1, 2, (2, 512, 256)).astype(np.float32)
    square = np.sign(tall[:, :256] + tall[:, :256].transpose(0, 2, 1))
    scalars = np.array([[2, 3, 5], [3, 5, 2]], np.float32)
    operands = scalars, tall.astype(np.float16), square.astype(np.float16)

    @jax.jit
    def products(scalars: jax.Array, tall: jax.Array, square: jax.Array) -> list[jax.Array]:
        return [
            symmetric.by_halves(SymmetricProduct(is_tall=True), scalars, tall),
            symmetric.by_halves(
                SymmetricProduct(scale=0, added=1, diagonal=2), scalars, square, square
            ),
        ]

    if device is None:
        products.trace(*operands).lower(lowering_platforms=("cuda",))
        return True
    results = jax.device_get(products(*jax.device_put(operands, device)))
    scale, added, diagonal = scalars.T[..., None, None]
    polynomial = scale * (square @ square) + added * square + diagonal * np.eye(256)
    exact = tall.transpose(0, 2, 1) @ tall, polynomial
    return all(map(np.array_equal, results, exact))
