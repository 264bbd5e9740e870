"""`fuse` around a step: what joins the optimizer's pass."""

import functools

import hypothesis
import jax
import jax.numpy as jnp
import optax
import pytest
from hypothesis import strategies as st
from jax.flatten_util import ravel_pytree
from support import array_work, clip_adamw, matrices, our_calls, random_tree
from whole_steps import (
    SHAPES,
    TX,
    all_finite,
    applied,
    assert_agrees,
    assert_passes,
    batch,
    donating,
    initial,
    leaf_work,
    model_loss,
    train_step,
    where,
)

import jax_mta


def by_hand(tree):
    return jnp.sqrt(sum(jnp.vdot(leaf, leaf) for leaf in jax.tree.leaves(tree)))


def rms(leaf):
    return jnp.sqrt(jnp.mean(leaf**2))


LOGS = {
    "optax": optax.tree.norm,
    "ours": jax_mta.global_norm,
    "by hand": by_hand,
    "ravel": lambda tree: jnp.linalg.norm(ravel_pytree(tree)[0]),
    "rms by leaf": lambda tree: jax.tree.map(rms, tree),
    "norms by leaf": lambda tree: jax.tree.map(jnp.linalg.norm, tree),
    "maximum": lambda tree: jnp.max(jnp.stack([abs(x).max() for x in jax.tree.leaves(tree)])),
}


def logging(log):
    def apply(state, grads):
        new, updates = applied(state, grads)
        return new, list(map(log, (grads, updates, new["params"])))

    return apply


def plain(state, grads, tx=TX):
    return applied(state, grads, tx)[0], ()


def without_params(state, grads, tx):
    updates, opt = tx.update(grads, state["opt"])
    return state | {"params": optax.apply_updates(state["params"], updates), "opt": opt}, ()


def clipped_outside(state, grads, tx):
    norm = by_hand(grads)
    return plain(state, jax.tree.map(lambda g: g * jnp.minimum(1, 0.5 / norm), grads), tx)[0], norm


def averaged(state, grads, apply=plain):
    new, log = apply(state, grads)
    return new | {"average": optax.incremental_update(new["params"], state["average"], 0.1)}, log


def with_a_target(state, grads):
    new, log = plain(state, grads)
    count = optax.tree.get(new["opt"][1][0], "count")
    return new | {"average": optax.periodic_update(new["params"], state["average"], count, 2)}, log


def divided(state, grads, apply=plain):
    return apply(state, jax.tree.map(lambda g: g / 4, grads))


def undone(state, grads, apply=plain):
    new, log = apply(state, grads)
    return where(all_finite(grads), new, state), log


def under_cond(state, grads, apply=plain):
    return jax.lax.cond(all_finite(grads), lambda: apply(state, grads)[0], lambda: state), ()


def with_tx(tx, apply=plain):
    return functools.partial(apply, tx=tx), tx


def labels(tree):
    return {name: name[0] for name in tree}


ADAM = optax.adam(0.01, eps=1e-4)
EVERYTHING = functools.partial(averaged, apply=logging(optax.tree.norm))
# Each with its optimizer, and the number of its passes.
STEPS = {
    "plain": (plain, TX, 2),
    **{f"logs {name}": (logging(log), TX, 2) for name, log in LOGS.items()},
    "no params": (*with_tx(ADAM, without_params), 1),
    "clip outside": (*with_tx(ADAM, clipped_outside), 2),
    "links after": (*with_tx(optax.chain(ADAM, optax.scale(0.5), optax.ema(0.5))), 1),
    "masked": (*with_tx(optax.masked(ADAM, matrices)), 1),
    "frozen": (*with_tx(optax.partition({"w": TX, "b": optax.set_to_zero()}, labels)), 2),
    "average": (averaged, TX, 2),
    "target": (with_a_target, TX, 2),
    "divided": (divided, TX, 2),
    "where": (undone, TX, 2),
    "cond": (under_cond, TX, 2),
    "apply_if_finite": (*with_tx(optax.apply_if_finite(TX, 3)), 2),
    "MultiSteps": (*with_tx(optax.MultiSteps(TX, 2)), 2),
    "together": (functools.partial(undone, apply=EVERYTHING), TX, 2),
    "our optimizer": (*with_tx(clip_adamw(jax_mta, eps=1e-4)), 2),
}
GUARDED = "where", "cond", "apply_if_finite", "together"


def whole(apply):
    def step(state, x):
        loss, grads = jax.value_and_grad(model_loss)(state["params"], x)
        new, log = apply(state, grads)
        return new, (loss, log)

    return step


@pytest.mark.parametrize("name", STEPS)
def test_a_whole_step(name):
    apply, tx, passes = STEPS[name]
    batches = [batch(1), batch(2) * (jnp.nan if name in GUARDED else 1), batch(3)]
    assert_agrees(whole(apply), initial(tx), batches)
    assert_passes(whole(apply), passes, initial(tx), batch())


@pytest.mark.parametrize("name", STEPS)
def test_a_function_that_only_applies_gradients_is_in_place(name):
    apply, tx, passes = STEPS[name]
    step = donating(jax_mta.fuse(apply))
    compiled = step.lower(initial(tx), random_tree(1, SHAPES)).compile()
    assert len(our_calls(compiled.as_text())) == passes
    assert array_work(compiled) == []


def test_the_check_for_leaf_work_sees_optaxs():
    assert leaf_work(donating(train_step).lower(initial(), batch()).compile())


@pytest.mark.parametrize("wrapper", [optax.apply_if_finite, optax.MultiSteps])
def test_a_wrapper_with_a_cond_under_fuse_of_a_transformation(wrapper):
    tx = jax_mta.fuse(wrapper(TX, 2))
    compiled = donating(functools.partial(plain, tx=tx)).lower(initial(tx), initial()["params"])
    assert len(our_calls(compiled.as_text())) == 2 and array_work(compiled.compile()) == []


def test_bf16_parameters_with_f32_updates():
    def step(state, x):
        grads = jax.grad(model_loss)(optax.tree.cast(state["params"], jnp.float32), x)
        return plain(state, grads)

    state = initial() | {"params": initial(dtype=jnp.bfloat16)["params"]}
    assert_agrees(step, state, [batch()], tolerance=1e-4)
    compiled = donating(jax_mta.fuse(plain)).lower(state, random_tree(1, SHAPES)).compile()
    assert len(our_calls(compiled.as_text())) == 2 and array_work(compiled) == []


def test_the_upcast_of_a_gradient_is_the_kernels():
    def step(state, x):
        half = functools.partial(optax.tree.cast, dtype=jnp.bfloat16)
        grads = jax.grad(lambda p: model_loss(half(p), half(x)).astype("f4"))(state["params"])
        return plain(state, grads)

    text = donating(jax_mta.fuse(step)).lower(initial(), batch()).as_text()
    calls = [line for line in text.splitlines() if "@jax_mta" in line]
    assert len(calls) == 2 and all("24x40xbf16" in line for line in calls)


@pytest.mark.parametrize(
    "options",
    [
        {"master_weights": True},
        {"stochastic_rounding": True},
        {"moments": "int8"},
        {"packed": True},
    ],
    ids=lambda options: next(iter(options)),
)
def test_our_options_inside(options):
    tx = clip_adamw(jax_mta, **options)

    def apply(state, grads):
        new, updates = applied(state, grads, tx)
        new["average"] = optax.incremental_update(new["params"], state["average"], 0.5)
        return where(all_finite(grads), new, state), optax.tree.norm(updates).astype(jnp.bfloat16)

    state, grads = initial(tx, jnp.bfloat16), random_tree(1, SHAPES, jnp.bfloat16)
    assert_agrees(apply, state, [grads, optax.tree.scale(jnp.inf, grads)], tolerance=1e-2)
    assert array_work(donating(jax_mta.fuse(apply)).lower(state, grads).compile()) == []


def test_microbatches_are_added_up_by_xla_and_divided_by_the_kernel():
    def step(state, xs):
        def add(total, x):
            return optax.tree.add(total, jax.grad(model_loss)(state["params"], x)), None

        return divided(state, jax.lax.scan(add, optax.tree.zeros_like(state["params"]), xs)[0])

    xs = jnp.stack([batch(seed) for seed in range(4)])
    assert_agrees(step, initial(), [xs, -xs])
    compiled = donating(jax_mta.fuse(step)).lower(initial(), xs).compile()
    assert len(our_calls(compiled.as_text())) == 2
    assert not [work for work in leaf_work(compiled) if "div" in work]


def test_a_second_model_that_reads_the_first_ones_new_parameters():
    def step(states, x):
        critic, _ = train_step(states[0], x)
        loss = lambda p: model_loss(p, x) * model_loss(critic["params"], x)  # noqa: E731
        return (critic, plain(states[1], jax.grad(loss)(states[1]["params"]))[0]), ()

    assert_agrees(step, (initial(), initial()), [batch(1), batch(2)])
    assert_passes(step, 4, (initial(), initial()), batch())


def test_the_model_is_left_as_it_is():
    def model_equations(step):
        eqns = jax.make_jaxpr(step)(initial(), batch()).eqns
        return [eqn.primitive for eqn in eqns if "jvp" in str(eqn.source_info.name_stack)]

    assert model_equations(jax_mta.fuse(train_step)) == model_equations(train_step) != []


RANDOM_OPTIMIZERS = [TX, optax.sgd(0.1, 0.9), optax.lamb(0.01, eps=1e-4), jax_mta.adagrad(0.1)]


@hypothesis.settings(max_examples=10)
@hypothesis.given(
    st.sampled_from(RANDOM_OPTIMIZERS),
    st.sampled_from([lambda tx, _: tx, optax.MultiSteps, optax.apply_if_finite]),
    st.lists(st.tuples(st.sampled_from(list(LOGS)), st.integers(0, 3)), max_size=3),
    st.lists(st.sampled_from([averaged, divided, undone, under_cond]), max_size=3, unique=True),
    st.sampled_from([donating, jax.jit]),
)
def test_random_steps(inner, wrapper, logs, layers, wrap):
    tx = wrapper(inner, 2)

    def apply(state, grads):
        new, updates = applied(state, grads, tx)
        trees = grads, updates, state["params"], new["params"]
        return new, [LOGS[name](trees[which]) for name, which in logs]

    for layer in layers:
        apply = functools.partial(layer, apply=apply)
    assert_agrees(whole(apply), initial(tx), [batch(seed) for seed in range(3)], wrap, 1e-5)
