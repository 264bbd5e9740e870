"""Our MultiSteps, beside Optax's."""

import inspect
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from support import (
    COMPILED_SHAPES,
    OPS,
    assert_close,
    assert_one_pass,
    assert_same_bits,
    by_kernel,
    clip_adamw,
    compile_step,
    make_step,
    needs_new_optax,
    random_tree,
    train_steps,
)
from whole_steps import applied, assert_agrees, assert_passes, batch, initial, train_step

import jax_mta

SHAPES = {"w": (64, 80), "b": (80,)}
OPTIONS = {
    "masters": {"master_weights": True},
    "rounding": {"stochastic_rounding": True},
    "int8": {"moments": "int8"},
    "packed": {"packed": True},
    "all": {"master_weights": True, "moments": "int8", "packed": True},
}


def both(make, params, steps=7):
    """Ours runs in place, where its kernels skip, and must give the same bits apart."""
    ours = by_kernel(lambda: train_steps(make(jax_mta), params, steps, donate=(0, 1)))
    assert_same_bits(train_steps(make(jax_mta), params, steps), ours)
    return ours, train_steps(make(optax), params, steps)


@needs_new_optax
def test_it_has_optaxs_signature_and_methods():
    ours, theirs = (inspect.signature(lib.MultiSteps).parameters for lib in (jax_mta, optax))
    assert [(x.name, x.default) for x in ours.values()] == [
        (x.name, x.default) for x in theirs.values()
    ]
    tx, params = jax_mta.MultiSteps(jax_mta.sgd(0.1), 2), random_tree(0)
    states = [train_steps(tx.gradient_transformation(), params, n)[1] for n in (1, 2)]
    assert list(map(tx.has_updated, states)) == [False, True]
    assert_same_bits(tx.inner_opt.init(params), states[0].inner_opt_state)


@pytest.mark.parametrize("name", ["adam", "sgd", "lamb"])
def test_values(name):
    assert_close(*both(lambda lib: lib.MultiSteps(OPS[name](lib), 3), random_tree(0)), 2e-6)


@pytest.mark.parametrize(
    "options",
    [
        {"every_k_schedule": 1},
        {"every_k_schedule": lambda step: 1 + step},
        {"every_k_schedule": 2, "use_grad_mean": False},
    ],
    ids=["every step", "schedule", "sum"],
)
def test_options(options):
    assert_close(*both(lambda lib: lib.MultiSteps(OPS["adam"](lib), **options), random_tree(0)))


def test_a_stock_optimizer_inside_is_fused():
    def make(library):
        return library.MultiSteps(optax.chain(optax.clip_by_global_norm(1), optax.yogi(0.1)), 3)

    assert_close(*both(make, random_tree(0)), 2e-6)
    assert_one_pass(compile_step(make(jax_mta)), ["generated"] * 2)


def test_a_clip_on_a_part_of_the_tree():
    def make(library):
        return library.MultiSteps(optax.masked(OPS["sgd"](library), {"w": True, "b": False}), 2)

    assert_close(*both(make, random_tree(0, SHAPES)), 2e-6)


@pytest.mark.parametrize("dtypes", [("f4", "bfloat16"), ("bfloat16", "f4"), ("bfloat16",) * 2])
@needs_new_optax
def test_dtypes_of_gradients_and_accumulators(dtypes):
    params = random_tree(0, SHAPES, jnp.dtype(dtypes[0]))
    txs = (
        lib.MultiSteps(OPS["sgd"](lib), 2, accumulator_dtype=dtypes[1]) for lib in (jax_mta, optax)
    )
    ours, theirs = (train_steps(tx, params, 3) for tx in txs)
    assert_close(ours, theirs, 1e-6 if dtypes[0] == "f4" else 1e-2)


@pytest.mark.gpu
def test_blocks_of_several_sweeps():
    """Only a call of millions of elements has them. These leaves end in the middle of a sweep."""
    params = random_tree(0, [(13_000_003,), (3, 2049), (5,)])
    ours, theirs = both(lambda lib: lib.MultiSteps(lib.adam(0.1), 2), params, steps=5)
    for actual, expected in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-3)


# In the call format, flag 16 says that a leaf is in place and mostly skipped.
@pytest.mark.parametrize(("wrap", "flag"), [("MultiSteps", "16"), ("apply_if_finite", "0")])
def test_only_a_step_that_is_mostly_skipped_looks_before_it_loads(wrap, flag):
    text = compile_step(getattr(jax_mta, wrap)(jax_mta.adam(0.1), 4)).as_text()
    (call,) = (line for line in text.splitlines() if 'target="jax_mta_adam"' in line)
    flags = re.search(r"flags = array<i32: (.*?)>|flags = dense<\[?(.*?)]?>", call)
    assert set((flags[1] or flags[2]).split(", ")) == {flag}


def test_the_built_ins_need_no_compiler_and_no_scratch(monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", str(tmp_path / "missing"))
    tx, calls = jax_mta.MultiSteps(clip_adamw(jax_mta), 4), ["accumulate_norms", "adam", "clear"]
    assert_one_pass(compile_step(tx), calls)
    assert_one_pass(compile_step(tx, dtype=jnp.bfloat16), calls)
    step = make_step(tx, jax_mta.apply_updates)
    assert_one_pass(compile_step(tx, step, jnp.bfloat16, jnp.float32), calls)
    assert_one_pass(compile_step(jax_mta.with_loss_scaling(tx)), ["sum_squares", *calls])
    unclipped = jax_mta.MultiSteps(jax_mta.adam(0.1), 4)
    assert_one_pass(compile_step(unclipped), ["accumulate", *calls[1:]])


@pytest.mark.sampled
@pytest.mark.parametrize("grad_dtype", [jnp.bfloat16, jnp.float32])
@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
@needs_new_optax
def test_precision_options_and_packed_state(options, grad_dtype):
    """Two equal micro-batches are one step on that batch, and the first changes nothing."""
    inner, params = jax_mta.adamw(0.01, **options), random_tree(0, SHAPES, jnp.bfloat16)
    tx, grads = jax_mta.MultiSteps(inner, 2), random_tree(1, SHAPES, grad_dtype)
    step = make_step(tx, jax_mta.apply_updates)
    jitted = jax.jit(step)
    first = by_kernel(lambda: jitted(params, tx.init(params), grads))
    assert_same_bits((first[0], first[1].inner_opt_state), (params, inner.init(params)))

    new, state = jitted(*first, grads)
    unpacked = jax_mta.adamw(0.01, **options | {"packed": False})
    single = jax.jit(make_step(unpacked, jax_mta.apply_updates))
    expected = single(params, unpacked.init(params), grads)
    actual = new, jax_mta.unpack_state(state.inner_opt_state)
    assert_close(actual, optax.tree.cast_like(expected, actual), 1e-3)
    compiled = compile_step(tx, step, jnp.bfloat16, grad_dtype)
    assert compiled.memory_analysis().temp_size_in_bytes < np.prod(COMPILED_SHAPES[2]) / 4


def scaled(inner):
    return jax_mta.with_loss_scaling(inner, 1.0, min_scale=1.0)


GUARDS = {
    "guard inside": lambda tx: jax_mta.MultiSteps(jax_mta.apply_if_finite(tx, 5), 2),
    "guard outside": lambda tx: jax_mta.apply_if_finite(jax_mta.MultiSteps(tx, 2), 5),
    "Optax's inside": lambda tx: jax_mta.MultiSteps(optax.apply_if_finite(tx, 5), 2),
    "Optax's outside": lambda tx: optax.apply_if_finite(jax_mta.MultiSteps(tx, 2), 5),
    "scaling inside": lambda tx: jax_mta.MultiSteps(scaled(tx), 2),
    "scaling outside": lambda tx: scaled(jax_mta.MultiSteps(tx, 2)),
    "should_skip": lambda tx: jax_mta.MultiSteps(tx, 2, True, optax.skip_not_finite),
}


@pytest.mark.parametrize("bad", [2, 3])
@pytest.mark.parametrize("name", GUARDS)
def test_an_infinite_microbatch_costs_one_step(name, bad):
    tx = GUARDS[name](jax_mta.sgd(1.0))
    step, carry = (
        jax.jit(make_step(tx), donate_argnums=(0, 1)),
        (jnp.zeros(50), tx.init(jnp.zeros(50))),
    )
    for index in range(12):
        carry = step(*carry, jnp.ones(50).at[7].set(jnp.inf if index == bad else 1))
    np.testing.assert_array_equal(carry[0], -5)


def test_should_skip_update_fn_gives_optaxs_state():
    def make(library):
        def large(grads, step, params):
            return optax.skip_large_updates(grads, step, params, max_squared_norm=5200.0)

        return library.MultiSteps(OPS["adam"](library), 2, should_skip_update_fn=large)

    ours, theirs = both(make, random_tree(0, SHAPES))
    assert_close(ours, theirs, 2e-6)
    assert 0 < 2 * ours[1].gradient_step + ours[1].mini_step < 7


def test_under_the_decorator():
    tx = jax_mta.MultiSteps(clip_adamw(jax_mta, eps=1e-4), 2)

    def step(state, x):
        return train_step(state, x, tx)

    assert_agrees(step, initial(tx), [batch(seed) for seed in range(5)])
    assert_passes(step, 2, initial(tx), batch())


def test_members_of_a_batch_step_at_their_own_times():
    def train(library):
        tx = library.MultiSteps(OPS["adam"](library), 2)
        state = jax.tree.map(lambda leaf: jnp.stack([leaf, leaf]), initial(tx))
        state["opt"] = state["opt"]._replace(mini_step=jnp.array([0, 1]))
        step = jax.vmap(lambda state: applied(state, state["average"], tx)[0])
        return jax.jit(step, donate_argnums=0)(state)

    assert_close(by_kernel(lambda: train(jax_mta)), train(optax))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_on_a_mesh(axis_type):
    mesh = jax.make_mesh((8,), ("x",), (axis_type,), devices=jax.devices("cpu"))
    split = NamedSharding(mesh, P("x"))

    def make(library):
        tx = library.MultiSteps(OPS["adam"](library), 2)
        return jax_mta.with_shardings(tx, split) if library is jax_mta else tx

    with jax.set_mesh(mesh):
        params, grads = jax.device_put((random_tree(0, SHAPES), random_tree(1, SHAPES)), split)

        def train(tx):
            step, carry = jax.jit(make_step(tx)), (params, tx.init(params))
            return step(*step(*step(*carry, grads), params), grads)

        assert_close(by_kernel(lambda: train(make(jax_mta))), train(make(optax)), 2e-6)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((0,), ValueError, "every_k_schedule must be at least 1"),
        (("4",), TypeError, "every_k_schedule must be an integer"),
        ((2, "False"), TypeError, "use_grad_mean is text"),
        ((2, True, None, jnp.int32), ValueError, "accumulator_dtype must be a floating"),
        ((2, True, lambda *_: (jnp.ones(2), ())), ValueError, "must return a boolean scalar"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        train_steps(jax_mta.MultiSteps(jax_mta.sgd(0.1), *arguments), random_tree(0))


def test_a_gradient_of_another_shape_is_named():
    tx, params = jax_mta.MultiSteps(jax_mta.sgd(0.1), 2), {"w": jnp.ones(3)}
    with pytest.raises(TypeError, match=r"leaf \['w'\] has incompatible shapes"):
        tx.update({"w": jnp.ones(4)}, tx.init(params), params)


def test_a_complex_gradient_keeps_its_imaginary_part():
    tx, grads = jax_mta.MultiSteps(optax.sgd(1.0), 2), jnp.full(2, 1 + 2j)
    _, state = tx.update(grads, tx.init(grads), grads)
    assert_close(tx.update(grads, state, grads)[0], -grads)
