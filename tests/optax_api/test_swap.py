"""The plain swap does no harm, and agrees with Optax in the corners of JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P
from support import (
    OPS,
    array_work,
    assert_close,
    assert_same_bits,
    by_kernel,
    fused,
    make_step,
    our_calls,
    random_tree,
)
from whole_steps import applied, batch, donating, initial, model_loss

import jax_mta
from jax_mta._launch import elementwise_lowering

SHAPES = {"w": (2, 40, 30), "b": (2, 700)}
ADAMS = {"built in": jax_mta.adam(0.1), "fused": jax_mta.fuse(optax.adam(0.1))}
either_adam = pytest.mark.parametrize("tx", ADAMS.values(), ids=ADAMS)


def two_devices():
    return jax.devices("cpu")[:2]


@either_adam
@pytest.mark.parametrize("donate", [(0, 1), ()], ids=["donated", "undonated"])
def test_pmap_copies_nothing(tx, donate):
    params = jax.device_get(random_tree(0, SHAPES))
    arguments = params, jax.device_get(jax.vmap(optax.adam(0.1).init)(params)), params
    step = jax.pmap(make_step(tx), donate_argnums=donate, devices=two_devices())
    compiled = step.lower(*arguments).compile()
    assert our_calls(compiled.as_text()) and array_work(compiled) == []
    assert_close(
        by_kernel(lambda: step(*arguments)), jax.vmap(make_step(optax.adam(0.1)))(*arguments)
    )


@either_adam
@pytest.mark.parametrize("donate", [(0, 1), ()], ids=["donated", "undonated"])
def test_shard_map_copies_nothing(tx, donate):
    with jax.set_mesh(jax.make_mesh((2,), ("x",), devices=two_devices())):
        params = jax.device_put(random_tree(0, SHAPES), P())
        step = jax.shard_map(make_step(tx), in_specs=P(), out_specs=P())
        compiled = jax.jit(step, donate_argnums=donate).lower(params, tx.init(params), params)
    assert our_calls(compiled.as_text()) and array_work(compiled.compile()) == []


@either_adam
def test_a_penalty_in_the_loss_adds_no_copy(tx):
    def step(state, x):
        def loss(params):
            return model_loss(params, x) + 1e-4 * optax.tree.norm(params, squared=True)

        value, grads = jax.value_and_grad(loss)(state["params"])
        return applied(state, grads, tx)[0], value

    found = jax_mta.explain(donating(step), initial(tx), batch())
    assert found.calls == 1 and found.copied_bytes == 0


@pytest.mark.parametrize(("has_model", "calls"), [(True, 3), (False, 1)])
def test_a_call_after_a_model_has_bounded_results(has_model, calls):
    tx, size = jax_mta.adam(0.1), elementwise_lowering.MAX_RESULT_BYTES_AFTER_A_MODEL // 24

    def step(params, state, grads):
        return make_step(tx)(params, state, jax.tree.map(jnp.cumsum, grads) if has_model else grads)

    params = [jax.ShapeDtypeStruct((size + 1,), jnp.float32)] * 3
    lowered = jax.jit(step).lower(params, jax.eval_shape(tx.init, params), params)
    assert our_calls(lowered.as_text()) == ["adam"] * calls


def test_pmap_of_vmap_with_sums():
    def train(library):
        tx, params = fused(lambda _: optax.lamb(0.1))(library), random_tree(0, (2, 3, 5000))
        arguments = params, jax.vmap(jax.vmap(tx.init))(params), random_tree(1, params.shape)
        return jax.pmap(jax.vmap(make_step(tx)), devices=two_devices())(*jax.device_get(arguments))

    assert_close(by_kernel(lambda: train(jax_mta)), train(optax))


@either_adam
@pytest.mark.parametrize("size", [100, 70_000])
@pytest.mark.parametrize("returns_updates", [False, True])
def test_x64_that_is_enabled_inside_a_jitted_function(tx, size, returns_updates):
    def step(tx, params):
        with jax.enable_x64(True):
            wide = params.astype(jnp.float64)
            updates, _ = tx.update(jnp.cos(wide), tx.init(wide), wide)
            return updates if returns_updates else optax.apply_updates(wide, updates)

    params, run = random_tree(0, (size,)), jax.jit(step, static_argnums=0)
    actual, expected = np.asarray(run(tx, params)), np.asarray(run(optax.adam(0.1), params))
    assert actual.dtype == np.float64
    np.testing.assert_allclose(actual, expected, 1e-9, 1e-12)


@pytest.mark.parametrize("library", [optax, jax_mta])
def test_fuse_keeps_the_methods_of_multi_steps(library):
    tx, params = jax_mta.fuse(library.MultiSteps(optax.sgd(0.1), 2)), jnp.ones(10)
    state, seen = tx.init(params), []
    for _ in range(3):
        _, state = tx.update(params, state, params)
        seen.append(bool(tx.has_updated(state)))
    assert seen == [False, True, False]


@pytest.mark.parametrize("library", [optax, jax_mta])
def test_a_fused_clip_does_not_ask_for_params(library):
    """Warnings are errors in these tests."""
    clip, grads = library.clip_by_global_norm(1.0), random_tree(0, SHAPES)
    actual = by_kernel(lambda: jax.jit(jax_mta.fuse(clip).update)(grads, clip.init(grads)))
    assert_close(actual, optax.clip_by_global_norm(1.0).update(grads, clip.init(grads)))


@pytest.mark.sampled(4)
@pytest.mark.parametrize("name", OPS)
def test_weakly_typed_parameters_trace_no_more_often_than_with_optax(name):
    def traces(library):
        tx, seen = library.apply_if_finite(getattr(library, name)(0.1), 3), []

        @jax.jit
        def step(params, state):
            seen.append(None)
            return make_step(tx)(params, state, jax.tree.map(jnp.sin, params))

        params = {"w": jnp.full(5, 1.0), "b": jnp.asarray(2.0)}
        state = tx.init(params)
        for _ in range(4):
            params, state = step(params, state)
        return len(seen)

    assert traces(jax_mta) <= traces(optax)


@pytest.mark.parametrize("shape", [(), (1,), (5,)])
@pytest.mark.parametrize("size", [1e20, 3e38])
def test_a_huge_finite_gradient_is_not_skipped_by_the_reference(shape, size):
    def first_step(library):
        tx = library.apply_if_finite(library.lion(0.1), 3)
        step = lambda params, grads: make_step(tx)(params, tx.init(params), grads)  # noqa: E731
        # A derivative takes the reference.
        run = jax.jit(lambda *arrays: jax.jvp(step, arrays, arrays)[0])
        params, state = run(jnp.ones(shape), jnp.full(shape, size, jnp.float32))
        return params, state.last_finite

    assert_same_bits(first_step(jax_mta), first_step(optax))
