"""Where Optax gives a NaN or stops training, we give the right number, or name the cause."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental import checkify
from support import assert_same_bits, by_kernel, make_step, needs_new_optax, random_tree

import jax_mta
from jax_mta import PrecisionWarning, foreach

BF16, F16 = jnp.bfloat16, jnp.float16


def one_step(tx, params, grads, **extras):
    def step(params, grads):
        return optax.apply_updates(params, tx.update(grads, tx.init(params), params, **extras)[0])

    return by_kernel(lambda: jax.jit(step)(params, grads))


def after(link):
    return lambda tx: optax.chain(tx, link)


def test_groups_in_a_chain_are_welcome():
    adam, params = jax_mta.adam(0.1, master_weights=True), [jnp.ones(8, BF16)] * 2
    masked = optax.masked(adam, [True, False]), optax.masked(adam, [False, True])
    assert one_step(optax.chain(optax.scale(2.0), *masked), params, params)[1][0] < 1


def test_an_infinite_parameter_spoils_no_other():
    params = jnp.array([-jnp.inf, 1, 2], BF16)
    for tx in (
        jax_mta.lamb(0.1, master_weights=True),
        jax_mta.adam(0.1, coupled_weight_decay=0.1, master_weights=True),
    ):
        new, state = jax.jit(make_step(tx))(params, tx.init(params), jnp.ones_like(params))
        assert new[0] == -np.inf and 0.7 < new[1] < 1 and np.isfinite(state.inner_state[0].mu).all()


def test_a_logged_norm_and_optaxs_accumulation_are_welcome():
    tx, params = optax.MultiSteps(jax_mta.adam(0.1, master_weights=True), 2), jnp.ones(8, BF16)
    for each in tx, tx.inner_opt:
        updates = jax.jit(lambda p: optax.tree.norm(each.update(p, each.init(p), p)[0]))(params)  # noqa: B023
    assert updates > 0


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (BF16, {"master_weights": True}),
        (BF16, {"master_weights": "24bit"}),
        (F16, {"master_weights": True}),
        (BF16, {"stochastic_rounding": True}),
    ],
)
def test_a_parameter_that_is_set_to_infinity_stays_so(dtype, options):
    tx, params = jax_mta.adamw(0.01, weight_decay=0.1, **options), random_tree(0, (512,), dtype)
    step, grads = jax.jit(make_step(tx)), random_tree(1, (512,), dtype)
    params, state = step(params, tx.init(params), grads)  # Masters on both sides of the parameters.
    params = params.at[:200].set(-jnp.inf).at[200:400].set(jnp.inf).at[400:].set(0)
    new, _ = by_kernel(lambda: step(*step(params, state, grads), grads))
    assert_same_bits(new[:400], params[:400])
    assert (abs(new[400:]) > 0).all() and (abs(new[400:]) < 0.03).all()


@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.parametrize(
    ("factory", "options"),
    [
        (jax_mta.adamw, {}),
        (jax_mta.adamw, {"master_weights": True}),
        (jax_mta.muon, {}),
        (jax_mta.sgd, {"momentum": 0.999}),
    ],
)
def test_injected_hyperparameters_of_a_half_type_are_refused(factory, options, dtype):
    params = jnp.ones((2, 4), dtype)
    with pytest.raises(ValueError, match="hyperparam_dtype"):
        optax.inject_hyperparams(factory)(1e-3, **options).init(params)
    optax.inject_hyperparams(factory, hyperparam_dtype=jnp.float32)(1e-3, **options).init(params)


@pytest.mark.parametrize(
    "step_of",
    [
        lambda tx: (jax_mta.fuse(tx).init, jax_mta.fuse(tx).update),
        lambda tx: (jax_mta.fuse(tx, packed=True).init, jax_mta.fuse(tx, packed=True).update),
    ],
    ids=["transformation", "packed"],
)
def test_fuse_warns_of_optaxs_own_optimizers_in_a_half_type(step_of):
    def trace(tx, dtype):
        init, update = step_of(optax.chain(optax.identity(), tx))
        params = jnp.ones(8, dtype)
        jax.eval_shape(update, params, init(params), params)

    trace(optax.inject_hyperparams(optax.adamw)(1e-3), jnp.float32)
    trace(optax.inject_hyperparams(optax.sgd)(1e-3), BF16)
    with pytest.warns(PrecisionWarning, match="hyperparam_dtype"):
        trace(optax.inject_hyperparams(optax.adamw)(1e-3), BF16)
    with pytest.warns(PrecisionWarning, match="master_weights=True"):
        trace(optax.adam(1e-3, eps=1e-4), F16)


@pytest.mark.parametrize("options", [{}, {"eps_in_sqrt": False}, {"bias_correction": True}])
def test_centered_rmsprop_stays_finite_on_steady_gradients(options):
    tx, grads = jax_mta.rmsprop(1e-3, centered=True, **options), jnp.linspace(0.5, 5, 4096)
    start = jnp.zeros(4096), tx.init(grads)
    run = jax.jit(lambda: jax.lax.fori_loop(0, 300, lambda _, x: make_step(tx)(*x, grads), start))
    assert np.isfinite(by_kernel(run)[0]).all()


@pytest.mark.parametrize("decorate", [lambda step: step, jax_mta.fuse], ids=["swap", "decorator"])
def test_a_norm_whose_square_overflows(decorate):
    tx = optax.chain(jax_mta.clip_by_global_norm(1.0), jax_mta.sgd(1.0))
    grads = [jnp.array([3e20, 2, 2]), jnp.array([4e20, 0], BF16)]

    def step(params, grads):
        new, _ = make_step(tx)(params, tx.init(params), grads)
        norms = jax_mta.global_norm(grads), foreach.global_norm(grads), *foreach.norm(grads)
        return new, norms

    (new,), norms = by_kernel(lambda: jax.jit(decorate(step))([jnp.zeros(3)], grads[:1]))
    np.testing.assert_allclose([new[0], *norms], [-1, 3e20, 3e20, 3e20], 1e-6)
    _, norms = jax.jit(decorate(step))(optax.tree.zeros_like(grads), grads)
    np.testing.assert_allclose(np.float32(norms), [5e20, 5e20, 3e20, 4e20], 4e-3)


def test_a_norm_whose_square_overflows_in_f64_and_when_scaled():
    with jax.enable_x64():
        assert float(foreach.norm(jnp.array([3e200, 4e200]))) == pytest.approx(5e200)
    tx = jax_mta.with_loss_scaling(
        optax.chain(jax_mta.clip_by_global_norm(1.0), jax_mta.sgd(1.0)), 4.0
    )
    np.testing.assert_allclose(
        one_step(tx, jnp.zeros(2), jnp.array([3e30, 4e30])), [-0.6, -0.8], 1e-6
    )


def test_the_documented_limits_of_a_clip():
    clip, params = jax_mta.clip_by_global_norm(1.0), jnp.ones(2)
    new = one_step(optax.chain(clip, jax_mta.sgd(1.0)), params, jnp.array([8e37, 0]))
    np.testing.assert_allclose(new, [0, 1], atol=1e-6)


@pytest.mark.parametrize("wrap", [lambda tx: tx, after(optax.ema(0.0))], ids=["swap", "generated"])
def test_trust_ratios_of_norms_whose_squares_overflow(wrap):
    lars = wrap(jax_mta.lars(1.0, trust_coefficient=0.5**0.5))
    np.testing.assert_allclose(one_step(lars, jnp.ones(2), jnp.array([3e25, 0])), [0, 1], atol=1e-6)
    for tx in wrap(jax_mta.lamb(0.5)), wrap(jax_mta.lars(0.5, trust_coefficient=1.0)):
        np.testing.assert_allclose(one_step(tx, jnp.full(4, 2e20), jnp.ones(4)), 1e20, 1e-5)


@pytest.mark.parametrize(
    "options", [{}, {"mu_dtype": BF16}, {"adaptive": False, "nesterov": False}]
)
def test_muon_takes_a_huge_spike_as_it_takes_a_smaller_one(options):
    tx = jax_mta.scale_by_muon(iteration_dtype="float32", **options)
    spike, grad = random_tree(0, [(4, 8)] * 2)

    @jax.jit
    def second_step(size):
        return tx.update(grad, tx.update(size * spike, tx.init(grad))[1])[0]

    np.testing.assert_allclose(
        by_kernel(lambda: second_step(2.0**83)), second_step(2.0**40), 0, 1e-5
    )


def test_a_clip_at_zero_gives_zeros():
    tx = optax.chain(jax_mta.clip_by_global_norm(0.0), jax_mta.sgd(1.0))
    for grads in jnp.zeros(3), jnp.ones(3):
        assert one_step(tx, jnp.ones(3), grads).tolist() == [1, 1, 1]


@pytest.mark.parametrize("bad", [np.inf, np.nan, 1e25])
@pytest.mark.parametrize("make", [jax_mta.adam, jax_mta.amsgrad, jax_mta.rmsprop])
def test_an_overflow_spares_the_neighbours_in_its_int8_block(make, bad):
    tx, grads = make(0.1, moments="int8"), jnp.ones(4096)

    update = jax.jit(tx.update)

    def second_step(first):
        return update(grads, update(first, tx.init(grads), grads)[1], grads)[0]

    spoiled, usual = by_kernel(lambda: second_step(grads.at[5].set(bad))), second_step(grads)
    assert_same_bits(jnp.delete(spoiled, 5), jnp.delete(usual, 5))
    assert 0 < -spoiled[5] < 0.5


def test_an_infinite_moment_in_a_checkpoint_spares_its_neighbours():
    params, tx = jnp.ones(4096), jax_mta.adam(0.1, moments="int8")
    first, rest = optax.adam(0.1).init(params)
    state = first._replace(mu=params.at[5].set(1e24), nu=params.at[5].set(np.inf)), rest
    _, (first, _) = jax_mta.decompress_state(*jax_mta.compress_state(tx, params, state))
    assert_same_bits([first.mu, first.nu], [params.at[5].set(0)] * 2)


@pytest.mark.parametrize(
    "tx", [jax_mta.adam(0.1), jax_mta.muon(0.1), jax_mta.fuse(optax.adam(0.1))]
)
def test_checkify_reports_a_nan(tx):
    def update(grads):
        return tx.update(grads, tx.init(grads), jnp.ones_like(grads))[0]

    checked = jax.jit(checkify.checkify(update, checkify.float_checks))
    assert checked(jnp.ones((4, 4)))[0].get() is None
    assert "nan generated" in checked(jnp.full((4, 4), np.inf))[0].get()


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: jax_mta.adam(1e-3, eps=-1), "eps"),
        (lambda: jax_mta.adam(1e-3, b2=1.0), "b2"),
        (lambda: jax_mta.adam(1e-3, b2=1 - 1e-9), "b2"),
        (lambda: jax_mta.sgd(1e-3, coupled_weight_decay=np.nan), "coupled_weight_decay"),
        (lambda: jax_mta.adam(np.nan), "learning_rate"),
        (lambda: jax_mta.adamw(1e-3, weight_decay=np.float32(-0.1)), "weight_decay"),
        (lambda: jax_mta.lion(1e-3, b1=jnp.array(1.5)), "b1"),
        (lambda: jax_mta.sgd(1e-3, 1.1), "momentum"),
        (lambda: jax_mta.rmsprop(1e-3, decay=-0.1), "decay"),
        (lambda: jax_mta.adagrad(1e-3, -1.0), "initial_accumulator_value"),
        (lambda: jax_mta.lars(1e-3, trust_coefficient=-1.0), "trust_coefficient"),
        (lambda: jax_mta.muon(1e-3, adam_b2=2), "adam_b2"),
        (lambda: jax_mta.muon(1e-3, beta=1), "beta"),
        (lambda: jax_mta.muon(1e-3, (3.0, np.inf, 2.0)), "ns_coeffs"),
        (lambda: jax_mta.clip_by_global_norm(-1.0), "max_norm"),
        (lambda: jax_mta.apply_if_finite(optax.sgd(0.1), -1), "max_consecutive_errors"),
        (lambda: optax.inject_hyperparams(jax_mta.adam)(0.1, eps=-1.0).init(1.0), "eps"),
    ],
)
def test_a_setting_outside_its_domain_is_refused(make, name):
    with pytest.raises(ValueError, match=f": {name} must be"):
        make()


@needs_new_optax
def test_a_preset_runs_the_steps_that_were_asked_for_or_is_refused():
    grad = random_tree(0, (4, 8))
    rows = jax_mta.scale_by_muon("dion").init(grad).ns_coeffs
    ours, stock = jax_mta.scale_by_muon("dion", 3), optax.contrib.scale_by_muon(rows[:3], 3)
    np.testing.assert_allclose(
        *(one_step(jax_mta.fuse(x), grad, grad) for x in (ours, stock)), 0, 1e-2
    )
    with pytest.raises(ValueError, match="for 5 steps, and ns_steps is 8"):
        jax_mta.muon(0.1, "dion", 8)
    for steps in 3, 8:
        with pytest.raises(ValueError, match=f"5 rows, and ns_steps is {steps}"):
            jax_mta.muon(0.1, rows, steps)


def test_a_muon_checkpoint_with_other_coefficients_gets_their_order_of_products():
    grad = random_tree(0, (16, 64))
    made, resumed = (
        jax_mta.scale_by_muon(x, iteration_dtype=F16) for x in ("polar_express", "standard")
    )
    assert_same_bits(*(jax.jit(tx.update)(grad, made.init(grad)) for tx in (made, resumed)))


@pytest.mark.parametrize("dtype", [jnp.float32, F16])
@pytest.mark.parametrize("library", [jax_mta, optax])
def test_loss_scaling_trains_on_gradients_that_f16_cannot_hold(library, dtype):
    tx = jax_mta.with_loss_scaling(library.adam(0.01))

    def step(_, carry):
        grads = jnp.full(4, 1e5 * jax_mta.loss_scale(carry[1])).astype(F16)
        # On a GPU, XLA would drop the cast down and up again, and nothing would overflow.
        return make_step(tx)(*carry, jax.lax.optimization_barrier(grads))

    params = jnp.zeros(4, dtype)
    params, state = jax.jit(lambda: jax.lax.fori_loop(0, 66, step, (params, tx.init(params))))()
    assert jax_mta.loss_scale(state) <= 1
    np.testing.assert_allclose(np.float32(params), -0.49, 0.02)


def test_loss_scaling_recovers_from_a_run_of_nans():
    tx = jax_mta.with_loss_scaling(jax_mta.adam(1e-3))

    def step(number, carry):
        size = jnp.where(number < 30, np.nan, 1e-4) * jax_mta.loss_scale(carry[1])
        return make_step(tx)(*carry, jnp.full(4, size).astype(F16))

    assert jax.lax.fori_loop(0, 1030, step, (jnp.ones(4), tx.init(jnp.ones(4))))[0][0] < 0.3


@pytest.mark.parametrize("wrap", [lambda tx: tx, after(optax.ema(0.0))], ids=["swap", "generated"])
@pytest.mark.parametrize("name", ["adam", "lamb", "rmsprop", "adagrad", "adabelief"])
def test_a_spike_whose_square_overflows_gives_the_steps_of_a_smaller_one(name, wrap):
    tx, params = wrap(getattr(jax_mta, name)(0.1)), jnp.array([1.0, -2.0])
    step = jax.jit(make_step(tx))

    def two_steps(size):
        return step(*step(params, tx.init(params), size * jnp.sign(params)), params)[0]

    np.testing.assert_allclose(by_kernel(lambda: two_steps(1e25)), two_steps(1e12), 1e-5)


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: jax_mta.adamw(1e-3, eps="1e-8"), "eps"),
        (lambda: jax_mta.sgd(1e-3, maximize="False"), "maximize"),
        (lambda: jax_mta.sgd(1e-3, master_weights="False"), "master_weights"),
        (lambda: jax_mta.fuse(optax.sgd(0.1), stochastic_rounding="no"), "stochastic_rounding"),
        (lambda: jax_mta.adamw(1e-3, mask="False"), "mask"),
        (lambda: jax_mta.adamw(1e-3, mu_dtype="None"), "mu_dtype"),
        (lambda: jax_mta.clip_by_global_norm("1e0"), "max_norm"),
        (lambda: jax_mta.apply_if_finite(optax.sgd(0.1), "3"), "max_consecutive_errors"),
        (lambda: jax_mta.with_loss_scaling(optax.sgd(0.1), "1e4"), "initial_scale"),
    ],
)
def test_text_is_named_as_text(make, name):
    with pytest.raises(TypeError, match=f"{name} .*the text"):
        make()


def test_equinoxs_apply_updates_gets_the_cure():
    tx, params = jax_mta.adam(0.1, master_weights=True), {"w": jnp.ones(4, BF16)}
    step = jax.jit(make_step(tx, eqx.apply_updates))
    with pytest.raises(ValueError, match=r"\['w'].*use optax.apply_updates"):
        step(*step(params, tx.init(params), params), params)
    tx = jax_mta.adam(0.1, stochastic_rounding=True)
    step = jax.jit(make_step(tx, eqx.apply_updates))
    with pytest.raises(ValueError, match=r"use optax.apply_updates"):
        step(*step(params, tx.init(params), params), params)


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_a_bitcast_keeps_every_bit_of_a_half_type(dtype):
    bits = np.arange(2**16, dtype=np.uint16)
    cast = jax.lax.bitcast_convert_type
    for function, given, expected in (
        (lambda x: cast(x, np.uint16), bits.view(dtype), bits),
        (lambda x: cast(x ^ 1, dtype), bits, (bits ^ 1).view(dtype)),
        (lambda x: cast(cast(x, np.int16) ^ 1, dtype), bits.view(dtype), (bits ^ 1).view(dtype)),
        (lambda x: cast(cast(x ^ 1, dtype), np.uint16), bits, bits ^ 1),
    ):
        ours = by_kernel(lambda: jax_mta.tree_map(function, [jnp.asarray(given)] * 2))  # noqa: B023
        assert_same_bits(ours, [expected] * 2)
