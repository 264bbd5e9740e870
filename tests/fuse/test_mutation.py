"""A decorated step loses no change, wherever it stores its arrays."""

import collections
import dataclasses
import functools
import types

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from flax.core import FrozenDict
from support import assert_close, by_kernel
from whole_steps import TX, batch, initial, train_step

import jax_mta

HISTORY = []


def changed_and_returned(decorate, state, x):
    def step(state):
        state.update(train_step(state, x)[0])
        return state

    assert decorate(step)(state) is state
    return state


def in_arguments(decorate, state, x):
    def step(state, log, metrics):
        new, metrics["all"] = train_step(state, x)
        state["params"]["w1"] = new["params"]["w1"]
        log.append(metrics)

    log = collections.deque()
    decorate(step)(state, log, metrics=collections.defaultdict(list))
    return state, dict(log[0])


def in_a_closure(decorate, state, x):
    log, count = [], 0

    def step():
        nonlocal state, count
        state, metrics = train_step(state, x)
        log.append((metrics, count := count + 1))

    for _ in range(2):
        decorate(step)()
    assert count == 2
    return state, log


def in_a_global(decorate, state, x):
    def step(state):
        HISTORY.append(train_step(state, x))

    decorate(step)(state)
    return HISTORY.pop()


@dataclasses.dataclass(slots=True)
class Trainer:
    state: dict
    history: types.SimpleNamespace

    def step(self, x):
        self.state, self.history.last = train_step(self.state, x)


def in_a_bound_object(decorate, state, x):
    trainer = Trainer(state, types.SimpleNamespace())
    decorate(trainer.step)(x)
    decorate(functools.partial(Trainer.step, trainer))(x)
    return trainer.state, trainer.history.last


def in_results_that_are_no_pytrees(decorate, state, x):
    def step(state):
        state, metrics = train_step(state, x)
        ordered = {"z": metrics["loss"], None: metrics["norms"][1]}
        return types.SimpleNamespace(state=FrozenDict(state)), ordered

    result, ordered = decorate(step)(state)
    return result.state, jnp.stack(list(ordered.values()))


def beside_a_tracer_that_has_leaked(decorate, state, x):
    leaked = []

    def step(state):
        jax.jit(leaked.append)(x)
        jax.grad(lambda x: leaked.append(x) or x)(x.sum())
        return train_step(state, x)

    return decorate(step)(state)


WAYS = [
    changed_and_returned,
    in_arguments,
    in_a_closure,
    in_a_global,
    in_a_bound_object,
    in_results_that_are_no_pytrees,
    beside_a_tracer_that_has_leaked,
]


@pytest.mark.parametrize("way", WAYS)
def test_the_change_is_kept(way):
    run = jax.jit(way, static_argnums=0)
    actual = by_kernel(lambda: run(jax_mta.fuse, initial(), batch()))
    assert_close(actual, run(lambda step: step, initial(), batch()), 2e-6)


def test_a_hyperparameter_that_is_set_in_place():
    tx = optax.inject_hyperparams(optax.sgd)(learning_rate=1.0)

    @jax.jit
    @jax_mta.fuse
    def step(params, state):
        state.hyperparams["learning_rate"] *= 0.5
        return params + tx.update(params, state)[0], state

    params, state = by_kernel(lambda: step(jnp.ones(9), tx.init(jnp.ones(9))))
    assert state.hyperparams["learning_rate"] == 0.5 and (params == 0.5).all()


@pytest.mark.parametrize("way", ["method", "closure", "argument"])
def test_flax_objects_that_the_step_holds(way):
    """The teacher is from outside the jit, where Flax lets nobody change it."""
    teacher = nnx.Linear(24, 10, rngs=nnx.Rngs(1))

    def train(decorate):
        @nnx.jit
        def step(model, optimizer, x):
            def gradients(teacher):
                return nnx.grad(lambda model: jnp.mean((model(x) - teacher(x)) ** 2))(model)

            if way == "method":
                decorate(optimizer.update)(model, gradients(teacher))
            elif way == "closure":
                decorate(lambda: optimizer.update(model, gradients(teacher)))()
            else:
                decorate(lambda frozen: optimizer.update(model, gradients(frozen)))(teacher)

        model = nnx.Linear(24, 10, rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, TX, wrt=nnx.Param)
        for seed in (1, 2):
            step(model, optimizer, batch(seed))
        return jax.tree.leaves(nnx.state((model, optimizer)))

    assert_close(by_kernel(lambda: train(jax_mta.fuse)), train(lambda step: step), 1e-5)
