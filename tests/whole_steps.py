"""A small model, and the checks that the tests of `fuse` around a step share."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
from support import assert_close, by_kernel, clip_adamw, our_calls, random_tree

import jax_mta

SHAPES = {"w1": (24, 40), "b1": (40,), "w2": (40, 20), "b2": (20,)}
TX = clip_adamw(optax, eps=1e-4)


def model_loss(params, x):
    hidden = jnp.tanh(x @ params["w1"] + params["b1"])
    return jnp.mean((hidden @ params["w2"] + params["b2"] - 1) ** 2)


def batch(seed=1):
    return random_tree(seed, (7, 24))


def initial(tx=TX, dtype=jnp.float32):
    params = random_tree(0, SHAPES, dtype)
    return {"params": params, "opt": tx.init(params), "average": random_tree(9, SHAPES, dtype)}


def applied(state, grads, tx=TX):
    updates, opt = tx.update(grads, state["opt"], state["params"])
    return state | {"params": optax.apply_updates(state["params"], updates), "opt": opt}, updates


def train_step(state, x, tx=TX):
    loss, grads = jax.value_and_grad(model_loss)(state["params"], x)
    new, updates = applied(state, grads, tx)
    new["average"] = optax.incremental_update(new["params"], state["average"], 0.1)
    return new, {"loss": loss, "norms": list(map(optax.tree.norm, (grads, updates)))}


def all_finite(tree):
    return jnp.all(jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]))


def where(flag, new, old):
    return jax.tree.map(lambda a, b: jnp.where(flag, a, b), new, old)


def donating(function):
    return jax.jit(function, donate_argnums=0)


def run(step, state, batches):
    state, logs = jax.tree.map(jnp.copy, state), []
    for each in batches:
        state, log = step(state, each)
        logs.append(log)
    return state, logs


def assert_agrees(step, state, batches, wrap=donating, tolerance=2e-6):
    """The decorated step gives the results of the plain one, and all leaves take kernels."""
    actual = by_kernel(lambda: run(wrap(jax_mta.fuse(step)), state, batches))
    expected = run(wrap(step), state, batches)
    pairs = zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True)
    assert all(np.array_equal(np.isfinite(a), np.isfinite(e)) for a, e in pairs)
    finite = jax.tree.map(lambda x: jnp.where(jnp.isfinite(x), x, 0 * x.ndim), (actual, expected))
    assert_close(*finite, tolerance)


def leaf_work(compiled, shapes=SHAPES):
    """What XLA still does with arrays of the matrices' shapes, outside the differentiated model."""
    pattern = "|".join(",".join(map(str, s)) + "]" for s in shapes.values() if len(s) > 1)
    found = []
    for line in compiled.as_text().splitlines():
        match = re.match(rf"\s+(?:ROOT )?%\S+ = \w+\[(?:1,)*(?:{pattern})\S* ([a-z-]+)\(", line)
        name = re.search(r'op_name="([^"]*)"', line)
        is_free = match and match[1] in ("parameter", "get-tuple-element", "bitcast", "custom-call")
        if match and not is_free and (name and "jvp(" not in name[1]):
            found.append(f"{match[1]} {name[1]}")
    return found


def assert_passes(step, count, *args):
    compiled = donating(jax_mta.fuse(step)).lower(*args).compile()
    assert leaf_work(compiled) == []
    assert len(our_calls(compiled.as_text())) == count
