"""Updates that a master has already taken may not be changed."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jax_mta

BF16, F16 = jnp.bfloat16, jnp.float16


def after(link):
    return lambda tx: optax.chain(tx, link)


def by_leaf(function):
    return after(optax.stateless_with_tree_map(function))


CHANGES = {
    "plateau": after(optax.contrib.reduce_on_plateau(0.1)),
    "factor": after(optax.scale(0.1)),
    "schedule": after(optax.scale_by_schedule(lambda _: 0.1)),
    "clip": after(optax.clip(1e-3)),
    "our sgd": after(jax_mta.sgd(-0.1)),
    "decay": after(optax.add_decayed_weights(0.1)),
    "masked": after(optax.masked(optax.scale(0.5), True)),
    "multiply": by_leaf(lambda update, _: jnp.multiply(update, 0.5)),
    "array factor": by_leaf(lambda update, _: update * jnp.linspace(0, 1, 8)),
    "within MultiSteps": lambda tx: optax.MultiSteps(after(optax.scale(0.5))(tx), 2),
    "within a guard": lambda tx: jax_mta.apply_if_finite(after(optax.scale(0.5))(tx), 2),
    "schedule_free": lambda tx: optax.contrib.schedule_free(tx, 1e-4),
    "mechanize": optax.contrib.mechanize,
    "lookahead": lambda tx: optax.lookahead(tx, 2, 0.5),
}


@pytest.mark.sampled
@pytest.mark.parametrize("option", ["master_weights", "stochastic_rounding"])
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_of_the_masters_updates_is_refused_and_the_cure_is_not(name, option):
    grads = jnp.ones(8, BF16)
    params = optax.LookaheadParams.init_synced(grads) if name == "lookahead" else grads

    extras = {"value": 1.0} if name == "plateau" else {}

    def lower(tx, finish):
        def step(params, state, grads):
            return finish(params, tx.update(grads, state, params, **extras)[0])

        jax.jit(step).lower(params, jax.eval_shape(tx.init, params), grads)

    for finish in optax.apply_updates, lambda _, updates: updates:
        if finish is optax.apply_updates or name not in ("schedule_free", "mechanize", "lookahead"):
            with pytest.raises(ValueError, match=r"changed by .*jax_mta.fuse\(optax.chain"):
                lower(CHANGES[name](jax_mta.sgd(1e-4, **{option: True})), finish)
        lower(jax_mta.fuse(CHANGES[name](jax_mta.sgd(1e-4)), **{option: True}), finish)


@pytest.mark.parametrize(
    "use",
    [
        lambda p, u: ((p + u).astype(BF16), u / p, 0.1 * u),
        lambda p, u: (p + jnp.where(jnp.arange(8) < 8, u, 0)).astype(BF16),
        lambda p, u: (p + jax.jit(lambda x: x * 1.0)(u)).astype(BF16),
        lambda p, u: (p * 1 + u).astype(BF16),
        lambda p, u: ((p + u).astype(BF16), jnp.linalg.norm(p + 0.5 * u), p + 0.5 * u),
        lambda p, u: (new := jnp.where(jnp.isfinite(u), (p + u).astype(BF16), p), new - p),
        lambda p, u: (p + u * (1 - jnp.isnan(u).any()) * np.ones(8, "f4")).astype(BF16),
        lambda p, u: (p + u.at[0].set(0)).astype(BF16)[1:],
    ],
    ids=[
        "logs",
        "a mask",
        "a factor of one",
        "a changed parameter",
        "a probe",
        "a guard",
        "masks of floats",
        "a padding row",
    ],
)
def test_other_uses_of_the_masters_updates_are_welcome(use):
    tx, params = jax_mta.sgd(0.25, master_weights=True), jnp.ones(8, BF16)
    results = jax.jit(lambda p: use(p, tx.update(p, tx.init(p), p)[0]))(params)
    assert (jax.tree.leaves(results)[0] == 0.75).all()


@pytest.mark.parametrize(
    "use",
    [
        lambda p, u: optax.incremental_update((p + u).astype(BF16), p, 0.25),
        lambda p, u: ((p * 0.99 + 0.25 * u).astype(BF16), u),
    ],
    ids=["damping", "a decay and a factor"],
)
def test_a_change_by_hand_is_refused(use):
    tx, params = jax_mta.sgd(0.25, master_weights=True), jnp.ones(8, BF16)
    with pytest.raises(ValueError, match="changed by"):
        jax.jit(lambda p: use(p, tx.update(p, tx.init(p), p)[0])).lower(params)
