"""Every optimizer that Optax has, fused against unfused."""

import inspect

import jax
import jax.numpy as jnp
import optax
import pytest
from support import (
    assert_close,
    launches_since,
    make_step,
    needs_new_optax,
    our_calls,
    random_tree,
    reference_reasons,
)

import jax_mta
from benchmarks.optimizers import STOCK

pytestmark = pytest.mark.filterwarnings("ignore:.*optimistic_adam")

# The first is large enough for Adafactor to factor it.
SHAPES = {"kernel": (128, 130), "bias": (70,)}
# The number of passes, where it is not one. With None, XLA keeps a part of the work.
PASSES = {
    **dict.fromkeys(["fromage", "lamb", "lars", "novograd", "hand-built"], 2),
    **dict.fromkeys(["dog", "dowg", "prodigy", "sam"], 2),
    "galore": 3,
    "mechanize": 4,
    "sm3": 2,
    "adafactor": 6,  # Three of them are on the bias and on the vectors of statistics.
    **dict.fromkeys(["muon", "lbfgs", "noisy_sgd"], None),
}
NEED_MORE_THAN_GRADIENTS = {
    *("polyak_sgd", "momo", "momo_adam", "reduce_on_plateau"),  # The loss.
    "sophia",  # The objective.
    "dpsgd",  # Gradients by example.
}


def as_numbers(leaf):
    is_key = jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return jax.device_get(jax.random.key_data(leaf) if is_key else leaf)


@needs_new_optax
def test_no_optimizer_is_left_out():
    def is_optimizer(function):
        return callable(function) and "learning_rate" in inspect.signature(function).parameters

    found = {
        name
        for module in (optax, optax.contrib)
        for name, function in vars(module).items()
        if name.islower() and not name.startswith(("_", "scale_by")) and is_optimizer(function)
    }
    assert len(found) > 40 and found - NEED_MORE_THAN_GRADIENTS <= set(STOCK) >= set(PASSES)


@pytest.mark.parametrize("name", STOCK)
def test_fused_as_unfused_in_the_expected_passes(name):
    def train(tx):
        params = random_tree(0, SHAPES)
        state = tx.init(params)
        step = jax.jit(make_step(tx)).lower(params, state, params).compile()
        for seed in range(1, 8):  # RAdam changes its rule at the sixth.
            params, state = step(params, state, random_tree(seed, SHAPES))
        return jax.tree.map(as_numbers, (params, state)), our_calls(step.as_text())

    tx, before = STOCK[name](0.01), jax_mta.launch_counts()
    with reference_reasons() as reasons:
        ours, calls = train(jax_mta.fuse(tx))
    assert_close(ours, train(tx)[0], 2e-5)

    assert sum(launches_since(before)[:2]) >= len(calls)
    if name == "madgrad" and jax.default_backend() == "cpu":
        assert any("vector instructions" in reason for reason in reasons)
    elif PASSES.get(name, 1) is None:
        assert any("XLA" in reason for reason in reasons)
        assert ("generated" in calls) == (name != "noisy_sgd")
    else:
        assert not reasons
        assert len(calls) == PASSES.get(name, 1)
