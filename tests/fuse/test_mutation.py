"""A decorated step loses no change, wherever it stores its arrays."""

import collections
import contextlib
import dataclasses
import functools
import types

import flax.errors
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


def in_other_places(decorate, state, x):
    class Log:
        entries = ()

    def recorder(into):
        while True:
            into.append((yield))

    sink = recorder(received := [])
    next(sink)

    def step(state, default=(kept := [])):
        new, metrics = train_step(state, x)
        sink.send(new["params"])
        default.append(metrics)
        Log.entries += (new["opt"],)

    decorate(step)(state)
    return received, kept, Log.entries


def with_a_constant_result(decorate, state, x):
    new, ok = decorate(lambda state: (train_step(state, x)[0], jnp.array(True)))(state)
    return jax.tree.map(lambda a, b: jnp.where(~ok, b, a), new, state)


WAYS = [
    in_other_places,
    with_a_constant_result,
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
    with jax.checking_leaks() if way is with_a_constant_result else contextlib.nullcontext():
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


class Network(nnx.Module):
    def __init__(self, *, tied=False):
        rngs = nnx.Rngs(0)
        self.first, self.second = (nnx.Linear(24, 24, rngs=rngs) for _ in range(2))
        self.dropout = nnx.Dropout(0.25, rngs=rngs)
        if tied:
            self.second.kernel = self.first.kernel

    def __call__(self, x):
        return self.second(jnp.tanh(self.first(x)))


def nnx_step(model, optimizer, x):
    optimizer.update(model, nnx.grad(lambda model: jnp.mean(model(x) ** 2))(model))


@pytest.mark.parametrize("kind", ["ref", "hijax"])
def test_flax_variables_that_are_references(kind):
    def train(decorate):
        with nnx.var_defaults(**{kind: True}):
            model = Network()
            optimizer = nnx.Optimizer(model, TX, wrt=nnx.Param)

        @jax.jit
        @decorate
        def step(model, optimizer, x):
            (graph, params, rest), x = nnx.split(model, nnx.Param, ...), model.dropout(x)
            loss = lambda params: jnp.mean(nnx.merge(graph, params, rest)(x) ** 2)  # noqa: E731
            optimizer.update(model, jax.grad(loss)(nnx.vars_as(params, ref=False, hijax=False)))

        for _ in range(2):
            step(model, optimizer, batch())
        return model.first.kernel[...], model.dropout.rngs.count[...]

    try:
        expected, _ = train(lambda step: step)
    except flax.errors.ImmutableVariableError:
        pytest.skip("newer Flax does not let the plain step change such a variable either")
    kernel, draws = by_kernel(lambda: train(jax_mta.fuse))
    assert draws == 2 and not jnp.allclose(kernel, Network().first.kernel[...])
    assert_close(kernel, expected, 1e-5)


def test_tied_weights_and_a_set_of_frozen_layers():
    def train(decorate):
        model = Network(tied=True)

        @nnx.jit
        def outer(model, x):
            frozen = {model.second}

            @decorate
            def step(model):
                grads = nnx.grad(lambda model: jnp.mean(model(x) ** 2))(model)
                for name in ("first", "second"):
                    if (layer := getattr(model, name)) not in frozen:
                        layer.bias[...] -= 0.1 * grads[name]["bias"][...]

            step(model)

        outer(model, batch())
        return model.first.bias[...], model.second.bias[...]

    first, second = by_kernel(lambda: train(jax_mta.fuse))
    assert first.any() and not second.any()
    assert_close(first, train(lambda step: step)[0])


@pytest.mark.parametrize("donated", [(0, 1), (1,)], ids=["both", "the optimizer"])
@pytest.mark.parametrize("way", ["swap", "decorator"])
def test_flax_objects_are_updated_without_copies(way, donated):
    def explained(tx, decorate):
        model = Network()
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        graph, states = nnx.graphdef((model, optimizer)), nnx.state((model, optimizer))

        def step(of_model, of_optimizer, x):
            objects = nnx.merge(graph, nnx.State({0: of_model, 1: of_optimizer}))
            nnx_step(*objects, x)
            return tuple(map(nnx.state, objects))

        jitted = jax.jit(decorate(step), donate_argnums=donated)
        return jax_mta.explain(jitted, states[0], states[1], batch())

    ours = explained(*((jax_mta.adam(0.1), lambda f: f) if way == "swap" else (TX, jax_mta.fuse)))
    assert ours.calls and not ours.copied_bytes and not ours.xla_bytes
