"""Every optimizer that Optax has, fused against unfused, and against the table in the docs."""

import inspect
import re

import jax
import jax.numpy as jnp
import optax
import pytest
from support import ROOT, assert_close, launches_since, make_step, our_calls, random_tree

import jax_mta
from benchmarks.optimizers import STOCK

pytestmark = pytest.mark.filterwarnings("ignore:.*optimistic_adam")

# The first is large enough for Adafactor to factor it.
SHAPES = {"kernel": (128, 130), "bias": (70,)}
SECTION = (ROOT / "docs/fuse.md").read_text().split("## Optax's optimizers")[1].split("\n## ")[0]
TABLE = {
    name: row[1]
    for row in re.findall(r"^\| (.*`.*) \| (one|two|three|four|XLA)\b", SECTION, re.M)
    for name in re.findall("`(.*?)`", row[0])
}
NEED_MORE_THAN_GRADIENTS = {
    *("polyak_sgd", "momo", "momo_adam", "reduce_on_plateau"),  # The loss.
    "sophia",  # The objective.
    "dpsgd",  # Gradients by example.
}


def as_numbers(leaf):
    is_key = jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return jax.device_get(jax.random.key_data(leaf) if is_key else leaf)


def test_no_optimizer_is_left_out():
    def is_optimizer(function):
        return callable(function) and "learning_rate" in inspect.signature(function).parameters

    found = {
        name
        for module in (optax, optax.contrib)
        for name, function in vars(module).items()
        if name.islower() and not name.startswith(("_", "scale_by")) and is_optimizer(function)
    }
    assert len(found) > 40 and found - NEED_MORE_THAN_GRADIENTS <= set(STOCK) == set(TABLE)


@pytest.mark.parametrize("name", STOCK)
def test_fused_as_unfused_in_the_documented_passes(name, routes):
    def train(tx):
        params = random_tree(0, SHAPES)
        state = tx.init(params)
        step = jax.jit(make_step(tx)).lower(params, state, params).compile()
        for seed in range(1, 8):  # RAdam changes its rule at the sixth.
            params, state = step(params, state, random_tree(seed, SHAPES))
        return jax.tree.map(as_numbers, (params, state)), our_calls(step.as_text())

    tx, before = STOCK[name](0.01), jax_mta.launch_counts()
    ours, calls = train(jax_mta.fuse(tx))
    assert_close(ours, train(tx)[0], 2e-5)

    assert sum(launches_since(before)[:2]) >= len(calls)
    if name == "madgrad" and jax.default_backend() == "cpu":
        assert "CPU's vector instructions" in routes.text
    elif TABLE[name] == "XLA":
        assert "XLA can fuse it" in routes.text
        assert ("generated" in calls) == (name != "noisy_sgd")
    else:
        assert ("reference" in routes.text) == (name == "galore")
        assert len(calls) == {"one": 1, "two": 2, "three": 3, "four": 4}[TABLE[name]]
