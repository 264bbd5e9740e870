"""Under JAX's transformations, exported, and from the compilation cache."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental import checkify
from support import (
    OPS,
    ROOT,
    array_work,
    assert_close,
    assert_same_types,
    by_kernel,
    clip_adamw,
    every_op,
    every_shape_of_step,
    first_step,
    make_step,
    oracle_step,
    our_calls,
    random_tree,
    reference_reasons,
    run_python,
    warm_state,
)

import jax_mta


@every_shape_of_step
def test_scan(make):
    def run(library):
        tx, params = make(library), random_tree(0)
        grads = jax.tree.map(lambda *leaves: jnp.stack(leaves), *map(random_tree, (1, 2, 3)))
        step = make_step(tx)
        return jax.lax.scan(lambda c, g: (step(*c, g), None), (params, tx.init(params)), grads)[0]

    assert_close(by_kernel(lambda: run(jax_mta)), run(optax))


@pytest.mark.sampled
@every_shape_of_step
@pytest.mark.parametrize("wrapper", ["cond", "while_loop", "remat"])
def test_control_flow(make, wrapper):
    tx, params, grads = make(jax_mta), random_tree(0), random_tree(1)

    def step(carry):
        return make_step(tx)(*carry, grads)

    wrapped = {
        "cond": lambda c: jax.lax.cond(c[0]["gain"] < 9, step, lambda c: c, c),
        "while_loop": lambda c: jax.lax.while_loop(lambda d: d[0]["gain"] == c[0]["gain"], step, c),
        "remat": jax.checkpoint(step),
    }[wrapper]
    ours = by_kernel(lambda: jax.jit(wrapped)((params, warm_state(tx, params))))
    assert_close(ours, oracle_step(make, params, grads))


@pytest.mark.parametrize("wrap", [jax.jit, lambda step: step], ids=["jitted", "eager"])
def test_debug_nans_finds_the_culprit(wrap):
    tx, params, grads = jax_mta.adam(0.1), jnp.ones(8), jnp.full(8, jnp.inf)
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="nan"):
        wrap(make_step(tx))(params, tx.init(params), grads)


@every_shape_of_step
def test_disable_jit(make):
    trees = random_tree(0), random_tree(1)
    with jax.disable_jit():
        ours = by_kernel(lambda: first_step(make(jax_mta), *trees))
    assert_close(ours, oracle_step(make, *trees))


def test_strict_promotion():
    trees = [random_tree(seed, dtype=jnp.bfloat16) for seed in (0, 1)]
    tx = optax.chain(jax_mta.clip_by_global_norm(1.0), jax_mta.nadamw(0.1), jax_mta.sgd(0.1, 0.9))
    expected = first_step(tx, *trees)
    with jax.numpy_dtype_promotion("strict"):
        assert_close(first_step(tx, *trees), expected, 0)


@pytest.mark.sampled(3)
@every_op
def test_vmap_over_gradients_takes_a_norm_for_each_member(make):
    # Only a built-in call moves the batch's axis to the front.
    axis = -1 if make in OPS.values() else 0

    def run(library):
        tx = make(library)
        grads = jax.tree.map(lambda a, b: jnp.stack([a / 999, b], axis), *map(random_tree, (1, 2)))
        return jax.jit(jax.vmap(lambda g: first_step(tx, random_tree(0), g), in_axes=axis))(grads)

    assert_close(by_kernel(lambda: run(jax_mta)), run(optax))


@pytest.mark.parametrize("name", ["adam", "lamb"])
def test_vmap_over_seeds_is_the_same_calls(name):
    # Rows of odd sizes start at every alignment.
    shapes = [(9, 33, 71), (9, 45), (9, 2049), (9,)]

    def run(library):
        tx = OPS[name](library)
        params, grads = random_tree(0, shapes), random_tree(1, shapes)
        arguments = params, jax.vmap(lambda p: warm_state(tx, p))(params), grads
        step = jax.jit(jax.vmap(make_step(tx)), donate_argnums=(0, 1))
        compiled = step.lower(*arguments).compile()
        return compiled(*arguments), compiled

    ours, compiled = by_kernel(lambda: run(jax_mta))
    assert_close(ours, run(optax)[0])
    assert len(our_calls(compiled.as_text())) == {"adam": 2, "lamb": 3}[name]
    assert array_work(compiled, beyond=1000) == []


@every_shape_of_step
def test_nested_vmap(make):
    trees = [random_tree(seed, [(2, 3, 5, 7), (2, 3, 11)]) for seed in (0, 1)]

    def run(library):
        return jax.jit(jax.vmap(jax.vmap(lambda p, g: first_step(make(library), p, g))))(*trees)

    assert_close(by_kernel(lambda: run(jax_mta)), run(optax))


def test_vmap_over_every_hyperparameter():
    def run(library):
        def step(rate, b1, decay, max_norm):
            clip = library.clip_by_global_norm(max_norm)
            both = library.adamw(rate, b1, weight_decay=decay), library.lars(rate, momentum=b1)
            return [first_step(optax.chain(clip, tx), *map(random_tree, (0, 1))) for tx in both]

        settings = jnp.array([[0.1, 0.2, 0.3], [0.9, 0.5, 0.0], [0, 0.1, 0.5], [1e3, 1, 0.1]])
        return jax.jit(jax.vmap(step))(*settings)

    assert_close(by_kernel(lambda: run(jax_mta)), run(optax))


def test_vmap_over_the_learning_rate_leaves_the_moments_unbatched():
    def run(library):
        def step(rate):
            return first_step(library.adamw(rate), random_tree(0), random_tree(1))

        return jax.vmap(step, out_axes=(0, None))(jnp.array([0.1, 0.2]))

    assert_close(by_kernel(lambda: run(jax_mta)), run(optax))


@every_op
def test_eval_shape_runs_nothing(make):
    trees, before = (random_tree(0), random_tree(1)), jax_mta.launch_counts()
    ours, theirs = (jax.eval_shape(lambda: first_step(make(x), *trees)) for x in (jax_mta, optax))  # noqa: B023
    assert_same_types(ours, theirs)
    assert jax_mta.launch_counts() == before


@every_shape_of_step
def test_checkify(make):
    def step(params, grads):
        result = first_step(jax_mta.apply_if_finite(make(jax_mta), 1), params, grads)
        checkify.check(result[1].last_finite, "not finite")
        return result[0]

    checked = jax.jit(checkify.checkify(step, checkify.user_checks | checkify.index_checks))
    params, grads = random_tree(0), random_tree(1)
    error, ours = by_kernel(lambda: checked(params, grads))
    assert error.get() is None
    assert_close(ours, oracle_step(make, params, grads)[0])
    assert "not finite" in checked(params, grads | {"gain": jnp.float32(jnp.nan)})[0].get()


@pytest.mark.sampled(3)
@every_op
def test_grad_through_two_steps(make):
    def run(library):
        def loss(params, grads):
            step = make_step(tx)
            params, _ = step(*step(params, tx.init(params), grads), params)
            return sum(jnp.sum(leaf**2) for leaf in params.values())

        tx = make(library)
        return jax.jit(jax.grad(loss, (0, 1)))(random_tree(0), random_tree(1))

    with jax.default_device(jax.devices("cpu")[0]), reference_reasons() as reasons:
        assert_close(run(jax_mta), run(optax), 2e-3)
    assert any("differentiated" in reason for reason in reasons)


def test_grad_of_the_learning_rate_is_finite_where_a_gradient_is_zero():
    def slope(library):
        def loss(rate):
            tx, params, grads = library.adam(rate), jnp.ones(3), jnp.arange(3.0)
            step = make_step(tx)
            return step(*step(params, tx.init(params), grads), grads)[0].sum()

        return jax.grad(loss)(0.1)

    assert slope(jax_mta) == pytest.approx(float(slope(optax)), rel=1e-5)


def test_grad_of_clip_is_finite_at_zero():
    clip = jax_mta.clip_by_global_norm(1.0)
    slope = jax.grad(lambda g: clip.update(g, optax.EmptyState())[0].sum())(jnp.zeros(3))
    assert slope.tolist() == [1, 1, 1]


@every_op
def test_tpu_lowering_has_no_custom_call(make):
    def step(params):
        params, state = first_step(jax_mta.apply_if_finite(make(jax_mta), 1), params, params)
        return jax_mta.foreach.norm(jax_mta.foreach.exp(params)), state

    with reference_reasons() as reasons:
        lowered = jax.jit(step).trace(random_tree(0)).lower(lowering_platforms=("tpu",))
    assert "custom_call" not in lowered.as_text()
    assert any("no kernels" in reason for reason in reasons)


@every_shape_of_step
def test_export(make):
    step = jax.jit(lambda params, grads: first_step(make(jax_mta), params, grads)[0])
    trees, here = (random_tree(0), random_tree(1)), jax.export.default_export_platform()
    with pytest.raises(ValueError, match="jax_mta_"):
        jax.export.export(step)(*trees)
    exported = jax.export.export(step, disabled_checks=jax_mta.export_checks())(*trees)
    loaded, expected = jax.export.deserialize(exported.serialize()), oracle_step(make, *trees)[0]
    assert_close(by_kernel(lambda: loaded.call(*trees)), expected)

    with reference_reasons() as reasons:
        portable = jax.export.export(step, platforms=(here, "tpu"))(*trees)
    assert_close(portable.call(*trees), expected)
    assert our_calls(portable.mlir_module()) == []
    assert any("several platforms" in reason for reason in reasons)


def test_an_exported_step_leaves_its_inputs_alone():
    tx, params = clip_adamw(jax_mta), random_tree(0)
    step = jax.jit(make_step(tx))
    arguments = params, tx.init(params), random_tree(1)
    exported = jax.export.export(step, disabled_checks=jax_mta.export_checks())(*arguments)
    assert_close(by_kernel(lambda: exported.call(*arguments)), step(*arguments))
    assert_close(arguments[:2], (random_tree(0), tx.init(params)), 0)


CACHED_STEP = """
import sys, jax, jax_mta, support
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
tx, params = jax_mta.apply_if_finite(support.OPS["lamb"](jax_mta), 1), support.random_tree(0)
step, state, events = jax.jit(support.make_step(tx)), tx.init(params), []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event.split("/")[-1]))
params, _ = support.by_kernel(lambda: step(params, state, params))
print(events.count("cache_hits"), events.count("cache_misses"), params["gain"])
"""


def test_the_persistent_cache_hits_in_a_second_process(tmp_path):
    runs = [run_python("-c", CACHED_STEP, tmp_path, cwd=ROOT / "tests") for _ in range(2)]
    first, second = (run.stdout.split() for run in runs)
    assert first[:2] == ["0", "1"], runs[0].stderr
    assert second == ["1", "0", first[2]]


def test_symbolic_shapes_take_the_reference():
    tx = optax.chain(jax_mta.clip_by_global_norm(1.0), jax_mta.sgd(1.0))
    like = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), jnp.float32)
    exported = jax.export.export(jax.jit(lambda p: first_step(tx, p, p)[0]))(like)
    np.testing.assert_allclose(exported.call(jnp.array([3.0, 4.0])), [2.4, 3.2], rtol=1e-6)
