"""Kinds of fault that other multi-tensor libraries have shipped.

Misaligned pointers are in tests/native, full tables in test_ffi.py, and captures in test_gpu.py.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import (
    assert_close,
    assert_same_bits,
    by_kernel,
    distance,
    every_layout_of_arrays,
    every_op,
    first_step,
    launches_since,
    make_step,
    oracle_step,
    random_tree,
    warm_state,
)

import jax_mta


@pytest.mark.sampled(2)
@every_layout_of_arrays
def test_empty_leaves_among_others(make):
    params, grads = (random_tree(seed, [(3, 5), (7,)]) for seed in (0, 1))
    empties = [np.zeros(0, np.float32)] * 1000
    padded = ([tree[0], *empties, tree[1], empties[0]] for tree in (params, grads))
    before = jax_mta.launch_counts()
    ours, _ = by_kernel(lambda: first_step(make(jax_mta), *padded))
    launches, before = launches_since(before), jax_mta.launch_counts()
    by_kernel(lambda: first_step(make(jax_mta), params, grads))
    assert launches == launches_since(before)
    assert_close([ours[0], ours[-2]], oracle_step(make, params, grads)[0])


@every_op
@pytest.mark.parametrize("tree", [{}, [np.zeros((0, 3), np.float32)] * 2, None], ids=str)
def test_nothing_to_do_launches_nothing(make, tree):
    tree, before = {"only": tree}, jax_mta.launch_counts()
    assert_same_bits(first_step(make(jax_mta), tree, tree), oracle_step(make, tree, tree))
    assert jax_mta.global_norm(tree) == 0
    assert jax_mta.launch_counts() == before


@pytest.mark.sampled(4)
@every_op
def test_sizes_around_vectors_and_chunks(make):
    shapes = [(size,) for size in (1, 3, 5, 63, 65, 257, 2047, 2049, 8193, 300_001)]
    params, grads = random_tree(0, shapes), random_tree(1, shapes)
    ours = by_kernel(lambda: first_step(make(jax_mta), params, grads))
    theirs = oracle_step(make, params, grads)
    assert_close(ours, theirs)
    for leaf, expected in zip(ours[0], theirs[0], strict=True):
        np.testing.assert_allclose(leaf, expected, rtol=1e-6, atol=1e-7)


@pytest.mark.sampled(2)
@every_layout_of_arrays
def test_more_leaves_than_one_call_takes(make):
    shapes = [(2, 5)] * 130
    params, grads = random_tree(0, shapes), random_tree(1, shapes)
    ours = by_kernel(lambda: first_step(make(jax_mta), params, grads))
    assert_close(ours, oracle_step(make, params, grads))


@pytest.mark.sampled
@every_op
@pytest.mark.parametrize("order", [1, -1])
def test_each_leaf_is_read_as_its_own_type(make, order):
    shapes = [(40, 60)] * 3
    params = random_tree(0, shapes, [jnp.float32, jnp.bfloat16, jnp.float32][::order])
    grads = random_tree(1, shapes, [jnp.float32, jnp.bfloat16, jnp.bfloat16][::order])
    ours, _ = by_kernel(lambda: first_step(make(jax_mta), params, grads))
    exact, _ = oracle_step(make, *optax.tree.cast((params, grads), jnp.float32))
    for leaf, expected in zip(ours, exact, strict=True):
        assert distance(leaf, expected) < (1e-6 if leaf.dtype == jnp.float32 else 3e-3)


def test_f16_norm_does_not_overflow():
    grads = [jnp.full(2, 300, jnp.float16)]
    assert float(by_kernel(lambda: jax_mta.global_norm(grads))) == pytest.approx(424.3, abs=0.1)
    clipped, _ = jax_mta.clip_by_global_norm(1.0).update(grads, optax.EmptyState())
    np.testing.assert_allclose(clipped[0], 0.5**0.5, rtol=1e-3)


@every_layout_of_arrays
def test_a_step_that_optax_skips_changes_nothing(make):
    tx, params = optax.apply_if_finite(make(jax_mta), 3), random_tree(0)
    step, state = jax.jit(make_step(tx)), warm_state(tx, params)
    skipped = step(params, state, random_tree(1) | {"gain": jnp.float32(jnp.inf)})
    assert_same_bits((skipped[0], skipped[1].inner_state), (params, state.inner_state))
    resumed, _ = by_kernel(lambda: step(*skipped, random_tree(1)))
    assert_close(resumed, oracle_step(make, params, random_tree(1))[0])


@pytest.mark.sampled
@every_layout_of_arrays
@pytest.mark.parametrize("donate", [False, True])
@pytest.mark.parametrize("sharing", ["own", "crossed", "moment", "twice"])
def test_one_array_in_several_roles(make, donate, sharing):
    def run(library):
        tx = make(library)

        def step(params, state):
            if sharing == "twice":
                params = [params[0], params[0]]
            moments = [leaf for leaf in jax.tree.leaves(state) if leaf.ndim]
            grads = {"crossed": params[::-1], "moment": moments[1::-1]}.get(sharing, params)
            return make_step(tx)(params, state, grads)

        params = random_tree(0, [(300, 70)] * 2)
        arguments = jax.jit(make_step(tx))(params, tx.init(params), params)
        kept = jax.tree.map(np.array, arguments)
        result = jax.jit(step, donate_argnums=(0, 1) if donate else ())(*arguments)
        if not donate:
            assert_same_bits(arguments, kept)
        return result

    assert_close(by_kernel(lambda: run(jax_mta)), run(optax), 2e-6)


@every_layout_of_arrays
def test_eager_step_leaves_its_inputs_alone(make):
    tx, leaf = make(jax_mta), random_tree(0, (50, 50))
    tree = [leaf, leaf]
    arguments = tree, warm_state(tx, tree), tree
    kept = jax.tree.map(np.array, arguments)
    assert_close(by_kernel(lambda: make_step(tx)(*arguments)), oracle_step(make, tree, tree))
    assert_same_bits(arguments, kept)


@every_layout_of_arrays
def test_old_parameters_can_be_read_after_a_donated_step(make):
    tx = make(jax_mta)

    def step(params, state, grads):
        new_params, state = make_step(tx)(params, state, grads)
        return new_params, state, new_params["kernel"] - params["kernel"]

    params, grads = random_tree(0), random_tree(1)
    new_params, _, change = by_kernel(
        lambda: jax.jit(step, donate_argnums=(0, 1))(random_tree(0), tx.init(params), grads)
    )
    assert_same_bits(change, new_params["kernel"] - params["kernel"])
    assert np.any(change)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_every_half_value_is_decoded_and_rounded_as_numpy_does(dtype):
    halves = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    with np.errstate(all="ignore"):
        exact = halves.astype(np.float32)
        # XLA's CPU threads flush f32 subnormals to zero.
        normal = ~(np.abs(exact) < 1e-37) | (exact == 0)
        halves, exact = halves[normal], exact[normal]
        ties = (exact[:-1] / 2 + exact[1:] / 2).astype(np.float32)
        wide = np.concatenate([ties, np.nextafter(ties, 0), np.nextafter(ties, 2 * ties), [65520]])
        wide = wide.astype(np.float32)
        wide = wide[~(np.abs(wide) < 1e-37)]
        rounded = wide.astype(dtype).astype(np.float32)

    def stored(grad, accumulator_dtype):
        tx = jax_mta.sgd(1.0, 0.0, accumulator_dtype=accumulator_dtype)
        trace = jax.jit(lambda g: tx.update(g, tx.init(g), g)[1][0].trace)
        return np.asarray(by_kernel(lambda: trace(grad))).astype(np.float32)

    np.testing.assert_array_equal(stored(halves, jnp.float32), exact)
    np.testing.assert_array_equal(stored(wide, dtype), rounded)
