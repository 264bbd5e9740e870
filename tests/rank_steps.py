"""Short runs of training, for a job with one device in each process, and for one device alone."""

import functools
import pickle
import time
import traceback
import warnings
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from muon_steps import clip_muon
from support import by_kernel, clip_adamw, fused, our_calls

import jax_mta

STEPS, BATCH = 4, 4
# Five matrices, so that neither two nor four ranks get equal shares. The last leaf cannot be split.
SHAPES = [(32, 64), (32, 64), (32, 64), (64, 32), (32, 32), (128,), (3,)]
# Only the statistics of a square matrix have full rank, and so eigenvectors that are not arbitrary.
SQUARES = [(8, 8)] * 5 + [(128,), (3,)]
# Whether the parameters are split, and whether the state is.
LAYOUTS = {"fsdp": (True, True), "zero-1": (False, True), "data-parallel": (False, False)}


class Case(NamedTuple):
    make: Callable  # Takes jax_mta for the ranks, and Optax for the reference.
    tolerance: float = 1e-5
    shapes: list = SHAPES
    bad_step: int | None = None  # In this step, only the last rank's data has a NaN.
    compares_state: bool = True


CASES = {
    "adamw": Case(clip_adamw),
    "guard": Case(lambda lib: lib.apply_if_finite(clip_adamw(lib), 3), bad_step=1),
    "accumulation": Case(lambda lib: lib.MultiSteps(clip_adamw(lib), 2)),
    # Optax has no such moments, so the reference is ours too. It has no clip, as the last bit of a
    # norm depends on the shards, and could move a moment by a whole level.
    "int8": Case(lambda _: jax_mta.adamw(0.05, moments="int8")),
    "adafactor": Case(fused(lambda lib: lib.adafactor(0.05, min_dim_size_to_factor=32))),
    "muon": Case(clip_muon, tolerance=1e-4),
    # The signs of its eigenvectors are arbitrary, and with them a part of its state.
    "soap": Case(
        lambda _: jax_mta.soap(0.05, precondition_frequency=2), 1e-3, SQUARES, compares_state=False
    ),
}


def data_of(case):
    """The first parameters and a batch for each step, which are the same in every process."""
    random = np.random.default_rng(0)
    params = [random.standard_normal(shape, np.float32) / 16 for shape in case.shapes]
    batches = [
        [np.float32(random.integers(-999, 999, (BATCH, *shape)) / 1024) for shape in case.shapes]
        for _ in range(STEPS)
    ]
    if case.bad_step is not None:
        batches[case.bad_step][0][-1, -1, -1] = np.nan
    return params, batches


def step_of(tx, gather=lambda params: params):
    """The gradient is a sum over the batch that is exact, in whatever order the ranks add it."""

    def loss_of(params, batch):
        return sum(jnp.sum(x * leaf) for leaf, x in zip(gather(params), batch, strict=True))

    def step(params, state, batch):
        loss, grads = jax.value_and_grad(loss_of)(params, batch)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss

    return step


def train(step, params, state, batches):
    for batch in batches:
        params, state, _ = jax.block_until_ready(step(params, state, batch))
    return params, state


def on_one_device(case):
    tx, (params, batches) = case.make(optax), data_of(case)
    return jax.device_get(train(jax.jit(step_of(tx)), params, jax.jit(tx.init)(params), batches))


def on_all_ranks(case, layout, axis_type, cache_hits):
    """Returns this rank's shards of the results, and what shows how they were computed."""
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("data",), (axis_type,))
    whole, split = NamedSharding(mesh, P()), NamedSharding(mesh, P("data"))
    tx, (params, batches) = case.make(jax_mta), data_of(case)

    def shardings(tree, is_split):
        def of(leaf):
            is_like_a_param = leaf.ndim > 1 or leaf.shape in case.shapes
            return split if is_split and is_like_a_param and len(leaf) % mesh.size == 0 else whole

        return jax.tree.map(of, tree)

    def put(leaf, sharding=split):
        return jax.make_array_from_callback(leaf.shape, sharding, leaf.__getitem__)

    of_params, of_state = map(shardings, (params, jax.eval_shape(tx.init, params)), LAYOUTS[layout])
    params, batches = jax.tree.map(put, params, of_params), jax.tree.map(put, batches)
    is_auto = axis_type == AxisType.Auto
    gather = jax.lax.with_sharding_constraint if is_auto else jax.sharding.reshard
    with jax.set_mesh(mesh):
        # On Explicit axes, the state's shardings follow from those of the parameters.
        state = jax.jit(tx.init, out_shardings=of_state if is_auto else None)(params)
        kept = jax.tree.map(lambda leaf: leaf.sharding, (params, state))
        step = step_of(tx, lambda params: gather(params, whole))
        jitted = jax.jit(step, out_shardings=(*kept, whole), donate_argnums=(0, 1))
        lowered = jitted.lower(params, state, batches[0])
        cache_hits.clear()
        compiled = lowered.compile()
        results = train(compiled, params, state, batches)
    shards = [leaf.addressable_shards[0] for leaf in jax.tree.leaves(results)]
    return {
        "shards": [(shard.index, np.asarray(shard.data)) for shard in shards],
        "calls": our_calls(compiled.as_text()),
        "is_from_cache": bool(cache_hits),
        "platform": jax.default_backend(),
    }


def main(folder, layout, axis_type):
    """Writes a file for each case as soon as it ends, so that a hang hides no earlier result."""
    warnings.simplefilter("error", jax_mta.PerformanceWarning)
    hits = []
    jax.monitoring.register_event_listener(
        lambda event, **_: event.endswith("/cache_hits") and hits.append(event)
    )
    for name, case in CASES.items():
        start = time.monotonic()
        try:
            run = functools.partial(on_all_ranks, case, layout, AxisType[axis_type], hits)
            report = by_kernel(run)
        except Exception:
            report = {"error": traceback.format_exc()}
        with open(f"{folder}/{name}-{jax.process_index()}", "wb") as file:
            pickle.dump(report, file)
        print(f"{name} {time.monotonic() - start:.1f} s", end=", ", flush=True)
