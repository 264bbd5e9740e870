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
DECORATE = "put @jax_mta.fuse on the step"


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


@pytest.mark.parametrize(
    ("tx", "named", "by_xla"),
    [
        (clip_adamw(optax), "Optax's clip_by_global_norm", 32),
        (optax.chain(jax_mta.clip_by_global_norm(1.0), optax.adamw(0.1)), "scale_by_adam", 28),
    ],
)
def test_an_optimizer_that_is_not_ours_is_counted_and_the_decorator_takes_it(
    tx, named, by_xla, capsys
):
    found = explain(tx)
    (advice,) = found.advice
    assert DECORATE in advice and any(named in place for place in found.xla_work)
    assert (found.xla_bytes, found.least_bytes) == (by_xla * ELEMENTS, 32 * ELEMENTS)
    assert "times the least" not in capsys.readouterr().out

    decorated = explain(tx, jax_mta.fuse(make_step(tx)))
    assert_at_the_least(decorated)
    assert decorated.bytes_moved == found.least_bytes


# The optimizer, how the step differs, where XLA's part is from without a compiler, and the bytes.
NEIGHBOURS = {
    "a division": (OURS, divided, "test_advice.py:", 32),
    "a link in front": (
        optax.chain(optax.add_decayed_weights(0.1), jax_mta.adam(0.1)),
        None,
        "Optax's",
        28,
    ),
    "a link behind": (optax.chain(OURS, optax.scale(0.5)), None, "Optax's apply_updates", 32),
    "Optax's clip": (
        optax.chain(optax.clip_by_global_norm(1.0), jax_mta.adamw(0.1)),
        None,
        "Optax's",
        32,
    ),
    "where": (OURS, undone, "whole_steps.py:", 32),
    "cond": (OURS, branched, "test_advice.py:", 32),
    "Optax's guard": (optax.apply_if_finite(OURS, 3), None, "Optax's apply_if_finite", 32),
    "Optax's MultiSteps": (optax.MultiSteps(OURS, 4), None, "Optax's MultiSteps", 44),
}


@pytest.mark.parametrize("name", NEIGHBOURS)
def test_the_swap_alone_moves_the_least(name):
    tx, step, _, least = NEIGHBOURS[name]
    assert_at_the_least(found := explain(tx, step))
    assert found.bytes_moved == least * ELEMENTS


@pytest.mark.parametrize("name", sorted(NEIGHBOURS.keys() - {"cond", "Optax's guard"}))
def test_without_a_compiler_xlas_part_is_counted_and_named(name, built_in_only, capsys):
    tx, step, named, least = NEIGHBOURS[name]
    found = explain(tx, step and (lambda *arguments: step(*arguments)))
    assert any(named in place for place in found.xla_work), found.xla_work
    assert found.xla_bytes >= 28 * ELEMENTS and found.least_bytes == least * ELEMENTS
    assert any("is built-in" in str(route.reason) for route in found.routes)
    printed = capsys.readouterr().out
    assert not any(words in printed for words in (DECORATE, "times the least", "Nothing to"))


def cumulated(tree, params):
    return jax.tree.map(lambda leaf: jnp.cumsum(leaf, 0), tree)


def looped(tree, params):
    return jax.lax.fori_loop(0, 3, lambda _, x: optax.tree.scale(0.5, x), tree)


@pytest.mark.parametrize("decorate", [lambda step: step, jax_mta.fuse], ids=["swap", "decorator"])
@pytest.mark.parametrize("link", [cumulated, looped])
def test_work_that_no_kernel_has_is_counted_and_named(link, decorate, capsys):
    tx = optax.chain(jax_mta.adam(0.1), optax.stateless(link))
    found = explain(tx, decorate(make_step(tx)))
    assert found.xla_bytes >= 4 * ELEMENTS and found.bytes_moved > found.least_bytes
    assert any("test_advice.py" in place for place in found.xla_work)
    printed = capsys.readouterr().out
    assert not any(words in printed for words in (DECORATE, "times the least", "Nothing to"))


def test_an_addition_outside_of_the_optimizers_shard_map_is_xlas():
    tx, mesh = jax_mta.adam(0.1), jax.make_mesh((2,), ("x",), devices=jax.devices("cpu")[:2])

    def step(params, state, grads):
        updates, state = jax.shard_map(tx.update, in_specs=P(), out_specs=P())(grads, state)
        return optax.apply_updates(params, updates), state

    with jax.set_mesh(mesh):
        found = explain(tx, step, SHAPES | {"large": (300, 300)})
    assert {route.leaves: route.kernel for route in found.routes} == {
        ("['large']",): False,
        ("['b']", "['w']"): True,
    }
    assert "add in Optax's apply_updates" in found.xla_work


def test_stock_muon_gets_the_advice_to_swap_it():
    stock, ours = (
        explain(tx, jax_mta.fuse(make_step(tx)), {"v": (128, 256), "w": (128, 256)})
        for tx in (optax.contrib.muon(0.1), jax_mta.muon(0.1))
    )
    (advice,) = stock.advice
    assert stock.stacks and "jax_mta.muon" in advice
    assert ours.stacks and not ours.advice


def test_it_says_which_leaves_muon_takes(capsys):
    shapes = {"embedding": (9, 8), "stack": (2, 8, 8), "layers": [{"w": (8, 8), "b": (8,)}] * 3}
    explain(jax_mta.muon(0.1), shapes=shapes)
    printed = capsys.readouterr().out
    assert "muon orthogonalizes: ['embedding'], ['layers'][*]['w'] (3)." in printed
    assert "muon leaves to AdamW: ['layers'][*]['b'] (3), ['stack']." in printed


@pytest.mark.parametrize("library", [jax_mta, optax])
def test_the_least_under_vmap(library):
    tx = optax.chain(optax.clip_by_global_norm(1.0), library.adam(0.1))
    params = random_tree(0, {name: (4, *shape) for name, shape in SHAPES.items()})
    step = jax.jit(jax.vmap(make_step(tx)), donate_argnums=(0, 1))
    found = jax_mta.explain(step, params, jax.vmap(tx.init)(params), params)
    assert found.least_bytes == found.bytes_moved == 32 * 4 * ELEMENTS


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


@pytest.mark.parametrize("wrap", [lambda tx: tx, jax_mta.fuse], ids=["built in", "generated"])
@pytest.mark.parametrize(
    "arrange",
    [lambda new, state, old: (new, state, old), lambda new, state, old: (state, new)],
    ids=["old values too", "another order"],
)
def test_no_way_of_returning_the_results_costs_a_copy(arrange, wrap):
    tx = wrap((optax if wrap is jax_mta.fuse else jax_mta).adam(0.1))
    found = explain(tx, lambda params, *rest: arrange(*make_step(tx)(params, *rest), params))
    assert_at_the_least(found)
    assert found.copied_bytes == 0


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
    assert (DECORATE in str(found.advice)) == (found.xla_bytes > 0) == (library is optax)
    assert_at_the_least(jax_mta.explain(donating(jax_mta.fuse(step)), initial(tx), batch()))


def test_a_jit_with_compiler_options():
    options = {"xla_embed_ir_in_executable": True}
    assert explain(clip_adamw(optax), compiler_options=options).xla_bytes == 32 * ELEMENTS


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


@pytest.mark.parametrize("tx", [OURS, clip_adamw(optax)], ids=["ours", "optax"])
def test_constants_that_are_computed_while_tracing_are_no_part_of_the_update(tx):
    def step(params, state, grads):
        with jax.ensure_compile_time_eval():  # As for the frequencies of rotary embeddings.
            frequencies = 1 / 100 ** (jnp.arange(8.0) / 8)
        return *make_step(tx)(params, state, grads), frequencies

    assert explain(tx, step) == explain(tx)
