"""Work that a stack could get wrong: wider dtypes, branches, and operations that vmap lacks."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from meshes import make_mesh
from muon_steps import Numbers
from support import assert_close, random_tree

import jax_mta

SHAPES = [(16, 48)] * 3


def fused_and_plain(f, grads):
    """Both results, and the explanation."""
    tx = optax.stateless_with_tree_map(lambda x, _: f(x))
    fused = jax.jit(jax_mta.fuse(tx).update)
    return fused(grads, ())[0], jax.jit(tx.update)(grads, ())[0], jax_mta.explain(fused, grads, ())


@pytest.mark.parametrize(("narrow", "wide"), [("bfloat16", "float32"), ("float32", "float64")])
def test_a_function_runs_in_the_dtype_that_its_leaf_is_cast_to(narrow, wide):
    def cancelling(x):
        gram = (x := x.astype(wide)) @ x.T
        return (
            -0.02
            * (
                (
                    (gram + 0.1 / jnp.finfo(narrow).eps.astype(wide)) @ gram
                    - 0.1 / jnp.finfo(narrow).eps.astype(wide) * gram.sum(0)
                )
                @ x
            )
        ).astype(narrow)

    with jax.enable_x64(True):
        found, expected, report = fused_and_plain(
            cancelling, random_tree(0, SHAPES, jnp.dtype(narrow))
        )
    assert [stack.dtype for stack in report.stacks] == [wide]
    assert_close(found, expected)


def test_a_branch_that_a_leaf_does_not_take_is_not_run():
    def grown(x):  # For zeros, only the count would end it.
        is_small = lambda c: (jnp.linalg.norm(c[0] @ c[0].T) < 1e4) & (c[1] < 1000)  # noqa: E731
        return jax.lax.while_loop(is_small, lambda c: (2 * c[0], c[1] + 1), (x, 0))[0]

    def guarded(x):
        return jax.lax.cond(jnp.any(x != 0), grown, lambda x: x, x)

    grads = [*random_tree(0, SHAPES), jnp.zeros(SHAPES[0])]
    found, expected, report = fused_and_plain(guarded, grads)
    assert_close(found, expected)
    mapped = jax_mta.explain(jax.jit(lambda tree: jax_mta.map_matrices(guarded, tree)), grads)
    for each in report, mapped:
        assert not each.stacks and "a branch of its own" in str(each)


def test_an_operation_that_has_no_rule_for_vmap():
    def updated(x):
        return jax.lax.linalg.cholesky_update(jnp.linalg.cholesky(x @ x.T).T, x[:, 0]) @ x

    found, expected, report = fused_and_plain(updated, random_tree(0, SHAPES))
    assert_close(found, expected, 1e-5)
    assert "cannot run under vmap" in str(report)


def test_a_literal_in_a_shard_map_that_leaves_an_auto_axis():
    tree, mesh = random_tree(0, SHAPES), make_mesh(AxisType.Auto)
    doubled = jax.shard_map(
        lambda tree: jax_mta.map_matrices(lambda x: 2 * x, tree),
        mesh=mesh,
        in_specs=P(),
        out_specs=P(),
        axis_names={"data"},
    )
    assert_close(jax.jit(doubled)(jax.device_get(tree)), [2 * x for x in tree])


def test_a_further_array_that_is_split_over_the_axis_of_the_batch():
    mesh, (x, y) = make_mesh(AxisType.Explicit), random_tree(0, [(4, 8, 12), (4, 8, 8)])
    placed = jax.device_put(
        (x, y), (NamedSharding(mesh, P("data")), NamedSharding(mesh, P(None, "data")))
    )
    with jax.set_mesh(mesh):
        found = jax_mta.map_matrices(
            lambda x, y: x @ x.T + y, *placed, dimension_numbers=Numbers(1, 2)
        )
    assert_close(found, x @ x.mT + y, 1e-5)


def test_unreduced_arrays():
    mesh, grads = make_mesh(AxisType.Explicit), random_tree(0, SHAPES)

    def gram(x):
        return jnp.matmul(x, x.T, out_sharding=P(unreduced={"data"}))

    with jax.set_mesh(mesh):
        placed = jax.device_put(grads, P(None, "data"))
        tx = jax_mta.fuse(optax.stateless_with_tree_map(lambda x, _: gram(x)))
        found = jax.jit(lambda grads: jax.reshard(tx.update(grads, ())[0], P()))(placed)
        with pytest.raises(ValueError, match="unreduced over a mesh axis"):
            jax.jit(lambda x: jax_mta.map_matrices(jnp.negative, gram(x)))(placed[0])
    assert_close(found, [x @ x.T for x in grads], 1e-5)


def test_another_kind_of_key_passes_through():
    keys = [jax.random.key(seed, impl="rbg") for seed in range(3)]
    found = jax_mta.map_matrices(lambda _, key: key, random_tree(0, SHAPES), keys)
    assert all(map(np.array_equal, *(map(jax.random.key_data, x) for x in (found, keys))))


def test_settings_that_would_be_ignored_are_refused():
    with pytest.raises(ValueError, match="names an axis that"):
        jax_mta.map_matrices(jnp.negative, jnp.ones((2, 3)), dimension_numbers=Numbers(1, 2))
    with pytest.raises(TypeError, match="ns_steps cannot be traced"):
        jax.jit(lambda steps: jax_mta.orthogonalize(jnp.eye(2), [(1.5, -0.5, 0)] * 5, steps))(2)


@pytest.mark.parametrize("count", [3, 40])
def test_a_cpu_factorizes_one_matrix_at_a_time(count):
    """Several of jaxlib's batched factorizations at once would wait for each other for ever."""
    tree = jax.device_put(random_tree(0, [(8, 8)] * count), jax.devices("cpu")[0])
    step = jax.jit(lambda tree: jax_mta.map_matrices(lambda x: jnp.linalg.qr(x).R, tree))
    calls = re.findall(r"@lapack_sgeqrf.*: \(tensor<(\w+)>", step.lower(tree).as_text())
    assert set(calls) == {"8x8xf32"}
    assert_close(step(tree), [np.linalg.qr(x).R for x in tree], 1e-5)


def test_one_cpu_takes_large_matrices_one_by_one():
    tree = jax.device_put(random_tree(0, [(256, 256)] * 2), jax.devices("cpu")[0])
    step = jax.jit(lambda tree: jax_mta.map_matrices(lambda x: x @ x.T, tree))
    assert "faster one by one" in str(jax_mta.explain(step, tree))
    assert_close(step(tree), [x @ x.T for x in tree], 1e-5)
