"""Decorated train steps in the manner of Flax's examples, NNX, Equinox, RL and LLM trainers."""

import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training import train_state
from jax.flatten_util import ravel_pytree
from support import assert_close, assert_same_bits, by_kernel, our_calls, random_tree
from whole_steps import TX, all_finite, assert_agrees, batch, donating, leaf_work, where

import jax_mta

BATCHES = [batch(seed) for seed in (1, 2, 3)]


def assert_all_is_fused(jitted, params, *args):
    """By the compiled program, and by `explain`."""
    lowered = jitted.lower(*args)
    compiled = getattr(lowered, "lowered", lowered).compile()
    shapes = {number: np.shape(leaf) for number, leaf in enumerate(jax.tree.leaves(params))}
    assert leaf_work(compiled, shapes) == [] and our_calls(compiled.as_text())
    found = jax_mta.explain(jitted, *args)
    assert (found.advice, found.xla_bytes) == ((), 0)


class Classifier(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.BatchNorm(use_running_average=False)(nn.Dense(40, use_bias=False)(x))
        return nn.Dense(10)(nn.Dropout(0.2, deterministic=False)(nn.relu(x)))


class State(train_state.TrainState):
    batch_stats: dict
    key: jax.Array


def linen_step(state, x):
    key, dropout = jax.random.split(state.key)

    def loss(params):
        variables = {"params": params, "batch_stats": state.batch_stats}
        logits, new = state.apply_fn(variables, x, mutable="batch_stats", rngs={"dropout": dropout})
        penalty = sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(params) if leaf.ndim > 1)
        entropy = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.arange(len(x)))
        return entropy.mean() + 1e-4 * penalty, (new, logits)

    (value, (new, logits)), grads = jax.value_and_grad(loss, has_aux=True)(state.params)
    stepped = state.apply_gradients(grads=grads, batch_stats=new["batch_stats"], key=key)
    kept = where(
        all_finite(grads), (stepped.params, stepped.opt_state), (state.params, state.opt_state)
    )
    logs = {"loss": value, "accuracy": jnp.mean(logits.argmax(-1) == jnp.arange(len(x)))}
    return stepped.replace(params=kept[0], opt_state=kept[1]), logs


def test_linen_with_batch_norm_dropout_and_a_guard():
    variables = Classifier().init(jax.random.key(0), batch())
    tx = optax.sgd(optax.cosine_decay_schedule(0.1, 10), 0.9, nesterov=True)
    state = State.create(apply_fn=Classifier().apply, tx=tx, key=jax.random.PRNGKey(1), **variables)
    state = state.replace(step=jnp.int32(0))
    assert_agrees(linen_step, state, [*BATCHES, jnp.inf * batch(), batch()], tolerance=1e-5)
    assert_all_is_fused(donating(jax_mta.fuse(linen_step)), state.params, state, batch())


class Network(nnx.Module):
    def __init__(self, rngs):
        self.first, self.last = nnx.Linear(24, 40, rngs=rngs), nnx.Linear(40, 10, rngs=rngs)
        self.norm, self.dropout = nnx.BatchNorm(24, rngs=rngs), nnx.Dropout(0.2, rngs=rngs)

    def __call__(self, x):
        return self.last(self.dropout(jnp.tanh(self.first(self.norm(x)))))


def nnx_step(model, optimizer, metrics, x):
    loss, grads = nnx.value_and_grad(lambda model: jnp.mean((model(x) - 1) ** 2))(model)
    optimizer.update(model, grads)
    metrics.update(values=loss)
    return optax.tree.norm(grads)


def nnx_objects():
    model = Network(nnx.Rngs(0))
    return model, nnx.Optimizer(model, TX, wrt=nnx.Param), nnx.metrics.Average()


def nnx_arrays(objects):
    leaves = jax.tree.leaves(nnx.state(objects))
    is_key = functools.partial(jnp.issubdtype, arg2=jax.dtypes.prng_key)
    return [jax.random.key_data(leaf) if is_key(leaf.dtype) else leaf for leaf in leaves]


def test_nnx_loses_no_change():
    """To the parameters, the optimizer, the batch statistics, the random stream or the metric."""

    def train(step):
        objects = nnx_objects()
        norms = [step(*objects, x) for x in BATCHES]
        assert objects[1].step[...] == 3 and objects[2].count[...] == 3
        return nnx_arrays(objects), norms

    actual = by_kernel(lambda: train(nnx.jit(jax_mta.fuse(nnx_step))))
    assert_close(actual, train(nnx.jit(nnx_step)), 1e-5)


def test_nnx_leaves_no_work():
    objects = nnx_objects()
    jitted = nnx.jit(jax_mta.fuse(nnx_step), donate_argnames=("model", "optimizer"))
    before = jax.device_get(nnx_arrays(objects))
    assert_all_is_fused(jitted, nnx.state(objects[0], nnx.Param), *objects, batch())
    assert_same_bits(jax.device_get(nnx_arrays(objects)), before)
    assert "@jax_mta.fuse" in jax_mta.explain(nnx.jit(nnx_step), *objects, batch()).advice[0]


def test_nnx_keeps_a_new_attribute_and_a_returned_module():
    @nnx.jit
    @jax_mta.fuse
    def step(model, optimizer, metrics, x):
        model.last_norm = nnx.Intermediate(nnx_step(model, optimizer, metrics, x))
        return model.first

    objects, plain = nnx_objects(), nnx_objects()
    layer = by_kernel(lambda: step(*objects, batch()))
    assert_close(objects[0].last_norm[...], nnx.jit(nnx_step)(*plain, batch()))
    assert_close(layer.kernel[...], plain[0].first.kernel[...])


def equinox_step(model, opt_state, x, tx, label):
    assert label == "train"
    loss, grads = eqx.filter_value_and_grad(lambda m: jnp.mean((jax.vmap(m)(x) - 1) ** 2))(model)
    updates, opt_state = tx.update(grads, opt_state, eqx.filter(model, eqx.is_array))
    return eqx.apply_updates(model, updates), opt_state, (loss, optax.tree.norm(updates))


@pytest.mark.filterwarnings("ignore:Some donated buffers")  # The batch.
def test_equinox_with_leaves_that_are_no_arrays():
    def train(step):
        model = eqx.nn.MLP(24, 10, 30, 2, jnp.tanh, key=jax.random.key(0))
        opt_state = TX.init(eqx.filter(model, eqx.is_array))
        for x in BATCHES:
            model, opt_state, logs = step(model, opt_state, jnp.copy(x), TX, "train")
        assert model.activation is jnp.tanh
        return model, opt_state, logs

    fused = eqx.filter_jit(jax_mta.fuse(equinox_step), donate="all")
    actual, expected = by_kernel(lambda: train(fused)), train(eqx.filter_jit(equinox_step))
    assert_close(*eqx.filter((actual, expected), eqx.is_array), 1e-5)
    params = eqx.filter(actual[0], eqx.is_array)
    assert_all_is_fused(fused, params, *actual[:2], batch(), TX, "train")


Q_SHAPES = {"hidden": (24, 32), "bias": (32,), "out": (32, 5)}


def q_values(params, observations):
    return jnp.tanh(observations @ params["hidden"] + params["bias"]) @ params["out"]


def rl_iteration(agent, observations):
    """Rolls an environment out, and then learns from it for two epochs, with a target network."""

    def act(observations, _):
        later = jnp.tanh(observations + q_values(agent["online"], observations).mean())
        return later, (observations, later)

    def learn(agent, transition):
        target = 1 + 0.9 * q_values(agent["target"], transition[1]).max(-1)

        def loss(params):
            return optax.huber_loss(q_values(params, transition[0])[:, 0], target).mean()

        updates, opt = TX.update(jax.grad(loss)(agent["online"]), agent["opt"], agent["online"])
        online = optax.apply_updates(agent["online"], updates)
        target_params = optax.incremental_update(online, agent["target"], 0.05)
        return {"online": online, "target": target_params, "opt": opt}, optax.tree.norm(updates)

    rollout = jax.lax.scan(act, observations, length=3)[1]
    return jax.lax.scan(lambda agent, _: jax.lax.scan(learn, agent, rollout), agent, length=2)


def test_an_rl_loop():
    online = random_tree(0, Q_SHAPES)
    agent = {"online": online, "target": random_tree(1, Q_SHAPES), "opt": TX.init(online)}
    assert_agrees(rl_iteration, agent, BATCHES[:2], tolerance=1e-5)
    assert_all_is_fused(donating(jax_mta.fuse(rl_iteration)), online, agent, batch())


LLM_SHAPES = {"embedding": (50, 16), "up": (3, 16, 48), "down": (3, 48, 16), "gain": (16,)}
LLM_TX = optax.adamw(optax.warmup_cosine_decay_schedule(1e-3, 1e-2, 2, 10), eps=1e-4)


def llm_loss(params, tokens):
    @jax.checkpoint
    def layer(x, weights):
        return x + 0.1 * jnp.tanh(x @ weights[0]) @ weights[1], None

    x = params["embedding"][tokens[:-1]]
    x = jax.lax.scan(layer, x, (params["up"], params["down"]))[0] * params["gain"]
    logits = x @ params["embedding"].T
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[1:]).mean()


def llm_step(state, microbatches):
    """With a clip outside the chain, logs through a ravel, and a skip of spikes."""
    params, opt = state

    def accumulate(total, tokens):
        loss, grads = jax.value_and_grad(llm_loss)(params, tokens)
        return optax.tree.add(total, grads), loss

    total, losses = jax.lax.scan(accumulate, optax.tree.zeros_like(params), microbatches)
    grads = jax.tree.map(lambda grad: grad / len(microbatches), total)
    norm = jnp.linalg.norm(ravel_pytree(grads)[0])
    clipped, _ = optax.clip_by_global_norm(1.0).update(grads, None)
    updates, new_opt = LLM_TX.update(clipped, opt, params)
    new = where(norm < 1e4, (optax.apply_updates(params, updates), new_opt), state)
    rms = {name: jnp.sqrt(jnp.mean(leaf**2)) for name, leaf in new[0].items()}
    return new, (losses.mean(), norm, rms, jnp.abs(ravel_pytree(updates)[0]).max())


def test_an_llm_trainer():
    params = random_tree(0, LLM_SHAPES)
    state = params, LLM_TX.init(params)
    tokens = list(jnp.asarray(np.random.default_rng(0).integers(50, size=(2, 4, 9))))
    assert_agrees(llm_step, state, tokens, tolerance=1e-5)
    jitted = donating(jax_mta.fuse(llm_step))
    found = jax_mta.explain(jitted, state, tokens[0])
    assert (found.advice, found.xla_bytes, found.calls) == ((), 0, 2)
    # XLA fills the sum of the microbatches, and adds each gradient to it inside the loop.
    work = leaf_work(jitted.lower(state, tokens[0]).compile(), LLM_SHAPES)
    assert not [each for each in work if "while" not in each and "broadcast" not in each]
