"""What `explain` says is what ran."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from support import (
    OPS,
    assert_same_bits,
    clip_adamw,
    launches_since,
    make_step,
    our_calls,
    random_tree,
)

import jax_mta

SHAPES = {"w": (40, 20), "b": (200,)}
ELEMENTS = 1000


def explain(tx, step=None, shapes=SHAPES, donate=(0, 1)):
    params = random_tree(0, shapes)
    jitted = jax.jit(step or make_step(tx), donate_argnums=donate)
    return jax_mta.explain(jitted, params, tx.init(params), random_tree(1, shapes))


def summary(explanation):
    return [(route.function, route.op, route.kernel) for route in explanation.routes]


TABLE = """\
function             op           route   leaves  calls  launches  table    moved    least
clip_by_global_norm  sum_squares  kernel       2      1         1    4KB   4.0 kB   4.0 kB
adamw                adam         kernel       2      1         1    4KB  28.0 kB  28.0 kB
The kernels' leaves move 32.0 kB, 1.00 times the least possible.
Nothing to change.
"""


def test_the_table(capsys):
    explanation = explain(clip_adamw(jax_mta))
    assert capsys.readouterr().out == TABLE
    assert explanation.routes[1].leaves == ("['b']", "['w']")


@pytest.mark.parametrize(
    ("name", "per_element"),
    {"sgd": 20, "adagrad": 20, "lion": 20, "amsgrad": 36, "lamb": 40, "lars": 28}.items(),
)
def test_bytes_per_element(name, per_element):
    explanation = explain(OPS[name](jax_mta))
    assert explanation.bytes_moved == explanation.least_bytes == (4 + per_element) * ELEMENTS
    assert explanation.advice == ()


@pytest.mark.sampled
@pytest.mark.parametrize("mode", ["auto", "4k"])
@pytest.mark.parametrize("donate", [(0, 1), ()], ids=["donated", "undonated"])
def test_calls_and_launches_are_those_that_run(mode, donate, kernel_args):
    kernel_args(mode)
    tx, params = OPS["lamb"](jax_mta), random_tree(0, [(2, 3)] * 190)
    step = jax.jit(make_step(tx), donate_argnums=donate)
    arguments = params, tx.init(params), random_tree(1, [(2, 3)] * 190)
    explanation = jax_mta.explain(step, *arguments)
    compiled, before = step.lower(*arguments).compile(), jax_mta.launch_counts()
    jax.block_until_ready(compiled(*arguments))
    small, large, _ = launches_since(before)
    assert explanation.calls == len(our_calls(compiled.as_text()))
    assert explanation.launches == small + large
    assert max(route.table_bytes for route in explanation.routes) == (32764 if large else 4096)


def test_it_runs_nothing_and_sees_through_caches():
    tx, params = clip_adamw(jax_mta), random_tree(0)
    inner = jax.jit(make_step(tx))
    step = jax.jit(lambda *arguments: inner(*arguments), donate_argnums=(0, 1))
    arguments = *step(params, tx.init(params), random_tree(1)), random_tree(1)
    kept, before = jax.tree.map(np.array, arguments), jax_mta.launch_counts()
    first = jax_mta.explain(step, *arguments)
    assert first.calls == 2 and first == jax_mta.explain(step, *jax.eval_shape(lambda: arguments))
    assert_same_bits(arguments, kept)
    assert jax_mta.launch_counts() == before


def test_calls_that_xla_merges_count_once():
    tx = jax_mta.apply_if_finite(clip_adamw(jax_mta), 1)

    def step(params, state, grads):
        norms = jax_mta.global_norm(grads), jax_mta.foreach.global_norm(grads, 1)
        return *make_step(tx)(params, state, grads), norms

    assert [route.op for route in explain(tx, step).routes] == ["sum_squares", "sum_abs", "adam"]


def test_leaves_that_take_the_reference_are_named_with_the_reason(capsys):
    tree = {"real": jnp.ones(3), "complex": jnp.ones(3, jnp.complex64), "whole": jnp.arange(3)}

    def step(tree):
        jax_mta.foreach.exp(tree)  # Dead code.
        return jax_mta.foreach.neg(tree)

    routes = jax_mta.explain(step, tree=tree).routes
    assert {route.function for route in routes} == {"foreach.neg"}
    assert {route.leaves: route.reason for route in routes} == {
        ("['real']",): None,
        ("['complex']",): "no kernel gives complex64",
        ("['whole']",): "no kernel gives int32",
    }
    assert "the reference takes ['whole']: no kernel gives int32." in capsys.readouterr().out


def test_a_differentiated_step():
    tx = jax_mta.adam(0.1)
    slope = jax.grad(lambda p: make_step(tx)(p, tx.init(p), p)[0].sum())
    (route,) = jax_mta.explain(slope, jnp.ones(3)).routes
    assert "differentiated" in route.reason


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_on_a_mesh(axis_type):
    mesh = jax.make_mesh((8,), ("x",), (axis_type,), devices=jax.devices("cpu"))
    tx = jax_mta.apply_if_finite(clip_adamw(jax_mta), 1)
    params = jax.device_put(random_tree(0, SHAPES), NamedSharding(mesh, P("x")))
    with jax.set_mesh(mesh):
        step = jax.jit(make_step(tx), donate_argnums=(0, 1))
        explanation = jax_mta.explain(step, params, tx.init(params), params)
    assert (explanation.calls, explanation.bytes_moved) == (2, 32 * ELEMENTS // 8)
