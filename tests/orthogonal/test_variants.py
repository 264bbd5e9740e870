"""`orthogonalize`, and the variants of Muon in examples/muon_variants.py."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from meshes import every_axis_type, make_mesh
from muon_steps import MOVED_AXES, STACKED_NUMBERS, STACKED_SHAPES, Numbers, history
from support import array_work, assert_close, by_kernel, make_step, needs_new_optax, random_tree

import jax_mta
from examples import muon_variants as variants

SHAPES = {"a": (12, 40), "b": (12, 40), "c": (40, 12), "layers": (3, 16, 16)}


def by_optax(tree, **options):
    tx = optax.contrib.scale_by_muon(beta=0, nesterov=False, **options)
    return tx.update(tree, tx.init(tree))[0]


@pytest.mark.sampled
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"ns_steps": 2, "eps": 0.5},
        {"preconditioning": "aol"},
        {"ns_coeffs": ((2, -1.5, 0.5),) * 5},
    ],
)
@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f], ids=["jit", "eager"])
@needs_new_optax
def test_it_is_optaxs_iteration(options, wrap):
    numbers = {name: x for name, x in STACKED_NUMBERS.items() if x}
    tree = random_tree(0, {name: STACKED_SHAPES[name] for name in numbers})
    options = options | {"weight_dimension_numbers": numbers}
    run = wrap(lambda tree: jax_mta.orthogonalize(tree, **options))
    assert_close(
        by_kernel(lambda: run(tree), MOVED_AXES + "|side"), by_optax(tree, **options), 1e-4
    )


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.complex64])
@needs_new_optax
def test_it_keeps_the_dtype(dtype):
    x = random_tree(0, (8, 20)).astype(dtype)
    found = jax_mta.orthogonalize(x)
    assert found.dtype == dtype
    np.testing.assert_allclose(np.complex64(found), by_optax(x.real.astype("float32")), atol=0.05)


@pytest.mark.parametrize(
    ("tree", "options", "error", "words"),
    [
        ({"bias": jnp.ones(3)}, {}, ValueError, r"leaf \['bias'\].*two axes"),
        (jnp.ones((2, 2), int), {}, TypeError, "int32"),
        (jnp.ones((2, 2)), {"ns_coeffs": (1, 2)}, ValueError, "ns_coeffs"),
        (jnp.ones((2, 2)), {"ns_steps": "5"}, TypeError, "ns_steps"),
    ],
)
def test_bad_input(tree, options, error, words):
    with pytest.raises(error, match=f"jax_mta.orthogonalize.*{words}"):
        jax_mta.orthogonalize(tree, **options)


def leaf_by_leaf(rate):
    link = optax.stateless_with_tree_map(lambda x, _: -rate * jax_mta.orthogonalize(x))
    return optax.chain(optax.trace(0.9, nesterov=True), link)


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    "tx",
    [
        variants.own_muon(0.1),
        leaf_by_leaf(0.1),
        variants.muon_h(0.1),
        variants.normuon(0.1),
        variants.cautious_muon(0.1, 0.1),
    ],
    ids=["own", "leaf by leaf", "MuonH", "NorMuon", "cautious"],
)
def test_xla_has_no_work_for_each_leaf(tx):
    def work(layers):
        shapes = {f"{i}{j}": x for i in range(layers) for j, x in enumerate([(64, 160), (64, 64)])}
        params = random_tree(0, shapes)
        lowered = jax.jit(make_step(tx), donate_argnums=(0, 1)).lower(
            params, tx.init(params), params
        )
        return collections.Counter(array_work(lowered.compile(), 32))

    assert (work(14) - work(4)).total() <= 6  # A GPU's autotuner takes a few more or less.


def direction(grads):
    numbers = jax.tree.map(lambda _: Numbers(-2, -1), grads)
    return by_optax(grads, weight_dimension_numbers=numbers)


def norms(tree):
    return jax.tree.map(lambda x: np.linalg.norm(np.float64(x), axis=(-2, -1), keepdims=True), tree)


def first_step(tx, params, grads):
    return jax.jit(make_step(tx))(params, tx.init(params), grads)


def test_muon_h_steps_on_the_sphere():
    params, grads = random_tree(0, SHAPES), random_tree(1, SHAPES)
    new, _ = by_kernel(lambda: first_step(variants.muon_h(0.1), params, grads))
    for name, o in direction(grads).items():
        stepped = params[name] - 0.1 * norms(params[name]) * o / norms(o)
        assert_close(new[name], stepped * norms(params[name]) / norms(stepped), 1e-4)
    start, (end, _) = optax.tree.scale(0.01, params), history(variants.muon_h(0.1), SHAPES)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-6), norms(end), norms(start))


def first_update(tx, grads):
    return jax.jit(tx.update)(grads, tx.init(grads), grads)[0]


@needs_new_optax
def test_normuon_evens_out_the_neurons():
    grads = random_tree(1, SHAPES)
    for name, found in first_update(variants.normuon(1.0), grads).items():
        o = direction(grads)[name]
        even = o / jnp.linalg.norm(o, axis=-2, keepdims=True)
        assert_close(found, -even * norms(o) / norms(even), 1e-4)
    assert not first_update(variants.normuon(1.0), jnp.zeros((4, 6))).any()


@every_axis_type
@pytest.mark.parametrize("spec", [P(), P(None, None, "model", "data")])
def test_normuon_of_a_convolution_is_that_of_its_matrix(axis_type, spec):
    kernel, mesh = random_tree(0, (3, 3, 2, 4)), make_mesh(axis_type)
    expected = first_update(variants.normuon(1.0), kernel.reshape(18, 4)).reshape(kernel.shape)
    with jax.set_mesh(mesh):
        tx = variants.normuon(1.0, numbers=Numbers((0, 1, 2), 3))
        found = first_update(tx, jax.device_put(kernel, NamedSharding(mesh, spec)))
    assert_close(found, expected, 1e-4)


@needs_new_optax
def test_cautious_decay():
    params, grads = random_tree(0, SHAPES), random_tree(1, SHAPES)
    new, _ = by_kernel(lambda: first_step(variants.cautious_muon(0.1, 2.0), params, grads))
    for name, o in direction(grads).items():
        w = params[name]
        expected = w - 0.1 * o - jnp.where(jnp.sign(o) == jnp.sign(w), 0.2 * w, 0)
        assert_close(new[name], expected, 1e-4)


def test_each_block_of_a_fused_projection_is_a_matrix():
    grads = random_tree(0, [(8, 24), (2, 8, 24)])
    expected = [-jnp.concatenate(direction(jnp.split(x, 3, -1)), -1) for x in grads]
    assert_close(first_update(variants.split_muon(1.0, 3), grads), expected, 1e-4)
