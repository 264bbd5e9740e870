"""`nu_dtype`, master weights, stochastic rounding and 8-bit moments, as optimizers."""

from unittest.mock import Mock

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from numpy_formats import master_of
from support import (
    assert_close,
    assert_one_pass,
    assert_same_bits,
    by_kernel,
    clip_adamw,
    compile_step,
    distance,
    make_step,
    random_tree,
    train_steps,
)

import jax_mta
from jax_mta._launch import targets
from jax_mta._native import building, compilers

BF16, F16, F32 = jnp.bfloat16, jnp.float16, jnp.float32
# The first ends within a block, and the last keeps f32 moments.
SHAPES = [(67, 75), (64, 64), (70,)]
MODES = {
    "masters": {"master_weights": True},
    "rounding": {"stochastic_rounding": True, "seed": 3},
    "int8": {"moments": "int8"},
    "all": {"master_weights": True, "stochastic_rounding": True, "moments": "int8"},
}
RULES = {
    "adam": lambda lib, **options: lib.adam(0.01, **options),
    "nadamw": lambda lib, **options: lib.nadamw(0.01, weight_decay=0.1, **options),
    "amsgrad": lambda lib, **options: lib.amsgrad(0.01, **options),
    "lion": lambda lib, **options: lib.lion(0.01, **options),
    "momentum": lambda lib, **options: lib.sgd(0.01, 0.9, **options),
}
every_mode = pytest.mark.parametrize("options", MODES.values(), ids=MODES)


def in_f32(tx, params, steps=3):
    """Optax on f32 copies, with the gradients that `train_steps` has."""
    wide, step = optax.tree.cast(params, F32), jax.jit(make_step(tx))
    carry = wide, tx.init(wide)
    for seed in range(1, 1 + steps):
        grads = optax.tree.cast_like(random_tree(seed, [p.shape for p in params]), params)
        carry = step(*carry, optax.tree.cast(grads, F32))
    return carry


def repeat(tx, params, grads, steps):
    def body(carry, _):
        return make_step(tx)(*carry, grads), None

    return by_kernel(lambda: jax.lax.scan(body, (params, tx.init(params)), length=steps)[0])


@pytest.mark.parametrize("name", ["adam", "amsgrad"])
def test_nu_dtype(name):
    tx = RULES[name](jax_mta, nu_dtype=F32)
    _, (moments, _) = repeat(tx, jnp.ones(9, BF16), jnp.ones(9, BF16), 1000)
    assert (moments.mu.dtype, moments.nu.dtype, moments[-1].dtype) == (BF16, F32, F32)
    np.testing.assert_allclose(moments.nu, 1 - 0.999**1000, 1e-4)
    assert_one_pass(compile_step(tx, dtype=BF16), [name])

    params, narrow = random_tree(0, SHAPES), RULES[name](jax_mta, nu_dtype=BF16)
    ours, theirs = (
        by_kernel(lambda: train_steps(narrow, params)),
        in_f32(RULES[name](optax), params),
    )
    assert ours[1][0].nu[0].dtype == BF16 and 0 < distance(ours[1][0].nu, theirs[1][0].nu) < 0.01


@pytest.mark.parametrize("name", RULES)
def test_masters_are_the_parameters_of_an_f32_run(name):
    params = random_tree(0, SHAPES, [BF16, F16, F32])
    ours, state = by_kernel(lambda: train_steps(RULES[name](jax_mta, master_weights=True), params))
    expected = in_f32(RULES[name](optax), params)
    assert [getattr(rest, "dtype", None) for rest in state.masters] == [np.int16, F32, None]
    assert_close((list(map(master_of, ours, state.masters)), state.inner_state), expected)
    assert_close(ours, optax.tree.cast_like(expected[0], params), 2e-4)


@pytest.mark.parametrize("mode", ["masters", "rounding"])
@pytest.mark.parametrize("momentum", [None, 0.0])
def test_steps_too_small_for_bf16_add_up(mode, momentum):
    ones = jnp.ones(4096, BF16)
    params, _ = repeat(jax_mta.sgd(1e-4, momentum, **MODES[mode]), ones, ones, 1000)
    assert np.float64(params).mean() == pytest.approx(0.9, abs=2e-3)
    assert (repeat(jax_mta.sgd(1e-4, momentum), ones, ones, 1000)[0] == 1).all()


def test_a_rounded_nu_follows_the_f32_one():
    ones = jnp.ones(4096, BF16)
    state = repeat(jax_mta.adam(0.0, stochastic_rounding=True), ones, ones, 2000)[1]
    nu = state.inner_state[0].nu
    assert nu.dtype == BF16 and np.float64(nu).mean() == pytest.approx(1 - 0.999**2000, abs=3e-3)


@pytest.mark.parametrize("name", RULES)
def test_steps_with_8_bit_moments_stay_near_those_in_f32(name):
    params = random_tree(0, SHAPES)
    ours, state = by_kernel(lambda: train_steps(RULES[name](jax_mta, moments="int8"), params, 8))
    expected = in_f32(RULES[name](optax), params, 8)[0]
    assert_close(ours[2], expected[2])
    moved = [optax.tree.sub(tree[:2], params[:2]) for tree in (ours, expected)]
    assert 0 < distance(*moved) < (0.12 if name == "lion" else 0.05)
    for moment, scales in state.scales.items():
        codes = getattr(state.inner_state[0], moment)
        assert [x.dtype.itemsize for x in codes] == [1, 1, 4]
        assert [getattr(x, "shape", None) for x in scales] == [(158, 1), (64, 2), None]


def test_zeros_outliers_and_tiny_gradients_blow_up_no_step():
    tx = jax_mta.adam(1.0, eps=1e-30, moments="int8")
    scale = np.ones((128, 32), np.float32)
    scale[:8], scale[8:16], scale[16:24, ::2] = 0, 1e-12, 1e-10
    params, update = jnp.zeros((128, 32)), jax.jit(tx.update)
    state = by_kernel(lambda: update(params, tx.init(params), params))[1]
    generator = np.random.default_rng(0)
    for step in range(60):
        grads = np.float32(generator.normal(size=scale.shape) * scale)
        grads[24:64, 5] *= 1e12 if step == 10 else 1
        grads[48:80] *= step < 20
        updates, state = update(grads, state, params)
        assert abs(updates).max() < 2 and not updates[:8].any()
    assert np.std(updates[8:16]) == pytest.approx(np.std(updates[80:]), rel=0.25)


@every_mode
def test_the_reference_agrees_with_the_kernel(options, monkeypatch):
    # XLA may contract a product and a sum, which changes nothing if the product is exact.
    tx, params = jax_mta.sgd(0.25, 0.5, **options), random_tree(0, SHAPES, BF16)
    ours = by_kernel(lambda: train_steps(tx, params))
    # The step of each call, and that of the whole update.
    for module, step in (building, "build"), (targets, "compiler_for"):
        error = compilers.CompilerError(f"{step} broke")
        monkeypatch.setattr(module, step, Mock(side_effect=error))
        with pytest.warns(jax_mta.PerformanceWarning, match=f"{step} broke"):
            assert_same_bits(train_steps(tx, params), ours)


@pytest.mark.parametrize("mode", ["masters", "rounding", "all"])
def test_the_update_lands_on_the_kernels_parameter_however_it_is_added(mode):
    tx = jax_mta.adamw(0.3, **MODES[mode])
    params = random_tree(0, SHAPES, [BF16, BF16, BF16 if mode == "rounding" else F16])
    state, grads = tx.init(params), optax.tree.cast_like(random_tree(1, SHAPES), params)
    expected = by_kernel(lambda: jax.jit(make_step(tx))(params, state, grads))
    assert_same_bits(jax.jit(make_step(tx, jax_mta.apply_updates))(params, state, grads), expected)
    for update in (jax.jit(tx.update), tx.update):
        updates, new_state = by_kernel(lambda: update(grads, state, params))  # noqa: B023
        assert_same_bits((optax.apply_updates(params, updates), new_state), expected)
        assert_same_bits(updates, optax.tree.sub(*optax.tree.cast((expected[0], params), F32)))


@pytest.mark.sampled
@every_mode
@pytest.mark.parametrize("packed", [False, True])
def test_one_pass_with_clipping_and_skipping(options, packed):
    tx = jax_mta.with_loss_scaling(clip_adamw(jax_mta, **options, packed=packed))
    assert_one_pass(compile_step(tx, dtype=BF16), ["sum_squares", "generated"])


@pytest.mark.parametrize("mode", ["rounding", "all"])
def test_a_skipped_step_changes_no_bit(mode):
    tx = jax_mta.apply_if_finite(clip_adamw(jax_mta, **MODES[mode], packed=mode == "all"), 3)
    params, state = train_steps(tx, random_tree(0, SHAPES, BF16))
    grads = [*params[:2], jnp.full(70, jnp.inf, BF16)]
    new_params, new_state = by_kernel(lambda: jax.jit(make_step(tx))(params, state, grads))
    assert_same_bits((new_params, new_state.inner_state), (params, state.inner_state))


@pytest.mark.parametrize("mode", ["rounding", "all"])
def test_the_same_bits_packed_fused_mapped_and_in_any_table(mode, kernel_args):
    def make(**more):
        return jax_mta.adam(0.01, 0.5, 0.75, **MODES[mode] | more)

    params = random_tree(0, SHAPES, BF16)
    expected = by_kernel(lambda: train_steps(make(seed=1), params, 1))
    kernel_args("4k")
    for tx in (make(seed=1, packed=True), jax_mta.fuse(make(seed=1), packed=True)):
        ours = by_kernel(lambda: train_steps(tx, params, 1))  # noqa: B023
        assert_same_bits(jax_mta.unpack_state(ours), expected)
        assert_one_pass(compile_step(tx, dtype=BF16), ["generated"])

    def member(seed, params, state):
        return train_steps(make(seed=seed), params, 1, state)

    # Its rows are not aligned. A constant count would have XLA take powers on the host.
    batch = jax.tree.map(lambda leaf: jnp.stack([leaf] * 3), (params, make().init(params)))
    mapped = by_kernel(lambda: jax.jit(jax.vmap(member))(jnp.array([0, 1, 1]), *batch))
    members = [jax.tree.map(lambda leaf, i=i: leaf[i], mapped) for i in range(3)]
    assert_same_bits(members[1:], [expected] * 2)
    assert distance(members[0][1].inner_state, expected[1].inner_state) > 0


def test_one_array_as_the_scales_of_two_moments():
    tx, params = jax_mta.adam(0.1, moments="int8"), random_tree(0, (64, 64))

    def step(state, is_shared):
        scales = dict.fromkeys(state.scales, state.scales["mu"]) if is_shared else state.scales
        return tx.update(params, state._replace(scales=scales), params)[1].scales

    step = jax.jit(step, static_argnums=1)
    assert_same_bits(step(tx.init(params), True), step(tx.init(params), False))


def test_bytes_per_parameter():
    params = [jax.ShapeDtypeStruct((1024, 1024), BF16), jax.ShapeDtypeStruct((1024,), BF16)]
    state = jax.eval_shape(jax_mta.adamw(0.1, master_weights=True, moments="int8").init, params)
    held = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves((params, params, state)))
    assert 8 < held / (1025 * 1024) < 8.1


def test_odd_leaves_and_injected_hyperparameters():
    def make(**options):
        return optax.inject_hyperparams(jax_mta.adam, hyperparam_dtype=F32)(0.01, **options)

    with jax.enable_x64():
        params = random_tree(0, [(), (0, 3), (4096,), (4096,)], [BF16, BF16, "f8", "c16"])
        ours = train_steps(make(seed=4, **MODES["all"]), params)[0]
        expected = train_steps(make(), params)[0]
    assert_close(ours[1:], expected[1:])
    assert abs(float(ours[0]) - float(expected[0])) < 2e-3 < abs(float(ours[0] - params[0]))


@pytest.mark.parametrize("packed", [False, True])
def test_nnx_and_equinox(packed):
    tx, batch = jax_mta.adamw(0.01, **MODES["all"], packed=packed), random_tree(0, (5, 64), BF16)
    model = nnx.Linear(64, 64, param_dtype=BF16, rngs=nnx.Rngs(0))
    optimizer, before = nnx.Optimizer(model, tx, wrt=nnx.Param), model.kernel[...]

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: jnp.mean(model(batch) ** 2))(model))
        return model.kernel[...]

    after = by_kernel(lambda: [step(model, optimizer) for _ in range(2)])[-1]
    assert after.dtype == BF16 and 0.01 < float(abs(after - before).max()) < 0.03

    params = eqx.filter(eqx.nn.MLP(64, 2, 64, 1, dtype=BF16, key=jax.random.key(0)), eqx.is_array)
    new, _ = by_kernel(lambda: jax.jit(make_step(tx))(params, tx.init(params), params))
    assert 0 < distance(new, params) < 0.2


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"moments": "int4"}, ValueError, 'moments must be None or "int8"'),
        ({"moments": "int8", "mu_dtype": BF16}, ValueError, "cannot be combined with mu_dtype"),
        ({"moments": "int8", "nu_dtype": F32}, ValueError, "cannot be combined with nu_dtype"),
        ({"nu_dtype": np.int8}, ValueError, "nu_dtype must be a floating-point dtype"),
        ({"seed": 1, "master_weights": True}, ValueError, "seed does nothing"),
        ({"seed": 0.5, "moments": "int8"}, TypeError, "seed must be an integer"),
        ({"seed": -1, "moments": "int8"}, ValueError, "seed must be from 0"),
        ({"stochastic_rounding": True, "nu_dtype": F16}, ValueError, "nu_dtype is float16"),
        ({"master_weights": "f32"}, TypeError, "master_weights must be True or False"),
    ],
)
def test_options_that_make_no_sense(options, error, message):
    with pytest.raises(error, match=f"jax_mta.adamw: .*{message}"):
        jax_mta.adamw(0.1, **options)


def test_bad_input():
    with pytest.raises(ValueError, match="sgd: moments does nothing without momentum"):
        jax_mta.sgd(0.1, moments="int8")
    with pytest.raises(TypeError, match=r"leaf \['w'] is float16"):
        jax_mta.adam(0.1, stochastic_rounding=True).init({"w": jnp.ones(2, F16)})

    tx, params = jax_mta.adam(0.1, master_weights=True), {"w": jnp.ones(4096, BF16)}
    state = tx.init(params)
    with pytest.raises(ValueError, match="adam needs params"):
        tx.update(params, state)
    with pytest.raises(ValueError, match="not one that this optimizer's init made"):
        tx.update(params, optax.adam(0.1).init(params), params)
    with pytest.raises(ValueError, match="with other options"):
        tx.update(params, jax_mta.adam(0.1, **MODES["all"]).init(params), params)
    for other in (jnp.ones(4096, F16), jnp.ones(4096), jnp.ones((2, 4096), BF16)):
        with pytest.raises(ValueError, match=r"leaf \['w'] does not fit its state"):
            tx.update({"w": other}, state, {"w": other})

    def loss(rate):
        step = make_step(jax_mta.adam(rate, master_weights=True))
        return step(params, state, params)[0]["w"].astype(F32).sum()

    with pytest.raises(TypeError, match="has no derivative"):
        jax.grad(loss)(0.1)
