"""Brax's own PPO, with the manual's recipe and without it."""

import functools

import jax
import numpy as np
import optax
from library_runs import assert_all_in_kernels, follow, marks_for, recipe
from support import assert_close, by_kernel

import jax_mta

pytestmark = marks_for("brax")


def put_replicated(tree, devices):
    sharding = jax.NamedSharding(jax.sharding.Mesh(np.array(devices), ("x",)), jax.P("x"))
    return jax.tree.map(lambda x: jax.device_put(np.stack([x] * len(devices)), sharding), tree)


def train():
    from brax.envs.fast import Fast
    from brax.training.agents.ppo import networks, train

    sizes = dict.fromkeys(["policy_hidden_layer_sizes", "value_hidden_layer_sizes"], (16,))
    return train.train(
        Fast(),
        num_timesteps=128,
        max_devices_per_host=2,
        num_envs=8,
        episode_length=8,
        unroll_length=4,
        batch_size=4,
        num_minibatches=2,
        learning_rate=0.01,
        max_grad_norm=0.5,
        network_factory=functools.partial(networks.make_ppo_networks, **sizes),
        run_evals=False,
    )[1][1:]


def test_ppo(monkeypatch):
    # Brax 0.14.2 calls this function, which JAX has removed.
    monkeypatch.setitem(vars(jax), "device_put_replicated", put_replicated)
    expected, pmap, explanations = train(), jax.pmap, []

    def explaining_pmap(function, *args, **options):
        """Brax keeps its step to itself, so this is the only way to it."""
        mapped = pmap(function, *args, **options)

        def explained(*arguments):
            explanations.append(jax_mta.explain(mapped, *arguments))
            return mapped(*arguments)

        return explained if getattr(function, "__name__", "") == "training_epoch" else mapped

    monkeypatch.setattr(jax, "pmap", explaining_pmap)
    monkeypatch.setattr(optax, "adam", optax.adam)  # So that the recipe is undone afterwards.
    follow(recipe("Brax"))
    assert_close(by_kernel(train), expected, 1e-4)
    (explanation,) = explanations
    assert_all_in_kernels(explanation)
