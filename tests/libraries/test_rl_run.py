"""The manual's RL run under `vmap`, which needs no other package."""

import jax
from library_runs import assert_all_in_kernels, follow, recipe
from support import assert_close, by_kernel

import jax_mta


def test_each_agent_learns_as_with_optax():
    code = recipe("An RL run")
    ours = {}
    rewards = by_kernel(lambda: ours.update(follow(code)) or ours["rewards"])
    assert_close(rewards, follow(code.replace("jax_mta.adam", "optax.adam"))["rewards"], 1e-5)
    assert rewards[0, -10:].mean() < rewards[2, -10:].mean() > 0.9
    explanation = jax_mta.explain(jax.vmap(ours["run"]), ours["keys"], ours["rates"])
    assert_all_in_kernels(explanation)
    assert explanation.calls == 2
