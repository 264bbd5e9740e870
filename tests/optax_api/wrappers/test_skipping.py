"""apply_if_finite and loss scaling: Optax's behaviour, with no branch and no copy."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import (
    OPS,
    assert_close,
    assert_one_pass,
    assert_same_bits,
    by_kernel,
    calls_of,
    clip_adamw,
    compile_step,
    every_op,
    first_step,
    make_step,
    oracle_step,
    random_tree,
    warm_state,
)

import jax_mta

F16 = jnp.float16

INNER = OPS | {
    "stock": lambda lib: clip_adamw(optax),
    "stock clip": lambda lib: optax.chain(optax.clip_by_global_norm(1.0), lib.adam(0.1)),
    "stock after": lambda lib: optax.chain(lib.adam(0.1), optax.ema(0.5)),
    "injected": lambda lib: optax.inject_hyperparams(lib.adam)(lambda step: 0.1 / (1 + step)),
    "partition": lambda lib: optax.partition(
        {"ours": lib.lion(0.1), "stock": optax.adam(0.1), "frozen": optax.set_to_zero()},
        {"kernel": "ours", "bias": "stock", "gain": "frozen"},
    ),
    "accumulated": lambda lib: optax.MultiSteps(lib.adam(0.1), 2),
    "nested": lambda lib: lib.apply_if_finite(lib.adam(0.1), 5),
}


def spoiled(seed, value):
    grads = random_tree(seed)
    return grads | {"bias": grads["bias"].at[-1].set(value)}


def times(tree, factor, dtype=jnp.float32):
    return jax.tree.map(lambda leaf: (leaf * factor).astype(dtype), tree)


@pytest.mark.parametrize("make", INNER.values(), ids=INNER)
def test_apply_if_finite_follows_optax(make):
    def run(library):
        tx, params = library.apply_if_finite(make(library), 2), random_tree(0)
        step, history = jax.jit(make_step(tx)), [(params, warm_state(tx, params))]
        for seed, value in enumerate([1.0, np.inf, 1.0, np.nan, -np.inf, 1.0], 1):
            history.append(step(*history[-1], spoiled(seed, value)))
        return history

    ours = run(jax_mta)
    assert_close(ours, run(optax), 3e-6)
    for before, after in [ours[1:3], ours[3:5], ours[4:6]]:
        assert_same_bits((after[0], after[1].inner_state), (before[0], before[1].inner_state))


@every_op
@pytest.mark.parametrize("wrap", [jax.jit, lambda step: step], ids=["jitted", "eager"])
def test_a_skipped_step_gives_updates_of_zero(make, wrap):
    tx, params = jax_mta.apply_if_finite(make(jax_mta), 1), random_tree(0)
    state = warm_state(tx, params)
    updates, skipped = by_kernel(lambda: wrap(tx.update)(spoiled(1, np.nan), state, params))
    assert_same_bits((updates, skipped.inner_state), (optax.tree.zeros_like(params), state[-1]))


def test_it_gives_up_after_too_many_errors():
    tx, params = jax_mta.apply_if_finite(jax_mta.sgd(0.1), 2), jnp.ones(2)
    step, state, seen = jax.jit(make_step(tx)), tx.init(params), []
    for _ in range(3):
        params, state = by_kernel(lambda: step(params, state, jnp.array([1, np.inf])))  # noqa: B023
        seen.append(params)
    np.testing.assert_allclose(seen, [[1, 1], [1, 1], [0.9, -np.inf]])


def test_a_gradient_whose_square_overflows_is_finite():
    tx, grads = jax_mta.apply_if_finite(jax_mta.sgd(1.0), 2), jnp.full(3, 1e30)
    params, state = by_kernel(lambda: first_step(tx, jnp.zeros(3), grads))
    assert state.last_finite
    assert_same_bits(params, -grads)


def test_extra_arguments_reach_the_inner_transformation():
    inner = optax.GradientTransformationExtraArgs(
        lambda _: (), lambda updates, state, params, *, factor: (updates * factor, state)
    )
    for tx in jax_mta.apply_if_finite(inner, 1), jax_mta.with_loss_scaling(inner, 1.0):
        assert tx.update(jnp.ones(()), tx.init(jnp.ones(())), factor=3)[0] == 3


GUARDS = {
    "apply_if_finite": lambda tx: jax_mta.apply_if_finite(tx, 3),
    "with_loss_scaling": jax_mta.with_loss_scaling,
}


@pytest.mark.parametrize("name", OPS)
@pytest.mark.parametrize("guard", GUARDS.values(), ids=GUARDS)
def test_the_check_shares_the_pass_of_the_clip(name, guard):
    compiled = compile_step(guard(OPS[name](jax_mta)))
    assert_one_pass(compiled, calls_of(f"clip+{name}"))
    assert " conditional(" not in compiled.as_text()


def test_f16_gradients_are_unscaled_checked_clipped_and_applied_in_two_passes():
    compiled = compile_step(jax_mta.with_loss_scaling(clip_adamw(jax_mta)), grad_dtype=F16)
    assert_one_pass(compiled, ["sum_squares", "adam"])


@pytest.mark.parametrize("guard", [lambda tx: tx, *GUARDS.values()], ids=["plain", *GUARDS])
@pytest.mark.parametrize("norm", [jax_mta.global_norm, jax_mta.foreach.global_norm])
def test_logging_the_norm_reads_no_gradient_again(guard, norm):
    tx = guard(clip_adamw(jax_mta))

    def step(params, state, grads):
        return *make_step(tx)(params, state, grads), norm(grads)

    assert_one_pass(compile_step(tx, step), ["sum_squares", "adam"])


@pytest.mark.parametrize("norm", [jax_mta.global_norm, jax_mta.foreach.global_norm])
def test_unscaling_by_hand_joins_the_step(norm):
    tx = clip_adamw(jax_mta)

    def step(params, state, grads):
        grads, finite = jax_mta.foreach.unscale_and_check(grads, 64.0, jnp.float32)
        return *make_step(tx)(params, state, grads), finite, norm(grads)

    assert_one_pass(compile_step(tx, step, grad_dtype=F16), ["sum_squares", "adam"])
    params, grads = random_tree(0), random_tree(1)
    ours = by_kernel(lambda: jax.jit(step)(params, warm_state(tx, params), times(grads, 64)))
    assert_close(ours[:2], oracle_step(clip_adamw, params, grads))


@pytest.mark.sampled
@pytest.mark.parametrize("make", INNER.values(), ids=INNER)
@pytest.mark.parametrize("size", [1.0, 1e-3], ids=["clipped", "not clipped"])
def test_gradients_are_unscaled_exactly_once(make, size):
    params, scaled = random_tree(0), times(random_tree(1), 1024 * size, F16)
    tx = jax_mta.with_loss_scaling(make(jax_mta), 1024.0)
    step, state = jax.jit(make_step(tx)), tx.init(params)
    state = state._replace(inner_state=warm_state(make(optax), params))
    new_params, new_state = step(params, state, scaled)
    expected = oracle_step(make, params, times(times(scaled, 1), 1 / 1024))
    assert_close((new_params, new_state.inner_state), expected)

    kept_params, kept_state = step(params, state, scaled | {"gain": F16(np.inf)})
    assert_same_bits((kept_params, kept_state.inner_state), (params, state.inner_state))


def test_a_scaled_norm_may_overflow_where_the_true_one_does_not():
    tx = jax_mta.with_loss_scaling(OPS["sgd"](jax_mta), 2.0**64)
    params, grads = random_tree(0), random_tree(1)
    step = jax.jit(make_step(tx))
    ours, _ = by_kernel(lambda: step(params, tx.init(params), times(grads, 2.0**64)))
    stock = OPS["sgd"](optax)
    assert_close(ours, make_step(stock)(params, stock.init(params), grads)[0])


def test_a_tight_clip_works_at_the_largest_scale():
    tx = jax_mta.with_loss_scaling(
        optax.chain(jax_mta.clip_by_global_norm(1e-6), jax_mta.sgd(1.0)), 2.0**64
    )
    params, _ = first_step(tx, jnp.zeros(4), jnp.full(4, 1e6 * 2.0**64))
    np.testing.assert_allclose(params, -0.5e-6, rtol=1e-6)


@pytest.mark.sampled
@pytest.mark.parametrize("name", ["adam", "lamb", "lars"])
@pytest.mark.parametrize("order", [1, -1])
def test_grad_through_a_skipped_step(name, order):
    def slopes(library):
        def loss(rate, max_norm, params):
            inner = optax.chain(library.clip_by_global_norm(max_norm), getattr(library, name)(rate))
            tx = library.apply_if_finite(inner, 3)
            carry = params, tx.init(params)
            for grads in [random_tree(1), spoiled(2, np.nan)][::order]:
                carry = make_step(tx)(*carry, grads)
            return optax.tree.sum(carry[0])

        return jax.jit(jax.grad(loss, (0, 1, 2)))(0.1, 0.5, random_tree(0))

    jax.tree.map(
        lambda a, e: np.testing.assert_allclose(a, e, 1e-3, 1e-4, equal_nan=False),
        slopes(jax_mta),
        slopes(optax),
    )


@pytest.mark.parametrize("wrap", [jax.jit, lambda step: step], ids=["jitted", "eager"])
def test_gradients_of_integers_pass_through(wrap):
    params = {"w": jnp.ones(3), "steps": jnp.arange(2)}
    grads = jax.grad(lambda p: p["w"].sum(), allow_int=True)(params)
    inner = optax.masked(jax_mta.sgd(0.5), {"w": True, "steps": False})
    for tx in jax_mta.apply_if_finite(inner, 1), jax_mta.with_loss_scaling(inner, 1):
        update = wrap(lambda grads, tx=tx: tx.update(grads, tx.init(params), params)[0]["w"])
        assert update(grads).tolist() == [-0.5] * 3
    assert wrap(jax_mta.foreach.all_finite)(grads)


def test_the_scale_grows_and_backs_off():
    options = {"growth_factor": 4, "backoff_factor": 0.125, "growth_interval": 2, "min_scale": 2}
    tx = optax.chain(jax_mta.with_loss_scaling(jax_mta.sgd(0.1), 8, **options))
    params, update, scales = jnp.ones(()), jax.jit(tx.update), []
    state = tx.init(params)
    for grad in [1, 1, 1, np.inf, 1, np.nan, 1, 1]:
        _, state = update(jnp.float32(grad), state, params)
        scales.append(jax_mta.loss_scale(state))
    assert scales == [8, 32, 32, 4, 4, 2, 2, 8]


def test_the_scale_stays_finite():
    tx = jax_mta.with_loss_scaling(optax.sgd(0.1), 2.0**64, growth_interval=1)
    assert tx.update(jnp.ones(()), tx.init(jnp.ones(())))[1].scale == 2.0**64


def test_f16_training_needs_the_scale():
    def train(initial_scale):
        tx = jax_mta.with_loss_scaling(jax_mta.adam(0.1, eps=1e-20), initial_scale)

        def step(carry, _):
            def scaled_loss(w):
                error = (w.astype(F16) - 3).astype(jnp.float32)
                return 1e-9 * jnp.sum(error**2) * jax_mta.loss_scale(carry[1])

            return make_step(tx)(*carry, jax.grad(scaled_loss)(carry[0])), None

        return jax.lax.scan(step, (jnp.zeros(4), tx.init(jnp.zeros(4))), length=300)[0]

    assert train(1.0)[0].tolist() == [0] * 4
    params, state = by_kernel(lambda: train(2.0**60))
    np.testing.assert_allclose(params, 3, atol=0.01)
    assert state.scale < 2.0**44


def test_each_member_of_a_batch_skips_by_itself():
    def run(library):
        tx = library.apply_if_finite(clip_adamw(library), 3)
        grads = jax.tree.map(lambda *xs: jnp.stack(xs), spoiled(1, np.nan), random_tree(2))
        return jax.jit(jax.vmap(lambda g: first_step(tx, random_tree(0), g)))(grads)

    assert_close(by_kernel(lambda: run(jax_mta)), run(optax))


def test_the_layout_of_the_loss_scale_state_is_fixed():
    state = jax_mta.with_loss_scaling(optax.identity()).init(None)
    assert state._fields == ("scale", "finite_steps", "last_finite", "inner_state")
    assert_same_bits(state[:3], (jnp.float32(32768), jnp.int32(0), jnp.bool(True)))


@pytest.mark.parametrize(
    "option",
    [
        {"initial_scale": 0.0},
        {"initial_scale": np.nan},
        {"growth_factor": 0.5},
        {"backoff_factor": 2},
        {"growth_interval": 0},
        {"min_scale": 0},
        {"growth_factor": jnp.ones(2)},
    ],
    ids=str,
)
def test_bad_options(option):
    with pytest.raises((TypeError, ValueError), match=f"with_loss_scaling: {next(iter(option))}"):
        jax_mta.with_loss_scaling(jax_mta.sgd(0.1), **option)


def test_loss_scale_needs_a_state_that_has_one():
    with pytest.raises(ValueError, match="one with_loss_scaling, not 0"):
        jax_mta.loss_scale(optax.adam(0.1).init(jnp.ones(1)))
