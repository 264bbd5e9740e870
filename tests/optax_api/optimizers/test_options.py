"""The keyword-only options, against PyTorch's documented formulas and against Optax's parts."""

import copy
import inspect
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import (
    FACTORIES,
    SCHEDULE,
    assert_close,
    assert_same_bits,
    by_kernel,
    make_step,
    matrices,
    random_tree,
)

import jax_mta
from jax_mta._optax.builtin.oracle import Oracle

STEPS = 4


def train(tx, sign=1):
    params, step = random_tree(0), jax.jit(make_step(tx))
    state = tx.init(params)
    for seed in range(1, 1 + STEPS):
        params, state = step(params, state, optax.tree.scale(sign, random_tree(seed)))
    return params, state


@pytest.mark.parametrize("name", FACTORIES)
def test_maximize_negates_the_gradient(name):
    ours = by_kernel(lambda: train(getattr(jax_mta, name)(0.1, maximize=True)))
    assert_close(ours, train(getattr(optax, name)(0.1), -1), 3e-6)


@pytest.mark.parametrize("rate", [0.1, SCHEDULE], ids=["constant", "schedule"])
@pytest.mark.parametrize("momentum", [0.9, 0.0, None])
def test_sgd_follows_pytorch(rate, momentum):
    options = {"dampening": 0.25, "coupled_weight_decay": 0.3, "maximize": True}
    ours, _ = by_kernel(lambda: train(jax_mta.sgd(rate, momentum, **options)))
    for name, param in random_tree(0).items():
        param, trace = np.float64(param), None
        for step in range(STEPS):
            grad = -np.float64(random_tree(1 + step)[name]) + 0.3 * param
            trace = momentum * trace + 0.75 * grad if momentum and step else grad
            param = param - float(rate(step) if callable(rate) else rate) * trace
        np.testing.assert_allclose(ours[name], param, atol=2e-6)


def test_dampening_has_the_state_of_a_schedule():
    params = random_tree(0)
    ours = jax_mta.sgd(0.1, 0.9, dampening=0.5)
    assert_same_bits(ours.init(params), optax.sgd(SCHEDULE, 0.9).init(params))
    with pytest.raises(ValueError, match="dampening needs a state with a count"):
        ours.update(params, optax.sgd(0.1, 0.9).init(params), params)


def test_amsgrad_with_decoupled_decay():
    params, state = by_kernel(lambda: train(jax_mta.amsgrad(0.1, weight_decay=0.2, mask=matrices)))
    decay = optax.add_decayed_weights(0.2, matrices)
    expected = train(optax.chain(optax.scale_by_amsgrad(), decay, optax.scale(-0.1)))
    assert_close((params, state[0]), (expected[0], expected[1][0]))


@pytest.mark.parametrize("name", FACTORIES)
def test_inject_hyperparams_has_optaxs_state(name):
    def injected(library):
        factory = getattr(library, name)
        static = [p for p in inspect.signature(factory).parameters if p.endswith("mask")]
        return optax.inject_hyperparams(factory, static)(learning_rate=SCHEDULE)

    assert_close(by_kernel(lambda: train(injected(jax_mta))), train(injected(optax)), 3e-6)


def test_an_option_can_be_scheduled_by_injection():
    tx = optax.inject_hyperparams(jax_mta.sgd)(1.0, coupled_weight_decay=lambda step: step / 4)
    params, seen = jnp.ones(()), []
    state = tx.init(params)
    for _ in range(3):
        update, state = jax.jit(tx.update)(jnp.zeros(()), state, params)
        seen.append(update)
    assert seen == [0, -0.25, -0.5]


def test_bad_options():
    with pytest.raises(TypeError, match="adam: maximize cannot be the text 'no'"):
        jax_mta.adam(0.1, maximize="no")
    with pytest.raises(TypeError, match="adam: b1 cannot be the list"):
        jax_mta.adam(0.1, [0.9, 0.99])
    with pytest.raises(TypeError, match="adam: coupled_weight_decay cannot be a schedule"):
        jax_mta.adam(0.1, coupled_weight_decay=SCHEDULE)
    with pytest.raises(ValueError, match="dampening cannot be combined with nesterov"):
        jax_mta.sgd(0.1, 0.9, True, dampening=0.1)
    tx = jax_mta.sgd(0.1, coupled_weight_decay=0.1)
    with pytest.raises(ValueError, match="sgd needs params"):
        tx.update(jnp.ones(1), tx.init(jnp.ones(1)))


@pytest.mark.parametrize("name", FACTORIES)
def test_a_number_that_yaml_read_as_text_is_named(name):
    with pytest.raises(TypeError, match="learning_rate cannot be the text '1e-3'"):
        getattr(jax_mta, name)("1e-3")


@pytest.mark.parametrize("name", ["adamw", "lion", "lamb", "lars"])
def test_a_weight_decay_of_none_is_no_decay(name):
    make = getattr(jax_mta, name)
    ours = by_kernel(lambda: train(make(0.1, weight_decay=None)))
    assert_same_bits(ours, train(make(0.1, weight_decay=0.0)))


@pytest.mark.parametrize(
    "tx",
    [
        *(getattr(jax_mta, name)(0.1) for name in FACTORIES),
        jax_mta.adam(0.1, packed=True),
        jax_mta.adam(0.1, master_weights=True),
        jax_mta.fuse(optax.adam(0.1)),
        jax_mta.apply_if_finite(jax_mta.adam(0.1), 1),
        jax_mta.with_loss_scaling(jax_mta.adam(0.1)),
        jax_mta.clip_by_global_norm(1.0),
    ],
)
def test_a_transformation_equals_its_deep_copy(tx):
    """Flax keeps it in the structure of a state, which `copy.deepcopy` must not change."""
    assert copy.deepcopy(tx) == tx


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float16])
def test_optax_is_asked_for_the_dtypes_only_once(dtype):
    params = jnp.ones(3, dtype)

    def update(rate):
        tx = jax_mta.adam(rate, eps=1e-4)
        return tx.update(params, tx.init(params), params)

    update(jnp.bfloat16.dtype.type(0.1))
    with mock.patch.object(Oracle, "_trace", side_effect=AssertionError):
        by_kernel(lambda: update(jnp.bfloat16.dtype.type(0.2)))


def test_a_subnormal_eps_is_taken_for_f32():
    assert_close(*(train(jax_mta.lamb(0.1, eps=eps)) for eps in (1e-38, 1e-30)))


@pytest.mark.parametrize("nesterov", [False, True])
def test_radam_with_an_infinite_gradient(nesterov):
    def update(library):
        tx, grads = library.radam(0.1, nesterov=nesterov), jnp.array([1, jnp.inf])
        return tx.update(grads, tx.init(grads))[0]

    np.testing.assert_allclose(by_kernel(lambda: update(jax_mta)), update(optax), rtol=1e-6)


def test_a_count_is_found_whatever_optax_calls_it():
    layout = Oracle(optax.adan, {"learning_rate": 0.1}).layout(["m", "v", "n", "g"])
    assert layout[0].t == "count"


def test_dampening_without_a_learning_rate():
    ours, _ = by_kernel(lambda: train(jax_mta.sgd(None, 0.9, dampening=0.5)))
    assert_close(ours, train(jax_mta.sgd(-1.0, 0.9, dampening=0.5))[0])


@pytest.mark.skipif(
    "weight_decay" not in inspect.signature(optax.adabelief).parameters,
    reason="this Optax has no decay in AdaBelief",
)
def test_adabelief_with_decay():
    def make(library):
        return library.adabelief(0.1, weight_decay=SCHEDULE, weight_decay_mask=matrices)

    assert_close(by_kernel(lambda: train(make(jax_mta))), train(make(optax)), 3e-6)


@pytest.mark.parametrize("name", ["lamb", "lars"])
def test_the_trust_ratio_is_one_where_a_norm_is_zero(name):
    params, grads = [jnp.zeros(3), jnp.ones(3)], [jnp.ones(3), jnp.zeros(3)]

    def step(library):
        tx = getattr(library, name)(0.1)
        return jax.jit(make_step(tx))(params, tx.init(params), grads)

    assert_close(by_kernel(lambda: step(jax_mta)), step(optax))


def test_a_moment_may_be_complex_as_in_optax():
    grads = jnp.array([1 + 2j, 3j])
    ours, theirs = (x.adam(0.1, mu_dtype="complex64") for x in (jax_mta, optax))
    assert_close(*(tx.update(grads, tx.init(grads)) for tx in (ours, theirs)))
