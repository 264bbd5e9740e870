"""Muon on eight devices: Optax's values, each matrix once, and no collective in the iteration."""

import functools
import pathlib
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from meshes import collectives, every_axis_type, make_mesh
from muon_steps import MOVED_AXES, Numbers, clip_muon, flops, home_of_muon, muon
from support import assert_close, by_kernel, make_step, random_tree, run_python, warm_state

import jax_mta
from jax_mta._launch.partitioning import partitioner
from jax_mta._stacks import plan as stacks

# Five wide and three tall matrices, which eight devices can share out only together.
SHAPES = [(16, 48)] * 5 + [(48, 16)] * 3
BOTH = ("data", "model")


def alike(wide, tall=None):
    return [wide] * 5 + [wide if tall is None else tall] * 3


# The parameters' specs, the state's if they differ, and how many exchanges and gathers it takes.
LAYOUTS = {
    "data parallel": (alike(P()), None, 0, 1),
    "fsdp": (alike(P(BOTH)), None, 2, 0),
    "fsdp with replicas": (alike(P("data")), None, 2, 1),
    "both": (alike(P("data", "model")), None, 2, 0),
    "megatron": (alike(P("data", "model"), P("model", "data")), None, 2, 0),
    "tensor parallel": (alike(P(None, "model"), P("model")), None, 2, 1),
    "zero-1": (alike(P()), alike(P(BOTH)), 2, None),
}


def arguments(tx, shapes):
    params = optax.tree.scale(0.01, random_tree(0, shapes))
    return params, warm_state(tx, params), random_tree(1, shapes)


def placed(mesh, specs, state_specs, params, state, grads):
    def put(path, leaf, specs):
        spec = specs[path[-1].idx] if leaf.ndim > 1 else P()
        return jax.device_put(leaf, NamedSharding(mesh, spec))

    trees = zip((params, state, grads), (specs, state_specs or specs, specs), strict=True)
    return [jax.tree.map_with_path(functools.partial(put, specs=x), tree) for tree, x in trees]


def run(step, *values):
    compiled = jax.jit(step).lower(*values).compile()
    return compiled(*values), compiled


def on_one_device(tx, shapes):
    return run(make_step(tx), *jax.device_put(arguments(tx, shapes), jax.devices("cpu")[0]))


def assert_spread(make, mesh, shapes, specs, state_specs=None, share=1 / 8, wrap=lambda x: x):
    """Returns the program."""
    tx = make(jax_mta)
    values = placed(mesh, specs, state_specs, *arguments(tx, shapes))
    with jax.set_mesh(mesh):
        ours, compiled = by_kernel(lambda: run(wrap(make_step(make(jax_mta))), *values), MOVED_AXES)
    assert_close(ours, on_one_device(make(optax), shapes)[0], 1e-4)
    assert flops(compiled) == share * flops(on_one_device(tx, shapes)[1]) > 0
    kept = 1 if state_specs else slice(2)
    for new, old in zip(jax.tree.leaves(ours[kept]), jax.tree.leaves(values[kept]), strict=True):
        assert new.sharding.is_equivalent_to(old.sharding, old.ndim)
    return compiled


@pytest.mark.sampled
@every_axis_type
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_device_takes_one_matrix(layout, axis_type):
    specs, state_specs, exchanges, gathers = LAYOUTS[layout]
    found = collectives(assert_spread(clip_muon, make_mesh(axis_type), SHAPES, specs, state_specs))
    assert found["all-to-all"] == exchanges and gathers in (found["all-gather"], None)
    assert found["all-reduce"] <= 2 and not found["collective-permute"]  # Those of the norms.


def stacked(numbers, **options):
    return lambda lib: muon(lib, 0.5, muon_weight_dimension_numbers=numbers, **options)


@every_axis_type
def test_matrices_that_are_whole_on_a_device_do_not_move(axis_type):
    shapes, specs = [(16, 8, 24), (4, 2, 24, 8)], [P(BOTH), P(*BOTH)]
    assert not collectives(
        assert_spread(stacked(Numbers(-2, -1)), make_mesh(axis_type), shapes, specs)
    )


@pytest.mark.parametrize(
    ("shape", "spec", "numbers", "options"),
    [
        ((8, 16, 24), P("data", "model"), Numbers(1, 2), {}),
        ((8, 16, 24), P(None, "model", "data"), Numbers(1, 2), {"preconditioning": "aol"}),
        ((8, 16, 24), P("model", "data"), Numbers(2, 1), {"preconditioning": "spectral"}),
        ((16, 8, 12), P("data", "model"), Numbers(0, 2), {"adaptive": True}),
        ((8, 4, 6, 10), P(None, "data", "model"), Numbers(3, (2, 1)), {}),
    ],
    ids=["layers and rows", "aol", "spectral", "heads", "merged axes"],
)
def test_stacks_that_are_split_within_their_matrices(shape, spec, numbers, options):
    assert_spread(stacked(numbers, **options), make_mesh(AxisType.Auto), [shape], [spec])


def constrained(specs):
    def wrap(step):
        def wrapped(params, state, grads):
            def split(tree):
                return jax.tree.map_with_path(
                    lambda path, x: (
                        jax.lax.with_sharding_constraint(x, specs[path[-1].idx])
                        if x.ndim > 1
                        else x
                    ),
                    tree,
                )

            return split(step(*split((params, state, grads))))

        return wrapped

    return wrap


def test_shards_of_unequal_size():
    tx, shapes = stacked(Numbers(-2, -1)), [(13, 7), (3, 10, 6), (5, 8, 9)]
    specs, mesh = [P(*BOTH), P("model", "data"), P("data", "model")], make_mesh(AxisType.Auto)
    values = placed(mesh, [P()] * 3, None, *arguments(tx(jax_mta), shapes))
    with jax.set_mesh(mesh):
        ours, _ = by_kernel(lambda: run(constrained(specs)(make_step(tx(jax_mta))), *values))
    assert_close(ours, on_one_device(tx(optax), shapes)[0], 1e-4)


def test_a_device_with_no_matrix_of_its_own_and_a_bounded_stack(monkeypatch):
    monkeypatch.setattr(stacks, "MAX_STACK_ELEMENTS", 16 * 48)
    shapes, mesh = [(16, 48)] * 11, make_mesh(AxisType.Auto)
    compiled = assert_spread(clip_muon, mesh, shapes, [P(BOTH)] * 11, share=2 / 11)
    assert collectives(compiled)["all-to-all"] == 4


def manual(axes):
    return functools.partial(jax.shard_map, in_specs=P(), out_specs=P(), axis_names=set(axes))


def in_a_scan(step):
    return lambda params, state, grads: jax.lax.scan(
        lambda carry, _: (step(*carry, grads), None), (params, state), length=1
    )[0]


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("layout", "wrap"),
    [
        ("both", jax_mta.fuse),
        ("both", in_a_scan),
        ("data parallel", manual(BOTH)),
        ("tensor parallel", manual(["data"])),
        ("fsdp with replicas", manual(["model"])),
    ],
    ids=["decorator", "scan", "shard_map", "manual data", "manual model"],
)
def test_inside_other_transformations(layout, wrap):
    mesh = make_mesh(AxisType.Auto)
    assert_spread(clip_muon, mesh, SHAPES, LAYOUTS[layout][0], wrap=wrap)


def test_accumulation_and_declared_shardings():
    mesh, specs = make_mesh(AxisType.Auto), LAYOUTS["both"][0]

    def make(library):
        tx = library.MultiSteps(clip_muon(library), 1)
        is_on_mesh = not jax.sharding.get_abstract_mesh().empty
        return jax_mta.with_shardings(tx, specs) if is_on_mesh else tx

    assert_spread(make, mesh, SHAPES, specs)


@pytest.mark.parametrize("axes", [BOTH, ["data"]], ids=["manual", "partly manual"])
def test_devices_with_matrices_of_their_own_keep_them_apart(axes):
    mesh, shapes = make_mesh(AxisType.Auto), [(8, 16, 24)]

    def make(library):
        own = {"per_device_matrices": True} if library is jax_mta else {}
        return stacked(Numbers(1, 2), **own)(library)

    def wrap(step):
        def wrapped(*values):
            specs = jax.tree.map(lambda x: P("data") if x.ndim > 1 else P(), values)
            return manual(axes)(step, in_specs=specs, out_specs=specs[:2])(*values)

        return wrapped

    spec = P("data") if "model" in axes else P("data", "model")
    assert_spread(make, mesh, shapes, [spec], wrap=wrap)


def direction(library, **options):
    tx = home_of_muon(library).scale_by_muon(ns_steps=1, **options)
    return lambda grads: tx.update(grads, tx.init(grads))[0]


def on_blocks(function, spec, devices=None, **options):
    mesh = make_mesh(AxisType.Auto, devices)
    return jax.shard_map(function, mesh=mesh, in_specs=(spec,), out_specs=spec, **options)


def test_an_outer_shard_map_without_check_vma_mixes_no_blocks():
    def nested(library):
        options = {"per_device_matrices": True} if library is jax_mta else {}
        inner = manual(["model"])(direction(library, **options))
        return jax.jit(on_blocks(inner, P("data"), axis_names={"data"}, check_vma=False))

    grad = random_tree(0, (32, 16))
    assert_close(by_kernel(lambda: nested(jax_mta)(grad)), nested(optax)(grad), 1e-4)


def differentiated(function):
    return jax.grad(lambda x: function(x).sum())


@pytest.mark.parametrize(
    ("update", "shape", "dtype"),
    [
        (direction(jax_mta), (16, 8), jnp.float32),
        (direction(jax_mta), (16, 8), jnp.complex64),
        (differentiated(direction(jax_mta)), (16, 8), jnp.float32),
        (jax.vmap(direction(jax_mta)), (3, 16, 8), jnp.float32),
        (direction(jax_mta, weight_dimension_numbers=Numbers(1, 2)), (3, 16, 8), jnp.float32),
        (jax_mta.fuse(direction(jax_mta)), (16, 8), jnp.float32),
    ],
    ids=["matrix", "complex", "grad", "vmap", "batch axis", "decorator"],
)
def test_a_shard_in_a_shard_map_is_refused(update, shape, dtype):
    spec = P(*[None] * (len(shape) - 2), "data")
    with pytest.raises(ValueError, match=r"4, 8\) differs along \['data'].* only shards"):
        jax.eval_shape(on_blocks(update, spec), jax.ShapeDtypeStruct(shape, dtype))


@pytest.mark.parametrize("wrap", [lambda tx: tx, jax_mta.fuse], ids=["swap", "fused"])
def test_only_the_declared_leaves_may_differ_between_devices(wrap):
    grads = {"bias": jnp.ones(8), "dense": jnp.ones((16, 8)), "experts": jnp.ones((4, 16, 8))}
    numbers = {"bias": None, "dense": Numbers(), "experts": Numbers(1, 2)}

    def trace(per_device, specs):
        tx = wrap(stacked(numbers, per_device_matrices=per_device)(jax_mta))
        jax.eval_shape(on_blocks(lambda x: tx.update(x, tx.init(x), x)[0], specs), grads)

    def experts(tree):
        return jax.tree.map(lambda leaf: leaf.ndim == 3, tree)

    trace(experts, {"bias": P("data"), "dense": P(), "experts": P("data")})
    with pytest.raises(ValueError, match=r"leaf \['dense'].* only shards"):
        trace(experts, P("data"))
    with pytest.raises(TypeError, match="per_device_matrices takes bools, not the text 'data'"):
        trace("data", P("data"))


def test_a_mesh_axis_of_one_device_cuts_nothing():
    update = on_blocks(direction(jax_mta), P("model"), [[each] for each in jax.devices("cpu")])
    grads = jax.device_get(random_tree(0, (4, 8)))
    assert_close(jax.jit(update)(grads), jax.jit(direction(optax))(grads), 1e-4)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda update: jax.pmap(update, devices=jax.devices("cpu")[:4]),
        lambda update: jax.jit(on_blocks(jax.vmap(update), P("data"), check_vma=False)),
    ],
    ids=["pmap", "unchecked shard_map"],
)
def test_without_check_vma_each_device_works_alone(wrap):
    grads = jax.device_get(random_tree(0, (4, 4, 8)))
    ours = wrap(direction(jax_mta))(grads)
    assert_close(jax.device_get(ours), jax.jit(jax.vmap(direction(optax)))(grads), 1e-4)


def training(tx, reduce=lambda grads: jax.lax.psum(grads, "data")):
    def step(params, batch):
        def once(carry, _):
            grads = jax.grad(lambda p: jnp.tanh(batch @ p["w"].T).sum())(carry[0])
            return make_step(tx)(*carry, reduce(grads)), None

        return jax.lax.scan(once, (params, tx.init(params)), length=2)[0][0]

    return step


UNCHECKED = {
    "swap": jax_mta.muon(0.1),
    "clipped": optax.chain(optax.clip_by_global_norm(1.0), jax_mta.muon(0.1, weight_decay=0.1)),
    "accumulated": jax_mta.MultiSteps(jax_mta.muon(0.1, master_weights=True), 2),
}


@pytest.mark.parametrize("tx", UNCHECKED.values(), ids=UNCHECKED)
def test_without_check_vma_the_in_specs_tell_a_shard(tx):
    def lower(spec, rows):
        options = {"in_specs": (spec, P("data")), "out_specs": spec, "check_vma": False}
        step = jax.shard_map(training(tx), mesh=make_mesh(AxisType.Auto), **options)
        return jax.jit(step).lower({"w": np.ones((rows, 8), "f4")}, np.ones((16, 8), "f4"))

    lower(P(), 4)  # Though a device's batch has the matrix's shape.
    with pytest.raises(ValueError, match=r"leaf \['w'].*8\) differs along \['model']"):
        lower(P("model"), 8)


def test_a_shard_is_found_through_an_inner_shard_map_and_a_scattered_sum():
    def scattered(grad):
        return direction(jax_mta)(jax.lax.psum_scatter(grad, "data", tiled=True))

    nested, grad = manual(["model"])(direction(jax_mta)), np.ones((32, 16), "f4")

    def flattened(grad):
        return direction(jax_mta)(grad.reshape(-1, 4))

    for update, spec in (nested, P("data")), (scattered, P()), (flattened, P("data")):
        with pytest.raises(ValueError, match="only shards"):
            jax.jit(on_blocks(update, spec, axis_names={"data"}, check_vma=False)).lower(grad)
    with pytest.raises(ValueError, match=r"only jax\.jit shows"):
        on_blocks(direction(jax_mta), P("data"), check_vma=False)(grad)


def test_the_members_of_a_vmap_around_a_shard_map_are_not_taken_for_replicas():
    grads = jax.device_get(random_tree(0, (4, 4, 8)))
    ours = jax.vmap(on_blocks(direction(jax_mta), P()), spmd_axis_name="data")
    assert_close(jax.jit(ours)(grads), jax.jit(jax.vmap(direction(optax)))(grads), 1e-4)


@every_axis_type
def test_vmap_over_a_split_axis(axis_type):
    mesh, shapes = make_mesh(axis_type), [(4, 16, 24), (4, 16, 24)]

    def step(library, params, grads):
        tx = clip_muon(library)
        return make_step(tx)(params, tx.init(params), grads)

    values = random_tree(0, shapes), random_tree(1, shapes)
    expected = jax.jit(jax.vmap(functools.partial(step, optax)))(*values)
    with jax.set_mesh(mesh):
        values = jax.device_put(values, P(*BOTH))
        ours, compiled = by_kernel(lambda: run(jax.vmap(functools.partial(step, jax_mta)), *values))
    assert_close(ours, expected, 1e-4)
    assert collectives(compiled)["all-to-all"] == 2


@every_axis_type
def test_without_the_partitioner_the_values_are_the_same(axis_type, monkeypatch):
    monkeypatch.setattr(partitioner, "_problems", ["it is gone"])
    tx, mesh = jax_mta.muon(0.5), make_mesh(axis_type)
    values = placed(mesh, LAYOUTS["both"][0], None, *arguments(tx, SHAPES))
    with jax.set_mesh(mesh), pytest.warns(jax_mta.PerformanceWarning) as caught:
        ours, _ = run(make_step(tx), *values)
    assert any("XLA splits the work" in str(each.message) for each in caught)
    assert_close(ours, on_one_device(muon(optax, 0.5), SHAPES)[0], 1e-4)


def test_export_from_a_mesh():
    tx, mesh = jax_mta.muon(0.5), make_mesh(AxisType.Auto)
    values = placed(mesh, LAYOUTS["both"][0], None, *arguments(tx, SHAPES))
    export = jax.export.export(
        jax.jit(make_step(tx)), platforms=["cpu"], disabled_checks=jax_mta.export_checks()
    )
    ours, compiled = run(export(*values).call, *values)
    assert collectives(compiled)["all-to-all"] == 2
    assert_close(ours, on_one_device(muon(optax, 0.5), SHAPES)[0], 1e-4)


CACHED = """
import sys, jax, jax.numpy as jnp, jax_mta
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
split = jax.NamedSharding(jax.sharding.Mesh(jax.devices("cpu"), "x"), jax.P("x"))
tx, grad = jax_mta.scale_by_muon(ns_steps=1), jax.device_put(jnp.eye(4), split)
print(jax.jit(lambda grad: tx.update(grad, tx.init(grad))[0])(grad).sum())
"""


@pytest.mark.long
def test_the_persistent_cache_notices_a_change_of_the_iteration(tmp_path):
    shutil.copytree(pathlib.Path(jax_mta.__file__).parent, tmp_path / "jax_mta")
    before = run_python("-c", CACHED, tmp_path / "cache", cwd=tmp_path)
    source = tmp_path / "jax_mta/_orthogonal/iteration.py"
    source.write_text(source.read_text().replace("jnp.matmul(q, x)", "-jnp.matmul(q, x)"))
    after = run_python("-c", CACHED, tmp_path / "cache", cwd=tmp_path)
    assert float(after.stdout) == -float(before.stdout) != 0
