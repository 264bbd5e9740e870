"""PPO on a cart pole, with the whole run in one program and its seeds under `vmap`."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

ENVIRONMENTS, HORIZON, EPOCHS, MINIBATCHES, WIDTH = 4, 128, 4, 4, 64
DISCOUNT, TRACE, CLIP = 0.99, 0.95, 0.2


def _network(key: jax.Array, outputs: int, gain: float) -> list[tuple[jax.Array, jax.Array]]:
    layers = zip(jax.random.split(key, 3), (4, WIDTH, WIDTH), (WIDTH, WIDTH, outputs), strict=True)
    return [
        (jax.random.normal(key, (n, m)) * (gain if m == outputs else 1.4) / n**0.5, jnp.zeros(m))
        for key, n, m in layers
    ]


def _applied(layers: Any, x: jax.Array) -> jax.Array:
    for weight, bias in layers[:-1]:
        x = jnp.tanh(x @ weight + bias)
    return x @ layers[-1][0] + layers[-1][1]


def _moved(states: jax.Array, pushes_right: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A step of 20 ms, for a cart of 1 kg with a pole of 0.1 kg and 1 m. Also says which fell."""
    _, speed, angle, spin = states.T
    sine, cosine = jnp.sin(angle), jnp.cos(angle)
    push = (20.0 * pushes_right - 10 + 0.05 * spin**2 * sine) / 1.1
    turn = (9.8 * sine - cosine * push) / (2 / 3 - cosine**2 / 22)
    states += 0.02 * jnp.stack([speed, push - turn * cosine / 22, spin, turn], -1)
    return states, (jnp.abs(states[:, 0]) > 2.4) | (jnp.abs(states[:, 2]) > 0.21)


def _loss(params: Any, batch: Any) -> jax.Array:
    states, actions, old, advantages, targets = batch
    logs = jax.nn.log_softmax(_applied(params["actor"], states))
    ratio = jnp.exp(jnp.where(actions, logs[:, 1], logs[:, 0]) - old)
    advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    gain = jnp.minimum(ratio * advantages, jnp.clip(ratio, 1 - CLIP, 1 + CLIP) * advantages)
    errors = _applied(params["critic"], states)[:, 0] - targets
    return jnp.mean(0.25 * errors**2 - gain + 0.01 * jnp.sum(jnp.exp(logs) * logs, -1))


def _rollout(params: Any, states: jax.Array, key: jax.Array) -> tuple[jax.Array, Any, jax.Array]:
    def act(states: jax.Array, key: jax.Array) -> tuple[jax.Array, Any]:
        for_action, for_reset = jax.random.split(key)
        logs = jax.nn.log_softmax(_applied(params["actor"], states))
        actions = jax.random.categorical(for_action, logs)
        moved, fell = _moved(states, actions)
        fresh = jax.random.uniform(for_reset, states.shape, minval=-0.05, maxval=0.05)
        chosen = jnp.where(actions, logs[:, 1], logs[:, 0])
        return jnp.where(fell[:, None], fresh, moved), (states, actions, chosen, fell)

    def look_back(later: jax.Array, step: Any) -> tuple[jax.Array, jax.Array]:
        surprise, goes_on = step
        return (surprise + TRACE * goes_on * later,) * 2

    last, (seen, actions, chosen, fell) = jax.lax.scan(act, states, jax.random.split(key, HORIZON))
    values = _applied(params["critic"], jnp.concatenate([seen, last[None]]))[..., 0]
    goes_on = DISCOUNT * ~fell
    steps = 1 + goes_on * values[1:] - values[:-1], goes_on
    _, advantages = jax.lax.scan(look_back, jnp.zeros(ENVIRONMENTS), steps, reverse=True)
    return last, (seen, actions, chosen, advantages, advantages + values[:-1]), fell.mean()


def train(tx: Any, rounds: int, key: jax.Array) -> jax.Array:
    """Returns the share of steps in which the pole fell, in each round."""

    def learn(carry: Any, batch: Any) -> tuple[Any, None]:
        params, state = carry
        updates, state = tx.update(jax.grad(_loss)(params, batch), state, params)
        return (optax.apply_updates(params, updates), state), None

    def one_round(carry: Any, key: jax.Array) -> tuple[Any, jax.Array]:
        (params, state), states = carry
        for_rollout, for_order = jax.random.split(key)
        states, data, falls = _rollout(params, states, for_rollout)
        places = jnp.tile(jnp.arange(HORIZON * ENVIRONMENTS), (EPOCHS, 1))
        order = jax.random.permutation(for_order, places, 1, independent=True)
        order = order.reshape(EPOCHS * MINIBATCHES, -1)
        batches = [x.reshape(-1, *x.shape[2:])[order] for x in data]
        return (jax.lax.scan(learn, (params, state), batches)[0], states), falls

    for_actor, for_critic, key = jax.random.split(key, 3)
    params = {"actor": _network(for_actor, 2, 0.01), "critic": _network(for_critic, 1, 1.0)}
    start = (params, tx.init(params)), jnp.zeros((ENVIRONMENTS, 4))
    return jax.lax.scan(one_round, start, jax.random.split(key, rounds))[1]
