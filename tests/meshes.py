"""Helpers for the tests on several devices."""

import collections
import re

import jax
import numpy as np
import pytest
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from support import array_work, assert_close, assert_same_bits, make_step, random_tree, warm_state

every_axis_type = pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto], ids=str)

SHAPES = [(32, 400), (400, 16), (16,), (3,)]
WHOLE = [P()] * 4
SPLIT = [P("data"), P("data"), P("data"), P()]
# The parameters' specs, and the moments'.
LAYOUTS = {
    "data parallel": (WHOLE, WHOLE),
    "fsdp": (SPLIT, SPLIT),
    "tensor parallel": ([P(None, "model"), P("model"), P(), P()],) * 2,
    "both": ([P("data", "model"), P(("data", "model")), P("model"), P()],) * 2,
    "zero-1": (WHOLE, SPLIT),
}


def make_mesh(axis_type, devices=None):
    devices = np.reshape(jax.devices("cpu"), (4, 2)) if devices is None else np.array(devices)
    return jax.sharding.Mesh(devices, ("data", "model"), (axis_type,) * 2)


def on(mesh, specs):
    return [NamedSharding(mesh, spec) for spec in specs]


def collectives(compiled):
    pattern = r" (all-to-all|all-\w+|collective-\w+|reduce-scatter)(?:-start)?\("
    return collections.Counter(re.findall(pattern, compiled.as_text()))


def placed_arguments(tx, mesh, layout, shapes=SHAPES):
    params, grads = random_tree(0, shapes), random_tree(1, shapes)
    of_params, of_moments = (on(mesh, specs) for specs in LAYOUTS[layout])
    by_shape = dict(zip(shapes, of_moments, strict=True))
    state = jax.tree.map(
        lambda leaf: jax.device_put(leaf, by_shape.get(leaf.shape, NamedSharding(mesh, P()))),
        warm_state(tx, params),
    )
    return jax.device_put(params, of_params), state, jax.device_put(grads, of_params)


def run_sharded(tx, mesh, layout):
    arguments = placed_arguments(tx, mesh, layout)
    with jax.set_mesh(mesh):
        # Under ZeRO-1 the new parameters come out split, and cannot take the old ones' place.
        step = jax.jit(make_step(tx), donate_argnums=1 if layout == "zero-1" else (0, 1))
        compiled = step.lower(*arguments).compile()
        return compiled(*arguments), compiled


def _whole(array):
    return array if array.is_fully_addressable else process_allgather(array, tiled=True)


def assert_as_optax(ours, theirs, tolerance=1e-6):
    (ours, our_program), (theirs, their_program) = ours, theirs
    assert_close(*jax.tree.map(_whole, (ours, theirs)), tolerance)
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        assert a.sharding.is_equivalent_to(b.sharding, a.ndim)
        by_index = {}
        for shard in a.addressable_shards:  # Replicas agree to the bit.
            assert_same_bits(shard.data, by_index.setdefault(str(shard.index), shard.data))
    assert collectives(our_program) <= collectives(their_program)


def copies(compiled):
    """Those of arrays that are no part of another kernel."""
    return sum(name == "copy" for name in array_work(compiled))
