"""On an Auto mesh with no shardings given: Optax's values, shardings and collectives, by kernel."""

import functools
import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from auto_steps import CASES, assert_trains_as_optax
from hypothesis import given
from hypothesis import strategies as st
from jax.lax import with_sharding_constraint
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from meshes import (
    LAYOUTS,
    SHAPES,
    assert_as_optax,
    collectives,
    make_mesh,
    on,
    placed_arguments,
    run_sharded,
)
from support import (
    OPS,
    OPTIMIZERS,
    array_work,
    assert_close,
    by_kernel,
    clip_adamw,
    every_shape_of_step,
    first_step,
    make_step,
    our_calls,
    random_tree,
    run_python,
)

import jax_mta
from benchmarks import topology
from benchmarks.transformer import Transformer
from jax_mta import foreach
from jax_mta._launch.partitioning import partitioner

MESH = make_mesh(AxisType.Auto)


@pytest.mark.sampled
@every_shape_of_step
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_kernel_runs_on_each_shard(make, layout):
    ours = by_kernel(lambda: run_sharded(make(jax_mta), MESH, layout))
    assert_as_optax(ours, run_sharded(make(optax), MESH, layout))
    if layout != "zero-1":  # There the parameters are sliced.
        assert array_work(ours[1]) == []


@pytest.mark.sampled(4)
@pytest.mark.parametrize("case", CASES)
def test_a_whole_step(case):
    assert_trains_as_optax(case, ["swap", "decorator", *["fuse"] * ("context" in CASES[case])])


@pytest.mark.parametrize("name", ["sgd", "clip+adamw"])
def test_the_state_keeps_its_sharding_beside_gradients_that_are_split_otherwise(name):
    stored = [P(("data", "model")), P("data", "model"), P(None, "data"), P("data")]
    used = [P("model"), P("model", "data"), P(None, "model"), P(None, "data")]
    params, grads = (random_tree(seed, [(16, 24)] * 4) for seed in (0, 1))
    params, grads = jax.device_put((params, grads), (on(MESH, stored), on(MESH, used)))
    tx = OPTIMIZERS[name](jax_mta)
    compiled = jax.jit(make_step(tx)).lower(params, tx.init(params), grads).compile()
    ours = by_kernel(lambda: compiled(params, tx.init(params), grads))
    theirs = jax.jit(make_step(OPTIMIZERS[name](optax)))(params, tx.init(params), grads)
    assert_close(ours, theirs)
    arrays = [leaf for leaf in jax.tree.leaves(ours) if leaf.ndim]
    assert [leaf.sharding.spec for leaf in arrays] == stored * (len(arrays) // 4)


def test_a_transformer_is_split_as_beside_optax():
    def exchanges(contender):
        model, devices = Transformer(1, 128, 64, 16), jax.devices("cpu")
        layout = topology.LAYOUTS["fsdp"]
        return topology.whole_step(model, layout, contender, devices)["collective_bytes"]

    ours, theirs = exchanges("jax_mta"), exchanges("optax")
    assert ours.pop("all-reduce") <= theirs.pop("all-reduce")
    assert ours == theirs


AXES = st.permutations(["x", "y", "z"])
LEAVES = st.lists(
    st.tuples(st.integers(1, 9), st.integers(1, 9), AXES, st.integers(0, 5)), min_size=1, max_size=3
)


@given(LEAVES, st.booleans())
def test_sums_count_each_element_once_however_it_is_split(leaves, is_partly_manual):
    mesh = Mesh(np.take(jax.devices("cpu"), [[[3, 1], [0, 2]], [[7, 6], [4, 5]]]), ("x", "y", "z"))
    specs = []
    for _, _, axes, kind in leaves:
        a, b, *c = (axis for axis in axes if axis != "y" or not is_partly_manual)
        specs.append([P(), P(a), P(None, a), P(a, b), P((a, b)), P(a, (b, *c))][kind])

    def sums(tree):
        # A padded element is a zero, which this makes the largest of all.
        tree = with_sharding_constraint([-leaf - 1 for leaf in tree], specs)
        by_hand = jax_mta.fuse(lambda tree: ([x + 1 for x in tree], [(x + 1).sum() for x in tree]))
        return jnp.stack([*foreach.max(tree), foreach.global_norm(tree, 1), *by_hand(tree)[1]])

    # Whole numbers, so that the order of a sum does not matter. Each of "y" has its own.
    trees = [
        [k + np.arange(m * n, dtype="f4").reshape(m, n) for m, n, *_ in leaves] for k in (1, 2)
    ]
    expected = [
        [*(-1 - x.min() for x in tree), sum((x + 1).sum() for x in tree), *(-x.sum() for x in tree)]
        for tree in trees[: 1 + is_partly_manual]
    ]
    function, tree = sums, trees[0]
    if is_partly_manual:
        function = jax.shard_map(sums, in_specs=P("y"), out_specs=P("y"), axis_names={"y"})
        tree = list(map(np.concatenate, zip(*trees, strict=True)))
    with jax.set_mesh(mesh):
        actual = by_kernel(lambda: jax.jit(function)(tree))
    np.testing.assert_array_equal(actual, np.ravel(expected))


def test_sums_are_exchanged_only_along_the_axes_that_split_leaves():
    tree = jax.device_put(random_tree(0, SHAPES), on(MESH, LAYOUTS["tensor parallel"][0]))
    text = jax.jit(jax_mta.global_norm).lower(tree).compile().as_text()
    assert re.findall(r"replica_groups=(\S+),", text) == ["{{0,1},{2,3},{4,5},{6,7}}"]


@every_shape_of_step
def test_a_mesh_with_explicit_and_auto_axes(make):
    mesh = Mesh(MESH.devices, MESH.axis_names, (AxisType.Explicit, AxisType.Auto))
    ours = by_kernel(lambda: run_sharded(make(jax_mta), mesh, "both"))
    assert_as_optax(ours, run_sharded(make(optax), mesh, "both"))
    assert array_work(ours[1]) == []


def test_the_norms_before_an_update_share_one_all_reduce_and_those_after_it_another():
    tx = clip_adamw(optax)

    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        params = optax.apply_updates(params, updates)
        norms = list(map(optax.tree.norm, (grads, updates, params)))
        return params, state, norms, jax.tree.map(jnp.linalg.norm, updates)

    arguments = placed_arguments(tx, MESH, "both")
    compiled = jax.jit(jax_mta.fuse(step)).lower(*arguments).compile()
    assert_close(by_kernel(lambda: compiled(*arguments)), jax.jit(step)(*arguments))
    assert collectives(compiled) == {"all-reduce": 2}


def test_loss_scaling():
    tx = jax_mta.with_loss_scaling(clip_adamw(jax_mta))
    params, grads = random_tree(0, SHAPES), random_tree(1, SHAPES)
    sharded = jax.device_put((params, grads), (on(MESH, LAYOUTS["both"][0]),) * 2)
    assert_close(by_kernel(lambda: first_step(tx, *sharded)), first_step(tx, params, grads))


@pytest.mark.parametrize("layout", ["both", "zero-1"])
def test_multi_steps(layout):
    def run(library):
        tx = library.MultiSteps(clip_adamw(library), 2)
        params, state, grads = placed_arguments(tx, MESH, layout)
        state = state._replace(mini_step=state.mini_step + 1)
        compiled = jax.jit(make_step(tx), donate_argnums=1).lower(params, state, grads).compile()
        return compiled(params, state, grads), compiled

    assert_as_optax(by_kernel(lambda: run(jax_mta)), run(optax))


@pytest.mark.parametrize(
    ("function", "all_reduces"),
    [
        (lambda tree: foreach.lerp(tree, foreach.abs(tree), [0.1, 0.2, 0.3, 0.4]), 0),
        (lambda tree: jax_mta.tree_map(lambda x: x * x + 1, tree), 0),
        (foreach.norm, 1),
        (foreach.global_max, 1),
        (foreach.all_finite, 1),
    ],
)
def test_list_operations(function, all_reduces):
    tree = random_tree(0, SHAPES)
    sharded = jax.device_put(tree, on(MESH, LAYOUTS["both"][0]))
    compiled = by_kernel(lambda: (c := jax.jit(function).lower(sharded).compile(), c(sharded)))[0]
    for actual, leaf in zip(jax.tree.leaves(compiled(sharded)), sharded, strict=False):
        assert not actual.ndim or actual.sharding.is_equivalent_to(leaf.sharding, leaf.ndim)
    assert_close(compiled(sharded), function(tree))
    assert list(collectives(compiled).elements()) == ["all-reduce"] * all_reduces


@pytest.mark.sampled
@every_shape_of_step
@pytest.mark.parametrize("spec", [P("data"), P("data", "model"), P(None, "data")], ids=str)
def test_vmap(make, spec):
    trees = [random_tree(seed, [(8, 4, 7), (8, 12)]) for seed in (0, 1)]
    sharded = jax.device_put(trees, NamedSharding(MESH, spec))

    def run(library):
        step = jax.jit(jax.vmap(lambda p, g: first_step(make(library), p, g)[0]))
        compiled = step.lower(*sharded).compile()
        return compiled(*sharded), compiled

    assert_as_optax(by_kernel(lambda: run(jax_mta)), run(optax))


def test_f64():
    with jax.enable_x64(True):
        tree = random_tree(0, SHAPES, jnp.float64)
        sharded = jax.device_put(tree, on(MESH, LAYOUTS["both"][0]))
        ours = by_kernel(lambda: first_step(OPS["lamb"](jax_mta), sharded, sharded))
        assert_close(ours, first_step(OPS["lamb"](optax), tree, tree), 1e-12)


@pytest.mark.parametrize("fuse_is_outside", [False, True])
def test_with_shardings_in_either_order_with_fuse(fuse_is_outside):
    tx, shardings = clip_adamw(optax), on(MESH, LAYOUTS["both"][0])
    if fuse_is_outside:
        ours = jax_mta.fuse(jax_mta.with_shardings(tx, shardings))
    else:
        ours = jax_mta.with_shardings(jax_mta.fuse(tx), shardings)
    assert_as_optax(
        by_kernel(lambda: run_sharded(ours, MESH, "both")), run_sharded(tx, MESH, "both")
    )


def test_explain_counts_one_devices_bytes():
    def explained(tx):
        step = jax.jit(make_step(tx), donate_argnums=(0, 1))
        return jax_mta.explain(step, *placed_arguments(tx, MESH, "both"))

    tx = clip_adamw(jax_mta)
    assert explained(tx) == explained(jax_mta.with_shardings(tx, on(MESH, LAYOUTS["both"][0])))


def reference_with_one_warning(run, cause):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ours, _ = run(), run()
    assert [each.category for each in caught] == [jax_mta.PerformanceWarning]
    assert cause in str(caught[0].message) and "with_shardings" in str(caught[0].message)
    assert our_calls(ours[1].as_text()) == []
    return ours


@every_shape_of_step
def test_a_jax_without_the_partitioners_names_takes_the_reference(make, monkeypatch):
    monkeypatch.delattr("jax._src.xla_bridge.register_plugin_callbacks")
    monkeypatch.setattr(partitioner, "_problems", [])
    partitioner.register([], None)
    run = functools.partial(run_sharded, make(jax_mta), MESH, "both")
    ours = reference_with_one_warning(run, "register_plugin_callbacks")
    assert_as_optax(ours, run_sharded(make(optax), MESH, "both"))


def test_leaves_on_different_meshes_take_the_reference():
    other = Mesh(MESH.devices.reshape(2, 4), ("a", "b"))
    shardings = [NamedSharding(MESH, P("model", "data")), NamedSharding(other, P("b"))]
    tree = jax.device_put(random_tree(0, SHAPES[:2]), shardings)

    def run(tx):
        compiled = jax.jit(make_step(tx)).lower(tree, tx.init(tree), tree).compile()
        return compiled(tree, tx.init(tree), tree), compiled

    ours = reference_with_one_warning(lambda: run(jax_mta.adam(0.1)), "different meshes")
    assert_as_optax(ours, run(optax.adam(0.1)))


def test_an_export_that_keeps_its_checks_takes_the_reference():
    tree = jax.device_put(random_tree(0, SHAPES), on(MESH, LAYOUTS["both"][0]))
    jax_mta.export_checks()  # As for another export.
    with pytest.warns(jax_mta.PerformanceWarning, match="export_checks"):
        exported = jax.export.export(norm := jax.jit(jax_mta.global_norm), platforms=["cpu"])(tree)
    assert_close(exported.call(tree), optax.tree.norm(tree))
    assert not our_calls(exported.mlir_module())

    export = jax.export.export(norm, platforms=["cpu"], disabled_checks=jax_mta.export_checks())
    assert_close(by_kernel(lambda: export(tree).call(tree)), optax.tree.norm(tree))


ON_A_MESH = """
import pathlib, sys, jax, numpy as np, optax, jax_mta
jax.config.update("jax_num_cpu_devices", 4)
mesh = jax.sharding.Mesh(jax.devices("cpu"), ("data",))
ones = jax.device_put(np.ones((8, 2), "f4"), jax.NamedSharding(mesh, jax.P("data")))
tx = optax.chain(jax_mta.clip_by_global_norm(1.0), jax_mta.fuse(optax.sgd(2.0)))

@jax.jit
def step(params, grads):
    return optax.apply_updates(params, tx.update(grads, tx.init(params), params)[0])

events, file = [], pathlib.Path(sys.argv[1], "exported")
jax.monitoring.register_event_listener(lambda name, **_: events.append(name.split("/")[-1]))
if file.exists():
    print(jax.export.deserialize(file.read_bytes()).call(ones, ones).sharding.spec, end=" ")
    print(np.unique(jax.export.deserialize(file.read_bytes()).call(ones, ones)), end=" ")
else:
    export = jax.export.export(step, platforms=["cpu"], disabled_checks=jax_mta.export_checks())
    file.write_bytes(export(ones, ones).serialize())
events.clear()
print(np.unique(step(ones, ones)), events.count("cache_hits"), jax_mta.launch_counts().launches_4k)
"""


def test_a_second_process_hits_the_persistent_cache_and_runs_an_export(tmp_path):
    cache = {
        "JAX_PLATFORMS": "cpu",
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "cache"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    first, second = (run_python("-c", ON_A_MESH, tmp_path, **cache) for _ in range(2))
    assert first.stdout == "[0.5] 0 8\n", first.stderr
    assert second.stdout == "P('data',) [0.5] [0.5] 1 24\n", second.stderr


@pytest.mark.parametrize("flag", [False, None], ids=["off", "removed"])
def test_the_flag_for_shardy_counts_only_where_jax_obeys_it(flag, monkeypatch):
    name = "jax_use_shardy_partitioner"
    values = {key: value for key, value in jax.config.values.items() if key != name}
    monkeypatch.setattr(type(jax.config), "values", values | ({} if flag is None else {name: flag}))
    is_obeyed = flag is False and jax.__version_info__ < (0, 12)
    assert bool(partitioner.problem()) == is_obeyed
