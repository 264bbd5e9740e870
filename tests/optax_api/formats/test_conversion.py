"""From a checkpoint of Optax's into each format, and back."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization
from jax.sharding import PartitionSpec as P
from meshes import every_axis_type, make_mesh, on
from support import (
    SCHEDULE,
    assert_close,
    assert_same_bits,
    assert_same_types,
    by_kernel,
    make_step,
    needs_new_optax,
    random_tree,
    train_steps,
)

import jax_mta
from jax_mta import compress_state, decompress_state

BF16, F16 = jnp.bfloat16, jnp.float16
SHAPES = {"kernel": (67, 62), "bias": (70,)}
# The options, the parameters' dtype, and the largest relative error of a parameter and a moment.
FORMATS = {
    "masters": ({"master_weights": True}, BF16, 0, 0),
    "f16 masters": ({"master_weights": True}, F16, 0, 0),
    "packed": ({"packed": True}, None, 0, 0),
    "int8": ({"moments": "int8"}, None, 0, 2**-4),
    "rounding": ({"stochastic_rounding": True}, BF16, 2**-8, 2**-8),
    "24 bits": ({"master_weights": "24bit", "moments": "int8"}, BF16, 2**-16, 2**-4),
    "all": (
        {"master_weights": True, "moments": "int8", "packed": True},
        {"kernel": BF16, "bias": None},
        0,
        2**-4,
    ),
}


def with_clip(tx):
    return optax.chain(optax.clip_by_global_norm(9.0), tx)


STOCK = with_clip(optax.adamw(SCHEDULE))


def assert_within(actual, expected, relative):
    assert_same_types(actual, expected)
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        # What is far below its block's largest has fewer bits.
        np.testing.assert_allclose(a, e, relative, relative * 2**-11 * np.abs(e).max())


@pytest.mark.sampled
@pytest.mark.parametrize("is_fused", [False, True], ids=["built-in", "fused"])
@pytest.mark.parametrize(
    ("options", "dtype", "of_params", "of_moments"), FORMATS.values(), ids=FORMATS
)
def test_there_and_back_and_training_goes_on(options, dtype, of_params, of_moments, is_fused):
    tx = (
        jax_mta.fuse(STOCK, **options)
        if is_fused
        else with_clip(jax_mta.adamw(SCHEDULE, **options))
    )
    saved = jax.device_get(train_steps(STOCK, random_tree(0, SHAPES)))  # As a checkpoint gives it.
    params, state = compress_state(tx, *saved, dtype)
    assert_same_types(state, tx.init(params))
    back = decompress_state(params, state)
    assert_within(back[0], saved[0], of_params)
    assert_within(back[1], saved[1], of_moments)
    assert_same_bits(compress_state(tx, *back, dtype), (params, state))

    grads = optax.tree.cast_like(optax.tree.scale(0.01, random_tree(9, SHAPES)), params)
    ours = decompress_state(*by_kernel(lambda: jax.jit(make_step(tx))(params, state, grads)))
    expected = make_step(STOCK)(*back, optax.tree.cast(grads, jnp.float32))
    assert_close(ours[0], expected[0], max(1e-6, of_params))


@needs_new_optax
def test_groups_muon_and_frozen_leaves():
    def make(muon, **options):
        groups = {"on": muon(0.02, **options), "off": optax.set_to_zero()}
        return optax.partition(groups, {"kernel": "on", "bias": "on", "frozen": "off"})

    saved = train_steps(make(optax.contrib.muon), random_tree(0, SHAPES | {"frozen": (3,)}))
    tx = make(jax_mta.muon, master_weights=True, moments="int8")
    params, state = compress_state(tx, *saved, {"kernel": BF16, "bias": BF16, "frozen": None})
    assert_same_types(state, tx.init(params))
    back = decompress_state(params, state)
    assert_same_bits(back[0], saved[0])
    assert_within(back[1], saved[1], 2**-4)


@pytest.mark.parametrize("is_fused", [False, True], ids=["built-in", "fused"])
def test_groups_that_are_labelled_by_a_prefix(is_fused):
    def make(adam, **options):
        groups = {"a": adam(0.1, **options), "b": adam(0.2, **options)}
        return optax.partition(groups, {"encoder": "a", "decoder": "b"})

    options = {"master_weights": True, "moments": "int8"}
    tx = jax_mta.fuse(make(optax.adam), **options) if is_fused else make(jax_mta.adam, **options)
    saved = train_steps(make(optax.adam), random_tree(0, {"encoder": SHAPES, "decoder": SHAPES}))
    params, state = compress_state(tx, *saved, BF16)
    assert_same_types(state, tx.init(params))
    assert sum(x.dtype == np.int8 for x in jax.tree.leaves(state)) == 2
    ours = decompress_state(*by_kernel(lambda: train_steps(tx, params, 1, state)))
    assert_close(ours, train_steps(make(optax.adam), saved[0], 1, saved[1]), 0.06)


def test_options_within_options_and_an_infinite_parameter():
    tx = jax_mta.fuse(jax_mta.adam(0.1, moments="int8"), master_weights=True)
    params, state = train_steps(tx, random_tree(0, (4096,), BF16), 1)
    wide, plain = decompress_state(params.at[:99].set(-jnp.inf), state)
    assert_same_types(plain, optax.adam(0.1).init(wide))
    assert (wide[:99] == -np.inf).all()


@every_axis_type
@pytest.mark.parametrize("shape", [(64, 128), (64, 72)], ids=["whole blocks", "cut blocks"])
def test_each_leaf_keeps_its_sharding_and_the_arguments_stay(axis_type, shape):
    mesh, tx = make_mesh(axis_type), jax_mta.adamw(0.1, master_weights=True, moments="int8")
    whole = train_steps(optax.adamw(0.1), random_tree(0, [shape]))
    saved = jax.tree.map(
        lambda x: jax.device_put(x, *on(mesh, [P(*["data", "model"][: x.ndim])])), whole
    )
    with jax.set_mesh(mesh):
        params, state = compress_state(tx, *saved, BF16)
        fresh, back = tx.init(params), decompress_state(params, state)
    for new, old in zip(
        jax.tree.leaves((state, back)), jax.tree.leaves((fresh, saved)), strict=True
    ):
        assert new.ndim != 2 or new.sharding.is_equivalent_to(old.sharding, 2)
    assert_same_bits((params, state), compress_state(tx, *whole, BF16))
    assert_same_bits(saved, whole)


def test_nothing_large_is_alive_but_the_result(monkeypatch):
    def alive():
        return sum(x.nbytes for x in jax.live_arrays())

    def watched(*arguments, original=jax_mta._optax.formats.quantized.to_nearest):
        result = original(*arguments)
        peaks.append(alive())
        return result

    monkeypatch.setattr(jax_mta._optax.formats.quantized, "to_nearest", watched)
    saved = jax.device_get(train_steps(optax.adam(0.1), random_tree(0, [(256, 256)] * 16), 1))
    tx, before, peaks = jax_mta.adam(0.1, master_weights=True, moments="int8"), alive(), []
    result = compress_state(tx, *saved, BF16)
    assert max(peaks) - before <= sum(x.nbytes for x in jax.tree.leaves(result)) + 4 * 256 * 256


def test_what_does_not_fit_is_named():
    params, tx = random_tree(0, SHAPES), jax_mta.adam(0.1, master_weights=True)
    other = optax.adam(0.1).init(params | {"bias": jnp.ones(3)})
    with pytest.raises(ValueError, match=r"compress_state: .*mu\['bias'].* shape \(3,\)"):
        compress_state(tx, params, other, BF16)
    with pytest.raises(ValueError, match=r"compress_state: .* differ in structure"):
        compress_state(tx, params, optax.sgd(0.1, 0.9).init(params), BF16)
    with pytest.raises(ValueError, match="dtype must be a floating-point dtype"):
        compress_state(tx, params, optax.adam(0.1).init(params), np.int8)
    _, state = compress_state(tx, params, optax.adam(0.1).init(params), BF16)
    with pytest.raises(ValueError, match="Use decompress_state first"):
        compress_state(tx, params, state)
    with pytest.raises(
        ValueError, match=r"decompress_state: leaf \['bias'] does not fit its master"
    ):
        decompress_state(params, state)
    with pytest.raises(TypeError, match="parameters first"):
        decompress_state(state, params)
    with pytest.raises(ValueError, match=r"Restore the checkpoint into the result of tx.init"):
        decompress_state(params, serialization.to_state_dict(state))
    with pytest.raises(ValueError, match="masters are of another tree"):
        decompress_state({"other": params["bias"]}, state)
