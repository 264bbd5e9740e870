"""Variants of Muon, each a few lines around `scale_by_muon` or `orthogonalize`.

Each is for matrices alone. Give the other leaves to AdamW with `optax.partition`.
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from optax.contrib import MuonDimensionNumbers

import jax_mta

MATRICES = MuonDimensionNumbers(-2, -1)  # Any axes before these number the matrices.


def _sum(x: jax.Array) -> jax.Array:
    return x.sum((-2, -1), keepdims=True)


def own_muon(rate: float, beta: float = 0.95) -> optax.GradientTransformation:
    """Muon with a momentum of your own."""
    return optax.chain(
        optax.trace(beta, nesterov=True),
        optax.stateless(lambda x, _: jax_mta.orthogonalize(x, weight_dimension_numbers=MATRICES)),
        optax.scale(-rate),
    )


def muon_h(rate: float) -> optax.GradientTransformation:
    """Steps by `rate` of each matrix's norm, and scales the matrix back to that norm."""

    def hyperball(o: jax.Array, w: Any) -> jax.Array:
        ww, oo, wo = _sum(w * w), _sum(o * o), _sum(w * o)
        step = rate * jnp.sqrt(ww / jnp.maximum(oo, 1e-20))
        # The new norm follows from the three sums, so it takes no pass of its own.
        stepped = ww - 2 * step * wo + step**2 * oo
        return (w - step * o) * jnp.sqrt(ww / jnp.maximum(stepped, 1e-30)) - w

    direction = jax_mta.scale_by_muon(weight_dimension_numbers=MATRICES)
    return optax.chain(direction, optax.stateless_with_tree_map(hyperball))


def normuon(
    rate: float, beta2: float = 0.95, numbers: MuonDimensionNumbers = MATRICES
) -> optax.GradientTransformation:
    """Gives each output neuron's update the same size over time, and keeps each matrix's norm."""

    def squares(o: jax.Array) -> jax.Array:
        return jnp.mean(o * o, numbers.reduction_axis, keepdims=True)

    def scaled(o: jax.Array, average: jax.Array) -> jax.Array:
        factor, own = 1 / (jnp.sqrt(average) + 1e-8), squares(o)
        old, new = (x.sum(numbers.output_axis, keepdims=True) for x in (own, own * factor**2))
        return o * (-rate * factor * jnp.sqrt(old / jnp.maximum(new, 1e-30)))

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        state = jax.tree.map(lambda v, o: beta2 * v + (1 - beta2) * squares(o), state, updates)
        return jax.tree.map(scaled, updates, state), state

    link = optax.GradientTransformation(lambda p: jax.tree.map(lambda w: 0 * squares(w), p), update)
    return optax.chain(jax_mta.scale_by_muon(weight_dimension_numbers=numbers), link)


def cautious_muon(rate: float, weight_decay: float) -> optax.GradientTransformation:
    """Decays only the elements that the update shrinks too."""
    return optax.chain(
        jax_mta.scale_by_muon(weight_dimension_numbers=MATRICES),
        optax.stateless_with_tree_map(lambda o, w: -rate * (o + weight_decay * w * (o * w >= 0))),
    )


def split_muon(rate: float, blocks: int) -> optax.GradientTransformation:
    """For leaves that hold several projections side by side: 3 for QKV, or 2 for gate and up."""

    def by_blocks(x: jax.Array, _: Any) -> jax.Array:
        apart, numbers = x.reshape(*x.shape[:-1], blocks, -1), MuonDimensionNumbers(-3, -1)
        return -rate * jax_mta.orthogonalize(apart, weight_dimension_numbers=numbers).reshape(
            x.shape
        )

    return optax.chain(optax.trace(0.95, nesterov=True), optax.stateless_with_tree_map(by_blocks))
