"""Training steps on an Auto mesh of eight devices, which may be in several processes."""

import functools
import re

import jax
import jax.numpy as jnp
import optax
from jax.lax import with_sharding_constraint
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from meshes import LAYOUTS, SHAPES, assert_as_optax, copies, make_mesh, on, placed_arguments
from support import by_kernel, clip_adamw, random_tree

import jax_mta


def loss(params, x):
    return jnp.mean((jnp.tanh(x @ params[0] / 9) @ params[1] + params[2]) ** 2) + params[3][0]


# Each takes a step of (params, state) and a batch.
CONTEXTS = {
    "plain": lambda step: step,
    "scan": lambda step: lambda carry, x: jax.lax.scan(step, carry, jnp.stack([x, -x])),
    "cond": lambda step: (
        lambda carry, x: jax.lax.cond(x[0, 0] < 9, step, lambda c, _: (c, jnp.zeros(2)), carry, x)
    ),
    "inner jit": jax.jit,
    "shard_map": lambda step: jax.shard_map(
        step,
        mesh=make_mesh(AxisType.Auto),
        in_specs=(P(), P("data")),
        out_specs=P(),
        axis_names={"data"},
    ),
}
# Along "data", the last has an empty shard. The second has a corner that is short on both axes.
ODD_SHAPES = [(32, 13), (13, 7), (7,), (3,)]
ODD_SPLIT = [P("model", "data"), P("data", "model"), P("model"), P("data")]
FSDP = LAYOUTS["fsdp"][0]
CASES = {
    **{layout: {"layout": layout} for layout in LAYOUTS},
    **{name: {"layout": "both", "context": name} for name in ("scan", "cond", "inner jit")},
    "constrained gradients": {"layout": "zero-1", "on_grads": FSDP},
    "constrained results": {"layout": "zero-1", "on_results": FSDP},
    "unequal shards": {
        "layout": "data parallel",
        "on_grads": ODD_SPLIT,
        "on_results": ODD_SPLIT,
        "shapes": ODD_SHAPES,
    },
    "partly manual": {"layout": "tensor parallel", "context": "shard_map"},
}


def train(way, layout, context="plain", on_grads=None, on_results=None, shapes=SHAPES):
    """A step that logs two norms. `way` is Optax's, or one of ours to get the kernels."""
    mesh = make_mesh(AxisType.Auto)
    tx = clip_adamw(jax_mta if way == "swap" else optax)
    tx = jax_mta.fuse(tx) if way == "fuse" else tx
    norm = jax_mta.global_norm if way in ("swap", "fuse") else optax.tree.norm

    def constrained(tree, specs):
        return with_sharding_constraint(tree, on(mesh, specs)) if specs else tree

    def step(carry, x):
        params, state = carry
        grads = constrained(jax.grad(loss)(params, x), on_grads)
        updates, state = tx.update(grads, state, params)
        params = constrained(optax.apply_updates(params, updates), on_results)
        # In a branch, the CPU's XLA copies a call's result that is read too, on one device as well.
        return (params, state), jnp.stack([norm(grads), 0 if context == "cond" else norm(params)])

    carry = placed_arguments(tx, mesh, layout, shapes)[:2]
    batch = jax.device_put(random_tree(2, (8, 32)), NamedSharding(mesh, P("data")))
    step = CONTEXTS[context](step)
    # Only ZeRO-1 has to say that the parameters are gathered again.
    kept = jax.tree.map(lambda leaf: leaf.sharding, carry) if layout == "zero-1" else None
    jitted = jax.jit(
        jax_mta.fuse(step) if way == "decorator" else step,
        out_shardings=(kept, None),
        donate_argnums=0,
    )
    compiled = jitted.lower(carry, batch).compile()
    return compiled(carry, batch), compiled


def assert_trains_as_optax(case, ways):
    theirs = train("optax", **CASES[case])
    for way in ways:
        ours = by_kernel(functools.partial(train, way, **CASES[case]))
        assert_as_optax(ours, theirs, 1e-5)
        assert copies(ours[1]) <= copies(theirs[1]), way
        # Only AdamW takes the root of a whole array.
        assert not re.search(r"f32\[[\d,]*\d\d[\d,]*]\S* sqrt\(", ours[1].as_text()), way
