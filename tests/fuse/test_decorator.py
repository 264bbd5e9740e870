"""`fuse` around a step: signatures, JAX's transformations, and what must stay untouched."""

import functools
import gc
import inspect
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P
from support import assert_close, assert_same_bits, by_kernel, our_calls, reference_reasons
from whole_steps import (
    applied,
    assert_agrees,
    assert_passes,
    batch,
    donating,
    initial,
    leaf_work,
    model_loss,
    run,
    train_step,
)

import jax_mta
from jax_mta._fuse.program import Program

BATCHES = [batch(1), batch(2)]


def stacked(tree, count):
    return jax.tree.map(lambda leaf: jnp.stack([leaf] * count), tree)


def test_static_and_donated_arguments_by_name():
    def step(x, state, *, mode):
        """Its docstring."""
        return train_step(state, x if mode == "plain" else -x)

    fused = jax_mta.fuse(step)
    assert (fused.__name__, fused.__doc__) == ("step", "Its docstring.")
    assert inspect.signature(fused) == inspect.signature(step)
    state = initial()
    jitted = jax.jit(fused, static_argnames="mode", donate_argnames="state")
    actual = by_kernel(lambda: jitted(batch(), state, mode="negated"))
    assert state["params"]["w1"].is_deleted()
    assert_close(actual, jax.jit(train_step)(initial(), -batch()))


def test_arguments_that_are_not_donated_are_kept():
    state = initial()
    by_kernel(lambda: jax.jit(jax_mta.fuse(train_step))(state, batch()))
    assert_same_bits(state, initial())


def test_a_method_and_results_that_are_no_arrays():
    class Trainer:
        @functools.partial(jax.jit, static_argnums=0)
        def step(self, state, x):
            result, word, same = self.inner(state, x)
            assert word == "done" and same is x
            return result

        @jax_mta.fuse
        def inner(self, state, x):
            return train_step(state, x), "done", x

    actual = by_kernel(lambda: Trainer().step(initial(), batch()))
    assert_close(actual, jax.jit(train_step)(initial(), batch()))


def test_under_vmap():
    xs = [jnp.stack([x, -x, 2 * x]) for x in BATCHES]
    assert_agrees(train_step, stacked(initial(), 3), xs, lambda f: donating(jax.vmap(f)))


def test_around_vmap():
    xs = [jnp.stack([x, -x, 2 * x]) for x in BATCHES]
    state, step = stacked(initial(), 3), jax.vmap(train_step)
    assert_close(run(donating(jax_mta.fuse(step)), state, xs), run(donating(step), state, xs), 1e-5)


def scanned(step):
    return lambda state, xs: jax.lax.scan(step, state, xs)


def looped(step):
    return lambda state, xs: (jax.lax.fori_loop(0, 2, lambda i, s: step(s, xs[i])[0], state), ())


@pytest.mark.parametrize("loop", [scanned, looped])
def test_under_and_around_a_loop(loop):
    xs = jnp.stack(BATCHES)
    assert_agrees(train_step, initial(), [xs], lambda f: donating(loop(f)))
    assert_agrees(loop(train_step), initial(), [xs])
    assert_passes(loop(train_step), 2, initial(), xs)


def test_around_an_inner_jit():
    assert_passes(jax.jit(train_step), 2, initial(), batch())


def parallel_step(state, x):
    grads = jax.grad(model_loss)(state["params"], x)
    new, updates = applied(state, jax.lax.pmean(grads, "devices"))
    return new, optax.tree.norm(updates)


@pytest.mark.parametrize("donate", [(0,), ()], ids=["donated", "undonated"])
def test_under_pmap(donate):
    devices = jax.devices("cpu")[:2]
    wrap = functools.partial(jax.pmap, axis_name="devices", donate_argnums=donate, devices=devices)
    state, xs = jax.device_get((stacked(initial(), 2), jnp.stack(BATCHES)))
    fused = wrap(jax_mta.fuse(parallel_step))
    assert_close(by_kernel(lambda: fused(state, xs)), wrap(parallel_step)(state, xs), 2e-6)
    work = leaf_work(fused.lower(state, xs).compile())
    assert not [each for each in work if "psum" not in each]


@pytest.mark.parametrize("outside", [False, True], ids=["under", "around"])
def test_with_shard_map(outside):
    mesh = jax.make_mesh((2,), ("devices",), devices=jax.devices("cpu")[:2])
    mapped = functools.partial(jax.shard_map, in_specs=(P(), P("devices")), out_specs=P())
    with jax.set_mesh(mesh):
        state = jax.device_put(initial(), P())
        xs = [jax.device_put(jnp.concatenate(BATCHES), P("devices"))]
        if outside:
            assert_agrees(mapped(parallel_step), state, xs)
        else:
            assert_agrees(parallel_step, state, xs, lambda f: donating(mapped(f)))


def test_callbacks_keys_remat_and_custom_derivatives():
    seen = []

    @jax.custom_vjp
    def halving(x):
        return x

    halving.defvjp(lambda x: (x, None), lambda _, slope: (slope / 2,))

    def step(state, seed):
        key, noise_key = jax.random.split(jax.random.key(seed))

        def loss(params):
            jax.debug.callback(lambda: seen.append("model"), ordered=True)
            x = jax.random.normal(noise_key, (7, 24))
            return jax.checkpoint(model_loss)(jax.tree.map(halving, params), x)

        new, updates = applied(state, jax.grad(loss)(state["params"]))
        jax.debug.callback(lambda x: seen.append(float(x)), optax.tree.norm(updates), ordered=True)
        jax.debug.callback(lambda: seen.append("end"), ordered=True)
        return new, jax.random.key_data(key)

    assert_agrees(step, initial(), [5])
    jax.effects_barrier()
    assert seen[:3] == ["model", pytest.approx(seen[4]), "end"] and len(seen) == 6


def test_the_derivative_of_a_decorated_step():
    def slope(step):
        return jax.jit(jax.grad(lambda x: step(initial(), x)[1]["norms"][1]))(batch())

    assert_close(slope(jax_mta.fuse(train_step)), slope(train_step), 1e-4)


def test_an_eager_call_runs_the_original_once():
    batches = iter(BATCHES)

    @jax_mta.fuse
    def step(state):
        new, metrics = train_step(state, next(batches))
        return new if metrics["loss"] < 1e9 else state

    with reference_reasons() as reasons:
        assert_same_bits(step(initial()), train_step(initial(), BATCHES[0])[0])
    assert len(reasons) == 1 and "not under jit" in reasons[0]


def test_above_the_jit_it_warns():
    step = jax_mta.fuse(donating(train_step))
    with pytest.warns(jax_mta.PerformanceWarning, match="Put @jax.jit above"):
        assert_close(step(initial(), batch()), jax.jit(train_step)(initial(), batch()))
    (advice,) = jax_mta.explain(step, initial(), batch()).advice
    assert "Put @jax.jit above" in advice


def test_around_remat():
    assert_agrees(jax.checkpoint(train_step), initial(), BATCHES)


def test_a_ref_is_changed():
    @jax.jit
    @jax_mta.fuse
    def step(state, x, total):
        new, metrics = train_step(state, x)
        total[...] += metrics["norms"][1]
        return new, metrics

    total = jax.new_ref(jnp.ones(()))
    _, metrics = by_kernel(lambda: step(initial(), batch(), total))
    np.testing.assert_allclose(total[...], 1 + metrics["norms"][1])


def test_a_function_with_no_optimizer_runs_as_it_is():
    step = jax.jit(jax_mta.fuse(jax.value_and_grad(model_loss)))
    assert our_calls(step.lower(initial()["params"], batch()).as_text()) == []
    assert jax_mta.explain(step, initial()["params"], batch()).routes == ()


def test_with_no_compiler_it_warns_once(monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", str(tmp_path / "missing"))
    with jax.default_device(jax.devices("cpu")[0]):
        with pytest.warns(jax_mta.PerformanceWarning, match="XLA runs the original") as caught:
            results = [jax.jit(jax_mta.fuse(train_step))(initial(), batch()) for _ in range(2)]
        assert len(caught) == 1
        assert_close(results[0], jax.jit(train_step)(initial(), batch()))


def test_a_trace_keeps_no_program_alive():
    def programs():
        gc.collect()
        return weakref.WeakSet(each for each in gc.get_objects() if type(each) is Program)

    before = programs()
    tx = jax_mta.fuse(optax.adam(0.1))
    jax.jit(jax_mta.fuse(train_step)).lower(initial(), batch())
    jax.jit(functools.partial(train_step, tx=tx)).lower(initial(tx), batch())
    assert set(programs()) <= set(before)


@pytest.mark.parametrize(
    ("argument", "options", "message"),
    [
        (optax.adam, {}, "Call it first"),
        (optax.MultiSteps, {}, "Call it first"),
        (3, {}, "neither a function nor a transformation"),
        (train_step, {"packed": True}, "packed is for a transformation"),
    ],
)
def test_bad_arguments(argument, options, message):
    with pytest.raises(TypeError, match=message):
        jax_mta.fuse(argument, **options)
