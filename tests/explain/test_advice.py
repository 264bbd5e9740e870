"""`explain` counts XLA's part of an update, and each piece of its advice removes what it names."""

import functools

import jax
import jax.numpy as jnp
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from support import clip_adamw, make_step, random_tree
from whole_steps import all_finite, applied, batch, donating, initial, model_loss, train_step, where

import jax_mta

SHAPES = {"w": (40, 20), "b": (200,)}
ELEMENTS = 1000
OURS = clip_adamw(jax_mta)
DECORATE = "Put @jax_mta.fuse on the step"


def explain(tx, step=None, shapes=SHAPES, dtype=jnp.float32, donate=(0, 1), **options):
    grads = random_tree(1, shapes)
    jitted = jax.jit(step or make_step(tx), donate_argnums=donate, **options)
    return jax_mta.explain(jitted, random_tree(0, shapes, dtype), tx.init(grads), grads)


def assert_at_the_least(found):
    assert (found.advice, found.xla_bytes) == ((), 0)
    assert found.bytes_moved - found.copied_bytes == found.least_bytes > 0


def divided(params, state, grads):
    return make_step(OURS)(params, state, jax.tree.map(lambda grad: grad / 4, grads))


def undone(params, state, grads):
    return where(all_finite(grads), make_step(OURS)(params, state, grads), (params, state))


def branched(params, state, grads):
    skip = lambda params, state, grads: (params, state)  # noqa: E731
    return jax.lax.cond(all_finite(grads), make_step(OURS), skip, params, state, grads)


# The optimizer, how the step differs, what the advice names, and XLA's and the least bytes.
LOSSES = {
    "all is Optax's": (clip_adamw(optax), {}, "no jax_mta call", 32, 32),
    "only the clip is ours": (
        optax.chain(jax_mta.clip_by_global_norm(1.0), optax.adamw(0.1)),
        {},
        "Optax's scale_by_adam",
        28,
        32,
    ),
    "a division": (OURS, {"step": divided}, "test_advice.py:", 8, 32),
    "a link in front": (
        optax.chain(optax.add_decayed_weights(0.1), jax_mta.adam(0.1)),
        {},
        "from Optax's add_decayed_weights.",
        12,
        28,
    ),
    "a link behind": (optax.chain(OURS, optax.scale(0.5)), {}, "Optax's apply_updates", 12, 32),
    "where": (OURS, {"step": undone}, "may be slower than Optax's", 40, 32),
    "cond": (OURS, {"step": branched}, "whole_steps.py:", 4, 32),
    "Optax's guard": (optax.apply_if_finite(OURS, 3), {}, "Optax's apply_if_finite", 16, 32),
    "Optax's MultiSteps": (optax.MultiSteps(OURS, 4), {}, "Optax's MultiSteps", 44, 44),
}


@pytest.mark.parametrize("name", LOSSES)
def test_xlas_part_is_counted_and_the_decorator_removes_it(name, capsys):
    tx, options, named, by_xla, least = LOSSES[name]
    found = explain(tx, **options)
    (advice,) = found.advice
    assert named in advice and DECORATE in advice
    assert (found.xla_bytes, found.least_bytes) == (by_xla * ELEMENTS, least * ELEMENTS)
    assert "times the least" not in capsys.readouterr().out

    decorated = explain(tx, **options | {"step": jax_mta.fuse(options.get("step", make_step(tx)))})
    assert_at_the_least(decorated)
    assert decorated.bytes_moved == found.least_bytes


def test_a_leaf_on_the_reference_counts_as_xlas():
    tx, shapes = optax.chain(jax_mta.adamw(0.1), optax.scale(0.5)), SHAPES | {"large": (300, 300)}
    found = explain(tx, shapes=shapes)
    assert [(route.leaves[0], route.kernel) for route in found.routes] == [
        ("['large']", False),
        ("['b']", True),
    ]
    assert found.xla_bytes == 28 * 300 * 300 + 12 * ELEMENTS


def test_work_that_no_kernel_has_counts_as_xlas():
    tx = optax.adafactor(0.1)
    found = explain(tx, jax_mta.fuse(make_step(tx)), {"w": (128, 256)})
    assert found.calls and not found.advice and found.xla_bytes >= 8 * 128 * 256


def test_stock_muon_gets_the_advice_to_swap_it():
    stock, ours = (
        explain(tx, jax_mta.fuse(make_step(tx)), {"w": (128, 256)})
        for tx in (optax.contrib.muon(0.1), jax_mta.muon(0.1))
    )
    (advice,) = stock.advice
    assert stock.calls and stock.xla_bytes >= 8 * 128 * 256 and "jax_mta.muon" in advice
    assert ours.stacks and not ours.advice


def test_a_large_leaf_that_is_scaled_row_by_row_stays_with_xla():
    """For a kernel, XLA would have to write the scaled gradient out."""
    tx = optax.adafactor(0.1)
    found = explain(tx, jax_mta.fuse(make_step(tx)), {"w": (1024, 1024)})
    assert any("XLA can fuse the two" in str(route.reason) for route in found.routes)


@pytest.mark.parametrize(("per_leaf", "by_xla"), [(False, 4), (True, 12)])
def test_optaxs_clip(per_leaf, by_xla):
    """The kernel takes the scaling of one clip. XLA writes the gradients of several."""

    def chain(library):
        clip = library.clip_by_global_norm(1.0)
        apart = optax.partition(dict.fromkeys(SHAPES, clip), {name: name for name in SHAPES})
        return optax.chain(apart if per_leaf else clip, jax_mta.adamw(0.1))

    found = explain(chain(optax))
    (advice,) = found.advice
    assert advice.endswith("swap it too, for jax_mta.clip_by_global_norm.")
    assert found.bytes_moved == (28 + by_xla) * ELEMENTS
    assert_at_the_least(explain(chain(jax_mta)))


def test_no_params():
    tx = jax_mta.adam(0.1)

    def step(params, state, grads):
        updates, state = tx.update(grads, state)
        return optax.apply_updates(params, updates), state

    assert "traced without params" in explain(tx, step).advice[0]
    assert_at_the_least(explain(tx, jax_mta.fuse(step)))


@pytest.mark.parametrize("library", [jax_mta, optax])
def test_no_donation(library):
    tx = library.adam(0.1)
    step = jax_mta.fuse(make_step(tx))
    (advice,) = explain(tx, step, donate=()).advice
    assert "Donate parameters and state" in advice
    assert_at_the_least(explain(tx, step))


def test_copies_for_a_loop_that_is_given_nothing():
    tx = jax_mta.adam(0.1)

    def steps(params, state, grads):
        return jax.lax.fori_loop(0, 3, lambda _, old: make_step(tx)(*old, grads), (params, state))

    found = explain(tx, steps, donate=())
    assert not any("order" in advice for advice in found.advice)
    assert_at_the_least(explain(tx, steps))


def test_copies_for_an_old_value_that_is_returned():
    tx = jax_mta.adam(0.1)
    found = explain(tx, lambda params, *rest: (*make_step(tx)(params, *rest), params))
    assert found.copied_bytes >= 8 * ELEMENTS
    (advice,) = found.advice
    assert advice.startswith("XLA copies") and "Donate" not in advice


CORRECT = {
    "swapped": OURS,
    "guarded": jax_mta.apply_if_finite(OURS, 3),
    "accumulated": jax_mta.MultiSteps(OURS, 4),
    "fused": jax_mta.fuse(optax.MultiSteps(clip_adamw(optax), 4)),
    "with masters": jax_mta.adamw(0.1, master_weights=True),
}


@pytest.mark.parametrize("name", CORRECT)
def test_a_correct_step_with_a_model_gets_no_advice(name):
    tx, dtype = CORRECT[name], jnp.bfloat16 if name == "with masters" else jnp.float32

    def loss(params, x):
        return model_loss(params, x) + optax.l2_loss(params["w1"]).sum()

    def step(state, x):
        value, grads = jax.value_and_grad(loss)(state["params"], (x - x.mean()) / 255)
        return applied(state, grads, tx)[0], (value, x.max())

    assert_at_the_least(jax_mta.explain(donating(step), initial(tx, dtype), batch()))


@pytest.mark.parametrize("library", [jax_mta, optax])
def test_a_whole_step_with_logs_and_an_average(library):
    tx = clip_adamw(library)
    step = functools.partial(train_step, tx=tx)
    found = jax_mta.explain(donating(step), initial(tx), batch())
    assert DECORATE in found.advice[0] and found.xla_bytes > 0
    assert_at_the_least(jax_mta.explain(donating(jax_mta.fuse(step)), initial(tx), batch()))


def test_a_jit_with_compiler_options():
    options = {"xla_embed_ir_in_executable": True}
    assert explain(OURS, divided, compiler_options=options).xla_bytes == 8 * ELEMENTS


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_xlas_bytes_are_those_of_one_device(axis_type):
    mesh = jax.make_mesh((8,), ("x",), (axis_type,), devices=jax.devices("cpu"))
    tx, params = (
        optax.adam(0.1),
        jax.device_put(random_tree(0, SHAPES), NamedSharding(mesh, P("x"))),
    )
    with jax.set_mesh(mesh):
        found = jax_mta.explain(jax.jit(make_step(tx)), params, tx.init(params), params)
    assert found.bytes_moved == 28 * ELEMENTS // 8


def test_a_function_with_no_update():
    (advice,) = jax_mta.explain(lambda x: x @ x, jnp.ones((3, 3))).advice
    assert "no jax_mta call and no update" in advice
