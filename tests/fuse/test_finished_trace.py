"""The swap alone gives a step all that the decorator does, wherever the step is traced."""

import functools
import gc
import re

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import strategies as st
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from support import (
    array_work,
    assert_close,
    by_kernel,
    make_step,
    our_calls,
    random_tree,
)
from test_steps import LOGS, averaged, divided, plain, under_cond, undone, whole
from whole_steps import SHAPES, applied, batch, donating, initial, leaf_work, model_loss, run

import jax_mta

BATCHES = [batch(1), batch(2)]


def chain(library, name="adamw"):
    return optax.chain(optax.clip_by_global_norm(1.0), getattr(library, name)(0.01, eps=1e-4))


def everything(tx):
    def apply(state, grads):
        new, updates = applied(state, grads, tx)
        return new, list(map(optax.tree.norm, (grads, updates, new["params"])))

    return whole(functools.partial(undone, apply=functools.partial(averaged, apply=apply)))


def stacked(tree):
    return jax.tree.map(lambda leaf: jnp.stack([leaf, leaf + leaf]), tree)


def on_two_devices(step, axis_type=AxisType.Explicit):
    mesh = jax.make_mesh((2,), ("x",), (axis_type,), devices=jax.devices("cpu")[:2])

    def placed(*arguments):
        return jax.shard_map(step, mesh=mesh, in_specs=P(), out_specs=P())(*arguments)

    return placed


def in_a_scan(step):
    return lambda state, x: jax.lax.scan(step, state, jnp.stack([x, -x]))


def in_a_while_loop(step):
    def body(carry):
        return carry[0] + 1, step(carry[1], carry[2])[0], carry[2]

    return lambda state, x: (jax.lax.while_loop(lambda c: c[0] < 2, body, (0, state, x))[1], ())


def in_a_cond(step):
    return lambda state, x: (
        jax.lax.cond(x[0, 0] < 99, lambda: step(state, x)[0], lambda: state),
        (),
    )


def in_a_vmap(step):
    return lambda state, x: jax.vmap(step)(state, stacked(x))


PLACES = {
    "jit": jax.jit,
    "scan": in_a_scan,
    "while": in_a_while_loop,
    "cond": in_a_cond,
    "remat": jax.checkpoint,
    "shard_map": functools.partial(on_two_devices, axis_type=AxisType.Auto),
    "vmap": in_a_vmap,
    "scan in vmap": lambda step: in_a_vmap(in_a_scan(step)),
}


def start(tx, place=""):
    return stacked(initial(tx)) if "vmap" in place else initial(tx)


@pytest.mark.sampled
@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("wrap", ["swap", "fuse"])
def test_a_step_that_a_library_owns_takes_two_passes(wrap, place):
    ours = chain(jax_mta) if wrap == "swap" else jax_mta.fuse(chain(optax))
    step, stock = (donating(PLACES[place](everything(tx))) for tx in (ours, chain(optax)))
    actual = by_kernel(lambda: run(step, start(ours, place), BATCHES))
    assert_close(actual, run(stock, start(ours, place), BATCHES), 1e-5)
    compiled = step.lower(start(ours, place), batch()).compile()
    assert len(our_calls(compiled.as_text())) == 2
    assert place in ("cond", "while") or not leaf_work(compiled)


def test_under_pmap_without_params_no_kernel_is_generated():
    tx = optax.chain(jax_mta.clip_by_global_norm(1.0), jax_mta.adam(0.01))

    def step(params, state, x):
        updates, state = tx.update(jax.lax.psum(jax.grad(model_loss)(params, x), "i"), state)
        return optax.apply_updates(params, updates), state

    mapped = jax.pmap(step, "i", donate_argnums=(0, 1), devices=jax.devices("cpu")[:2])
    state = jax.device_get(stacked(initial(tx)))
    compiled = mapped.lower(state["params"], state["opt"], np.stack(BATCHES)).compile()
    assert our_calls(compiled.as_text()) == ["sum_squares", "adam"]
    assert not [each for each in leaf_work(compiled) if "psum" not in each]


def test_what_is_fused_does_not_depend_on_what_was_traced_before():
    tx = chain(jax_mta)
    update, state = jax.jit(tx.update), initial(tx)
    update(state["params"], state["opt"], state["params"])
    for _ in range(2):
        step = make_step(optax.GradientTransformation(tx.init, update))
        lowered = jax.jit(step, donate_argnums=(0, 1)).lower(
            *[state[x] for x in ("params", "opt", "params")]
        )
        assert our_calls(lowered.as_text()) == ["sum_squares", "generated"]
        assert array_work(lowered.compile()) == []


def test_other_work_in_the_same_jit_is_left_as_it_is():
    def step(tx, state, world):
        noise = jax.random.normal(jax.random.key(0), world.shape)
        world = jnp.clip(0.9 * world + noise, -3, 3)
        new, _ = applied(state, jax.grad(model_loss)(state["params"], world), tx)
        sample = world + 0.1 * jax.grad(model_loss, 1)(new["params"], world)
        score = jnp.tanh(world @ new["params"]["w1"] + new["params"]["b1"]).mean()
        return new, (world + 1, sample, score, world.std())

    def others(tx):
        text = jax.jit(functools.partial(step, tx)).lower(initial(tx), batch()).as_text()
        return sorted(re.findall(r"= (\S+) .*tensor<7x\d+x\w+>$", text, re.MULTILINE)), text

    (ours, text), (theirs, _) = others(chain(jax_mta)), others(chain(optax))
    assert ours == theirs != [] and our_calls(text) == ["sum_squares", "generated"]
    assert not any("tensor<7x" in line for line in text.splitlines() if "@jax_mta" in line)


def test_a_stock_optimizer_for_other_leaves_joins():
    labels = {name: name[0] for name in SHAPES}
    tx = optax.partition({"w": jax_mta.adam(0.01), "b": optax.sgd(0.1, 0.9)}, labels)
    found = jax_mta.explain(donating(whole(functools.partial(plain, tx=tx))), initial(tx), batch())
    assert sum(len(route.leaves) for route in found.routes if route.kernel) == len(SHAPES)


def test_gradients_that_are_accumulated_in_refs():
    def step(tx, state, x):
        refs = jax.tree.map(lambda leaf: jax.new_ref(jnp.zeros_like(leaf)), state["params"])
        for each in x, -x:
            jax.vjp(lambda p, x=each: model_loss(p, x), state["params"])[1].with_refs(refs)(1.0)
        return applied(state, jax.tree.map(jax.freeze, refs), tx)[0], ()

    stock = functools.partial(step, chain(optax))
    expected = run(donating(stock), initial(chain(optax)), BATCHES)
    for ours in jax_mta.fuse(stock), functools.partial(step, chain(jax_mta)):
        assert_close(
            by_kernel(lambda s=ours: run(donating(s), initial(chain(optax)), BATCHES)),
            expected,
            1e-5,
        )
        found = jax_mta.explain(donating(ours), initial(chain(optax)), batch())
        assert (found.calls, found.xla_bytes) == (2, 0)


@pytest.mark.parametrize("place", ["jit", "cond", "shard_map"])
def test_no_array_outlives_its_step(place):
    def live_bytes(library):
        tx = optax.chain(library.clip_by_global_norm(1.0), library.adamw(0.01))
        step, state = jax.jit(PLACES[place](whole(functools.partial(plain, tx=tx)))), initial(tx)
        gc.collect()  # Or an earlier test's arrays might be freed meanwhile.
        before = sum(x.nbytes for x in jax.live_arrays())
        for x in BATCHES:
            state, _ = step(state, x)
        return sum(x.nbytes for x in jax.live_arrays()) - before

    assert live_bytes(jax_mta) <= live_bytes(optax)


@hypothesis.settings(max_examples=12)
@hypothesis.given(
    st.sampled_from(["adamw", "lamb", "rmsprop"]),
    st.sampled_from([lambda tx, _: tx, optax.MultiSteps, optax.apply_if_finite]),
    st.sampled_from(list(LOGS)),
    st.lists(st.sampled_from([averaged, divided, undone, under_cond]), max_size=2, unique=True),
    st.lists(st.sampled_from(list(PLACES)[:-1]), max_size=2, unique=True),
    st.booleans(),
)
def test_random_steps_equal_their_plain_selves(name, wrapper, log, layers, places, decorates):
    def results(library, decorate):
        tx, history = wrapper(chain(library, name), 2), []

        def apply(state, grads):
            new, updates = applied(state, grads, tx)
            return new, LOGS[log](updates)

        for layer in layers:
            apply = functools.partial(layer, apply=apply)
        step = decorate(whole(apply))
        for place in places:
            step = PLACES[place](step)

        def recorded(state, x):
            history.append(step(state, x))
            return history.pop()

        return run(donating(decorate(recorded)), start(tx, "".join(places)), BATCHES)

    library, decorate = (optax, jax_mta.fuse) if decorates else (jax_mta, lambda step: step)
    ours = by_kernel(lambda: results(library, decorate))
    assert_close(ours, results(optax, lambda step: step), 1e-4)


def test_a_population_that_is_split_over_an_explicit_mesh():
    def run(library):
        tx = optax.chain(optax.clip_by_global_norm(1.0), library.adamw(0.1))
        params = random_tree(0, [(2, 3, 5), (2, 4)])
        arguments = jax.device_put((params, jax.vmap(tx.init)(params), params), jax.P("a"))
        return jax.jit(jax.vmap(make_step(tx)))(*arguments)

    with jax.set_mesh(jax.make_mesh((2,), ("a",), devices=jax.devices("cpu")[:2])):
        assert_close(by_kernel(lambda: run(jax_mta)), run(optax))


def test_a_step_that_returns_an_array_of_keys():
    tx, params = jax_mta.adam(0.1), random_tree(0, (4, 5))

    @jax.jit
    def step(params, keys):
        return make_step(tx)(params, tx.init(params), params), keys.reshape(2, 4)

    by_kernel(lambda: step(params, jax.random.split(jax.random.key(0), 8)))


def test_committed_and_uncommitted_arguments_in_another_order_are_not_copied():
    tx, params = jax_mta.adam(0.1), jax.device_put(random_tree(0, (64, 64)), jax.devices()[0])
    step = jax.jit(lambda *xs: make_step(tx)(*xs)[::-1], donate_argnums=(0, 1))
    compiled = step.lower(params, tx.init(jnp.zeros((64, 64))), params).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4096


@pytest.mark.parametrize(
    ("work", "name"), [(lambda x, y: x @ y, "dot_general"), (lambda x, _: jnp.triu(x), "iota")]
)
def test_explain_counts_further_work_on_the_new_parameters(work, name):
    tx, params = jax_mta.adam(0.1), random_tree(0, (128, 64))

    def step(params, state, grads, other):
        params, state = make_step(tx)(params, state, grads)
        return work(params, other), state

    jitted = jax.jit(step, donate_argnums=(0, 1))
    found = jax_mta.explain(jitted, params, tx.init(params), params, jnp.eye(64))
    assert any(name in each for each in found.xla_work) and "Nothing to change" not in str(found)
