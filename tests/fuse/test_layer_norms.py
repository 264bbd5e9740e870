"""Sums and factors for each layer of a stacked weight, or for each member of a population."""

import functools

import jax
import jax.numpy as jnp
import optax
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from support import (
    assert_close,
    by_kernel,
    make_step,
    random_tree,
)
from test_finished_trace import chain

import jax_mta

LAYERS = {"w": (3, 40, 30), "gain": (3, 200), "embedding": (50, 40)}


@pytest.mark.parametrize("axis_type", [None, AxisType.Auto, AxisType.Explicit], ids=str)
def test_the_norms_of_each_layer_of_a_stack_join_the_pass(axis_type):
    def step(tx, params, state, grads):
        updates, state = tx.update(grads, state, params)
        params = optax.apply_updates(params, updates)
        by_layer = jax.vmap(lambda layer: jnp.sqrt(jnp.sum(layer**2)))
        logs = [[by_layer(t["w"]), by_layer(t["gain"])] for t in (grads, updates, params)]
        return params, state, logs, optax.tree.norm(updates)

    tx, trees = chain(jax_mta), [random_tree(seed, LAYERS) for seed in (0, 1)]
    if axis_type:
        mesh = jax.make_mesh((3, 2), ("l", "x"), (axis_type,) * 2, devices=jax.devices("cpu")[:6])
        specs = {"w": P("l", "x"), "gain": P("l"), "embedding": P("x")}
        trees = jax.device_put(
            trees, [{k: jax.NamedSharding(mesh, v) for k, v in specs.items()}] * 2
        )
    with jax.set_mesh(mesh if axis_type else None):
        arguments = trees[0], tx.init(trees[0]), trees[1]
        ours = by_kernel(lambda: jax.jit(functools.partial(step, tx))(*arguments))
        assert_close(ours, jax.jit(functools.partial(step, chain(optax)))(*arguments), 2e-6)
        donated = jax.jit(functools.partial(step, tx), donate_argnums=(0, 1))
        found = jax_mta.explain(donated, *arguments)
    assert (found.xla_bytes, found.copied_bytes) == (0, 0)
    if not axis_type:
        assert found.bytes_moved == 32 * sum(leaf.size for leaf in trees[0].values())


def test_a_factor_for_each_layer_and_a_statistic_over_the_layers():
    def clip(grads, params):
        norms = jnp.sqrt(jnp.sum(grads**2, (1, 2), keepdims=True))
        return jnp.where(norms > norms.mean(), grads / norms, grads) * (norms > 1e-3)

    def step(library):
        tx = optax.chain(optax.stateless(clip), library.sgd(0.1, 0.9))
        params, grads = random_tree(0, (4, 9, 8)), random_tree(1, (4, 9, 8))
        return jax.jit(make_step(tx))(params, tx.init(params), grads.at[0].set(0))

    assert_close(by_kernel(lambda: step(jax_mta)), step(optax))


def test_a_guard_of_one_member_does_not_skip_a_sum_that_all_share():
    def step(tx, params, grads, flags):
        new, _ = make_step(tx)(params, tx.init(params), grads)
        shared = jnp.sum(grads**2, (1, 2)).mean() + jnp.sum(abs(grads))
        return jnp.where(flags[:, None, None], new / shared, params)

    arguments = *(random_tree(seed, (3, 9, 8)) for seed in (0, 1)), jnp.array([True, False, True])
    ours = by_kernel(lambda: jax.jit(functools.partial(step, jax_mta.sgd(0.1)))(*arguments))
    assert_close(ours, step(optax.sgd(0.1), *arguments))
