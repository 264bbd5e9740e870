"""The orthogonalization on whole arrays, as it stands in the program until XLA splits it."""

import functools
import json
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy
from jax.interpreters import mlir

from jax_mta._base.sharding import Axes, Shape
from jax_mta._launch.custom_call import Operand, device_count, emit_jax
from jax_mta._launch.partitioning import call, partitioner, propagation, tiling
from jax_mta._launch.partitioning.partitioner import Split
from jax_mta._launch.partitioning.propagation import Follower
from jax_mta._launch.partitioning.tiling import Cut, Tiling
from jax_mta._native.backends import ORTHOGONALIZE
from jax_mta._orthogonal import stacks
from jax_mta._orthogonal.settings import Iteration, MatrixAxes
from jax_mta._orthogonal.stacks import Program


class Devices(NamedTuple):
    """All devices of the program. Inside a shard_map, XLA splits the arrays over only some."""

    peers: Sequence[Sequence[int]]  # The groups that XLA splits over.
    values: Sequence[int]  # Two groups have equal entries here if their arrays are equal.

    @classmethod
    def of(cls, ctx: mlir.LoweringRuleContext, invariant: Axes) -> "Devices":
        """The arrays are known to be the same along the `invariant` axes of a shard_map."""
        if not (peers := call.peers(ctx)):
            return cls([list(range(device_count(ctx)))], [0])
        context = ctx.module_context.axis_context
        assert isinstance(context, mlir.SPMDAxisContext)
        manual = {x: size for x, size in context.mesh.shape.items() if x in context.manual_axes}
        shape = [1 if axis in invariant else size for axis, size in manual.items()]
        values = np.broadcast_to(np.arange(np.prod(shape)).reshape(shape), list(manual.values()))
        return cls(peers, values.ravel().tolist())

    @property
    def total(self) -> int:
        return np.size(self.peers)

    def extended(self, cuts: Tiling) -> Tiling:
        """Extends a tiling over peers to all devices, with a first cut for the arrays' values."""
        group, peer = np.divmod(np.argsort(self.peers, axis=None), len(self.peers[0]))
        first = Cut(max(self.values) + 1, tuple(np.take(self.values, group).tolist()))
        rest = (Cut(x.tiles, tuple(np.take(x.held, peer).tolist())) if x.held else x for x in cuts)
        return first, *rest


def emit(
    ctx: mlir.LoweringRuleContext,
    program: Program,
    devices: Devices,
    platform: str,
    operands: Sequence[Operand],
) -> list[ir.Value]:
    """Returns each leaf's result, in the iteration's dtype, and split as its last array is."""
    values = [*(each.value for each in operands), _numbers(ctx)]
    lasts = [each[-1].aval.shape for each in program.split(operands)]
    inputs = [Follower(tuple(value.type.shape)) for value in values]
    results = [Follower(shape, leaf, range(len(shape))) for leaf, shape in enumerate(lasts)]
    for numbers, result in zip(program.split(range(len(operands))), results, strict=True):
        inputs[numbers[-1]] = result
    types = [ShapedArray(shape, jnp.dtype(program.iteration.dtype)) for shape in lasts]
    text = json.dumps([call.version(), platform, devices, program])
    rule = propagation.sharding_rule(inputs, [*results, Follower(())])
    types.append(ShapedArray((), np.float32))
    return [*call.emit(ORTHOGONALIZE, text, values, types, rule).results[:-1]]


def _numbers(ctx: mlir.LoweringRuleContext) -> ir.Value:
    """An element for each peer. Inside a shard_map, its sharding tells how XLA numbers them."""
    count = device_count(ctx)
    (numbers,) = emit_jax(ctx, lambda: [jnp.arange(count, dtype=np.int32)], [])
    context = ctx.module_context.axis_context
    if not isinstance(context, mlir.SPMDAxisContext) or not context.manual_axes:
        return numbers
    sizes = context.mesh.shape.items()
    mesh = sdy.MeshAttr.get([sdy.MeshAxisAttr.get(str(axis), size) for axis, size in sizes])
    free = [sdy.AxisRefAttr.get(str(axis)) for axis, _ in sizes if axis not in context.manual_axes]
    sharding = sdy.TensorShardingAttr.get(mesh, [sdy.DimensionShardingAttr.get(free, True)])
    return sdy.ShardingConstraintOp(numbers, sharding).result


def _split(
    text: bytes, shapes: Sequence[Shape], given: Sequence[Tiling], _: Sequence[Tiling]
) -> Split:
    version, platform, (peers, values), (iteration, axes, *rest) = json.loads(text)
    call.check_version(version)
    program = Program(Iteration(*iteration), [MatrixAxes(*each) for each in axes], *rest)
    if len(peers) > 1:  # Inside a shard_map, put the peers in XLA's order. See `_numbers`.
        peers = np.take(peers, given[-1][0].held, axis=1).tolist()
    devices, operands, leaves = Devices(peers, values), [given[0]], []
    shapes = [each[-1] for each in program.split(shapes)]
    for own, shape, (*_, cuts) in zip(program.axes, shapes, program.split(given), strict=True):
        # XLA would pad the last tiles of an axis that is not divided evenly.
        matrix = zip(shape[own.batch_rank :], cuts[own.batch_rank :], strict=True)
        batch = cuts[: own.batch_rank]
        leaves.append(batch + tuple(Cut() if size % cut.tiles else cut for size, cut in matrix))
        operands += [batch + tiling.whole(1), *[leaves[-1]] * program.terms]
    plan = list(
        stacks.plan(program.axes, shapes, list(map(devices.extended, leaves)), devices.total)
    )
    on_device = functools.partial(stacks.run, program, plan)
    return Split(on_device, platform, [*operands, given[-1]], [*leaves, ()])


partitioner.register([ORTHOGONALIZE], _split)
