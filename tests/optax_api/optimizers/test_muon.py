"""Muon against `optax.contrib`'s. The suite asks for the highest precision, so both are in f32."""

import copy
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from muon_steps import MOVED_AXES, SHAPES, STACKED_NUMBERS, STACKED_SHAPES, Numbers, history, muon
from support import (
    SCHEDULE,
    assert_close,
    assert_same_bits,
    assert_same_types,
    by_kernel,
    make_step,
    needs_new_optax,
    random_tree,
)

import jax_mta

STACKED = {"muon_weight_dimension_numbers": STACKED_NUMBERS}
OPTIONS = {
    "default": {},
    "plain momentum": {"nesterov": False, "beta": 0.7, "eps": 0.3},
    "decay": {"weight_decay": 0.2, "adam_weight_decay": 0.1, "consistent_rms": 0.2},
    "mask": {"weight_decay": SCHEDULE, "weight_decay_mask": {x: x < "c" for x in SHAPES}},
    "adam": {"adam_learning_rate": 0.3, "adam_b1": 0.5, "adam_b2": 0.8, "adam_eps_root": 0.1},
    "dion": {"ns_coeffs": "dion"},
    "rows of coefficients": {"ns_coeffs": [[3.0, -3.2, 1.2], [1.5, -0.5, 0.0]]},
    "no step": {"ns_steps": 0, "preconditioning": "aol"},
    "one step": {"ns_steps": 1},
    "nine steps": {"ns_steps": 9, "ns_coeffs": (1.875, -1.25, 0.375)},
    "adaptive": {"adaptive": True},
    **{name: {"preconditioning": name} for name in ("spectral", "aol", "schatten")},
    "stacked": STACKED,
    "stacked, adaptive and aol": STACKED | {"adaptive": True, "preconditioning": "aol"},
    "stacked, with a narrow momentum": STACKED | {"mu_dtype": jnp.bfloat16},
}


@pytest.mark.parametrize("name", ["muon", "scale_by_muon"])
@needs_new_optax
def test_the_signature_is_optaxs_and_then_our_options(name):
    ours, theirs = (
        [(x.name, x.kind, x.default) for x in inspect.signature(function).parameters.values()]
        for function in (getattr(jax_mta, name), getattr(optax.contrib, name))
    )
    assert ours[: len(theirs)] == theirs
    assert {kind for _, kind, _ in ours[len(theirs) :]} == {inspect.Parameter.KEYWORD_ONLY}


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_values_and_state_are_optaxs(options):
    shapes = STACKED_SHAPES if STACKED.keys() <= options.keys() else SHAPES
    steps = 1 if "mu_dtype" in options else 3  # Later, a last bit could round either way.
    ours = by_kernel(lambda: history(jax_mta.muon(SCHEDULE, **options), shapes, steps), MOVED_AXES)
    assert_close(ours, history(muon(optax, SCHEDULE, **options), shapes, steps), 1e-4)


def direction(grad, numbers=None):
    tx = jax_mta.muon(-1.0, muon_weight_dimension_numbers=numbers)
    return by_kernel(lambda: jax.jit(tx.update)(grad, tx.init(grad), grad)[0])


def test_known_values():
    np.testing.assert_allclose(direction(jnp.eye(2, 8)), 2.216 * np.eye(2, 8), atol=5e-4)
    np.testing.assert_allclose(direction(jnp.eye(8, 2)), 1.108 * np.eye(8, 2), atol=5e-4)
    layers = np.stack([np.eye(4, dtype=np.float32)] * 3)
    np.testing.assert_allclose(direction(layers, Numbers(1, 2)), 0.7654 * layers, atol=5e-5)


@needs_new_optax
def test_scale_by_muon_alone_and_before_our_sgd():
    shapes = {name: shape for name, shape in STACKED_SHAPES.items() if STACKED_NUMBERS[name]}
    numbers = {"weight_dimension_numbers": {name: STACKED_NUMBERS[name] for name in shapes}}
    ours, theirs = jax_mta.scale_by_muon(**numbers), optax.contrib.scale_by_muon(**numbers)
    assert_close(
        by_kernel(lambda: history(ours, shapes), MOVED_AXES), history(theirs, shapes), 1e-4
    )
    ours, theirs = optax.chain(ours, jax_mta.sgd(0.5)), optax.chain(theirs, optax.sgd(0.5))
    assert_close(
        by_kernel(lambda: history(ours, shapes), MOVED_AXES), history(theirs, shapes), 1e-4
    )


def test_numbers_from_a_function_and_from_a_prefix():
    shapes = {"block": {"up": (2, 8, 20), "down": (2, 20, 8)}, "head": {"w": (8, 5), "b": (5,)}}
    prefix = {"block": Numbers(1, 2), "head": None}

    def by_rank(tree):
        return jax.tree.map(lambda leaf: Numbers(1, 2) if leaf.ndim == 3 else None, tree)

    expected = history(muon(optax, 0.5, muon_weight_dimension_numbers=prefix), shapes)
    for numbers in prefix, by_rank, jax.tree_util.Partial(by_rank):
        tx = jax_mta.muon(0.5, muon_weight_dimension_numbers=numbers)
        assert_close(history(tx, shapes), expected, 1e-4)


@pytest.mark.parametrize(("steps", "furthest"), [(5, 0.15), (8, 1e-4), (10, 1e-4)])
def test_polar_express_converges_to_the_polar_factor(steps, furthest):
    generator, spectrum = np.random.default_rng(0), np.geomspace(0.002, 0.7, 16)
    left, right = (np.linalg.qr(generator.normal(size=(n, 16)))[0] for n in (16, 48))
    grad = jnp.float32(left * spectrum @ right.T)
    tx = jax_mta.scale_by_muon("polar_express", steps)
    update, state = jax.jit(tx.update)(grad, tx.init(grad))
    assert state.ns_coeffs.shape == (steps, 3)
    assert np.linalg.norm(np.float64(update) - left @ right.T, 2) < furthest + 1e-3


@pytest.mark.parametrize("ns_coeffs", ["standard", "dion"])
def test_a_checkpoint_moves_both_ways(ns_coeffs):
    """The coefficients are a part of the state, and win over those of the optimizer."""
    options = {"weight_decay": 0.1, "weight_decay_mask": True}
    for writer, reader in (jax_mta, optax), (optax, jax_mta):
        params, state = history(muon(writer, SCHEDULE, ns_coeffs, **options))
        resumed, continued = (
            jax.jit(make_step(tx))(params, jax.device_get(state), random_tree(9, SHAPES))
            for tx in (muon(reader, SCHEDULE, **options), muon(writer, SCHEDULE, **options))
        )
        assert_close(resumed, continued, 1e-4)
    assert_same_bits(*(muon(x, 0.1, ns_coeffs).init(params) for x in (jax_mta, optax)))


@pytest.mark.parametrize("mu_dtype", [None, jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("grad_dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_dtypes_are_optaxs(dtype, grad_dtype, mu_dtype):
    shapes = {"w": (4, 8), "b": (8,)}
    params, grads = random_tree(0, shapes, dtype), random_tree(1, shapes, grad_dtype)

    def types(tx):
        return jax.eval_shape(lambda: tx.update(grads, tx.init(params), params))

    assert_same_types(*(types(muon(x, 0.1, mu_dtype=mu_dtype)) for x in (jax_mta, optax)))


@pytest.mark.parametrize("shape", [(1, 1), (4, 8)])
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.float32])
def test_the_norm_fits_a_direction_whose_terms_nearly_cancel(dtype, shape):
    tx = jax_mta.scale_by_muon("polar_express", iteration_dtype="float32")

    def second_direction(first, second):
        grads = [jnp.full(shape, each, dtype) for each in (first, second)]
        return tx.update(grads[1], tx.update(grads[0], tx.init(grads[0]))[1])[0]

    second = np.linspace(-0.46, -0.48, 256)
    sizes = np.float32([[1.25] * 256 + [1e-6], [*second, 1e-6]])
    directions = by_kernel(lambda: jax.jit(jax.vmap(second_direction))(*sizes))
    assert (np.linalg.norm(np.float32(directions), axis=(1, 2)) < 1.2).all()


@pytest.mark.parametrize("preconditioning", ["frobenius", "spectral", "aol", "schatten"])
def test_huge_gradients(preconditioning):
    tx = jax_mta.scale_by_muon(ns_steps=1, preconditioning=preconditioning)

    @jax.jit
    def directions(grad):
        clipped = optax.chain(jax_mta.clip_by_global_norm(1.0), tx)
        return [each.update(grad, each.init(grad))[0] for each in (tx, clipped)]

    grad = random_tree(0, (4, 8))
    usual, _ = directions(grad)
    for size in 3e20, 1e35, 1e38 / abs(grad).max():
        alone, after_a_clip = directions(size * grad)
        if size < 1e36 or preconditioning != "frobenius":
            np.testing.assert_allclose(alone, usual, atol=1e-5)
        if size < 1e36:  # Beyond that, the inverse of a norm is too small for f32.
            np.testing.assert_allclose(after_a_clip, usual, atol=1e-5)


def test_f64():
    with jax.enable_x64():
        ours = by_kernel(lambda: history(jax_mta.muon(0.5), dtype=np.float64))
        assert_close(ours, history(muon(optax, 0.5), dtype=np.float64), 1e-11)


def test_complex_and_empty_leaves_and_none():
    real = random_tree(0, {"wide": (4, 9), "tall": (9, 4)})
    params = {name: x + 1j * x[::-1] for name, x in real.items()}
    params |= {"empty": jnp.zeros((3, 0)), "frozen": None}
    ours, theirs = (
        jax.jit(make_step(tx))(params, tx.init(params), params)
        for tx in (jax_mta.muon(0.5), muon(optax, 0.5))
    )
    assert_close(ours, theirs, 1e-4)


def test_eagerly():
    params, grads = random_tree(0, SHAPES), random_tree(1, SHAPES)
    tx = jax_mta.muon(0.5)
    eager = by_kernel(lambda: make_step(tx)(params, tx.init(params), grads))
    assert_close(eager, jax.jit(make_step(tx))(params, tx.init(params), grads), 1e-5)
    assert copy.deepcopy(tx) == tx


@needs_new_optax
def test_injected_hyperparameters_and_traced_steps():
    tx = optax.inject_hyperparams(jax_mta.muon)(SCHEDULE, ns_steps=4, weight_decay=0.1)
    stock = optax.inject_hyperparams(optax.contrib.muon, "ns_steps")
    params, state = by_kernel(lambda: history(tx))
    expected, stock_state = history(stock(SCHEDULE, ns_steps=4, weight_decay=0.1))
    assert_close((params, state.inner_state), (expected, stock_state.inner_state), 1e-4)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"learning_rate": "1e-3"}, "learning_rate cannot be the text '1e-3'"),
        ({"eps": "1e-8"}, "eps cannot be the text"),
        ({"adam_b2": "0.9"}, "adam_b2 cannot be the text"),
        ({"nesterov": "False"}, "nesterov cannot be the text"),
        ({"consistent_rms": "2e-1"}, "consistent_rms cannot be the text"),
        ({"beta": SCHEDULE}, "beta must be a scalar"),
        ({"consistent_rms": SCHEDULE}, "consistent_rms must be a scalar"),
        ({"iteration_dtype": jnp.float32(0)}, "iteration_dtype is an array"),
        ({"ns_steps": 5.0}, "ns_steps must be a whole number"),
        ({"ns_steps": -1}, "ns_steps must be a whole number"),
        ({"ns_coeffs": "polar"}, "ns_coeffs must be numbers"),
        ({"ns_coeffs": [3.0, "-4e0", 2.0]}, "ns_coeffs cannot hold the text '-4e0'"),
        ({"preconditioning": "svd"}, "preconditioning must be one of"),
        ({"iteration_dtype": "int8"}, "iteration_dtype must be a floating-point dtype"),
        ({"iteration_dtype": jnp.float8_e4m3fn}, "iteration_dtype cannot be"),
    ],
)
def test_a_bad_option_is_named(options, words):
    with pytest.raises((TypeError, ValueError), match=f"jax_mta.muon: {words}"):
        jax_mta.muon(**{"learning_rate": 0.1} | options)


@pytest.mark.parametrize(
    ("shape", "numbers", "words"),
    [
        ((4,), Numbers(), "at least two axes"),
        ((2, 3, 4), None, "needs dimension numbers"),
        ((2, 3, 4), Numbers(2, -1), "twice"),
        ((2, 3), "muon", "takes only"),
    ],
)
def test_a_bad_leaf_is_named(shape, numbers, words):
    tx, grads = jax_mta.scale_by_muon(weight_dimension_numbers=numbers), {"w": jnp.ones(shape)}
    with pytest.raises((TypeError, ValueError), match=rf"leaf \['w'].*{words}"):
        tx.update(grads, tx.init(grads))
