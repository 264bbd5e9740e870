"""State that was saved in each format version opens whole, and no other is taken for it.

The files in checkpoints/ hold the result of `train_steps`, by `flax.serialization.to_bytes`. They
never change: a new version gets a new file.
"""

import gc
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import serialization
from numpy_formats import master_of, value_of
from support import (
    ROOT,
    assert_close,
    assert_same_bits,
    by_kernel,
    make_step,
    random_tree,
    train_steps,
)

import jax_mta

BF16 = jnp.bfloat16
SHAPES = {"bias": (70,), "kernel": (67, 62), "table": (2, 3)}
# AdamW's options, and the parameters' dtypes.
CHECKPOINTS = {
    "packed_v1": ({"packed": True}, ["f4"] * 3),
    "precision_v1_rounding": ({"stochastic_rounding": True, "seed": 1}, [BF16, BF16, "f4"]),
    "precision_v1_int8": ({"master_weights": True, "moments": "int8"}, [BF16, BF16, "f2"]),
    "precision_v2_24bit": ({"master_weights": "24bit", "moments": "int8"}, [BF16, BF16, "f4"]),
}
every_checkpoint = pytest.mark.parametrize("name", CHECKPOINTS)


def setup_of(name, shapes=SHAPES):
    options, dtypes = CHECKPOINTS[name]
    return jax_mta.adamw(0.1, **options), random_tree(0, shapes, dtypes)


def read(name):
    return (ROOT / "tests/checkpoints" / f"{name}.msgpack").read_bytes()


def restored(name, like):
    def restore(target):
        return serialization.from_bytes(target, read(name))

    return jax_mta.restore_version_1(restore, like) if "precision_v1" in name else restore(like)


def in_optaxs_layout(params, state):
    """By the documented format, in f32."""
    if isinstance(state, jax_mta.PackedState):
        return params, jax_mta.unpack_state(state)
    first, *others = state.inner_state

    def widened(name):
        scales = state.scales.get(name, {})
        return {key: value_of(x, scales.get(key)) for key, x in getattr(first, name).items()}

    masters = {key: master_of(x, (state.masters or {}).get(key)) for key, x in params.items()}
    return masters, (first._replace(mu=widened("mu"), nu=widened("nu")), *others)


@every_checkpoint
def test_a_saved_state_opens_and_training_goes_on(name):
    tx, start = setup_of(name)
    params, state = restored(name, (start, tx.init(start)))
    tolerance = 1e-6 if name.startswith("packed") else 0.1
    stock, opened = optax.adamw(0.1), in_optaxs_layout(params, state)
    assert_close(opened, train_steps(stock, optax.tree.cast(start, "f4")), tolerance)

    assert_same_bits(jax_mta.decompress_state(params, state), opened)

    grads = optax.tree.cast_like(random_tree(9, SHAPES), params)
    ours = in_optaxs_layout(*by_kernel(lambda: jax.jit(make_step(tx))(params, state, grads)))
    expected = make_step(stock)(*opened, optax.tree.cast(grads, "f4"))
    by_format = {"precision_v1_rounding": 0.01, "precision_v2_24bit": 2e-5}
    assert_close(ours[0], expected[0], by_format.get(name, 1e-6))
    assert_close(ours[1], expected[1], tolerance)


def test_precision_state_of_another_tree_or_other_options_is_an_error():
    tx, params = setup_of("precision_v1_int8")
    saved = tx.init(params)
    for other in (
        params | {"table": params["table"].T},
        dict(zip("abc", params.values(), strict=True)),
    ):
        with pytest.raises(ValueError, match=r"leaf \['(table|a)']"):
            jax.jit(tx.update)(other, saved, other)
    options = CHECKPOINTS["precision_v1_int8"][0] | {"stochastic_rounding": True}
    tx = jax_mta.adamw(0.1, **options)
    with pytest.raises(ValueError, match="precision_v2_"):
        serialization.from_bytes(tx.init(params), serialization.to_bytes(saved))
    for state in (saved, jax.tree.structure(tx.init(params)).unflatten(jax.tree.leaves(saved))):
        with pytest.raises(ValueError, match="with other options"):
            jax.jit(tx.update)(params, state, params)


def test_packed_state_of_another_tree_is_an_error_by_name_and_by_position():
    name = "packed_v1"
    renamed = {"bias": (70,), "kernel": (67, 62), "other": (2, 3)}
    tx, params = setup_of(name)
    saved = tx.init(params)
    for shapes in (renamed, SHAPES | {"table": (3, 2)}):
        tx, params = setup_of(name, shapes)
        with pytest.raises(ValueError, match="_v1_"):
            serialization.from_bytes(tx.init(params), serialization.to_bytes(saved))
        state = jax.tree.structure(tx.init(params)).unflatten(jax.tree.leaves(saved))
        for update in (tx.update, jax.jit(tx.update)):
            with pytest.raises(ValueError, match="made for another tree"):
                update(params, state, params)


@every_checkpoint
def test_another_version_is_an_error(name):
    tx, params = setup_of(name)
    state = tx.init(params)
    ((key, stamp),) = state.format.items()
    version = len(stamp)
    for other in ({key.replace(f"_v{version}_", "_v7_"): stamp}, {key: stamp[np.zeros(7, int)]}):
        with pytest.raises(
            ValueError, match=f"version 7, and this jax_mta reads version {version}"
        ):
            jax.jit(tx.update)(params, state._replace(format=other), params)
    with pytest.raises(ValueError, match="made for another tree"):
        tx.update(params, state._replace(format={key: stamp + 1}), params)
    with pytest.raises(ValueError, match="no valid `format`"):
        tx.update(params, state._replace(format={}), params)


def saved_by_orbax(tree, folder):
    """Returns a function that restores it into a given tree."""
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "saved", tree)

    def restore(like):
        with ocp.StandardCheckpointer() as checkpointer:
            return checkpointer.restore(folder / "saved", like)

    return restore


def test_orbax(tmp_path):
    tx = jax_mta.adamw(0.1, master_weights=True, moments="int8", packed=True)
    params, state = train_steps(tx, random_tree(0, SHAPES, BF16), 1)
    restore = saved_by_orbax(state, tmp_path)
    assert_same_bits(restore(tx.init(params)), state)
    with pytest.raises(ValueError, match="packed_v1_"):
        restore(tx.init(params | {"table": np.ones(6, BF16)}))


# Orbax abandons its other reads when one fails.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_orbax_refuses_masters_for_other_dtypes(tmp_path):
    tx = jax_mta.adamw(0.1, master_weights=True)
    restore = saved_by_orbax(tx.init(random_tree(0, SHAPES, BF16)), tmp_path)
    for dtype in "f2", "f4", [BF16, BF16, "f4"]:
        with pytest.raises(Exception, match="shape"):
            restore(jax.eval_shape(tx.init, random_tree(0, SHAPES, dtype)))
    gc.collect()


def in_version_1(name="precision_v1_int8"):
    """The checkpoint with its own stamp, which Flax's state dict has as it was saved."""
    tx, start = setup_of(name)
    params, state = restored(name, (start, tx.init(start)))
    stamp = serialization.msgpack_restore(read(name))["1"]["format"]
    return params, state._replace(format=stamp), state


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("library", ["orbax", "flax", "pickle"])
def test_version_1_opens_whole_and_becomes_version_2(library, packed, tmp_path):
    params, old, new = in_version_1()
    old, new = map(jax_mta.pack_state if packed else lambda x: x, (old, new))
    saved = {"params": params, "state": (optax.EmptyState(), old)}
    restore = {
        "orbax": lambda like: saved_by_orbax(saved, tmp_path)(like),
        "flax": lambda like: serialization.from_bytes(like, serialization.to_bytes(saved)),
        "pickle": lambda _: pickle.loads(pickle.dumps(saved)),
    }[library]
    tx = jax_mta.adamw(0.1, **CHECKPOINTS["precision_v1_int8"][0], packed=packed)
    like = {"params": params, "state": optax.chain(optax.identity(), tx).init(params)}
    assert_same_bits(jax_mta.restore_version_1(restore, like)["state"][1], new)


def test_version_1_is_refused_for_other_options():
    params, old, _ = in_version_1()
    with pytest.raises(ValueError, match="other options"):
        jax_mta.restore_version_1(lambda _: old, jax_mta.adamw(0.1, moments="int8").init(params))


@pytest.mark.parametrize("packed", [False, True])
def test_a_state_in_version_1_still_steps_and_decompresses(packed):
    params, *states = in_version_1()
    tx = jax_mta.adamw(0.1, **CHECKPOINTS["precision_v1_int8"][0], packed=packed)
    states = map(jax_mta.pack_state, states) if packed else states
    results = [jax.jit(make_step(tx))(params, state, params) for state in states]
    assert_same_bits(*(jax_mta.decompress_state(*each) for each in results))


def test_a_checkpoint_with_both_versions_opens():
    _, old, new = in_version_1()
    data, like = serialization.to_bytes({"adam": old, "other": new}), {"adam": new, "other": new}
    opened = jax_mta.restore_version_1(lambda x: serialization.from_bytes(x, data), like, "adam")
    assert_same_bits(opened, like)
