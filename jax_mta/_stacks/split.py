"""Work on stacks with whole arrays, as it stands in the program until XLA splits it."""

import functools
import json
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy
from jax.interpreters import mlir

from jax_mta._base.sharding import Shape
from jax_mta._launch.custom_call import Operand, device_count, emit_jax
from jax_mta._launch.partitioning import call, partitioner, propagation, tiling
from jax_mta._launch.partitioning.partitioner import Split
from jax_mta._launch.partitioning.propagation import Follower
from jax_mta._launch.partitioning.tiling import Cut, Tiling
from jax_mta._stacks.layout import Item, Layout
from jax_mta._stacks.plan import Placed
from jax_mta._stacks.teams import Devices
from jax_mta._stacks.work import Work, run


def register(kind: type[Work]) -> None:
    partitioner.register([kind.op], functools.partial(_split, kind))


def emit(
    ctx: mlir.LoweringRuleContext,
    work: Work,
    layout: Layout,
    devices: Devices,
    platform: str,
    operands: Sequence[Operand],
) -> list[ir.Value]:
    values = [*(each.value for each in operands), _numbers(ctx)]
    inputs = [Follower(tuple(value.type.shape)) for value in values]
    batches, results = layout.batches([each.shape for each in inputs]), []
    numbers = layout.inputs(range(len(values)))
    for item, batch, own in zip(layout.items, batches, numbers, strict=True):
        for form in item.outputs:
            partner, shape = item.partner(form), (*batch, *form.sizes)
            number = own[item.lead if partner is None else partner]
            inputs[number] = Follower(
                inputs[number].shape, number, range(len(inputs[number].shape))
            )
            results.append(Follower(shape, number, range(len(batch if partner is None else shape))))
    pairs = zip(results, [*work.dtypes] * len(layout.items), strict=True)
    types = [*(ShapedArray(x.shape, dtype) for x, dtype in pairs), ShapedArray((), np.float32)]
    text = json.dumps([call.version(), platform, devices, layout, work.to_json()])
    rule = propagation.sharding_rule(inputs, [*results, Follower(())])
    return [*call.emit(work.op, text, values, types, rule).results[:-1]]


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
    kind: type[Work],
    text: bytes,
    shapes: Sequence[Shape],
    given: Sequence[Tiling],
    expected: Sequence[Tiling],
) -> Split:
    version, platform, (peers, values), layout, fields = json.loads(text)
    call.check_version(version)
    work, layout = kind.from_json(fields), Layout.from_json(layout)
    if len(peers) > 1:  # Inside a shard_map, put the peers in XLA's order. See `_numbers`.
        peers = np.take(peers, given[-1][0].held, axis=1).tolist()
    devices, count = Devices(peers, values), len(layout.items[0].inputs)
    rows = layout.items, layout.batches(shapes), layout.inputs(given), layout.outputs(expected)
    items = [
        _placed(item, batch, [*a, *b], devices) for item, batch, a, b in zip(*rows, strict=True)
    ]

    def on_device(*operands: jax.Array) -> list[jax.Array]:
        return [*run(work, layout, items, devices, *operands), jnp.zeros((), np.float32)]

    operands = [tiling.whole(len(shape)) for shape in shapes[: layout.shared]]
    operands += (cuts for each in items for cuts in each.tilings[:count])
    results = (cuts for each in items for cuts in each.tilings[count:])
    return Split(on_device, platform, [*operands, given[-1]], [*results, ()])


def _placed(item: Item, batch: Shape, given: Sequence[Tiling], devices: Devices) -> Placed:
    """A matrix keeps its shards if the same devices hold them as the lead's. Others are whole."""
    shapes, rank = [(*batch, *form.sizes) for form in item.forms], len(batch)
    # XLA would pad the last shards of an axis that is not divided evenly.
    even = [
        tuple(Cut() if size % cut.shards else cut for size, cut in zip(*each, strict=True))
        for each in zip(shapes, given, strict=True)
    ]
    asked, lead = Placed(item, batch, even), even[item.lead]

    def chosen(array: int) -> Tiling:
        sizes, own = item.forms[array].sizes, even[array]
        if shapes[array] == shapes[item.lead]:
            return lead
        has_team = asked.team(array, devices) == asked.team(item.lead, devices)
        is_kept = len(sizes) > 1 and own[:rank] == lead[:rank] and has_team
        return own if is_kept else lead[:rank] + tiling.whole(len(sizes))

    return Placed(item, batch, list(map(chosen, range(len(shapes)))))
