"""Products from the f16 halves of f32 factors."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from soap_steps import assert_alike

from jax_mta._optax.soap import products


@pytest.mark.parametrize("axes", [((1,), (0,)), ((0,), (1,)), ((0, 1), (0, 1))])
@pytest.mark.parametrize("scale", [1e-15, 1, 1e15])
def test_halves_are_about_as_exact_as_f32_whatever_the_scale_of_a_row(axes, scale):
    x, y = np.random.default_rng(0).normal(size=(2, 30, 30, 8))
    x, y = (np.float32(scale * each * np.logspace(3, -1, 8)) for each in (x, y))
    x[..., 0] = 0
    found = jax.jit(functools.partial(products.in_halves, axes))(x, y)
    exact, bound = (
        np.tensordot(f(x), f(y), axes) for f in (np.float64, lambda z: abs(np.float64(z)))
    )
    assert (abs(np.float64(found) - exact) <= 1e-6 * bound + 1e-37).all()


def test_a_tiny_term_keeps_its_leading_bits():
    x = jnp.array([[1.0, 1.2345e-8]])
    assert_alike(products.in_halves(((1,), (0,)), x, jnp.array([[0.0], [1.0]])), x[:, 1:], 2e-4)


def test_the_derivative_does_not_pass_through_f16():
    def total(x):
        return 1e20 * products.in_halves(((1,), (0,)), x, jnp.eye(2)).sum()

    assert_alike(jax.grad(total)(jnp.ones((2, 2))), np.full((2, 2), 1e20))


@pytest.mark.parametrize("scale", [1e-33, 1e37])
def test_the_range_is_that_of_f32(scale):
    x = np.float32(scale * np.random.default_rng(0).uniform(1, 2, (4, 4)))
    assert_alike(jax.jit(lambda x: products.in_halves(((1,), (0,)), x, jnp.eye(4)))(x), x, 1e-6)
