"""Finds how a leaf is split over devices, so that a kernel can run on each device's shard.

Left alone, XLA would gather every leaf on every device for a custom call. Where the shardings are
known, the call goes inside a shard_map. Where they are not, see _launch/partitioning.
"""

import functools
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.sharding import NamedSharding, PartitionSpec, Sharding
from jax.typing import ArrayLike, DTypeLike

Shape = tuple[int, ...]
Axes = frozenset[Hashable]  # Names of a mesh's axes.
Spec = Iterable[Hashable]  # A PartitionSpec or its entries: each None, a mesh axis or several.


def axes_of(spec: Spec) -> Axes:
    entries = (entry if isinstance(entry, tuple) else (entry,) for entry in spec)
    return frozenset(axis for entry in entries for axis in entry if axis is not None)


def shard_counts(spec: Spec, sizes: Mapping[Hashable, int]) -> list[int]:
    """Into how many shards each entry of `spec` splits its axis, given the mesh axes' `sizes`."""
    return [math.prod(sizes.get(axis, 1) for axis in axes_of([entry])) for entry in spec]


def varying_axes(arrays: Iterable[ArrayLike]) -> Axes:
    """The axes of an enclosing shard_map along which any of the arrays differs."""
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return frozenset()
    return frozenset().union(*(jax.typeof(array).manual_axis_type.varying for array in arrays))


def tracked_axes() -> Axes:
    """The axes of an enclosing shard_map, if it has `check_vma`, so that `varying_axes` is true."""
    manual = jax.sharding.get_abstract_mesh().manual_axes
    # Without that check, no array is marked as varying, not even this one.
    return varying_axes([jax.lax.axis_index(manual)]) if manual else frozenset()


def vary(array: jax.Array, axes: Axes) -> jax.Array:
    lacking = tuple(axes - varying_axes([array])) if axes else ()
    return jax.lax.pcast(array, lacking, to="varying") if lacking else array


def on_current_mesh(array: jax.Array) -> jax.Array:
    """Replicates an array that is on no mesh, if an Explicit mesh is in force."""
    current = jax.sharding.get_abstract_mesh()
    is_off = current.explicit_axes and jax.typeof(array).sharding.mesh.empty
    return jax.sharding.reshard(array, PartitionSpec()) if is_off else array


def merged_spec(avals: Sequence[ShapedArray]) -> tuple[Hashable, ...] | None:
    """How arithmetic on arrays of one shape is split on an Explicit mesh; None if they conflict."""
    choices = [set(each) - {None} for each in zip(*(a.sharding.spec for a in avals), strict=True)]
    if any(len(choice) > 1 for choice in choices):
        return None
    return tuple(choice.pop() if choice else None for choice in choices)


def align(arrays: Sequence[jax.Array], varying: Axes) -> list[jax.Array]:
    """Gives a leaf's arrays one sharding. That is free, as a device has all of a replica."""
    avals = [jax.typeof(array) for array in arrays]
    if mesh := next((a.sharding.mesh for a in avals if a.sharding.mesh.explicit_axes), None):
        merged = NamedSharding(mesh, PartitionSpec(*merged_spec(avals) or ()))
        pairs = list(zip(arrays, avals, strict=True))
        place = functools.partial(jax.sharding.reshard, out_shardings=merged)
        if not any(isinstance(array, jax.core.Tracer) for array in arrays):
            # Eagerly there may be no mesh in context, but one of the arrays knows its devices.
            devices = next(of_array(array).mesh for array, a in pairs if a.sharding.mesh == mesh)
            place = functools.partial(jax.device_put, device=NamedSharding(devices, merged.spec))
        arrays = [array if aval.sharding == merged else place(array) for array, aval in pairs]
    varying |= varying_axes(arrays)
    return [vary(array, varying) for array in arrays]


def where(condition: jax.Array, then: jax.Array, otherwise: jax.Array) -> jax.Array:
    """`jnp.where` for arrays of one leaf, which under ZeRO-1 are not all split alike."""
    condition, then, otherwise = align([condition, then, otherwise], frozenset())
    return jnp.where(condition, then, otherwise)


def if_auto(sharding: Sharding | None) -> NamedSharding | None:
    """The sharding without its devices, if it has Auto axes, which arrays' types do not show."""
    if not isinstance(sharding, NamedSharding) or jax.sharding.get_abstract_mesh().manual_axes:
        return None
    mesh = sharding.mesh.abstract_mesh
    return NamedSharding(mesh, sharding.spec) if mesh.auto_axes else None


def of_array(array: jax.Array) -> Any:
    """An array's sharding, of any class. For a tracer, only as much as its type shows."""
    return (jax.typeof(array) if isinstance(array, jax.core.Tracer) else array).sharding


def of_concrete(arrays: Sequence[object]) -> NamedSharding | None:
    """Outside a trace, the Auto sharding of the array that is split most. The last wins a tie."""
    if any(isinstance(array, jax.core.Tracer) for array in arrays):
        return None
    return most_split(if_auto(getattr(array, "sharding", None)) for array in reversed(arrays))


def most_split(shardings: Iterable[NamedSharding | None]) -> NamedSharding | None:
    return max(filter(None, shardings), key=lambda each: len(axes_of(each.spec)), default=None)


def spec_of(aval: ShapedArray, declared: NamedSharding | None) -> PartitionSpec:
    return (declared or aval.sharding).spec


def reduced(
    avals: Sequence[ShapedArray], batch_rank: int, dtype: DTypeLike, shape: Shape = ()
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


def holds_shards(shard: Shape, axes: Iterable[Hashable]) -> str:
    """Why work on whole matrices cannot take a leaf."""
    return (
        f"its shard of shape {shard} differs along {sorted(map(str, axes))} of a shard_map, so it "
        "may hold only shards of matrices. Call the optimizer outside the shard_map. If each "
        "device has whole matrices of its own, as in a stack that is split by expert, say so with "
        "per_device_matrices."
    )


def with_one_leading_split(arrays: Sequence[jax.Array]) -> Sequence[jax.Array]:
    """On an Explicit mesh, vmap wants the first axes of all its arguments split alike."""
    placed = [jax.typeof(array).sharding for array in arrays]
    if not (split := next((each for each in placed if each.spec[0]), None)):
        return arrays
    return [
        jax.sharding.reshard(array, split.update(spec=PartitionSpec(split.spec[0], *own.spec[1:])))
        for array, own in zip(arrays, placed, strict=True)
    ]
