"""`map_matrices` against a loop over the matrices, on one device and on meshes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from meshes import collectives, every_axis_type, make_mesh
from muon_steps import Numbers, flops
from support import assert_close, by_kernel, random_tree, reference_reasons, run_python

import jax_mta
from jax_mta._stacks import plan

SHAPES = [(32, 48)] * 5 + [(48, 32)] * 3


def whiten(x, average):
    """Tells rows from columns, gives NaN for zeros, and has results of three shapes."""
    average = average + x @ x.T
    return {"x": average @ x / jnp.linalg.norm(x), "average": average, "rows": x.sum(1)}


def arguments(shapes=SHAPES):
    return random_tree(0, shapes), random_tree(1, [(x[0], x[0]) for x in shapes])


ours, loop = (functools.partial(x, whiten) for x in (jax_mta.map_matrices, jax.tree.map))


@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f], ids=["jit", "eager"])
def test_it_gives_what_a_loop_does(wrap):
    assert_close(by_kernel(lambda: wrap(ours)(*arguments())), loop(*arguments()), 1e-5)


def test_it_runs_once_for_each_stack():
    found = jax_mta.explain(jax.jit(ours), *arguments())
    assert [(x.matrices, x.shape) for x in found.stacks] == [(5, (32, 48)), (3, (48, 32))]
    assert jax.jit(ours).lower(*arguments()).as_text().count("dot_general") == 4


def test_calls_for_single_leaves_share_a_stack():
    def step(tree):
        return jax.tree.map(lambda x: jax_mta.map_matrices(lambda m: m @ m.T, x), tree)

    tree = random_tree(0, SHAPES)
    assert [x.matrices for x in jax_mta.explain(jax.jit(step), tree).stacks] == [5, 3]
    assert_close(jax.jit(step)(tree), [x @ x.T for x in tree], 1e-5)


def test_a_stack_is_bounded_by_the_largest_array_inside(monkeypatch):
    monkeypatch.setattr(plan, "MAX_STACK_ELEMENTS", 2 * 48 * 48)
    step = jax.jit(lambda tree: jax_mta.map_matrices(lambda x: (x.T @ x).sum(), tree))
    tree = random_tree(0, SHAPES[:5])
    assert [x.matrices for x in jax_mta.explain(step, tree).stacks] == [2, 2, 1]
    assert_close(step(tree), [(x.T @ x).sum() for x in tree], 1e-5)


def test_dimension_numbers():
    tree = random_tree(0, {"conv": (3, 3, 2, 4), "heads": (6, 5, 4), "turned": (4, 6)})
    numbers = {"conv": Numbers((0, 1, 2), 3), "heads": Numbers(0, 2), "turned": Numbers(1, 0)}
    scales = {"conv": 2.0, "heads": jnp.arange(5.0), "turned": 3.0}
    found = jax_mta.map_matrices(
        lambda x, scale: (scale * x.cumsum(0), x.sum(0)), tree, scales, dimension_numbers=numbers
    )
    conv, heads, turned = tree["conv"].reshape(18, 4), tree["heads"], tree["turned"]
    expected = {
        "conv": (2 * conv.cumsum(0).reshape(3, 3, 2, 4), conv.sum(0)),
        "heads": (heads.cumsum(0) * scales["heads"][:, None], heads.sum(0)),
        "turned": (3 * turned.cumsum(1), turned.sum(1)),
    }
    assert_close(found, expected)


@pytest.mark.parametrize("axes", [(0, 0, 0), (None, 0, None), (None, None, 0), (1, None, 0)])
def test_vmap(axes):
    def step(apply, tree, averages, scale):
        return apply(lambda x, average: whiten(scale * x, average), tree, averages)

    def members(x, axis):
        return x if axis is None else jnp.stack([x, 2 * x, -x], axis)

    pairs = zip((*arguments(), jnp.float32(2)), axes, strict=True)
    values = [jax.tree.map(functools.partial(members, axis=axis), x) for x, axis in pairs]
    found, expected = (
        jax.jit(jax.vmap(functools.partial(step, apply), axes))(*values)
        for apply in (jax_mta.map_matrices, jax.tree.map)
    )
    assert_close(found, expected, 1e-5)


def test_grad_reaches_the_matrices_and_what_the_function_closes_over():
    @jax.custom_jvp
    def straight_through(x):
        return jnp.round(x)

    straight_through.defjvp(lambda x, slope: (straight_through(*x), *slope))

    def loss(apply, tree, scale):
        return sum(apply(lambda x: jnp.sum(straight_through(scale * x) @ x.T), tree))

    found, expected = (
        jax.jit(jax.grad(functools.partial(loss, apply), (0, 1)))(random_tree(0, SHAPES), 3.0)
        for apply in (jax_mta.map_matrices, jax.tree.map)
    )
    assert_close(found, expected, 1e-5)


def iterate(x, key):
    x = jax.lax.while_loop(lambda x: jnp.linalg.norm(x) > 1, lambda x: x / 2, x)
    q = jnp.linalg.qr(x + jax.random.normal(key, x.shape))[0]
    return jax.lax.cond(x[0, 0] > 0, lambda: q, lambda: -q), jax.random.key_data(key), x > 0


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_loops_factorizations_and_keys(impl):
    tree, keys = random_tree(0, SHAPES), [*jax.random.split(jax.random.key(0, impl=impl), 8)]
    with reference_reasons() as reasons:
        found = jax.jit(functools.partial(jax_mta.map_matrices, iterate))(tree, keys)
    assert_close(found, jax.tree.map(iterate, tree, keys), 1e-5)
    assert bool(reasons) == (impl == "rbg")


def test_a_callback_runs_once_for_each_matrix():
    seen = []
    tree = random_tree(0, [(3, 4, 5), (1, 4, 5)])
    f = lambda x: jax.debug.callback(lambda x: seen.append(x.shape), x) or x  # noqa: E731
    jax.jit(lambda tree: jax_mta.map_matrices(f, tree, dimension_numbers=Numbers(1, 2)))(tree)
    jax.effects_barrier()
    assert seen == [(4, 5)] * 4


@pytest.mark.parametrize(
    ("trees", "numbers", "words"),
    [
        ([{"b": jnp.ones(3)}], None, r"leaf \['b'\].*two axes"),
        ([{"w": jnp.ones((2, 3, 4))}], None, r"leaf \['w'\].*dimension numbers"),
        (
            [[jnp.ones((2, 3, 4))], [jnp.ones((3, 3))]],
            Numbers(1, 2),
            r"leaf \[0\].*start with \(2,",
        ),
        ([[jnp.ones((2, 3))], {"a": 1}], None, "differ in structure"),
    ],
)
def test_bad_trees(trees, numbers, words):
    with pytest.raises(ValueError, match=words):
        jax_mta.map_matrices(lambda x, *_: x, *trees, dimension_numbers=numbers)


def put(mesh, tree, spec):
    return jax.device_put(tree, NamedSharding(mesh, spec))


@every_axis_type
@pytest.mark.parametrize(
    ("spec", "of_averages"),
    [
        (P(), P()),
        (P(("data", "model")), P(("data", "model"))),
        (P("data", "model"), P()),
        (P(None, "data"), P("model")),
        (P(), P("data")),
    ],
)
def test_devices_share_the_matrices(axis_type, spec, of_averages):
    mesh, (tree, averages) = make_mesh(axis_type), arguments([(32, 48)] * 16)
    with jax.set_mesh(mesh):
        placed = put(mesh, tree, spec), put(mesh, averages, of_averages)
        compiled = jax.jit(ours).lower(*placed).compile()
        found = compiled(*placed)
    assert_close(found, loop(tree, averages), 1e-5)
    assert found[0]["x"].sharding.is_equivalent_to(placed[0][0].sharding, 2)
    assert flops(compiled) == 2 * 2 * (2 * 32 * 32 * 48) and "all-reduce" not in collectives(
        compiled
    )


@every_axis_type
def test_fewer_matrices_than_devices_with_loops_and_keys(axis_type):
    mesh, tree = make_mesh(axis_type), random_tree(0, SHAPES)
    keys = [*jax.random.split(jax.random.key(0), 8)]
    with jax.set_mesh(mesh):
        step = jax.jit(functools.partial(jax_mta.map_matrices, iterate))
        found = step(put(mesh, tree, P("data")), put(mesh, keys, P()))
    assert_close(found, jax.tree.map(iterate, tree, keys), 1e-5)


@every_axis_type
def test_a_stack_that_is_split_by_expert_stays_where_it_is(axis_type):
    mesh, experts = make_mesh(axis_type), random_tree(0, [(8, 6, 10), (16, 6, 10)])
    step = jax.jit(
        lambda x: jax_mta.map_matrices(lambda m: m @ m.T, x, dimension_numbers=Numbers(1, 2))
    )
    with jax.set_mesh(mesh):
        placed = put(mesh, experts, P(("data", "model")))
        assert not collectives(step.lower(placed).compile())
        assert_close(step(placed), [x @ x.mT for x in experts], 1e-5)


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("spec", [P(), P("data")])
def test_in_a_shard_map_it_takes_each_devices_block(spec, check_vma):
    mesh, tree = make_mesh(AxisType.Auto), random_tree(0, SHAPES)
    found, expected = (
        jax.jit(
            jax.shard_map(
                functools.partial(apply, lambda x: x @ x.T @ x),
                mesh=mesh,
                in_specs=spec,
                out_specs=spec,
                check_vma=check_vma,
            )
        )(put(mesh, tree, spec))
        for apply in (jax_mta.map_matrices, jax.tree.map)
    )
    assert_close(found, expected, 1e-5)


def test_an_export_from_a_mesh_needs_no_function_of_this_process():
    placed = put(make_mesh(AxisType.Auto), arguments(), P("data"))
    exported = jax.export.export(jax.jit(ours), platforms=["cpu"])(*placed)
    assert "jax_mta" not in "".join(x for x in exported.mlir_module().split() if "@" in x)
    assert_close(exported.call(*placed), loop(*arguments()), 1e-5)


def test_the_persistent_cache_notices_a_change_of_the_function(tmp_path):
    script = """
import sys, jax, jax.numpy as jnp, numpy as np, jax_mta
mesh = jax.make_mesh((8,), ("data",), (jax.sharding.AxisType.Auto,))
tree = jax.device_put([jnp.eye(8)] * 2, jax.NamedSharding(mesh, jax.P("data")))
step = jax.jit(lambda tree: jax_mta.map_matrices(lambda x: float(sys.argv[1]) * x @ x, tree))
print(np.asarray(step(tree)[1])[0, 0])
"""
    settings = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": "8",
    }
    runs = [run_python("-c", script, x, **settings) for x in ("2", "3", "2")]
    found = [float(each.stdout) for each in runs]
    assert found == [2, 3, 2] and len([*tmp_path.glob("jit__lambda*-cache")]) == 2


def test_the_sign_of_a_zero_is_kept():
    tree = [jnp.full((32, 32), x) for x in (0.0, -0.0, -0.0, np.inf)]
    found = by_kernel(lambda: jax_mta.map_matrices(lambda x: 1 / x, tree))
    assert [float(x[3, 4]) for x in found] == [np.inf, -np.inf, -np.inf, 0]
