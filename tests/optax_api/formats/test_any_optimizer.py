"""The precision options on any chain, and on the built-ins that are not in the Adam family."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P
from meshes import every_axis_type, make_mesh, on
from support import (
    FACTORIES,
    ROOT,
    SCHEDULE,
    array_work,
    assert_close,
    assert_same_bits,
    by_kernel,
    distance,
    make_step,
    matrices,
    needs_new_optax,
    our_calls,
    random_tree,
    train_steps,
)

import jax_mta

BF16 = jnp.bfloat16
SHAPES = {"kernel": (64, 96), "bias": (96,)}
LABELS = {"kernel": "a", "bias": "b"}
CHAINS = {
    "by hand": lambda: optax.chain(
        optax.clip_by_global_norm(1.0),
        optax.scale_by_adam(),
        optax.add_decayed_weights(0.1, matrices),
        optax.scale_by_learning_rate(SCHEDULE),
        optax.scale(0.1),
    ),
    "ours, then a factor": lambda: optax.chain(jax_mta.adamw(0.01), optax.scale(0.1)),
    "partition": lambda: optax.partition({"a": optax.lion(1e-3), "b": optax.adam(1e-3)}, LABELS),
    "injected": lambda: optax.inject_hyperparams(optax.adamw)(1e-3),
    "yogi": lambda: optax.yogi(0.01),
    "adan": lambda: optax.adan(1e-3),
    "adafactor": lambda: optax.adafactor(1e-3, min_dim_size_to_factor=8),
    "accumulation": lambda: optax.MultiSteps(optax.adam(0.01), 2),
    "guard": lambda: optax.apply_if_finite(optax.sgd(1e-3, 0.9, accumulator_dtype=BF16), 3),
}


def f32_run(tx, params, steps=4):
    """On the gradients that `train_steps` gives the half-precision parameters."""
    step, params = jax.jit(make_step(tx)), optax.tree.cast(params, jnp.float32)
    state = tx.init(params)
    for seed in range(1, 1 + steps):
        grads = optax.tree.cast(random_tree(seed, SHAPES, BF16), jnp.float32)
        params, state = step(params, state, grads)
    return params, state


def movement(trained, start):
    return jax.tree.map(lambda new, old: new - old.astype(jnp.float32), trained[0], start)


def kernels_ran(run):
    before = sum(jax_mta.launch_counts())
    result = jax.block_until_ready(run())
    assert sum(jax_mta.launch_counts()) > before
    return result


@pytest.mark.sampled(3)
@pytest.mark.parametrize("make", CHAINS.values(), ids=CHAINS)
def test_every_link_sees_the_master(make):
    start = optax.tree.scale(2**-6, random_tree(0, SHAPES, BF16))
    params, state = kernels_ran(
        lambda: train_steps(jax_mta.fuse(make(), master_weights=True), start, 4)
    )
    assert params["kernel"].dtype == BF16
    ours, theirs = jax_mta.decompress_state(params, state), f32_run(make(), start)
    tolerance = 1e-2 if make is CHAINS["guard"] else 1e-4  # Its trace is rounded to bf16.
    assert_close(movement(ours, start), movement(theirs, start), tolerance)
    assert_close(*(optax.tree.cast(x[1], jnp.float32) for x in (ours, theirs)), tolerance)


def test_moments_that_are_not_like_the_parameters_stay_in_f32():
    """XLA keeps all of such a chain."""
    chain, start = (
        optax.flatten(optax.adam(1e-3)),
        optax.tree.scale(2**-6, random_tree(0, SHAPES, BF16)),
    )
    trained = train_steps(jax_mta.fuse(chain, master_weights=True), start, 4)
    assert_close(jax_mta.decompress_state(*trained), f32_run(chain, start), 1e-5)


@pytest.mark.sampled(5)
@pytest.mark.parametrize("name", [*FACTORIES, "muon"])
def test_every_built_in_takes_the_options(name):
    extras = {"sgd": {"momentum": 0.9}, "lars": {"trust_coefficient": 0.5}}.get(name, {})
    stock = getattr(optax.contrib if name == "muon" else optax, name)(0.01, **extras)
    start = optax.tree.scale(2**-3, random_tree(0, SHAPES, BF16))
    expected = movement(f32_run(stock, start), start)
    least = {"master_weights": "24bit"} | ({} if name == "adagrad" else {"moments": "int8"})
    for options, tolerance in ({"master_weights": True}, 1e-4), (least, 0.1):
        tx = getattr(jax_mta, name)(0.01, **extras, **options)
        trained = kernels_ran(lambda: train_steps(tx, start, 4))  # noqa: B023
        assert_close(movement(jax_mta.decompress_state(*trained), start), expected, tolerance)


@pytest.mark.parametrize(
    "options",
    [
        {"master_weights": True, "moments": "int8"},
        {"master_weights": "24bit", "moments": "int8", "seed": 3},
        {"stochastic_rounding": True},
    ],
    ids=["int8", "24 bits", "rounding"],
)
def test_a_fused_chain_is_one_pass_with_the_built_ins_values(options):
    params = random_tree(0, SHAPES, BF16)
    ours = jax_mta.adamw(0.01, **options)
    tx = jax_mta.fuse(optax.adamw(0.01), **options)
    step = jax.jit(make_step(tx), donate_argnums=(0, 1))
    compiled = step.lower(params, tx.init(params), params).compile()
    assert our_calls(compiled.as_text()) == ["generated"] and not array_work(compiled, 9000 // 2)
    trained = by_kernel(lambda: [train_steps(each, params) for each in (tx, ours)])
    both = (jax_mta.decompress_state(*each) for each in trained)
    assert_close(*both, 2e-3)  # The noise is the same, but a last bit can tip a rounding.


def dtypes_of(tx, part):
    state = tx.init(random_tree(0, SHAPES, BF16))
    return [x.dtype.name for x in jax.tree.leaves(part(state.inner_state)) if x.ndim == 2]


def test_only_moments_that_bear_it_are_quantized():
    links = optax.scale_by_stddev(), optax.scale_by_rss(), optax.trace(0.9), optax.scale_by_rms()
    tx = jax_mta.fuse(optax.chain(*links, optax.ema(0.9), optax.trace(0.5)), moments="int8")
    assert dtypes_of(tx, lambda x: x) == [*["float32"] * 3, "int8", "uint8", "float32", "int8"]

    params = random_tree(0, SHAPES, BF16)
    found = jax_mta.explain(jax.jit(make_step(tx)), params, tx.init(params), params)
    large, small = 64 * 96, 4 * 96
    assert {(x.function, x.name): x.bytes_held for x in found.state} == {
        **{("fuse", name): large + small for name in ("trace", "nu", "trace_2")},
        ("fuse", "scales"): 3 * large // 32,
        ("fuse", "other"): 4 * (4 * large + small),
    }
    for make in (
        lambda: jax_mta.fuse(optax.adagrad(0.1), moments="int8").init(params),
        lambda: jax_mta.fuse(optax.flatten(optax.adam(0.1)), moments="int8").init(params),
        lambda: jax_mta.rmsprop(0.1, centered=True, moments="int8"),
    ):
        with pytest.raises(ValueError, match="moments does nothing"):
            make()


def test_a_moment_that_starts_above_zero():
    params = random_tree(0, SHAPES)
    tx = jax_mta.rmsprop(0.1, initial_scale=0.75, moments="int8")
    expected = optax.rmsprop(0.1, initial_scale=0.75).init(params)
    assert_same_bits(jax_mta.decompress_state(params, tx.init(params))[1], expected)


def test_each_dtype_starts_at_its_own_value_and_a_warm_start_is_kept():
    params = {"a": jnp.ones(2, int), "c": jnp.ones(2, jnp.complex64), "w": jnp.ones(4096, BF16)}
    state = jax_mta.rmsprop(0.1, initial_scale=0.125, moments="int8").init(params)
    assert (jax_mta.decompress_state(params, state)[1][0].nu["w"] == 0.125).all()

    warm = optax.GradientTransformation(optax.TraceState, optax.trace(0.9).update)
    params = random_tree(0, SHAPES)
    state = jax_mta.fuse(optax.chain(warm, optax.trace(0.5)), moments="int8").init(params)
    assert_same_bits(state.inner_state[0].trace, params)
    assert state.inner_state[1].trace["kernel"].dtype == np.int8


@pytest.mark.parametrize("option", [{"moments": "int8"}, {"stochastic_rounding": True}])
def test_a_chain_that_rounds_its_own_moment_is_refused(option):
    with pytest.raises(ValueError, match="rounds its mu to bfloat16 by itself"):
        jax_mta.fuse(optax.adam(0.1, mu_dtype=BF16), **option).init(jnp.ones(4096, BF16))


@needs_new_optax
def test_a_gradient_of_none_for_a_quantized_leaf_is_named():
    tx, params = jax_mta.adam(0.1, moments="int8"), random_tree(0, SHAPES)
    with pytest.raises(ValueError, match=r"\['kernel'] has moments, but its gradient is None"):
        tx.update(params | {"kernel": None}, tx.init(params), params)


def test_scale_by_adam_takes_moments():
    params, tx = random_tree(0, SHAPES), jax_mta.scale_by_adam(moments="int8")
    assert dtypes_of(tx, lambda x: x) == ["int8", "uint8"]
    ours, theirs = (
        train_steps(optax.chain(x, optax.scale(-1.0)), params)[0]
        for x in (tx, optax.scale_by_adam())
    )
    assert 1e-4 < distance(ours, theirs) < 0.05


@pytest.mark.parametrize("bits", [True, "24bit"])
def test_a_factor_after_the_optimizer_reaches_the_master(bits):
    chain = optax.chain(jax_mta.adam(1e-4), optax.contrib.reduce_on_plateau(0.1, 1, min_scale=0.1))
    tx, params = jax_mta.fuse(chain, master_weights=bits), jnp.ones(4096, BF16)

    def step(carry, _):
        updates, state = tx.update(jnp.ones_like(params), carry[1], carry[0], value=1.0)
        return (optax.apply_updates(carry[0], updates), state), None

    trained, _ = by_kernel(lambda: jax.lax.scan(step, (params, tx.init(params)), length=1000))
    assert float(1 - jax_mta.decompress_state(*trained)[0].mean()) == pytest.approx(0.010, abs=2e-4)


def test_both_of_lookaheads_parameters_get_a_master():
    def trained(tx, dtype):
        params, step = optax.LookaheadParams.init_synced(jnp.ones(8, dtype)), make_step(tx)
        start = params, tx.init(params)
        return jax.lax.fori_loop(0, 12, lambda _, x: step(*x, jnp.ones(8, dtype)), start)

    stock = optax.lookahead(optax.sgd(1e-4, 0.5), 5, 0.5)
    ours = trained(jax_mta.fuse(stock, master_weights=True), BF16)
    assert_close(jax_mta.decompress_state(*ours), trained(stock, jnp.float32), 1e-6)


def test_a_24_bit_master_keeps_tiny_steps_on_average_in_7_bytes():
    tx, params = jax_mta.sgd(2**-20, master_weights="24bit"), jnp.full(8192, 1.5, BF16)
    step = make_step(tx)
    trained = by_kernel(
        lambda: jax.lax.fori_loop(
            0, 512, lambda _, x: step(*x, jnp.ones_like(params)), (params, tx.init(params))
        )
    )
    masters = np.asarray(jax_mta.decompress_state(*trained)[0])
    assert not (masters.view(np.uint32) & 0xFF).any()
    assert 1.5 - np.float64(masters).mean() == pytest.approx(2**-11, rel=0.01)

    params = jax.ShapeDtypeStruct((1024, 1024), BF16)
    state = jax.eval_shape(jax_mta.adamw(0.1, master_weights="24bit", moments="int8").init, params)
    held = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves((params, params, state)))
    assert 7 < held / params.size < 7.1
    with pytest.raises(TypeError, match="float16, and a 24-bit master is for bfloat16"):
        tx.init(jnp.ones(3, jnp.float16))


def test_skipping_around_it_and_packing_and_methods():
    options = {"master_weights": "24bit", "moments": "int8", "packed": True}
    inner = jax_mta.fuse(optax.MultiSteps(optax.adabelief(0.01), 2), **options)
    tx, start = jax_mta.apply_if_finite(inner, 3), random_tree(0, SHAPES, BF16)
    params, state = by_kernel(lambda: train_steps(tx, start, 2))
    assert inner.has_updated(state.inner_state) and distance(params, start) > 1e-3
    bad = optax.tree.scale(jnp.inf, params)
    new_params, new = jax.jit(make_step(tx))(params, state, bad)
    assert_same_bits((new_params, new.inner_state), (params, state.inner_state))
    with pytest.raises(TypeError, match="master_weights is for a transformation"):
        jax_mta.fuse(make_step(tx), master_weights=True)


@every_axis_type
def test_state_lies_where_its_parameter_does(axis_type):
    mesh = make_mesh(axis_type)
    chain = optax.chain(optax.adam(0.01), optax.ema(0.5))
    tx, params = (
        jax_mta.fuse(chain, master_weights="24bit", moments="int8"),
        random_tree(0, [(64, 128)], BF16),
    )
    expected = train_steps(tx, params, 1)
    with jax.set_mesh(mesh):
        params = jax.device_put(params, on(mesh, [P("data", "model")]))
        state = tx.init(params)
        split = [x for x in jax.tree.leaves(state) if x.ndim == 2]
        assert len(split) == 6 and all(x.sharding.spec == P("data", "model") for x in split)
        grads = jax.device_put(random_tree(1, [(64, 128)], BF16), params[0].sharding)
        ours = by_kernel(lambda: jax.jit(make_step(tx))(params, state, grads))
    assert_close(*(jax_mta.decompress_state(*x) for x in (ours, expected)), 2e-3)


def test_the_recipe_for_an_average_follows_the_masters():
    page, names = (ROOT / "docs/recipes.md").read_text(), {"optax": optax, "jax": jax, "jnp": jnp}
    exec(re.search(r"def average_of_params.*?\n\n\n", page, re.DOTALL)[0], names)
    chain = optax.chain(optax.sgd(1e-4), names["average_of_params"](0.001))
    tx, ones = jax_mta.fuse(chain, master_weights=True), jnp.ones(64, jnp.bfloat16)

    def run():
        step = make_step(tx)
        return jax.lax.fori_loop(0, 3000, lambda _, x: step(*x, ones), (ones, tx.init(ones)))

    np.testing.assert_allclose(by_kernel(jax.jit(run))[1].inner_state[1], 0.795, atol=1e-3)
