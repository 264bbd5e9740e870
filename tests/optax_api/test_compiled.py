"""What a step compiles to: our calls, no work per leaf, and no copies."""

import gc

import jax
import jax.numpy as jnp
import optax
import pytest
from support import (
    COMPILED_SHAPES,
    OPTIMIZERS,
    array_work,
    assert_close,
    assert_one_pass,
    assert_same_bits,
    by_kernel,
    calls_of,
    clip_adamw,
    compile_step,
    every_shape_of_step,
    first_step,
    make_step,
    oracle_step,
    our_calls,
    random_tree,
    warm_state,
)

import jax_mta
from jax_mta._fuse.plan import policy
from jax_mta._optax import deferred


@pytest.mark.parametrize("name", [name for name in OPTIMIZERS if name != "scale_by_adam"])
@pytest.mark.parametrize("donate", [(0, 1), ()], ids=["donated", "undonated"])
def test_stock_lines_are_one_pass(name, donate):
    assert_one_pass(compile_step(OPTIMIZERS[name](jax_mta), donate=donate), calls_of(name))


def test_the_inspection_sees_work_per_leaf():
    assert len(array_work(compile_step(clip_adamw(optax)))) >= 2


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_types_are_one_pass(dtype):
    tx = clip_adamw(jax_mta, eps=1e-4)
    assert_one_pass(compile_step(tx, dtype=dtype), ["sum_squares", "adam"])


@pytest.mark.parametrize("library", [jax_mta, optax])
@pytest.mark.parametrize("wrap", [lambda tx: tx, jax_mta.fuse], ids=["swap", "fused"])
def test_apply_updates_is_one_pass_for_wider_updates(wrap, library):
    tx = wrap(jax_mta.adamw(0.1, mu_dtype=jnp.float32))
    step = make_step(tx, library.apply_updates)
    assert_one_pass(compile_step(tx, step, jnp.bfloat16, jnp.float32), ["adam"])


def test_a_wider_sum_keeps_its_bits_unless_it_is_cast_back():
    tx, params = jax_mta.adamw(0.1, mu_dtype=jnp.float32), random_tree(0, (900,), jnp.bfloat16)

    def sums(grads):
        updates, _ = tx.update(grads, tx.init(params), own := params + 0)
        total = own + updates
        return updates, total, total.astype(jnp.float16), total.astype(jnp.bfloat16)

    updates, *totals = by_kernel(lambda: jax.jit(sums)(random_tree(1, (900,))))
    assert_same_bits(totals, [(params + updates).astype(total.dtype) for total in totals])


def test_either_order_of_the_sum_is_one_pass():
    tx = jax_mta.adamw(0.1)
    step = make_step(tx, lambda params, updates: jax.tree.map(lambda p, u: u + p, params, updates))
    assert_one_pass(compile_step(tx, step), ["adam"])


def test_donated_gradients_hold_the_updates():
    tx = jax_mta.adam(0.1)
    grads = random_tree(0, COMPILED_SHAPES[:2])
    update = jax.jit(lambda g, s, p: tx.update(g, s, p), donate_argnums=(0, 1))
    assert_one_pass(update.lower(grads, tx.init(grads), grads).compile(), ["adam"])


@every_shape_of_step
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_gradient_upcasts_are_absorbed(make, dtype):
    tx = make(jax_mta)

    def step(params, state, grads):
        return make_step(tx)(params, state, optax.tree.cast(grads, jnp.float32))

    compiled = compile_step(tx, step, grad_dtype=dtype)
    assert array_work(compiled) == []
    params, grads = random_tree(0, COMPILED_SHAPES), random_tree(1, COMPILED_SHAPES, dtype)
    expected = oracle_step(make, params, optax.tree.cast(grads, jnp.float32))
    assert_close(by_kernel(lambda: compiled(params, warm_state(tx, params), grads)), expected)


def test_a_downcast_is_not_absorbed():
    tx = jax_mta.sgd(1.0)
    step = jax.jit(lambda p, g: make_step(tx)(p, tx.init(p), g.astype(jnp.bfloat16))[0])
    grad = jnp.full(4, 1 + 2**-10, jnp.float16)
    assert by_kernel(lambda: step(jnp.ones(4, jnp.bfloat16), grad)).tolist() == [0] * 4


def test_eager_updates_of_large_leaves_take_the_kernel():
    tx, grad = jax_mta.sgd(2.0), jnp.ones(policy.FUSIBLE_OUTPUT_ELEMENTS)
    assert_same_bits(by_kernel(lambda: tx.update(grad, tx.init(grad)))[0], -2 * grad)


def test_liveness_is_per_leaf():
    tx = jax_mta.adamw(0.1)

    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, updates[0]

    assert_one_pass(compile_step(tx, step), ["adam"])
    params = random_tree(0, COMPILED_SHAPES)
    assert all(r.kernel for r in jax_mta.explain(step, params, tx.init(params), params).routes)


@every_shape_of_step
def test_any_use_of_an_update_sees_an_ordinary_array(make):
    def run(library):
        def step(params, grads):
            tx = make(library)
            u, p = tx.update(grads, tx.init(params), params)[0]["bias"], params["bias"]
            looped = jax.lax.fori_loop(0, 2, lambda _, x: x + u, u)
            return (
                p + u,
                2 * p + u,
                grads["bias"] + u,
                u + u,
                1 + u,
                p - u,
                jax.jit(jnp.sin)(u),
                looped,
            )

        return jax.jit(step)(random_tree(0), random_tree(1))

    assert_close(by_kernel(lambda: run(jax_mta)), run(optax))


def test_notes_keep_no_tracer_alive():
    gc.collect()
    before = set(deferred._notes)
    with jax.checking_leaks():
        first_step(clip_adamw(jax_mta), random_tree(0), random_tree(1))
    assert set(deferred._notes) <= before


def test_calls_are_bounded_in_bytes():
    tx, params = jax_mta.adamw(0.1), [jax.ShapeDtypeStruct((1 << 25,), jnp.float32)] * 5
    lowered = jax.jit(make_step(tx)).lower(params, jax.eval_shape(tx.init, params), params)
    assert our_calls(lowered.as_text()) == ["adam"] * 3
