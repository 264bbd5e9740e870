"""Where the elements of a leaf lie, and how a kernel comes to run on each device's shard.

Left alone, XLA would gather every leaf on every device for a custom call. Where the shardings are
known, the call goes inside a shard_map. Where they are not, see _launch/partitioning.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec


def axes_of(spec: Iterable[Any]) -> frozenset[Any]:
    entries = (entry if isinstance(entry, tuple) else (entry,) for entry in spec)
    return frozenset(axis for entry in entries for axis in entry if axis is not None)


def shard_counts(spec: Iterable[Any], sizes: Mapping[Any, int]) -> list[int]:
    """For each axis that `spec` speaks of."""
    return [math.prod(sizes.get(axis, 1) for axis in axes_of([entry])) for entry in spec]


def varying_axes(arrays: Iterable[Any]) -> frozenset[Any]:
    """The axes of an enclosing shard_map along which any of the arrays differs."""
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return frozenset()
    return frozenset().union(*(jax.typeof(array).manual_axis_type.varying for array in arrays))


def vary(array: Any, axes: frozenset[Any]) -> Any:
    lacking = tuple(axes and axes - varying_axes([array]))
    return jax.lax.pcast(array, lacking, to="varying") if lacking else array


def on_current_mesh(array: Any) -> Any:
    """Replicates an array that is on no mesh, where there is an Explicit one."""
    is_off = (
        jax.typeof(array).sharding.mesh.empty and jax.sharding.get_abstract_mesh().explicit_axes
    )
    return jax.sharding.reshard(array, PartitionSpec()) if is_off else array


def merged_spec(avals: Sequence[ShapedArray]) -> tuple[Any, ...] | None:
    """How arithmetic on arrays of one shape is split on an Explicit mesh; None if they conflict."""
    choices = [set(each) - {None} for each in zip(*(a.sharding.spec for a in avals), strict=True)]
    if any(len(choice) > 1 for choice in choices):
        return None
    return tuple(choice.pop() if choice else None for choice in choices)


def align(arrays: Sequence[Any], varying: frozenset[Any]) -> list[Any]:
    """Gives a leaf's arrays one placement. A device has the part of a replica that it needs."""
    avals = [jax.typeof(array) for array in arrays]
    if mesh := next((a.sharding.mesh for a in avals if a.sharding.mesh.explicit_axes), None):
        merged = NamedSharding(mesh, PartitionSpec(*merged_spec(avals) or ()))
        place: Any = jax.sharding.reshard
        if not any(isinstance(array, jax.core.Tracer) for array in arrays):
            # Eagerly there may be no mesh in context, but one of the arrays knows its devices.
            pairs = zip(arrays, avals, strict=True)
            devices = next(array.sharding.mesh for array, a in pairs if a.sharding.mesh == mesh)
            place = lambda array, to: jax.device_put(array, NamedSharding(devices, to.spec))  # noqa: E731
        arrays = [
            array if aval.sharding == merged else place(array, merged)
            for array, aval in zip(arrays, avals, strict=True)
        ]
    if varying := varying | varying_axes(arrays):
        arrays = [vary(array, varying) for array in arrays]
    return list(arrays)


def needing_to_be_told(sharding: Any) -> NamedSharding | None:
    """The sharding, without its devices, if it says more than the types of arrays do."""
    if not isinstance(sharding, NamedSharding) or jax.sharding.get_abstract_mesh().manual_axes:
        return None
    mesh = sharding.mesh.abstract_mesh
    return NamedSharding(mesh, sharding.spec) if mesh.auto_axes else None


def of_array(array: Any) -> Any:
    """Of a tracer, only as much as its type tells."""
    return (jax.typeof(array) if isinstance(array, jax.core.Tracer) else array).sharding


def of_concrete(arrays: Sequence[Any]) -> NamedSharding | None:
    """Outside a trace, arrays know where they lie. The last of those split furthest decides."""
    if any(isinstance(array, jax.core.Tracer) for array in arrays):
        return None
    return most_split(needing_to_be_told(getattr(a, "sharding", None)) for a in reversed(arrays))


def most_split(shardings: Iterable[NamedSharding | None]) -> NamedSharding | None:
    return max(filter(None, shardings), key=lambda each: len(axes_of(each.spec)), default=None)


def spec_of(aval: ShapedArray, told: NamedSharding | None) -> PartitionSpec:
    return (told or aval.sharding).spec


def reduced(
    avals: Sequence[ShapedArray], batch_rank: int, dtype: Any, shape: tuple[int, ...] = ()
) -> ShapedArray:
    """The type of a result that has `shape` for each member of a batch, whole on every device."""
    like = next((aval for aval in avals if not aval.sharding.mesh.empty), avals[0])
    spec = PartitionSpec(*like.sharding.spec[:batch_rank], *[None] * len(shape))
    varying = frozenset().union(*(aval.manual_axis_type.varying for aval in avals))
    return like.update(
        shape=like.shape[:batch_rank] + shape,
        dtype=dtype,
        weak_type=False,
        sharding=like.sharding.update(spec=spec),
        manual_axis_type=like.manual_axis_type.update(varying=varying),
    )


def device_count(ctx: mlir.LoweringRuleContext) -> int:
    """Over how many devices the arrays here may be split."""
    context = ctx.module_context.axis_context
    if isinstance(context, mlir.SPMDAxisContext):
        sizes = context.mesh.shape.items()
        return math.prod(size for axis, size in sizes if axis not in context.manual_axes)
    return getattr(context, "num_devices", 1)


def peers(ctx: mlir.LoweringRuleContext) -> list[list[int]] | None:
    """The groups of devices that share their arrays, if a shard_map makes more than one."""
    context = ctx.module_context.axis_context
    if not isinstance(context, mlir.SPMDAxisContext) or context.mesh.size == device_count(ctx):
        return None
    is_auto = [axis not in context.manual_axes for axis in context.mesh.axis_names]
    numbers = np.arange(context.mesh.size).reshape(context.mesh.axis_sizes)
    by_group = numbers.transpose(np.argsort(is_auto, kind="stable"))
    return by_group.reshape(-1, device_count(ctx)).tolist()


def mesh_to_map(ctx: mlir.LoweringRuleContext, told: NamedSharding | None) -> AbstractMesh | None:
    """The mesh to run the kernel over, if the shardings along all of its axes are known."""
    shardings: list[Any] = [told] if told else [aval.sharding for aval in ctx.avals_in]  # type: ignore[attr-defined]
    for mesh in dict.fromkeys(sharding.mesh for sharding in shardings):
        known = mesh.explicit_axes + (mesh.auto_axes if told else ())
        if known and math.prod(mesh.shape[axis] for axis in known) == device_count(ctx):
            return mesh
    return None


def per_shard(
    fun: Any,
    mesh: AbstractMesh,
    in_specs: Sequence[PartitionSpec],
    out_specs: Sequence[PartitionSpec],
) -> Any:
    return jax.shard_map(
        fun,
        mesh=mesh,
        in_specs=tuple(in_specs),
        out_specs=list(out_specs),
        axis_names=frozenset(mesh.axis_names) - frozenset(mesh.manual_axes),
        check_vma=False,
    )


def fold_shards(
    sums: jax.Array, split_axes: Sequence[frozenset[Any]], maxima: int, total: bool = False
) -> jax.Array:
    """Joins the shards' sums inside a shard_map. See `join_sums`."""
    axes = tuple(sorted(frozenset().union(*split_axes), key=str))
    if not axes:
        return sums
    # Of the devices that hold the same part of a leaf, only the first counts.
    for axis in axes:
        split = np.array([axis in own for own in split_axes])
        if not split.all():
            sums = only_counted(sums, split | (jax.lax.axis_index(axis) == 0), maxima)

    def all_reduce(array: jax.Array, is_max: bool) -> jax.Array:
        return (jax.lax.pmax if is_max else jax.lax.psum)(array, axes)

    return join_sums(sums, maxima, total, all_reduce)


def only_counted(sums: jax.Array, is_counted: Any, maxima: int) -> jax.Array:
    """Gives the other leaves the values that change no sum and no maximum."""
    neutral = np.array([0] * (sums.shape[-1] - maxima) + [-np.inf] * maxima, sums.dtype)
    flags, others = (jnp.broadcast_to(x, sums.shape) for x in (is_counted[:, None], neutral))
    return jnp.where(flags, sums, others)


def join_sums(
    sums: jax.Array, maxima: int, total: bool, all_reduce: Callable[[jax.Array, bool], jax.Array]
) -> jax.Array:
    """`sums` are by leaf and by term, with the `maxima` last. A `total` joins the leaves too."""
    if 0 < maxima < sums.shape[-1]:
        added, largest = jnp.split(sums, [sums.shape[-1] - maxima], -1)
        parts = (
            join_sums(added, 0, total, all_reduce),
            join_sums(largest, maxima, total, all_reduce),
        )
        return jnp.concatenate(parts, -1)
    if total:
        sums = (jnp.max if maxima else jnp.sum)(sums, axis=-2, keepdims=True)
    if not maxima:
        return all_reduce(sums, False)
    # A collective's maximum may drop a NaN.
    largest, has_nan = all_reduce(jnp.stack([sums, jnp.isnan(sums).astype(sums.dtype)]), True)
    return jnp.where(has_nan > 0, jnp.nan, largest)
