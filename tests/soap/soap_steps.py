"""Helpers for SOAP's tests. Whole runs diverge in rounding, so they compare single steps."""

import jax
import jax.numpy as jnp
import numpy as np
from support import random_tree

from jax_mta._optax.soap.state import SOAPState

SHAPES = {"a": (6, 10), "b": (6, 10), "square": (6, 6), "conv": (3, 2, 4), "bias": (5,), "gain": ()}


def converted(state, like):
    """The state's arrays, in the structure and dtypes of another."""
    pairs = zip(jax.tree.leaves(state), jax.tree.leaves(like), strict=True)
    return jax.tree.structure(like).unflatten(jnp.asarray(x).astype(y.dtype) for x, y in pairs)


def settled(state, count, seed=0):
    """With eigenvalues that are well apart, and bases that are near them but in another order."""
    generator = np.random.default_rng(seed)

    def pair(like):
        side = like.shape[-1]
        vectors = np.linalg.qr(generator.normal(size=like.shape)).Q
        near = np.linalg.qr(vectors + 0.02 * generator.normal(size=like.shape)).Q
        statistic = vectors * np.linspace(300, 30, side) @ vectors.swapaxes(-1, -2)
        return np.stack([statistic, near[..., generator.permutation(side)]])

    def noise(low, tree):
        return jax.tree.map(lambda x: generator.uniform(low, 1, x.shape), tree)

    def settle(own):
        if not isinstance(own, SOAPState):
            return own
        pairs = jax.tree.map(pair, own.GG)
        matrices = (jax.tree.map(lambda x, i=i: x[i], pairs) for i in range(2))
        new = SOAPState(np.int32(count), noise(-1, own.exp_avg), noise(0.1, own.exp_avg), *matrices)
        return converted(new, own)

    return jax.tree.map(settle, state, is_leaf=lambda node: isinstance(node, SOAPState))


def arguments(tx, count, shapes=SHAPES, dtype=jnp.float32):
    params = random_tree(0, shapes, dtype)
    return random_tree(1, shapes, dtype), settled(tx.init(params), count), params


def in_f64(reference, grads, state, params):
    """The reference's step, on the CPU."""
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        grads, params = jax.tree.map(lambda x: np.asarray(x, np.float64), (grads, params))
        state = converted(jax.device_get(state), reference.init(params))
        return jax.device_get(jax.jit(reference.update)(grads, state, params))


def assert_alike(found, expected, tolerance=1e-5):
    """Leaf by leaf, relative to the largest element, whatever the trees' classes."""
    for x, y in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        x, y = np.asarray(x, np.float64), np.asarray(y, np.float64)
        assert x.shape == y.shape and np.isfinite(x).all()
        np.testing.assert_allclose(x, y, rtol=0, atol=tolerance * np.abs(y).max(initial=0))


def assert_orthogonal(q, tolerance=1e-5):
    q = np.asarray(q, np.float64)
    assert np.abs(q.swapaxes(-1, -2) @ q - np.eye(q.shape[-1])).max() < tolerance


def types_of(tree):
    return jax.tree.structure(tree), [*map(jax.typeof, jax.tree.leaves(tree))]
