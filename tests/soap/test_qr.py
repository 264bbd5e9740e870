"""The kernels of the QR factorization, on a GPU or in the HIP emulator."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from soap_steps import assert_alike, assert_orthogonal
from support import launches_since

import jax_mta
from jax_mta._stacks import qr

IS_EMULATED = "EMULATED_HIP" in os.environ
needs_the_kernels = pytest.mark.skipif(
    not IS_EMULATED and jax.default_backend() != "gpu", reason="the CPU has LAPACK for this"
)


def orthonormal(matrices):
    before = jax_mta.launch_counts()
    found = np.asarray(jax.jit(qr.orthonormal)(matrices))
    assert launches_since(before).launches_4k >= 2
    return found


def statistics(side):
    generator = np.random.default_rng(side)
    vectors, noise = np.linalg.qr(generator.normal(size=(2, side, side))).Q
    gram, decades = (x := generator.normal(size=(side, 2 * side))) @ x.T, np.logspace(0, -20, side)
    alive = np.arange(side) % 3 > 0
    return np.float32(
        [
            np.zeros((side, side)),
            np.outer(x[:, 0], x[:, 0]),
            np.ones((side, side)),
            gram * np.outer(alive, alive),
            vectors * decades @ vectors.T,
            gram * np.sqrt(np.outer(decades, decades)),
            noise * 1e-30,
            noise * 3e38,
        ]
    )


@needs_the_kernels
@pytest.mark.parametrize("side", [1, 33, 70] if IS_EMULATED else [1, 2, 31, 33, 256, 300, 700])
def test_q_is_orthogonal_and_leaves_a_triangle(side):
    matrices = statistics(side)
    q = orthonormal(matrices)
    assert_orthogonal(q)
    wide = np.float64(matrices)
    below = np.tril(q.swapaxes(1, 2) @ wide, -1)
    assert (np.abs(below).max(1) <= 1e-5 * np.linalg.norm(wide, axis=1)).all()


@needs_the_kernels
@pytest.mark.parametrize(
    ("dtype", "side", "tolerance"), [("float32", 670, 1e-4), ("float64", 160, 1e-12)]
)
def test_q_is_lapacks(dtype, side, tolerance):
    """At these sides, a panel does not fit into registers, and f32 takes the wide kernel."""
    noise = np.random.default_rng(0).normal(size=(1, side, side))
    matrices = (noise + 3 * side**0.5 * np.eye(side)[::-1]).astype(dtype)
    with jax.enable_x64(True):
        assert_alike(orthonormal(matrices), np.linalg.qr(np.float64(matrices)).Q, tolerance)


@needs_the_kernels
def test_subnormal_statistics_give_no_nan():
    """Those of a leaf whose gradient has stopped. A GPU does not flush them to zero."""
    assert_orthogonal(orthonormal(statistics(5)[3:4] * np.float32(1e-41)))


@needs_the_kernels
def test_a_nan_stays_in_its_matrix():
    matrices = np.random.default_rng(0).normal(size=(2, 5, 5)).astype("float32")
    matrices[0, 2, 1] = np.nan
    q = orthonormal(matrices)
    assert np.isnan(q[0]).any()
    assert_orthogonal(q[1])


@pytest.mark.gpu
def test_the_largest_side():
    """Equal elements are the worst case, as their sums round the same way each time."""
    noise = jax.random.normal(jax.random.key(0), (10_000, 100))
    for q in orthonormal(jnp.stack([noise @ noise.T, jnp.ones((10_000, 10_000))])):
        some = np.float64(q[:, np.r_[:300, 300:10_000:20]])
        assert np.abs(some.T @ some - np.eye(some.shape[1])).max() < 1e-5


def test_a_users_qr_gives_both_factors_and_explain_names_its_route():
    tree = [
        *np.random.default_rng(0).normal(size=(3, 40, 40)).astype("float32"),
        np.eye(9, 4, dtype="float32"),
    ]
    step = jax.jit(lambda tree: jax_mta.map_matrices(jnp.linalg.qr, tree))
    assert_alike(step(tree), list(map(np.linalg.qr, tree)), 1e-4)
    routes = "40,40] is a kernel", "9,4] is JAX's, because the kernel takes square"
    text = str(jax_mta.explain(step, tree))
    assert all((route in text) == (jax.default_backend() == "gpu") for route in routes)
