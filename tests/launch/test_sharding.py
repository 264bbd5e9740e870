"""On meshes: the kernel runs on each shard, with no more collectives than Optax has."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental import compute_on
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from meshes import (
    LAYOUTS,
    SHAPES,
    SPLIT,
    WHOLE,
    assert_as_optax,
    collectives,
    every_axis_type,
    make_mesh,
    on,
    placed_arguments,
    run_sharded,
)
from support import (
    OPS,
    array_work,
    assert_close,
    assert_same_bits,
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
    warm_state,
)

import jax_mta
from jax_mta import foreach


def told(tx, mesh, layout, given_grads=True):
    of_grads, of_moments = (on(mesh, specs) for specs in LAYOUTS[layout])
    options = {"grad_shardings": of_grads} if layout == "zero-1" and given_grads else {}
    return jax_mta.with_shardings(tx, of_moments, **options) if mesh.auto_axes else tx


@pytest.mark.sampled
@every_shape_of_step
@every_axis_type
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_kernel_runs_on_each_shard(make, axis_type, layout, devices):
    mesh = make_mesh(axis_type, devices)
    ours = by_kernel(lambda: run_sharded(told(make(jax_mta), mesh, layout), mesh, layout))
    assert_as_optax(ours, run_sharded(make(optax), mesh, layout))
    if layout != "zero-1":  # There the parameters are sliced.
        assert array_work(ours[1]) == []


@pytest.mark.sampled(3)
@every_op
def test_every_op_on_a_mesh(make):
    mesh = make_mesh(AxisType.Explicit)
    ours = by_kernel(lambda: run_sharded(make(jax_mta), mesh, "both"))
    assert_as_optax(ours, run_sharded(make(optax), mesh, "both"))


@every_axis_type
@pytest.mark.parametrize("is_told", [True, False], ids=["shardings given", "none given"])
def test_check_clip_and_logged_norm_are_one_all_reduce_and_all_devices_skip(axis_type, is_told):
    mesh, tx = make_mesh(axis_type), jax_mta.apply_if_finite(clip_adamw(jax_mta), 3)
    tx = told(tx, mesh, "both") if is_told else tx
    params, state, grads = placed_arguments(tx, mesh, "both")
    spoiled = np.array(grads[0])
    spoiled[-1, -1] = np.nan  # On one device alone.
    grads[0] = jax.device_put(spoiled, grads[0].sharding)

    def step(params, state, grads):
        norm = jax_mta.global_norm(
            grads, shardings=on(mesh, LAYOUTS["both"][0]) if is_told else None
        )
        return *make_step(tx)(params, state, grads), norm

    compiled = jax.jit(step).lower(params, state, grads).compile()
    new_params, new_state, _ = by_kernel(lambda: compiled(params, state, grads))
    assert_same_bits((new_params, new_state.inner_state), (params, state.inner_state))
    assert not any(shard.data for shard in new_state.last_finite.addressable_shards)
    assert collectives(compiled) == {"all-reduce": 1}
    assert our_calls(compiled.as_text()) == ["sum_squares", "adam"]


@pytest.mark.sampled
@every_shape_of_step
@every_axis_type
@pytest.mark.parametrize("context", [True, False], ids=["set_mesh", "no context"])
def test_a_mesh_of_one_needs_no_shardings(make, axis_type, context):
    mesh, tx = make_mesh(axis_type, [jax.devices()[:1]]), make(jax_mta)
    arguments = placed_arguments(tx, mesh, "both")
    with jax.set_mesh(mesh if context else None):
        ours = by_kernel(lambda: jax.jit(make_step(tx))(*arguments))
    assert_close(ours, oracle_step(make, random_tree(0, SHAPES), random_tree(1, SHAPES)))


@pytest.mark.sampled
@every_shape_of_step
@every_axis_type
def test_eager_steps_take_the_kernel(make, axis_type):
    mesh, tx = make_mesh(axis_type), make(jax_mta)
    arguments = placed_arguments(tx, mesh, "both")
    with jax.set_mesh(mesh):
        ours = by_kernel(lambda: make_step(tx)(*arguments))
    assert_close(ours, oracle_step(make, random_tree(0, SHAPES), random_tree(1, SHAPES)))
    assert ours[0][0].sharding.is_equivalent_to(arguments[0][0].sharding, 2)


@pytest.mark.sampled
@every_shape_of_step
@every_axis_type
@pytest.mark.parametrize("placed", ["params", "grads", "one leaf"])
def test_eager_steps_with_some_arrays_off_the_mesh(make, axis_type, placed):
    sharding = NamedSharding(make_mesh(axis_type), P("data"))
    trees = {name: random_tree(seed, SHAPES[:2]) for seed, name in enumerate(["params", "grads"])}
    for name, tree in trees.items():
        for index in range(2 if name == placed else placed == "one leaf"):
            tree[index] = jax.device_put(tree[index], sharding)

    tx = make(jax_mta)
    state = jax.device_get(warm_state(tx, random_tree(0, SHAPES[:2])))  # As from a checkpoint.
    arguments = trees["grads"], state, trees["params"]
    ours = tx.update(*arguments)
    assert_close(ours, make(optax).update(*jax.device_get(arguments)))
    assert ours[0][0].sharding.is_equivalent_to(sharding, 2)


@every_axis_type
@pytest.mark.parametrize("layout", ["data parallel", "fsdp", "zero-1"])
def test_a_whole_training_step(axis_type, layout):
    mesh = make_mesh(axis_type)
    batch = jax.device_put(random_tree(2, (8, 32)), NamedSharding(mesh, P("data")))

    def loss(params, x):
        if mesh.explicit_axes:
            params = jax.sharding.reshard(params, P())
        return jnp.mean((jnp.tanh(x @ params[0] / 9) @ params[1] + params[2]) ** 2) + params[3][0]

    def run(tx):
        def step(params, state, x):
            new_params, state = make_step(tx)(params, state, jax.grad(loss)(params, x))
            if mesh.explicit_axes:
                new_params = jax.sharding.reshard(new_params, LAYOUTS[layout][0])
            return new_params, state

        arguments = placed_arguments(tx, mesh, layout)[:2]
        with jax.set_mesh(mesh):
            jitted = jax.jit(step, out_shardings=jax.tree.map(lambda x: x.sharding, arguments))
            compiled = jitted.lower(*arguments, batch).compile()
            return compiled(*arguments, batch), compiled

    ours = by_kernel(lambda: run(told(clip_adamw(jax_mta), mesh, layout, given_grads=False)))
    assert_as_optax(ours, run(clip_adamw(optax)))


def test_shardings_may_be_specs_or_a_prefix():
    mesh = make_mesh(AxisType.Auto)
    expected = run_sharded(clip_adamw(optax), mesh, "data parallel")
    for shardings in (P(), WHOLE, NamedSharding(mesh, P())):
        tx = jax_mta.with_shardings(clip_adamw(jax_mta), shardings)
        assert_as_optax(by_kernel(lambda tx=tx: run_sharded(tx, mesh, "data parallel")), expected)


def test_wrong_shardings_cost_time_but_give_the_right_result():
    mesh = make_mesh(AxisType.Auto)
    tx = told(OPS["lamb"](jax_mta), mesh, "tensor parallel")
    ours, _ = by_kernel(lambda: run_sharded(tx, mesh, "fsdp"))
    assert_close(ours, run_sharded(OPS["lamb"](optax), mesh, "fsdp")[0])


@pytest.mark.parametrize(
    ("shardings", "message"),
    [
        (P("data"), r"leaf \[3]: .*divi"),
        (P(None, None), r"leaf \[2]: .* more axes"),
        (P(P.UNCONSTRAINED), r"leaf \[0]: .* unconstrained"),
        (["data"] * 4, r"leaf \[0]: its sharding is <class 'str'>"),
        (WHOLE[:3], r"differ in structure: leaf \[3]"),
    ],
)
def test_bad_shardings(shardings, message):
    tx = jax_mta.with_shardings(jax_mta.adam(0.1), shardings)
    with pytest.raises((TypeError, ValueError), match=f"jax_mta.with_shardings: .*{message}"):
        run_sharded(tx, make_mesh(AxisType.Auto), "fsdp")


@pytest.mark.sampled
@every_shape_of_step
@pytest.mark.parametrize("mapper", ["shard_map", "unchecked", "pmap"])
def test_inside_a_manual_map(make, mapper, devices):
    devices = list(np.ravel(devices))
    shapes = [(len(devices), 3, 5), (len(devices), 7)]
    params, grads = (jax.device_get(random_tree(seed, shapes)) for seed in (0, 1))

    def run(library):
        def step(params, grads):
            # The first leaf's gradient is the same on all devices.
            return first_step(make(library), params, [jax.lax.pmean(grads[0], "x"), grads[1]])[0]

        if mapper == "pmap":
            return jax.pmap(step, "x", devices=devices)(params, grads)
        mesh = jax.make_mesh((len(devices),), ("x",), (AxisType.Auto,), devices=devices)
        specs = {"in_specs": P("x"), "out_specs": P("x"), "check_vma": mapper == "shard_map"}
        return jax.jit(jax.shard_map(step, mesh=mesh, **specs))(params, grads)

    assert_close(by_kernel(lambda: run(jax_mta)), run(optax))


@every_shape_of_step
def test_a_donated_step_in_pmap_copies_nothing(make, devices):
    tx, devices = make(jax_mta), list(np.ravel(devices))
    params = jax.device_get(random_tree(0, [(len(devices), *shape) for shape in SHAPES]))
    arguments = params, jax.device_get(jax.vmap(tx.init)(params)), params
    step = jax.pmap(make_step(tx), devices=devices, donate_argnums=(0, 1))
    assert array_work(step.lower(*arguments).compile()) == []
    assert_close(by_kernel(lambda: step(*arguments)), jax.vmap(make_step(make(optax)))(*arguments))


@every_shape_of_step
def test_data_parallel_shard_map_keeps_its_state_replicated(make):
    mesh = make_mesh(AxisType.Explicit)

    def run(tx):
        def step(params, state, grads):
            return make_step(tx)(params, state, jax.lax.pmean(grads, "data"))

        params, state, _ = placed_arguments(tx, mesh, "data parallel")
        grads = random_tree(1, [(4 * rows, *rest) for rows, *rest in SHAPES])
        arguments = params, state, jax.device_put(grads, NamedSharding(mesh, P("data")))
        mapped = jax.shard_map(step, mesh=mesh, in_specs=(P(), P(), P("data")), out_specs=P())
        compiled = jax.jit(mapped, donate_argnums=(0, 1)).lower(*arguments).compile()
        return compiled(*arguments), compiled

    assert_as_optax(by_kernel(lambda: run(make(jax_mta))), run(make(optax)))


@every_shape_of_step
def test_seeds_split_over_devices_need_no_collective(make):
    mesh, shapes = make_mesh(AxisType.Explicit), [(8, 5, 7), (8, 3)]
    trees = [random_tree(seed, shapes) for seed in (0, 1)]

    def step(library):
        return jax.jit(jax.vmap(lambda p, g: first_step(make(library), p, g)[0]))

    sharded = jax.device_put(trees, NamedSharding(mesh, P("data")))
    with jax.set_mesh(mesh):
        compiled = step(jax_mta).lower(*sharded).compile()
        ours = by_kernel(lambda: compiled(*sharded))
    assert_close(ours, step(optax)(*trees))
    assert not collectives(compiled)


@pytest.mark.parametrize(
    ("function", "all_reduces"),
    [
        (lambda tree: foreach.lerp(tree, foreach.exp(tree), [0.1, 0.2, 0.3, 0.4]), 0),
        (foreach.norm, 1),
        (foreach.max, 1),
        (foreach.global_max, 1),
        (foreach.all_finite, 1),
        (lambda tree: foreach.global_norm(tree, 1), 1),
        (jax_mta.global_norm, 1),
    ],
)
def test_list_operations_on_partly_replicated_leaves(function, all_reduces):
    tree = random_tree(0, SHAPES)
    sharded = jax.device_put(tree, on(make_mesh(AxisType.Explicit), LAYOUTS["both"][0]))
    compiled = jax.jit(function).lower(sharded).compile()
    assert_close(by_kernel(lambda: compiled(sharded)), function(tree))
    assert collectives(compiled) == collections.Counter({"all-reduce": all_reduces})


def test_a_nan_on_one_device_reaches_every_maximum():
    leaf = np.arange(8, dtype=np.float32)
    leaf[2] = np.nan
    sharded = jax.device_put(leaf, NamedSharding(make_mesh(AxisType.Explicit), P("data")))
    assert all(np.isnan(s.data) for s in by_kernel(lambda: foreach.max(sharded)).addressable_shards)


@pytest.mark.sampled
@every_shape_of_step
@every_axis_type
def test_state_offloaded_to_the_host(make, axis_type, devices):
    mesh = make_mesh(axis_type, devices)

    def run(tx):
        params, state, grads = placed_arguments(tx, mesh, "fsdp")
        on_device = jax.tree.map(lambda leaf: leaf.sharding, state)
        on_host = jax.tree.map(lambda s: s.with_memory_kind("pinned_host"), on_device)

        def step(params, state, grads):
            params, state = make_step(tx)(params, jax.device_put(state, on_device), grads)
            return params, jax.device_put(state, on_host)

        jitted = jax.jit(step, donate_argnums=(0, 1), out_shardings=(on(mesh, SPLIT), on_host))
        return jitted(params, jax.device_put(state, on_host), grads)

    def kinds(tree):
        return [leaf.sharding.memory_kind for leaf in jax.tree.leaves(tree)]

    theirs, ours = run(make(optax)), by_kernel(lambda: run(told(make(jax_mta), mesh, "fsdp")))
    assert_close(ours, theirs)
    assert kinds(ours) == kinds(theirs) and set(kinds(ours[1])) == {"pinned_host"}


def test_a_step_computed_on_the_host():
    def on_host(library):
        tx, params = clip_adamw(library), random_tree(0, SHAPES)
        decorator = getattr(compute_on, "compute_on2", compute_on.compute_on)
        moved = decorator(compute_type="device_host", out_memory_spaces=jax.memory.Space.Device)
        arguments = params, warm_state(tx, params), random_tree(1, SHAPES)
        return jax.jit(moved(jax.jit(make_step(tx)))), arguments

    (ours, arguments), (theirs, _) = on_host(jax_mta), on_host(optax)
    assert_close(ours(*arguments), theirs(*arguments))
    (adam,) = [route for route in jax_mta.explain(ours, *arguments).routes if route.op == "adam"]
    assert len(adam.leaves) == 4 and "compute_on" in adam.reason


def test_offloaded_params_that_the_optimizer_does_not_read():
    tx, grads = jax_mta.adam(0.1), jnp.ones(8)
    params = jax.device_put(grads, grads.sharding.with_memory_kind("pinned_host"))
    ours = by_kernel(lambda: jax.jit(tx.update)(grads, tx.init(grads), params))
    assert_close(ours, optax.adam(0.1).update(grads, tx.init(grads)))


@pytest.mark.skipif("jax_partitioning" not in jax.config.values, reason="this JAX has no such mode")
@pytest.mark.parametrize(
    "make",
    [
        clip_adamw,
        lambda lib: jax_mta.fuse(clip_adamw(optax)) if lib is jax_mta else clip_adamw(lib),
    ],
    ids=["swap", "fuse"],
)
def test_where_jax_splits_each_operation_itself(make):
    mesh = make_mesh(AxisType.Explicit)
    expected, _ = run_sharded(make(optax), mesh, "fsdp")
    arguments = placed_arguments(make(optax), mesh, "fsdp")
    jax.config.update("jax_partitioning", True)
    try:
        with jax.set_mesh(mesh), reference_reasons() as reasons:
            actual = jax.jit(make_step(make(jax_mta)))(*arguments)
    finally:
        jax.config.update("jax_partitioning", False)
    assert_close(actual, expected)
    assert "jax_partitioning is on" in reasons
