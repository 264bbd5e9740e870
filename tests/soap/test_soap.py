"""SOAP's steps, state and settings."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from soap_steps import (
    SHAPES,
    arguments,
    assert_alike,
    assert_orthogonal,
    converted,
    in_f64,
    settled,
    types_of,
)
from support import SCHEDULE, assert_same_bits, by_kernel, compilations, make_step, random_tree

import jax_mta
from benchmarks import soap_reference

SMALL = {"w": (4, 6), "b": (3,)}
OPTIONS = [
    {"learning_rate": SCHEDULE, "weight_decay": 0.3, "b1": 0.8, "b2": 0.9},
    {
        "shampoo_beta": 0.5,
        "eps": 0.1,
        "correct_bias": False,
        "precondition_1d": True,
        "max_precond_dim": 6,
    },
]


@pytest.mark.parametrize("options", OPTIONS, ids=["decay", "the others"])
def test_a_step_is_that_of_the_reference_in_f64(options):
    tx, reference = jax_mta.soap(**options), soap_reference.soap(**options)
    step = jax.jit(tx.update)
    for count in 3, 20:  # Only the second refreshes.
        grads, state, params = arguments(tx, count)
        if "weight_decay" in options:
            state = state[0], *jax.tree.map(lambda x, n=count: x + n, state[1:])
        run = functools.partial(step, grads, state, params)
        found = by_kernel(run) if count == 3 else run()
        assert_alike(found, in_f64(reference, grads, state, params))
        assert np.array_equal(found[1][0].Q["a"].matrices[0], state[0].Q["a"].matrices[0]) == (
            count == 3
        )


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(256, 256), (768, 1000)])
def test_large_products_are_as_exact_as_f32(shape):
    tx, shapes = jax_mta.scale_by_soap(), [shape] * 2
    grads, state, params = arguments(tx, 10, shapes)
    # Without new statistics, the eigenvalues keep their order.
    tx, reference = (x.scale_by_soap(shampoo_beta=1 - 1e-7) for x in (jax_mta, soap_reference))
    updates, new = jax.jit(tx.update)(grads, state, params)
    expected, theirs = in_f64(reference, grads, state, params)
    assert_alike((updates, new.GG), (expected, theirs.GG), 3e-5)
    jax.tree.map(assert_orthogonal, new.Q)


def test_the_first_step_finds_the_eigenvectors_and_moves_nothing():
    tx, params = jax_mta.soap(0.1, b2=0.9, weight_decay=0.5), random_tree(0, SMALL)
    grads = random_tree(1, SMALL)
    updates, (own, _, decay) = tx.update(grads, tx.init(params), params)
    assert not any(np.any(x) for x in jax.tree.leaves((updates, own.exp_avg, own.exp_avg_sq)))
    assert own.count == decay.count == 1
    (statistic, _), (q, _), w = own.GG["w"].matrices, own.Q["w"].matrices, np.asarray(grads["w"])
    assert_alike(statistic, 0.1 * w @ w.T)
    assert_alike(q.T @ statistic @ q, np.diag(np.linalg.eigvalsh(0.1 * w @ w.T)[::-1]))


def test_a_run_follows_the_reference_from_a_shared_first_step():
    """So the second moment advances in every step, and the bias correction counts them rightly."""
    shapes, options = {"w": (4, 4), "b": (3,)}, {"precondition_frequency": 3, "weight_decay": 0.1}
    ours, theirs = (x.soap(SCHEDULE, **options) for x in (jax_mta, soap_reference))
    params = random_tree(0, shapes)
    step, their_step = jax.jit(make_step(ours)), jax.jit(make_step(theirs))
    found = step(params, ours.init(params), random_tree(1, shapes))
    expected = found[0], converted(found[1], theirs.init(params))
    for seed in range(2, 9):
        grads = random_tree(seed, shapes)
        found, expected = step(*found, grads), their_step(*expected, grads)
    assert_alike(found, expected, 1e-3)


def test_the_second_step_has_the_size_of_the_rate():
    tx, grads = jax_mta.soap(0.5, b1=0.7, b2=0.9), jnp.diag(jnp.array([3.0, -2.0, 1.0]))
    _, state = tx.update(grads, tx.init(grads))
    assert_alike(tx.update(grads, state)[0], -0.5 * np.sign(grads))


def test_the_moments_follow_a_change_of_order():
    tx, eye = jax_mta.scale_by_soap(b1=0.5, b2=0.5, precondition_frequency=1), jnp.eye(2)
    state, moment = tx.init(eye), jnp.array([[1.0, 2.0], [3.0, 4.0]])
    statistics = converted([jnp.diag(jnp.array(x)) for x in ([1.0, 9.0], [9.0, 1.0])], state.GG)
    state = type(state)(jnp.int32(5), moment, moment, statistics, converted([eye, eye], state.Q))
    _, new = tx.update(0 * eye, state)
    assert_alike(new.exp_avg_sq, moment[::-1] / 2)
    left, right = new.Q.matrices
    assert_alike((jnp.abs(left), left @ new.exp_avg @ right.T), (eye[::-1], moment / 2))


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
def test_gradients_of_low_rank_give_no_nan(dtype):
    tx = jax_mta.soap(0.1, precondition_frequency=1)
    one = np.outer(np.arange(40), np.arange(1, 8)) / 100
    grads = [jnp.asarray(x, dtype) for x in (0 * one, one, 1e-4 * one, 1e3 * one)]
    step, params = jax.jit(make_step(tx)), list(map(jnp.ones_like, grads))
    state = start = tx.init(params)
    for _ in range(4):
        params, state = step(params, state, grads)
    assert types_of(state) == types_of(start)
    assert all(jnp.isfinite(x).all() for x in jax.tree.leaves((params, state)))
    assert (params[0] == 1).all() and (params[1] != 1).any() and params[1].dtype == dtype
    for q in jax.tree.leaves(state[0].Q):
        assert_orthogonal(q, 1e-2 if dtype == jnp.bfloat16 else 1e-5)


def test_under_x64_each_leaf_keeps_its_dtype_and_its_accuracy():
    with jax.enable_x64(True), jax.numpy_dtype_promotion("strict"):
        tx = jax_mta.soap(lambda _: jnp.float64(0.1), weight_decay=0.1)
        grads, state, params = arguments(tx, 10, [(4, 6)] * 2, [jnp.float32, jnp.float64])
        found = jax.jit(tx.update)(grads, state, params)
        assert types_of(found) == types_of((grads, state))
    expected = in_f64(soap_reference.soap(lambda _: 0.1, weight_decay=0.1), grads, state, params)
    assert_alike(found, expected)
    assert_alike((found[0][1], found[1][0].Q[1]), (expected[0][1], expected[1][0].Q[1]), 1e-12)


def test_slow_averages_do_not_stall_in_bf16():
    tx, grads = jax_mta.scale_by_soap(b2=0.999), jnp.ones((1, 1), jnp.bfloat16)
    run = jax.jit(lambda s: jax.lax.fori_loop(0, 3000, lambda _, s: tx.update(grads, s)[1], s))
    state = run(tx.init(grads))
    assert_alike((state.exp_avg_sq, state.GG), [np.full((1, 1), 1 - 0.999**3000)] * 3, 0.05)


def test_the_state_has_the_layout_of_soap_jax():
    params = {"w": jnp.zeros((2, 7, 3), jnp.bfloat16), "b": jnp.zeros(3), "s": jnp.zeros(())}
    state = jax_mta.soap(SCHEDULE, weight_decay=0.1, max_precond_dim=6, qr_dtype="float32").init(
        params
    )
    found = {
        jax.tree_util.keystr(p, simple=True, separator="/"): jax.typeof(x).str_short(True)
        for p, x in jax.tree.leaves_with_path(state)
    }
    expected = dict.fromkeys(["0/count", "1/count", "2/count"], "i32[]")
    for name in "exp_avg", "exp_avg_sq":
        expected |= {f"0/{name}/w": "bf16[2,7,3]", f"0/{name}/b": "f32[3]", f"0/{name}/s": "f32[]"}
    for name in "GG", "Q":
        expected |= {f"0/{name}/w/0": "f32[2,2]", f"0/{name}/w/2": "f32[3,3]"}
    assert found == expected
    assert jax_mta.soap().init(params)[1:] == (optax.EmptyState(),) * 2
    defaults = [x.default for x in inspect.signature(jax_mta.soap).parameters.values()]
    assert defaults[:13] == [
        3e-3,
        0.95,
        0.95,
        -1,
        1e-8,
        0,
        True,
        10,
        10000,
        False,
        jax.lax.Precision.HIGHEST,
        None,
        None,
    ]


@jax.tree_util.register_pytree_node_class
class Keyless:
    """Another library's node, of the kind that SOAP_JAX saves."""

    def __init__(self, children):
        self.children = tuple(children)

    def tree_flatten(self):
        return self.children, None

    @classmethod
    def tree_unflatten(cls, _, children):
        return cls(children)


def test_an_orbax_checkpoint_of_another_implementation_resumes(tmp_path):
    ours, theirs = (x.soap(SCHEDULE, weight_decay=0.1) for x in (jax_mta, soap_reference))
    _, state, params = arguments(ours, 7)
    own, *rest = converted(state, theirs.init(params))
    nodes = {x: jax.tree.map(lambda _, y: Keyless(y), params, getattr(own, x)) for x in ("GG", "Q")}
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", (own._replace(**nodes), *rest))
        checkpointer.wait_until_finished()
        assert_same_bits(checkpointer.restore(tmp_path / "state", ours.init(params)), state)


def test_the_mask_picks_the_leaves_that_decay():
    tx, params = (
        jax_mta.soap(0.5, weight_decay=0.2, weight_decay_mask=[True, False]),
        [jnp.ones(2)] * 2,
    )
    zeros, step = [jnp.zeros(2)] * 2, make_step(tx)
    assert_alike(
        step(*step(params, tx.init(params), zeros), zeros)[0], [np.full(2, 0.9), np.ones(2)]
    )


def test_batch_axes_give_each_layer_the_step_of_a_leaf():
    tx = jax_mta.scale_by_soap(batch_axes={"w": 1, "b": (0,), "plain": None})
    grads, state, _ = arguments(tx, 10, {"w": (4, 3, 4), "b": (3, 5), "plain": (4, 2)})
    assert [np.shape(x) for x in state.Q["w"].matrices] == [(3, 4, 4), (), (3, 4, 4)]
    assert state.Q["b"].matrices == (None, None)
    updates, new = jax.jit(tx.update)(grads, state)

    def layer(number, grad, own):
        moments = (x["w"][:, number] for x in own[1:3])
        matrices = ([x[number] for x in jax.tree.leaves(each["w"])] for each in own[3:])
        return grad["w"][:, number], (own.count, *moments, *matrices)

    grad, own = layer(2, grads, state)
    assert_alike(layer(2, updates, new), in_f64(soap_reference.scale_by_soap(), grad, own, grad))


def test_leaves_without_elements_and_none():
    tx, params = jax_mta.soap(), {"empty": jnp.zeros((0, 3)), "none": None, "w": jnp.ones((2, 2))}
    updates, state = jax.jit(tx.update)(params, settled(tx.init(params), 10))
    assert jax.tree.map(jnp.shape, updates) == jax.tree.map(jnp.shape, params)
    assert jax.tree.structure(state) == jax.tree.structure(tx.init(params))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("learning_rate", "3e-3"),
        ("b1", 1.0),
        ("b2", -0.1),
        ("shampoo_beta", -0.5),
        ("eps", 0.0),
        ("eps", 1e-50),
        ("eps", "1e-8"),
        ("weight_decay", -1.0),
        ("correct_bias", "false"),
        ("precondition_frequency", 0),
        ("precondition_frequency", 2.5),
        ("max_precond_dim", "1e4"),
        ("precision", "best"),
        ("mu_dtype", jnp.float16),
        ("qr_dtype", jnp.int32),
    ],
)
def test_a_bad_setting_is_named(name, value):
    with pytest.raises((TypeError, ValueError), match=f"jax_mta.soap: {name}"):
        jax_mta.soap(**{name: value})


def test_a_bad_tree_is_named():
    tx, params = jax_mta.soap(weight_decay=0.1), random_tree(0, SMALL)
    with pytest.raises(TypeError, match=r"\['z'\] is complex64"):
        tx.init({"z": jnp.zeros((2, 2), jnp.complex64)})
    with pytest.raises(ValueError, match=r"\['b'\] has 1 axes"):
        jax_mta.soap(batch_axes=1).init(params)
    with pytest.raises(ValueError, match=r"\['w'\].*preconditioners"):
        jax_mta.soap(batch_axes=0).update(params, tx.init(params), params)
    with pytest.raises(ValueError, match="Give each subtree a tuple"):
        jax_mta.soap(batch_axes=[0, 1]).init([jnp.zeros((2, 2, 2))] * 2)
    with pytest.raises(ValueError, match="needs params"):
        tx.update(params, tx.init(params))
    with pytest.raises(ValueError, match="not one that this optimizer's init made"):
        tx.update(params, optax.adamw(0.1).init(params), params)


def test_the_products_do_not_grow_with_the_layers():
    def products(layers):
        tx, params = jax_mta.soap(), [jnp.zeros(SHAPES["a"])] * layers
        text = jax.jit(tx.update).lower(params, tx.init(params)).as_text()
        return text.count("dot_general"), text.count("stablehlo.sort")

    assert products(2) == products(6) and all(products(2))


def test_eager_steps_compile_once_and_a_huge_count_means_never():
    tx = jax_mta.soap(precondition_frequency=10**10, max_precond_dim=float("inf"))
    grads = random_tree(0, SMALL)
    _, first = tx.update(grads, tx.init(grads))
    _, state = tx.update(grads, first)
    with compilations() as compiled:
        _, state = tx.update(grads, state)
    assert not compiled
    assert_same_bits(state[0].Q, first[0].Q)
