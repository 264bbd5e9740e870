"""Sums along axes beside splits, batches and guards, where each could be taken for another."""

import jax
import jax.numpy as jnp
import optax
import pytest
from jax.sharding import AxisType, reshard
from jax.sharding import PartitionSpec as P
from meshes import make_mesh
from support import assert_close, by_kernel, first_step, random_tree

import jax_mta
from jax_mta._native import building, compilers


def assert_as_jax(function, *trees):
    found, expected = (
        jax.jit(lambda *xs, apply=apply: apply(function, *xs))(*trees)
        for apply in (jax_mta.tree_map, jax.tree.map)
    )
    assert_close(found, expected, 1e-5)


def unit(x):
    return x / jnp.abs(x).sum(-1, keepdims=True)


@pytest.mark.parametrize(
    "function",
    [
        lambda whole, split, gain: split * whole.sum(-1, keepdims=True),
        lambda whole, split, gain: unit(whole) * gain[None],
        lambda whole, split, gain: reshard(unit(whole), P(None, "data")),
        lambda whole, split, gain: unit(reshard(unit(whole), P("data"))),
    ],
)
def test_a_row_is_summed_whole_though_other_arrays_are_split(function):
    with jax.set_mesh(make_mesh(AxisType.Explicit)):
        arrays = random_tree(0, [(8, 64), (8, 64), (64,)])
        assert_as_jax(function, *jax.device_put(arrays, [P(), P(None, "data"), P("data")]))


def test_a_column_sum_that_looks_like_another_leafs_batch():
    def function(x):
        return x / jnp.abs(x).sum((2, 3), keepdims=True) if x.ndim == 4 else unit(x).sum(0)

    assert_as_jax(function, random_tree(0, [(48, 24), (1, 24, 5, 5)]))


@pytest.mark.parametrize("axis", [None, 1, 2])
def test_a_new_axis_before_a_batch(axis):
    assert_as_jax(
        lambda x: ((x.sum(2) * x.sum((1, 2))[:, None])[None] ** 2).sum(axis),
        random_tree(0, [(4, 5, 20)]),
    )


@pytest.mark.parametrize("flags", [[False, True], [True, False, True]])
def test_each_member_of_a_vmap_has_its_own_guard(flags):
    def step(apply):
        def member(ok, p, g):
            return apply(lambda p, g: jnp.where(ok, p - (0.5 * g).mean(0, keepdims=True), p), p, g)

        return jax.jit(jax.vmap(member))(
            jnp.array(flags), *random_tree(0, [(len(flags), 16, 20)] * 2)
        )

    assert_close(by_kernel(lambda: step(jax_mta.tree_map)), step(jax.tree.map), 1e-5)


def test_a_leaf_of_width_one_under_a_guard():
    tx = optax.apply_if_finite(optax.stateless_with_tree_map(lambda g, _: unit(g)), 3)
    params, grads = (random_tree(seed, [(40, 300), (300, 1)]) for seed in (0, 1))
    found = by_kernel(lambda: first_step(jax_mta.fuse(tx), params, grads))
    assert_close(found, first_step(tx, params, grads), 1e-5)


def test_the_cpu_leaves_many_short_rows_to_xla():
    with jax.default_device(jax.devices("cpu")[0]):
        step = jax.jit(lambda tree: jax_mta.tree_map(unit, tree))
        routes = jax_mta.explain(step, [jnp.ones((4096, 8)), jnp.ones((8, 4096))]).routes
    assert {x.leaves: x.kernel for x in routes} == {("[0]",): False, ("[1]",): True}


def test_several_formulas_with_whole_rows_fit_a_gpus_shared_memory(monkeypatch):
    try:
        nvrtc = compilers.cuda_compiler("sm_90", None)
    except compilers.CompilerError as error:
        pytest.skip(str(error))
    build, sizes = building.build, []

    def also_for_cuda(compiler, functor, *, large):
        sizes.append(len(build(nvrtc, functor, large=False)["code"]))
        return build(compiler, functor, large=large)

    monkeypatch.setattr(building, "build", also_for_cuda)
    assert_as_jax(
        lambda x: unit(x + 1 if len(x) == 3 else x * x), random_tree(0, [(3, 500), (4, 300)])
    )
    assert sizes and all(sizes)
