"""`fuse`: what it joins, what it leaves to XLA, and how it sits among other transformations."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import (
    COMPILED_SHAPES,
    OPS,
    array_work,
    assert_close,
    assert_first_step_routes,
    assert_one_pass,
    assert_same_bits,
    by_kernel,
    clip_adamw,
    compilations,
    compile_step,
    first_step,
    make_step,
    matrices,
    our_calls,
    random_tree,
    reference_reasons,
    warm_state,
)

import jax_mta
from jax_mta import fuse

PARAMS, GRADS = (random_tree(seed, COMPILED_SHAPES[:2]) for seed in (0, 1))


def by_leaf(function):
    return optax.stateless_with_tree_map(function)


def cautious():
    """A rule that no library has, with state of its own and a mean over each leaf."""

    def update(grads, state, params):
        trace = jax.tree.map(lambda g, t: 0.5 * t + g, grads, state)

        def masked(g, t):
            agrees = (g * t > 0).astype(g.dtype)
            return t * agrees / jnp.maximum(agrees.mean(), 1e-3)

        return jax.tree.map(masked, grads, trace), trace

    return optax.GradientTransformation(optax.tree.zeros_like, update)


def assert_as_unfused(tx, fused=None):
    ours = by_kernel(lambda: first_step(fused or fuse(tx), PARAMS, GRADS))
    assert_close(ours, first_step(tx, PARAMS, GRADS))


LABELS = ["a", "b", "frozen", "a"]
PARTS = {"a": optax.adam(0.1), "b": optax.sgd(0.1, 0.9), "frozen": optax.set_to_zero()}
ONE_PASS = {
    "masked decay": (clip_adamw(optax), ["sum_squares", "generated"]),
    "user rule": (optax.chain(cautious(), optax.scale(-0.1)), ["generated"] * 2),
    "partition": (optax.partition(PARTS, lambda tree: LABELS[: len(tree)]), ["generated"]),
    "nested jit": (by_leaf(jax.jit(lambda g, p: jax.jit(jnp.minimum)(g, p))), ["generated"]),
    "custom derivative": (by_leaf(lambda g, p: jax.nn.relu(g)), ["generated"]),
    "ours alone": (clip_adamw(jax_mta), ["sum_squares", "adam"]),
    "our lamb": (jax_mta.lamb(0.1), ["adam_norms", "adam"]),
    "Optax's clip, our step": (
        optax.chain(optax.clip_by_global_norm(1.0), jax_mta.adamw(0.1)),
        ["sum_squares", "generated"],
    ),
    "our clip, Optax's step": (
        optax.chain(jax_mta.clip_by_global_norm(1.0), optax.adan(0.1)),
        ["sum_squares", "generated"],
    ),
    "ours in the middle": (optax.chain(jax_mta.scale_by_adam(), optax.scale(-1)), ["generated"]),
    "any and max": (
        optax.chain(optax.zero_nans(), by_leaf(lambda g, p: g / jnp.max(jnp.abs(g)))),
        ["generated"] * 2,
    ),
    "unread state": (optax.contrib.prodigy(0.1), ["generated"] * 2),
    "fused twice": (fuse(optax.adam(0.1)), ["generated"]),
}


@pytest.mark.sampled(5)
@pytest.mark.parametrize(("tx", "calls"), ONE_PASS.values(), ids=ONE_PASS)
def test_only_kernels_touch_the_arrays(tx, calls):
    assert_one_pass(compile_step(fuse(tx)), calls)
    assert_as_unfused(tx)


WRAPPERS = {
    "our clip": lambda tx: optax.chain(jax_mta.clip_by_global_norm(1.0), tx),
    "skipping": lambda tx: jax_mta.apply_if_finite(tx, 2),
    "loss scaling": lambda tx: jax_mta.with_loss_scaling(
        optax.chain(jax_mta.clip_by_global_norm(1.0), tx)
    ),
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
@pytest.mark.parametrize("inside", [False, True])
def test_our_wrappers_join_the_pass(wrap, inside):
    tx = optax.adabelief(0.1)
    fused = fuse(wrap(tx)) if inside else wrap(fuse(tx))
    assert_one_pass(compile_step(fused), ["sum_squares", "generated"])
    assert_as_unfused(wrap(tx), fused)


@pytest.mark.parametrize("wrap", [jax_mta.apply_if_finite, optax.apply_if_finite])
def test_a_skipped_step_changes_nothing(wrap):
    inner = optax.adan(0.1)
    for tx in (fuse(wrap(inner, 2)), wrap(fuse(inner), 2)):
        state, step = warm_state(tx, PARAMS), jax.jit(make_step(tx))
        params, skipped = step(PARAMS, state, [GRADS[0], GRADS[1].at[3].set(jnp.nan)])
        assert_same_bits((params, skipped.inner_state), (PARAMS, state.inner_state))
        assert_close(step(PARAMS, state, GRADS), first_step(wrap(inner, 2), PARAMS, GRADS))


def test_leaves_of_several_dtypes_share_a_launch():
    dtypes = [jnp.float32, jnp.bfloat16, jnp.float16, jnp.float32]
    params, grads = (random_tree(seed, [(3, 50), (70,), (9, 9), (5,)], dtypes) for seed in (0, 1))
    tx = optax.adamw(0.1, eps=1e-3, weight_decay=0.1, mask=matrices)
    arguments = params, warm_state(tx, params), grads
    step = jax.jit(make_step(fuse(tx)))
    assert jax_mta.explain(step, *arguments).launches == 1
    # Op by op, JAX rounds after each operation, as the kernel does.
    assert_close(by_kernel(lambda: step(*arguments)), make_step(tx)(*arguments), 1e-5)


def test_what_is_not_elementwise_stays_with_xla():
    def sorted_matrices(g, p):
        return 2 * (jnp.cumsum(g * p, 0) if g.ndim == 2 else g)

    tx = optax.chain(optax.clip_by_global_norm(1.0), optax.trace(0.9), by_leaf(sorted_matrices))
    routes_of = jax_mta.explain(make_step(fuse(tx)), PARAMS, tx.init(PARAMS), GRADS).routes
    found = {(route.op, route.kernel): route for route in routes_of}
    assert found["sum_squares", True].leaves == ("[0]", "[1]")
    assert found["generated", True].leaves == ("[1]",)
    assert found["generated", False].leaves == ("[0]",)
    assert "cumsum" in found["generated", False].reason
    assert_close(first_step(fuse(tx), PARAMS, GRADS), first_step(tx, PARAMS, GRADS))


def test_kernels_run_on_both_sides_of_a_matmul():
    def precondition(g, p):
        return g @ jnp.eye(g.shape[-1])[::-1] * 0.5

    tx = optax.chain(optax.trace(0.9), by_leaf(precondition))
    ours = first_step(fuse(tx), PARAMS, GRADS)
    assert_close(ours, first_step(tx, PARAMS, GRADS))
    assert our_calls(compile_step(fuse(tx)).as_text()) == ["generated"] * 2


def test_a_later_link_joins_the_pass():
    tx = optax.chain(fuse(optax.adam(0.1)), optax.scale(0.5))
    assert_one_pass(compile_step(tx), ["generated"])


def test_frozen_and_empty_leaves_make_no_call():
    assert our_calls(compile_step(fuse(optax.set_to_zero())).as_text()) == []
    for params in ({}, [jnp.zeros(0), None]):
        tx = fuse(clip_adamw(optax))
        step = jax.jit(make_step(tx)).lower(params, tx.init(params), params)
        assert our_calls(step.as_text()) == []
        assert_close(first_step(tx, params, params), first_step(clip_adamw(optax), params, params))


def test_the_scalars_of_many_leaves_are_vectors():
    def size(leaves):
        params, tx = [jnp.ones(2 + i) for i in range(leaves)], fuse(OPS["lamb"](optax))
        text = jax.jit(make_step(tx)).lower(params, tx.init(params), params).as_text()
        return text.count("stablehlo.")

    assert size(40) < size(10) + 10


def test_extra_arguments_reach_the_transformation():
    tx = optax.chain(optax.polyak_sgd(), optax.contrib.reduce_on_plateau())

    def step(tx, value):
        return tx.update(GRADS, tx.init(PARAMS), PARAMS, value=value, unused="text")

    assert_close(by_kernel(lambda: jax.jit(lambda v: step(fuse(tx), v))(2.0)), step(tx, 2.0))


def test_parameters_need_not_be_like_the_updates():
    tx, params = optax.lookahead(optax.sgd(0.1), 1, 0.5), optax.LookaheadParams(PARAMS, GRADS)
    assert_close(
        by_kernel(lambda: first_step(fuse(tx), params, GRADS)), first_step(tx, params, GRADS)
    )


def test_callbacks_run_once_and_collectives_are_seen():
    seen = []

    def averaged(grads, params):
        jax.debug.callback(seen.append, params[1][0])
        return jax.lax.pmean(grads, "batch")

    def run(tx):
        step = jax.vmap(lambda g: first_step(tx, PARAMS, g), axis_name="batch")
        return step(jax.tree.map(lambda *xs: jnp.stack(xs), GRADS, PARAMS))

    tx = optax.chain(optax.stateless(averaged), optax.adam(0.1))
    ours = run(fuse(tx))
    jax.effects_barrier()
    assert seen == [PARAMS[1][0]]
    assert_close(ours, run(tx))


def test_derivatives_are_those_of_the_original():
    tx = by_leaf(lambda g, p: jax.lax.stop_gradient(g) * p + optax.scale_gradient(g, 3.0))

    def slopes(tx):
        return jax.grad(lambda p, g: first_step(tx, p, g)[0][1].sum(), (0, 1))(PARAMS, GRADS)

    assert_close(slopes(fuse(tx)), slopes(tx))


def test_eager_steps_compile_once_and_see_changed_python_values():
    rate = [0.1]
    tx = fuse(by_leaf(lambda g, p: -rate[0] * g))
    for rate[0] in (0.1, 0.2, 0.3):
        with compilations() as compiled:
            updates, _ = by_kernel(lambda: tx.update(GRADS, (), PARAMS))
        assert_close(updates, [-rate[0] * g for g in GRADS])
        assert not compiled or rate[0] == 0.1


def test_python_that_needs_values_still_runs_eagerly():
    tx = fuse(by_leaf(lambda g, p: g if g.sum() > 1e9 else -g))
    with reference_reasons() as reasons:
        assert_same_bits(tx.update(GRADS, (), PARAMS)[0], [-g for g in GRADS])
    assert len(reasons) == 1 and "needs the values" in reasons[0]


def test_leaves_that_no_kernel_takes():
    params = [jnp.ones(4, jnp.complex64), jnp.ones(()), np.ones(5, np.float32)]
    tx = optax.adam(0.1)
    assert_close(first_step(fuse(tx), params, params), first_step(tx, params, params))
    routes = {"[0]": "complex64", "[1]": "one element", "[2]": None}
    if jax.__version_info__ >= (0, 12, 1):  # It updates complex arrays apart from their gradient.
        routes |= dict.fromkeys(["params[0]"], "complex64")
    assert_first_step_routes(routes, fuse(tx), params, params)


@pytest.mark.parametrize(
    ("added", "leaf", "state"),
    [(lambda g: 1.0, None, None), (jnp.cumsum, "goes into cumsum", "fuse it with cumsum")],
)
def test_state_that_is_updated_apart_from_its_leaf_is_named(added, leaf, state):
    def update(grads, state, params):
        new = {"sum": 0.9 * state["sum"] + added(grads["w"])}
        return {"w": -0.1 * grads["w"]}, new

    tx = optax.GradientTransformation(lambda params: {"sum": jnp.ones(8)}, update)
    params = {"w": jnp.arange(8.0)}
    assert_close(first_step(fuse(tx), params, params), first_step(tx, params, params))
    assert_first_step_routes({"['w']": leaf, "state['sum']": state}, fuse(tx), params, params)


def test_more_arrays_than_a_kernel_takes():
    tx = optax.chain(*[optax.trace(0.5)] * 11)
    assert_close(first_step(fuse(tx), PARAMS, GRADS), first_step(tx, PARAMS, GRADS))
    assert_first_step_routes(dict.fromkeys(["[0]", "[1]"], "12 arrays"), fuse(tx), PARAMS, GRADS)
    tx = optax.chain(*[optax.trace(0.5)] * 10)
    assert_as_unfused(tx)
    assert array_work(compile_step(fuse(tx))) == []


def test_bad_input():
    with pytest.raises(TypeError, match=r"jax_mta.fuse: tx is <class 'function'>"):
        fuse(optax.adam)
    tx = fuse(optax.adam(0.1))
    with pytest.raises(ValueError, match=r"arity|length|structure"):
        tx.update(GRADS[:1], tx.init(PARAMS), PARAMS)


def test_extra_arguments_pass_through_a_wrapper_that_does_not_declare_them():
    def update(grads, state, params=None, *, scale=1.0, **_):
        return optax.tree.scale(scale, grads), state

    tx = optax.MultiSteps(optax.GradientTransformationExtraArgs(lambda _: (), update), 1)
    for wrapped in (fuse(tx), jax_mta.with_shardings(tx, GRADS[0].sharding)):
        updates, _ = wrapped.update(GRADS, tx.init(PARAMS), PARAMS, scale=0.25)
        assert_close(updates, [0.25 * g for g in GRADS])
    plain = optax.scale(2.0)
    assert_close(fuse(plain).update(GRADS, (), scale=3)[0], [2 * g for g in GRADS])


def test_explain_names_what_xla_runs_in_a_cond():
    tx = fuse(optax.apply_if_finite(by_leaf(lambda g, p: jnp.cumsum(g, 0)), 1))
    found = jax_mta.explain(make_step(tx), PARAMS, tx.init(PARAMS), GRADS)
    assert any("cumsum" in place for place in found.xla_work) and found.xla_bytes


def test_a_partly_mapped_vmap_inside_shard_map():
    mesh = jax.make_mesh((2,), ("x",), devices=jax.devices("cpu")[:2])
    trees = jax.device_put(random_tree(0, [(4, 5), (6, 2, 5)]), jax.NamedSharding(mesh, jax.P("x")))

    def run(tx):
        step = jax.vmap(lambda p, g: first_step(tx, p, g)[0], (None, 0), 0)
        return jax.jit(jax.shard_map(step, mesh=mesh, out_specs=jax.P("x")))(*trees)

    assert_close(by_kernel(lambda: run(fuse(optax.adam(0.1)))), run(optax.adam(0.1)))
