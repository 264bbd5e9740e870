"""Under JAX's transformations and on several devices: right, and with no gathering."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from support import (
    assert_close,
    by_kernel,
    every_shape_of_step,
    first_step,
    make_step,
    oracle_step,
    our_calls,
    random_tree,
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


def test_offloaded_params_that_the_optimizer_does_not_read():
    tx, grads = jax_mta.adam(0.1), jnp.ones(8)
    params = jax.device_put(grads, grads.sharding.with_memory_kind("pinned_host"))
    ours = by_kernel(lambda: jax.jit(tx.update)(grads, tx.init(grads), params))
    assert_close(ours, optax.adam(0.1).update(grads, tx.init(grads)))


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


@every_shape_of_step
def test_vmap(make, routes):
    def run(library):
        tx = make(library)
        grads = jax.tree.map(lambda a, b: jnp.stack([a, 9 * b], -1), random_tree(1), random_tree(2))
        return jax.vmap(lambda g: first_step(tx, random_tree(0), g), in_axes=-1)(grads)

    assert_close(run(jax_mta), run(optax))
    assert "vmap" in routes.text


def test_vmap_over_the_learning_rate_leaves_the_moments_unbatched():
    def run(library):
        def step(rate):
            return first_step(library.adamw(rate), random_tree(0), random_tree(1))

        return jax.vmap(step, out_axes=(0, None))(jnp.array([0.1, 0.2]))

    assert_close(run(jax_mta), run(optax))


@every_shape_of_step
def test_grad_through_two_steps(make, routes):
    def run(library):
        def loss(params, grads):
            step = make_step(tx)
            params, _ = step(*step(params, tx.init(params), grads), params)
            return sum(jnp.sum(leaf**2) for leaf in params.values())

        tx = make(library)
        return jax.jit(jax.grad(loss, (0, 1)))(random_tree(0), random_tree(1))

    with jax.default_device(jax.devices("cpu")[0]):
        assert_close(run(jax_mta), run(optax), 2e-3)
    assert "differentiated" in routes.text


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


def collectives(compiled):
    return re.findall(r" (all-\w+|collective-\w+|reduce-scatter)(?:-start)?\(", compiled.as_text())


@every_shape_of_step
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_sharded_step_never_gathers(make, axis_type, routes):
    mesh = jax.make_mesh((2, 2), ("x", "y"), (axis_type,) * 2, devices=jax.devices("cpu"))
    shapes, specs = [(8, 6), (8,), (3,)], [P("x", "y"), P("x"), P()]
    shardings = [NamedSharding(mesh, spec) for spec in specs]
    params, grads = (jax.device_put(random_tree(seed, shapes), shardings) for seed in (0, 1))

    def run(library):
        tx = make(library)
        with jax.set_mesh(mesh):
            arguments = params, tx.init(params), grads
            compiled = jax.jit(make_step(tx)).lower(*arguments).compile()
            assert_close(make_step(tx)(*arguments), compiled(*arguments))
            return compiled(*arguments), collectives(compiled)

    (ours, our_collectives), (theirs, their_collectives) = run(jax_mta), run(optax)
    assert_close(ours, theirs)
    assert set(our_collectives) == {"all-reduce"}
    assert len(our_collectives) <= len(their_collectives)
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        assert a.sharding.is_equivalent_to(b.sharding, a.ndim)
    assert "several devices" in routes.text


@every_shape_of_step
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize("context", [True, False], ids=["set_mesh", "no context"])
def test_mesh_of_one_device(make, axis_type, context):
    mesh = jax.make_mesh((1,), ("x",), (axis_type,))
    trees = [random_tree(seed, [(8, 6), (8,)]) for seed in (0, 1)]
    sharded = jax.device_put(trees, NamedSharding(mesh, P("x")))
    with jax.set_mesh(mesh if context else None):
        tx, (params, grads) = make(jax_mta), sharded
        ours = by_kernel(lambda: jax.jit(make_step(tx))(params, warm_state(tx, params), grads))
    assert_close(ours, oracle_step(make, *trees))


@every_shape_of_step
@pytest.mark.parametrize("mapper", ["shard_map", "pmap"])
def test_inside_a_manual_map(make, mapper, routes):
    devices = jax.devices("cpu")
    params, grads = (jax.device_get(random_tree(seed, [(4, 3, 5), (4, 7)])) for seed in (0, 1))

    def run(library):
        def step(params, grads):
            return first_step(make(library), params, grads)[0]

        if mapper == "pmap":
            return jax.pmap(step, devices=devices)(params, grads)
        mesh = jax.make_mesh((4,), ("x",), (AxisType.Auto,), devices=devices)
        mapped = jax.shard_map(step, mesh=mesh, in_specs=P("x"), out_specs=P("x"))
        return jax.jit(mapped)(params, grads)

    assert_close(run(jax_mta), run(optax))
    assert "shard_map or pmap" in routes.text


def test_another_platform_gets_no_custom_call(routes):
    tx, params = jax_mta.adamw(0.1), random_tree(0)
    traced = jax.jit(make_step(tx)).trace(params, tx.init(params), params)
    assert our_calls(traced.lower(lowering_platforms=("tpu",)).as_text()) == []
    assert "no kernels" in routes.text


def test_symbolic_shapes_take_the_reference():
    tx = optax.chain(jax_mta.clip_by_global_norm(1.0), jax_mta.sgd(1.0))
    like = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), jnp.float32)
    exported = jax.export.export(jax.jit(lambda p: first_step(tx, p, p)[0]))(like)
    np.testing.assert_allclose(exported.call(jnp.array([3.0, 4.0])), [2.4, 3.2], rtol=1e-6)
