"""Norms, maxima and finite checks, against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import (
    array_work,
    assert_close,
    assert_routes,
    assert_same_bits,
    assert_same_values,
    by_kernel,
    our_calls,
    random_tree,
)

from jax_mta import foreach

F32, BF16, F16 = jnp.float32, jnp.bfloat16, jnp.float16
SIZES = [(), *((n,) for n in (1, 3, 5, 255, 257, 2049, 8191, 8193, 300_001))]

# Of each leaf, of the whole tree, and in NumPy.
REDUCTIONS = {
    "max": (foreach.max, foreach.global_max, np.max),
    **{
        f"norm {order}": (
            lambda tree, order=order: foreach.norm(tree, order),
            lambda tree, order=order: foreach.global_norm(tree, order),
            lambda x, order=order: np.linalg.norm(x, order),
        )
        for order in (1, 2, np.inf)
    },
}
every_reduction = pytest.mark.parametrize("name", REDUCTIONS)


def assert_right(name, tree, run=by_kernel):
    of_each, of_all, exact = REDUCTIONS[name]
    each, whole = run(lambda: jax.jit(lambda tree: (of_each(tree), of_all(tree)))(tree))
    wide = [np.ravel(leaf).astype(np.promote_types(leaf.dtype, np.float64)) for leaf in tree]
    for result, values in zip([*each, whole], [*wide, np.concatenate(wide)], strict=True):
        tolerance = 2 * float(jnp.finfo(result.dtype).eps) if result.dtype != jnp.int32 else 0
        with np.errstate(invalid="ignore"):
            np.testing.assert_allclose(np.float64(result), exact(values), max(tolerance, 1e-14))
    return each, whole


@every_reduction
@pytest.mark.parametrize("dtype", [F32, BF16, jnp.float64])
def test_sizes_around_vectors_and_chunks(name, dtype):
    with jax.enable_x64(dtype == jnp.float64):
        # All below zero, so that padding would show in a maximum.
        tree = [-abs(leaf) - 1 for leaf in random_tree(0, SIZES, dtype)]
        each, whole = assert_right(name, tree)
        assert {result.dtype for result in [*each, whole]} == {np.dtype(dtype)}


@every_reduction
def test_many_leaves_of_mixed_types(name):
    dtypes = [F32, BF16, F16] * 100
    each, whole = assert_right(name, random_tree(0, [(2, 5)] * 300, dtypes))
    assert [result.dtype for result in each] == dtypes and whole.dtype == F32


@every_reduction
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_special_value_anywhere_in_a_leaf(name, value):
    leaf = random_tree(0, (20_003,))
    assert_right(name, [leaf, *(leaf.at[i].set(value) for i in (0, 9000, 20_002))])


def test_max_of_signed_zeros_and_of_minus_infinity():
    tree = [jnp.array(x) for x in ([-0.0, 0.0], [0.0, -0.0], [-0.0, -1.0], [-np.inf] * 9)]
    expected = [jnp.float32(x) for x in (0.0, 0.0, -0.0, -np.inf)]
    assert_same_values(by_kernel(lambda: foreach.max(tree)), expected, 0)


def test_f16_norms_do_not_overflow():
    tree = [jnp.full(2, 300, F16)]
    assert by_kernel(lambda: foreach.norm(tree)) == [424.25] == [foreach.global_norm(tree)]


@every_reduction
def test_integer_leaves(name):
    tree = [np.int32([2**24 + 1, -7]), np.int32([3])]
    assert_right(name, tree, lambda run: run())
    assert_routes({"[0]": "int32", "[1]": "int32"}, REDUCTIONS[name][0], tree)


@pytest.mark.parametrize("name", [name for name in REDUCTIONS if name != "max"])
def test_complex_leaves(name):
    each, _ = assert_right(name, [np.complex64([3 + 4j, -1j]), np.float32([2])], lambda run: run())
    assert each[0].dtype == F32


@pytest.mark.parametrize("order", [1, 2, np.inf])
def test_the_norm_of_nothing_is_zero_and_emits_no_call(order):
    tree = {"empty": jnp.zeros((0, 3)), "none": None}
    norms = jax.jit(lambda tree: (foreach.norm(tree, order), foreach.global_norm(tree, order)))
    assert norms(tree) == ({"empty": 0, "none": None}, 0) and norms({}) == ({}, 0)
    assert our_calls(norms.lower(tree).as_text()) == []
    assert_close(norms([*[np.zeros(0, np.float32)] * 1000, jnp.float32(-3)])[1], jnp.float32(3))


@pytest.mark.parametrize("function", [foreach.max, foreach.global_max])
def test_the_max_of_an_empty_leaf_is_an_error(function):
    with pytest.raises(ValueError, match=r"leaf \['b'] is empty"):
        function({"a": jnp.ones(1), "b": jnp.ones(0)})


def test_other_bad_arguments():
    with pytest.raises(ValueError, match="has no leaves"):
        foreach.global_max({})
    with pytest.raises(ValueError, match=r"ord must be 1, 2 or jnp.inf, not 3"):
        foreach.norm([jnp.ones(1)], 3)
    with pytest.raises(ValueError, match="scale must be a scalar"):
        foreach.unscale_and_check([jnp.ones(2)], jnp.ones(2))
    with pytest.raises(TypeError, match="dtype cannot be int32"):
        foreach.unscale_and_check([jnp.ones(2)], 2.0, jnp.int32)
    with pytest.raises(TypeError, match=r"leaf \[0] is int32"):
        foreach.unscale_and_check([jnp.ones(2, jnp.int32)], 2.0)


@every_reduction
def test_vmap_gives_each_member_its_own(name):
    tree = random_tree(0, [(3, 9001), (3, 7), (3,)])
    for function in REDUCTIONS[name][:2]:
        members = [function([leaf[i] for leaf in tree]) for i in range(3)]
        expected = jax.tree.map(lambda *results: jnp.stack(results), *members)
        assert_close(by_kernel(lambda: jax.vmap(function)(tree)), expected)  # noqa: B023


def test_grad_of_norms():
    tree = random_tree(0, [(9, 5), (7,)])
    slopes = jax.grad(lambda tree: sum(foreach.norm(tree)))(tree)
    assert_close(slopes, [leaf / jnp.linalg.norm(leaf) for leaf in tree])


@pytest.mark.parametrize("dtype", [F32, BF16, F16, jnp.float64, jnp.complex64])
def test_all_finite(dtype):
    with jax.enable_x64(dtype == jnp.float64):
        # Their squares overflow, but they are finite.
        leaf = jnp.full(20_003, jnp.finfo(dtype).max, dtype)
        check = jax.jit(lambda leaf: foreach.all_finite([jnp.ones(3), leaf, jnp.arange(2)]))
        assert check(leaf) == np.True_ and check(leaf).dtype == bool
        for index, value in [(0, np.nan), (9000, np.inf), (20_002, -np.inf)]:
            assert not check(leaf.at[index].set(value))
    assert foreach.all_finite({})


@pytest.mark.parametrize("scale", [1024.0, jnp.float32(1024)], ids=["python", "device"])
def test_unscale_and_check(scale):
    tree = random_tree(0, [(40, 70)] * 3, [F32, BF16, F16])
    unscaled, finite = by_kernel(lambda: foreach.unscale_and_check(tree, scale))
    assert finite
    assert_same_bits(unscaled, [leaf / 1024 for leaf in tree])
    wide, _ = foreach.unscale_and_check(tree, scale, F32)
    assert_same_bits(wide, [leaf.astype(F32) / 1024 for leaf in tree])
    assert not foreach.unscale_and_check([*tree, jnp.float16(np.inf)], scale)[1]


def test_unscaling_is_in_place():
    unscale = jax.jit(foreach.unscale_and_check, donate_argnums=0)
    compiled = unscale.lower(random_tree(0, [(600, 500), (700,)]), 8.0).compile()
    assert our_calls(compiled.as_text()) == ["sum_squares", "arithmetic"]
    assert array_work(compiled) == []
