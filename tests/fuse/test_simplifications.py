"""Kernels give the numbers that XLA's simplifications give."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import (
    by_kernel,
    make_step,
)

import jax_mta


@pytest.mark.parametrize("way", ["swap", "fuse", "decorator"])
def test_a_product_with_flags_selects_as_in_xla(way):
    masked = optax.stateless_with_tree_map(lambda g, _: g * jnp.isfinite(g))
    tx = optax.chain(masked, (jax_mta if way == "swap" else optax).adam(0.1))
    tx = jax_mta.fuse(tx) if way == "fuse" else tx
    step = jax.jit(jax_mta.fuse(make_step(tx)) if way == "decorator" else make_step(tx))
    params, grads = jnp.ones(4), jnp.array([1, np.nan, np.inf, 2])
    new, _ = by_kernel(lambda: step(params, tx.init(params), grads))
    np.testing.assert_allclose(new, [0.9, 1, 1, 0.9], 1e-5)


SIMPLIFIED = {
    "flags first": lambda x, y: (y > 0) * x,
    "cast flags": lambda x, y: x * (y > 0).astype(x.dtype),
    "flags through an integer": lambda x, y: x * (y > 0).astype(int),
    "one flag": lambda x, y: x * jnp.all(y > 0),
    "one flag and one number": lambda x, y: y * (jnp.all(y > 0) * jnp.max(x)),
    "zero": lambda x, y: x * 0,
    "itself": lambda x, y: (x - x, x / x, x == x),
    "log of exp": lambda x, y: jnp.log(jnp.exp(x)),
    "log of a power": lambda x, y: jnp.log(x ** jnp.round(y)),
    "exps": lambda x, y: (jnp.exp(x) * jnp.exp(y), jnp.exp(x) / jnp.exp(y), x / jnp.exp(y)),
    "root of a square": lambda x, y: jnp.sqrt(x * x),
    "roots": lambda x, y: (x / jnp.sqrt(y), x / jax.lax.rsqrt(y), jnp.sqrt(y) * jnp.sqrt(y)),
    "extrema": lambda x, y: (jnp.maximum(x, y), jnp.clip(x, -1, 1), jnp.minimum(x, np.inf)),
    "powers": lambda x, y: (x**0.0, x**1.0, x**2.0, x**-1.0, x**0.5),
}


@pytest.mark.parametrize("mapped", [False, True], ids=["plain", "vmap"])
@pytest.mark.parametrize("name", SIMPLIFIED)
def test_no_kernel_gives_a_nan_where_xla_simplifies_it_away(name, mapped):
    values = np.array([np.nan, np.inf, -np.inf, 0, -2, 3, 100, -120, 1e30], np.float32)
    x, y = (np.stack([each.ravel()] * 2) for each in np.meshgrid(values, values))

    def results(tree_map):
        function = functools.partial(tree_map, SIMPLIFIED[name])
        return jax.tree.leaves(jax.jit(jax.vmap(function) if mapped else function)(x, y))

    for ours, theirs in zip(results(jax_mta.tree_map), results(jax.tree.map), strict=True):
        is_number = np.isfinite(theirs)
        # On a GPU, XLA flushes exp(-100) to zero, and 1e30 times that is 4e-14.
        np.testing.assert_allclose(
            np.float32(ours[is_number]), np.float32(theirs[is_number]), 1e-4, 1e-13
        )


@pytest.mark.parametrize("function", [jnp.log2, jnp.sinc])
def test_functions_that_newer_versions_of_jax_trace_in_other_ways(function):
    x = jnp.linspace(0.01, 5, 99)
    np.testing.assert_allclose(
        by_kernel(lambda: jax_mta.tree_map(function, x)), function(x), 1e-5, 1e-6
    )
