"""Odd trees work as with Optax, and bad ones give an error that names the leaf."""

import jax
import jax.numpy as jnp
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import (
    IS_OLD_OPTAX,
    OPTIMIZERS,
    assert_close,
    assert_first_step_routes,
    assert_same_bits,
    assert_same_types,
    by_kernel,
    distance,
    every_optimizer,
    first_step,
    make_step,
    oracle_step,
    random_tree,
    warm_state,
    with_wide_moments,
)

import jax_mta

shapes = st.lists(st.integers(0, 21), max_size=3).map(tuple) | st.tuples(st.integers(2040, 2056))
shape_trees = st.recursive(
    shapes | st.none(),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.sampled_from("abcd"), inner),
    max_leaves=8,
).map(lambda tree: {"drawn": tree, "fixed": (3, 4)})
optimizers = st.sampled_from(sorted(OPTIMIZERS)).map(OPTIMIZERS.get)


@given(shape_trees, optimizers)
def test_random_trees_match_optax(tree, make):
    params, grads = random_tree(0, tree), random_tree(1, tree)
    ours = by_kernel(lambda: first_step(make(jax_mta), params, grads))
    assert_close(ours, oracle_step(make, params, grads))


@given(shape_trees, optimizers, st.data())
def test_one_pass_has_the_bits_of_two_passes_for_any_dtypes(tree, make, data):
    def draw(seed):
        dtypes = st.sampled_from([jnp.float32, jnp.bfloat16, jnp.float16])
        count = len(jax.tree.leaves(random_tree(0, tree)))
        return random_tree(seed, tree, data.draw(st.lists(dtypes, min_size=count, max_size=count)))

    params, grads, tx = draw(0), draw(1), make(jax_mta)
    ours = by_kernel(lambda: first_step(tx, params, grads, jax_mta.apply_updates))
    updates, state = jax.jit(lambda p, g: tx.update(g, warm_state(tx, p), p))(params, grads)
    assert_same_bits(ours, (optax.apply_updates(params, updates), state))
    stock = jax.eval_shape(lambda: first_step(make(optax), params, grads))
    assert_same_types(ours, with_wide_moments(stock, ours))
    exact, _ = oracle_step(make, *optax.tree.cast((params, grads), jnp.float32))
    assert distance(ours[0], exact) < 0.005


@pytest.mark.parametrize(
    "mask",
    [
        {"layer": True, "head": False},
        {"layer": {"kernel": False, "bias": True, "gain": False}, "head": True},
        lambda tree: {"layer": False, "head": True},
        True,
        False,
    ],
)
def test_masks(mask):
    params, grads = ({"layer": random_tree(s), "head": random_tree(s + 2)} for s in (0, 1))

    def run(library):
        return first_step(library.adamw(0.1, weight_decay=0.5, mask=mask), params, grads)

    assert_close(by_kernel(lambda: run(jax_mta)), run(optax))


def test_masked_nodes_and_leaves_with_different_clip_factors():
    def make(library):
        def clip(max_norm, *keys):
            mask = {key: key in keys for key in ("kernel", "bias", "gain")}
            return optax.masked(library.clip_by_global_norm(max_norm), mask)

        by_label = {"a": library.adamw(0.1), "s": library.sgd(0.1, 0.9)}
        labels = {"kernel": "s", "bias": "s", "gain": "a"}
        return optax.chain(
            clip(1.0, "kernel"), clip(0.5, "bias"), optax.partition(by_label, labels)
        )

    trees = random_tree(0), random_tree(1)
    assert_close(by_kernel(lambda: first_step(make(jax_mta), *trees)), oracle_step(make, *trees))


def test_two_clips_multiply_their_factors():
    def make(library):
        clips = map(library.clip_by_global_norm, (3.0, 0.5))
        return optax.chain(*clips, library.sgd(1.0, 0.9))

    trees = random_tree(0), random_tree(1)
    assert_close(by_kernel(lambda: first_step(make(jax_mta), *trees)), oracle_step(make, *trees))


def test_gradient_broadcasts_as_in_optax():
    params, grads = {"w": jnp.ones((4, 3))}, {"w": jnp.arange(3.0)}
    make = OPTIMIZERS["adamw"]
    assert_close(first_step(make(jax_mta), params, grads), oracle_step(make, params, grads))
    assert_first_step_routes({"['w']": "broadcast"}, make(jax_mta), params, grads)


def test_params_that_optax_would_not_read_may_be_anything():
    tx, grads = jax_mta.adam(0.1), random_tree(0)
    expected = tx.update(grads, tx.init(grads))
    for params in ("text", {"kernel": "text", "bias": None, "gain": jnp.ones(7)}):
        assert_same_bits(tx.update(grads, tx.init(grads), params), expected)


@every_optimizer
def test_init_works_under_eval_shape(make):
    params = random_tree(0)
    assert_same_types(jax.eval_shape(make(jax_mta).init, params), make(optax).init(params))


GOOD = {"a": jnp.ones(3), "b": {"c": jnp.ones(4)}}


@pytest.mark.parametrize("role", ["grads", "params", "state"])
@pytest.mark.parametrize(
    "bad",
    [{"c": jnp.ones(5)}, {"c": jnp.ones(4), "d": jnp.ones(4)}, {}, {"c": None}],
    ids=["shape", "extra", "missing", "none"],
)
def test_what_optax_rejects_is_rejected_with_the_path(role, bad):
    if IS_OLD_OPTAX and role == "grads" and bad.get("c", 0) is None:
        pytest.skip("older Optax takes a gradient of None in its update")
    trees = dict.fromkeys(["grads", "params", "state"], GOOD) | {role: GOOD | {"b": bad}}

    def run(library):
        tx = library.adamw(0.1)
        return make_step(tx)(trees["params"], tx.init(trees["state"]), trees["grads"])

    with pytest.raises((TypeError, ValueError)):
        run(optax)
    with pytest.raises((TypeError, ValueError), match=r"jax_mta.adamw.*\['b'\]\['[cd]'\]"):
        run(jax_mta)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jax_mta.global_norm({"a": "text"}), r"\['a'\] of updates"),
        (lambda: jax_mta.apply_updates(GOOD, {"a": jnp.ones(3)}), r"\['b'\]\['c'\]"),
        (lambda: jax_mta.apply_updates([jnp.ones(3)], [jnp.ones(2)]), r"\[0\] has incompatible"),
        (
            lambda: jax_mta.clip_by_global_norm(1).update({"a": jnp.arange(2)}, ()),
            r"\['a'\] is int",
        ),
        (lambda: jax_mta.clip_by_global_norm(jnp.ones(2)).update(GOOD, ()), "max_norm"),
        (lambda: jax_mta.adamw(0.1).update(GOOD, optax.adamw(0.1).init(GOOD)), "needs params"),
        (lambda: jax_mta.adamw(0.1).update(GOOD, optax.adam(0.1).init(GOOD), GOOD), "state"),
        (
            lambda: jax_mta.adamw(0.1, mask={"a": True, "z": True}).update(
                GOOD, optax.adamw(0.1, mask=True).init(GOOD), GOOD
            ),
            "mask and updates",
        ),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize(
    ("tx", "other", "found"),
    [
        (jax_mta.adam(lambda count: 0.1), optax.adam(0.1), "ScaleByAdamState, EmptyState"),
        (jax_mta.adam(0.1), optax.sgd(0.1, 0.9), "TraceState, EmptyState"),
        (jax_mta.lamb(0.1), jax_mta.lamb(0.1, packed=True), "PackedState"),
    ],
)
def test_another_optimizers_state_of_as_many_slots_is_named(tx, other, found):
    params = random_tree(0)
    with pytest.raises(ValueError, match=rf"has \({found}\) in the place of \(ScaleByAdamState, "):
        tx.update(params, other.init(params), params)
