"""Averages and sums in bf16 and f16 follow those in f32."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization
from support import assert_same_bits, assert_same_types, by_kernel, make_step, random_tree

import jax_mta
from jax_mta._native import hosts

BF16, F16, F32 = jnp.bfloat16, jnp.float16, jnp.float32
COUNTED = optax.constant_schedule(1e-3)

# Each keeps Optax's dtypes in bf16, as its state has a count.
WITH_A_COUNT = {
    "adam": lambda lib: lib.adam(1e-3),
    "slow mu": lambda lib: lib.nadamw(1e-3, 0.999, weight_decay=0.0),
    "amsgrad": lambda lib: lib.amsgrad(1e-3),
    "adamax": lambda lib: lib.adamax(1e-3),
    "adabelief": lambda lib: lib.adabelief(1e-3, eps=1e-2),
    "radam": lambda lib: lib.radam(1e-3),
    "lamb": lambda lib: lib.lamb(1e-3),
    "lion": lambda lib: lib.lion(1e-3, 0.9, 0.999, weight_decay=0.0),
    "adagrad": lambda lib: lib.adagrad(COUNTED),
    "rmsprop": lambda lib: lib.rmsprop(1e-3, 0.999, bias_correction=True),
    "sgd": lambda lib: lib.sgd(COUNTED, 0.999),
}
WITHOUT = {
    "uncounted adagrad": lambda lib: lib.adagrad(1e-3),
    "uncounted rmsprop": lambda lib: lib.rmsprop(1e-3, 0.999, momentum=0.99),
    "uncounted sgd": lambda lib: lib.sgd(1e-3, 0.999),
    "lars": lambda lib: lib.lars(1.0, momentum=0.999),
}
GRADIENTS = {
    "steady": lambda step: 1.0,
    "falling": lambda step: jnp.where(step < 1000, 1.0, 0.01),
    "small": lambda step: 3e-4,
}


def last_step(tx, dtype, gradient, steps=5000):
    """The parameters stay as they are, so that only the state's rounding shows."""
    params = jnp.ones(70, dtype)

    def step(state, number):
        updates, state = tx.update(jnp.full(70, gradient(number), dtype), state, params)
        return state, updates[np.array([0, -1])]

    state, updates = jax.jit(lambda: jax.lax.scan(step, tx.init(params), jnp.arange(steps)))()
    return np.float32(updates[-1]), state


@pytest.mark.sampled
@pytest.mark.parametrize("name", WITH_A_COUNT | WITHOUT)
@pytest.mark.parametrize(
    ("dtype", "gradient"), [(BF16, "steady"), (BF16, "falling"), (F16, "falling"), (F16, "small")]
)
def test_steps_follow_those_in_f32(name, dtype, gradient):
    make = (WITH_A_COUNT | WITHOUT)[name]
    ours, state = by_kernel(lambda: last_step(make(jax_mta), dtype, GRADIENTS[gradient]))
    exact, wide = last_step(make(optax), F32, GRADIENTS[gradient])
    np.testing.assert_allclose(ours, exact, 0.1, 1e-7)
    assert jax.tree.structure(state) == jax.tree.structure(wide)
    if dtype == BF16 and name in WITH_A_COUNT:
        assert_same_types(state, make(optax).init(jnp.ones(70, dtype)))


@pytest.mark.parametrize("options", [{}, {"master_weights": True}, {"packed": True}])
def test_a_nu_that_is_asked_for_in_bf16_does_not_stall(options):
    tx = jax_mta.adam(1e-3, nu_dtype=BF16, **options)
    ours, _ = by_kernel(lambda: last_step(tx, F32, GRADIENTS["steady"]))
    np.testing.assert_allclose(ours, -1e-3, 0.01)


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_the_kernel_and_the_reference_round_alike(dtype, monkeypatch):
    def run():
        tx, grads = jax_mta.sgd(COUNTED, 1.0), random_tree(0, (3000,), dtype)
        state = tx.init(grads)
        for factor in 1, 0.125, 2**-7, np.inf:
            state = jax.jit(lambda *xs: tx.update(*xs)[1])(factor * grads, state)
            yield state

    ours = by_kernel(lambda: list(run()))
    monkeypatch.setattr(hosts, "_KERNELS", "none")
    assert_same_bits(ours, list(run()))


def test_muons_momentum_does_not_stall():
    tx, grad = jax_mta.scale_by_muon(ns_steps=0, beta=0.999), jnp.ones((4, 4), BF16)
    state = jax.lax.fori_loop(0, 5000, lambda _, x: tx.update(grad, x)[1], tx.init(grad))
    np.testing.assert_allclose(np.float32(state.mu), 1, 0.02)


@pytest.mark.parametrize("dtype", [BF16, F32])
@pytest.mark.parametrize("mean", [False, True])
def test_a_long_accumulation_in_bf16(mean, dtype):
    tx = jax_mta.MultiSteps(jax_mta.sgd(1.0), 2000, mean, accumulator_dtype=BF16)
    ours, _ = last_step(tx, dtype, lambda step: 1.0 + (step >= 1000), 2000)
    np.testing.assert_allclose(ours, -1.5 if mean else -3000, 0.03)


def test_a_restored_f16_nu_is_widened_and_the_updates_are_not():
    tx, params = jax_mta.adam(0.1, eps=1e-4), jnp.ones(4, F16)
    saved = optax.adam(0.1, eps=1e-4).init(params)
    for given in params, None:
        updates, state = tx.update(params, saved, given)
        assert_same_types((updates, state), (params, tx.init(params)))
    accumulated = jax_mta.MultiSteps(tx, 2)
    state = accumulated.init(params)._replace(inner_opt_state=saved)
    with pytest.raises(ValueError, match="cast_like"):
        jax.jit(make_step(accumulated))(params, state, params)


@pytest.mark.parametrize(
    ("make", "cure"),
    [
        (lambda: jax_mta.adam(0.1, nu_dtype=F16), "Use bfloat16"),
        (lambda: jax_mta.adam(0.1, nu_dtype=F16, master_weights=True), "Use bfloat16"),
        (lambda: jax_mta.sgd(0.1, 0.99, accumulator_dtype=BF16), "as a schedule"),
    ],
)
def test_a_dtype_that_cannot_hold_a_moment_is_refused(make, cure):
    with pytest.raises(ValueError, match=cure):
        make()


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_centered_rmsprop_on_gradients_with_little_noise(dtype):
    def gradient(step):
        return (1 + 0.05 * jnp.sin(step)).astype(BF16)

    ours, exact = (
        last_step(library.rmsprop(COUNTED, centered=True), own, gradient, 300)[0]
        for library, own in ((jax_mta, dtype), (optax, F32))
    )
    np.testing.assert_allclose(ours, exact, 0.02)


def test_adam_on_gradients_that_are_subnormal_in_f16():
    np.testing.assert_allclose(
        last_step(jax_mta.adam(1.0), F16, lambda _: 2.0**-22)[0], -0.96, 0.02
    )


def test_a_packed_state_in_half_types_opens_by_the_documented_steps():
    tx, stock, params = jax_mta.adagrad(0.1, packed=True), optax.adagrad(0.1), jnp.ones(9, BF16)
    state = stock.update(params, stock.init(params))[1]
    data = serialization.to_bytes(jax_mta.pack_state(state))
    saved = serialization.from_bytes(jax_mta.pack_state(stock.init(params)), data)
    with pytest.raises(ValueError, match="unpack it, cast it"):
        tx.update(params, saved)
    wide = optax.tree.cast_like(*map(jax_mta.unpack_state, (saved, tx.init(params))))
    np.testing.assert_array_equal(wide[0].sum_of_squares, np.float32(state[0].sum_of_squares))
    assert_same_types(tx.update(params, jax_mta.pack_state(wide))[1], tx.init(params))
