"""SOAP leaf by leaf in plain `jax.numpy`: the tests' oracle, and the benchmark's baseline."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax


class State(NamedTuple):
    count: Any
    exp_avg: Any
    exp_avg_sq: Any
    GG: Any  # At each leaf, a tuple with a matrix or None for each axis.
    Q: Any


class Decay(NamedTuple):
    count: Any


def _unzipped(like: Any, tree: Any, count: int) -> list[Any]:
    return [jax.tree.map(lambda _, own, i=i: own[i], like, tree) for i in range(count)]


def scale_by_soap(
    b1: float = 0.95,
    b2: float = 0.95,
    shampoo_beta: float = -1,
    eps: float = 1e-8,
    correct_bias: bool = True,
    precondition_frequency: int = 10,
    max_precond_dim: int = 10000,
    precondition_1d: bool = False,
    precision: Any = "highest",
) -> optax.GradientTransformation:
    beta = b2 if shampoo_beta < 0 else shampoo_beta
    contract = functools.partial(jnp.tensordot, precision=precision)

    def squares(leaf: jax.Array) -> tuple:
        longest = max_precond_dim if leaf.ndim > 1 or precondition_1d else -1
        return tuple(jnp.zeros((n, n), leaf.dtype) if n <= longest else None for n in leaf.shape)

    def init(params: Any) -> State:
        moments = (jax.tree.map(jnp.zeros_like, params) for _ in range(2))
        matrices = (jax.tree.map(squares, params) for _ in range(2))
        return State(jnp.zeros((), jnp.int32), *moments, *matrices)

    def rotated(x: jax.Array, bases: tuple, back: bool = False) -> jax.Array:
        for axis, q in enumerate(bases):
            if q is not None:
                x = jnp.moveaxis(contract(x, q, (axis, int(back))), -1, axis)
        return x

    def with_gradient(grad: jax.Array, statistics: tuple) -> tuple:
        def average(axis: int, old: jax.Array) -> jax.Array:
            others = [each for each in range(grad.ndim) if each != axis]
            return beta * old + (1 - beta) * contract(grad, grad, (others, others))

        return tuple(x if x is None else average(axis, x) for axis, x in enumerate(statistics))

    def eigenvectors(x: jax.Array) -> jax.Array:
        return jnp.linalg.eigh(x + 1e-30 * jnp.eye(len(x), dtype=x.dtype))[1][:, ::-1]

    def refreshed(m: jax.Array, v: jax.Array, statistics: tuple, bases: tuple) -> tuple:
        news = list(bases)
        for axis, (statistic, q) in enumerate(zip(statistics, bases, strict=True)):
            if q is not None:
                product = contract(statistic, q, 1)
                order = jnp.argsort(-jnp.sum(q * product, 0))
                v, news[axis] = jnp.take(v, order, axis), jnp.linalg.qr(product[:, order]).Q
        return rotated(rotated(m, bases, back=True), tuple(news)), v, tuple(news)

    def first(grads: Any, state: State) -> tuple[Any, State]:
        bases = jax.tree.map(eigenvectors, state.GG)
        return jax.tree.map(jnp.zeros_like, grads), state._replace(Q=bases)

    def later(grads: Any, state: State) -> tuple[Any, State]:
        t, m, v, statistics, bases = state
        projected = jax.tree.map(rotated, grads, bases)
        m = jax.tree.map(lambda m, g: b1 * m + (1 - b1) * g, m, projected)
        v = jax.tree.map(lambda v, g: b2 * v + (1 - b2) * g * g, v, projected)
        factor = jnp.sqrt(1 - b2**t) / (1 - b1**t) if correct_bias else jnp.ones(())

        def direction(m: jax.Array, v: jax.Array, own: tuple) -> jax.Array:
            return factor.astype(m.dtype) * rotated(m / (jnp.sqrt(v) + eps), own, back=True)

        updates = jax.tree.map(direction, m, v, bases)
        m, v, bases = jax.lax.cond(
            t % precondition_frequency == 0,
            lambda: _unzipped(grads, jax.tree.map(refreshed, m, v, statistics, bases), 3),
            lambda: [m, v, bases],
        )
        return updates, State(t, m, v, statistics, bases)

    def update(grads: Any, state: State, params: Any = None) -> tuple[Any, State]:
        state = state._replace(GG=jax.tree.map(with_gradient, grads, state.GG))
        updates, state = jax.lax.cond(state.count == 0, first, later, grads, state)
        return updates, state._replace(count=state.count + 1)

    return optax.GradientTransformation(init, update)


def soap(
    learning_rate: Any = 3e-3, *, weight_decay: float = 0.0, **options: Any
) -> optax.GradientTransformationExtraArgs:
    def decayed(updates: Any, state: Decay, params: Any) -> tuple[Any, Decay]:
        rate = learning_rate(state.count + 1) if callable(learning_rate) else learning_rate
        share = jnp.where(state.count == 0, 0, rate * weight_decay)
        updates = jax.tree.map(lambda u, p: u - share.astype(p.dtype) * p, updates, params)
        return updates, Decay(state.count + 1)

    decay = optax.GradientTransformation(lambda _: Decay(jnp.zeros((), jnp.int32)), decayed)
    return optax.chain(
        scale_by_soap(**options),
        optax.scale_by_learning_rate(learning_rate),
        decay if weight_decay else optax.identity(),
    )
