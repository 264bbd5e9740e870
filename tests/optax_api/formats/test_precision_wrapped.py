"""Master weights inside masks and wrappers, against the same code on f32 parameters."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import (
    assert_routes,
    assert_same_bits,
    by_kernel,
    distance,
    make_step,
    random_tree,
    train_steps,
)

import jax_mta
from jax_mta._native import hosts

BF16, F16 = jnp.bfloat16, jnp.float16
WRAPPERS = {
    "masked": lambda tx: optax.masked(tx, [True, False]),
    "partition": lambda tx: optax.partition({"a": tx, "b": tx, "unused": tx}, ["a", "b"]),
    "MultiSteps": lambda tx: optax.MultiSteps(tx, 2),
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
@pytest.mark.parametrize("packed", [False, True])
def test_wrappers(wrap, packed):
    params = random_tree(0, [(30, 20), (70,)], BF16)
    tx = wrap(jax_mta.adam(0.1, master_weights=True, packed=packed))
    ours = by_kernel(lambda: train_steps(tx, params, 4))[0]
    expected = train_steps(wrap(optax.adam(0.1)), optax.tree.cast(params, "f4"), 4)[0]
    assert distance(ours, expected) < 0.005 < 0.1 < distance(ours, params)


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_a_master_follows_lookahead(dtype):
    tx = jax_mta.fuse(optax.lookahead(jax_mta.sgd(0.05), 2, 0.5), master_weights=True)
    params = optax.LookaheadParams.init_synced(jnp.ones(8, dtype))
    state, step = tx.init(params), jax.jit(make_step(tx))
    for _ in range(8):
        params, state = step(params, state, jnp.ones(8, dtype))
    np.testing.assert_allclose(np.float32(params.slow), 0.8, atol=0.01)


def test_a_mask_sees_the_callers_shapes_and_dtypes():
    def mask(tree):
        return jax.tree.map(lambda leaf: leaf.dtype == BF16 and leaf.shape[-1] > 2, tree)

    params = [jnp.ones(3, BF16), jnp.ones(2, BF16), jnp.ones(3)]
    tx = jax_mta.adamw(0.5, weight_decay=1.0, mask=mask, master_weights=True)
    zeros = optax.tree.zeros_like(params)
    with jax.numpy_dtype_promotion("strict"):
        updates, _ = by_kernel(lambda: tx.update(zeros, tx.init(params), params))
    assert [float(leaf[0]) for leaf in updates] == [-0.5, 0, 0]


@pytest.mark.parametrize("packed", [False, True])
def test_loss_scaling_keeps_gradients_below_f16s_range_on_every_route(packed):
    adam = jax_mta.adam(1e-3, master_weights=True, packed=packed)
    params, grads = jnp.zeros(64, F16), jnp.full(64, 1e-8 * 2**15, F16)
    for inner in (adam, optax.chain(optax.clip_by_global_norm(1.0), adam)):
        tx = jax_mta.with_loss_scaling(inner)
        for step in (make_step(tx), jax.jit(make_step(tx))):
            np.testing.assert_allclose(step(params, tx.init(params), grads)[0], -5e-4, 0.01)


def test_an_infinite_parameter_stays_on_every_route():
    tx, params = jax_mta.adam(0.1, master_weights=True), jnp.array([-jnp.inf, 1], BF16)
    for step in (make_step(tx), jax.jit(make_step(tx))):
        assert_same_bits(step(params, tx.init(params), jnp.zeros_like(params))[0], params)


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_xla_rounds_as_the_kernel_does(dtype, monkeypatch):
    tx = jax_mta.sgd(2.0**-13, master_weights=True)
    params = random_tree(0, [(1 << 16,)], dtype)
    expected = by_kernel(lambda: train_steps(tx, params))
    monkeypatch.setattr(hosts, "_KERNELS", "built-in")
    state, update = tx.init(params), jax.jit(tx.update)
    for seed in (1, 2, 3):
        updates, state = update(
            optax.tree.cast(random_tree(seed, [(1 << 16,)]), dtype), state, params
        )
        params, old = optax.apply_updates(params, updates), params
        assert_same_bits(updates[0], np.float32(params[0]) - np.float32(old[0]))
    assert_routes({"[0]": "is built-in"}, update, params, state, params)
    assert_same_bits((params, state), expected)
