"""State whose arrays lie in a few flat buffers, as JAX spends host time on each argument."""

import dataclasses
import functools
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jax_mta._base import sharding
from jax_mta._base.dtypes import cast_like, keeping_state_dtypes
from jax_mta._base.trees import FlatTree, PyTree, nodes_of
from jax_mta._fuse.program import SPLIT_AND_PACKED
from jax_mta._ir import intrinsics
from jax_mta._optax import deferred
from jax_mta._optax.formats import stamps

# All four are a part of the format.
FORMAT = stamps.Format("packed", 1)
_ALIGNMENT_BYTES = 128
_MAX_BUFFER_ELEMENTS = 1 << 30
_PACKED_DTYPES = {
    *map(jnp.dtype, ("bool", "int8", "int16", "int32", "uint8", "uint16", "uint32")),
    *map(jnp.dtype, ("bfloat16", "float16", "float32", "float64")),
}

_NOT_PACKED = "-"


class PackedState(NamedTuple):
    """The state of an optimizer with `packed=True`, as a named tuple.

    A step cannot change a packed array's dtype, and `optax.tree.map_params` does not apply to it.
    Split parameters are an error, or are gathered with a warning where XLA splits them later.
    Inside `shard_map` or `pmap`, each device packs its own shards. Outside `jit`, `init` briefly
    holds the state twice. Under `vmap`, n models take as many launches as n times the leaves, as
    they do with stochastic rounding and 8-bit moments.

    Attributes:
        format: The stamp, which identifies the format's version and the layout.
        layout: A dict whose one key lists the dtypes and shapes of the packed arrays.
        buffers: The flat arrays that hold them.
        inner_state: The unpacked state, with None in the place of each packed array.
    """

    format: stamps.Stamp
    layout: dict[str, None]  # As a key, it is static, and yet any checkpoint library saves it.
    buffers: tuple[jax.Array, ...]
    inner_state: optax.OptState


@dataclasses.dataclass
class _Buffer:
    dtype: np.dtype
    size: int = 0
    leaves: list[int] = dataclasses.field(default_factory=list)  # Positions in the inner state.
    parts: intrinsics.Parts = ()


def _is_packable(leaf: Any) -> bool:
    """Counts and hyperparameters stay where `optax.tree.get` finds them."""
    is_array = isinstance(getattr(leaf, "dtype", None), jnp.dtype) and leaf.dtype in _PACKED_DTYPES
    return is_array and 1 < leaf.size <= _MAX_BUFFER_ELEMENTS


def _layout(leaves: Sequence[Any]) -> str:
    return " ".join(stamps.describe(x) if _is_packable(x) else _NOT_PACKED for x in leaves)


@functools.lru_cache(maxsize=64)
def _buffers(layout: str) -> list[_Buffer]:
    buffers: list[_Buffer] = []
    for position, entry in enumerate(layout.split()):
        if entry == _NOT_PACKED:
            continue
        name, *sizes = re.findall(r"\w+", entry)
        dtype, shape = jnp.dtype(name), tuple(map(int, sizes))
        size = math.prod(shape) + -math.prod(shape) % (_ALIGNMENT_BYTES // dtype.itemsize)
        buffer = next((each for each in reversed(buffers) if each.dtype == dtype), None)
        if buffer is None or buffer.size + size > _MAX_BUFFER_ELEMENTS:
            buffers.append(buffer := _Buffer(dtype))
        buffer.leaves.append(position)
        buffer.parts += ((buffer.size, shape),)
        buffer.size += size
    return buffers


def _join(layout: str, leaves: Sequence[Any]) -> tuple[jax.Array, ...]:
    return tuple(
        intrinsics.pack.bind(*(leaves[i] for i in each.leaves), parts=each.parts, size=each.size)[0]
        for each in _buffers(layout)
    )


_join_at_once = jax.jit(_join, static_argnums=0)


def _placeholders(flat: FlatTree, leaves: Sequence[object]) -> PyTree:
    return flat.structure.unflatten(None if _is_packable(leaf) else leaf for leaf in leaves)


def _refuse_split_leaves(flat: FlatTree) -> None:
    for index, leaf in enumerate(flat.leaves):
        origin = deferred.origin(leaf)
        own = sharding.of_array(leaf) if isinstance(leaf, jax.Array) else None
        for placed in origin.sharding, origin.state_sharding, own:
            if not isinstance(placed, jax.NamedSharding):
                continue
            if math.prod(sharding.shard_counts(placed.spec, placed.mesh.shape)) > 1:
                raise ValueError(f"{flat.describe(index)} {SPLIT_AND_PACKED}")


def _pack(caller: str, state: optax.OptState) -> PackedState:
    flat = FlatTree(caller, "state", state)
    _refuse_split_leaves(flat)
    layout = _layout(flat.leaves)
    buffers = _join_at_once(layout, [leaf if _is_packable(leaf) else None for leaf in flat.leaves])
    lines = (
        f"{jax.tree_util.keystr(path, simple=True, separator='/')} {stamps.describe(leaf)}\n"
        for path, leaf in jax.tree.leaves_with_path(state)
        if hasattr(leaf, "dtype")
    )
    stamp = FORMAT.stamp("".join(lines), like=buffers[0] if buffers else None)
    return PackedState(stamp, {layout: None}, buffers, _placeholders(flat, flat.leaves))


def _unpack(caller: str, state: optax.OptState) -> FlatTree:
    if not isinstance(state, PackedState):
        raise ValueError(
            f"jax_mta.{caller}: the state is not packed. Convert it with jax_mta.pack_state, or "
            "restore a packed checkpoint into the result of init."
        )
    FORMAT.check(caller, state.format)
    (layout,), flat = state.layout, FlatTree(caller, "state", state.inner_state)
    leaves, buffers = list(flat.leaves), _buffers(layout)
    expected = [f"{each.dtype}[{each.size}]" for each in buffers]
    if list(map(stamps.describe, state.buffers)) != expected or len(layout.split()) != len(leaves):
        raise ValueError(
            f"jax_mta.{caller}: the packed buffers are not those of the state's layout"
        )
    for each, buffer in zip(buffers, state.buffers, strict=True):
        arrays = intrinsics.unpack.bind(jnp.asarray(buffer), parts=each.parts)
        for position, array in zip(each.leaves, arrays, strict=True):
            leaves[position] = array
    return FlatTree(caller, "state", flat.structure.unflatten(leaves))


def packing(caller: str, tx: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """`tx` on packed state. It has to be fused, or it would split and join the buffers."""

    def init(params: optax.Params) -> PackedState:
        _refuse_split_leaves(FlatTree(caller, "params", params))
        return _pack(caller, tx.init(params))

    def update(
        updates: optax.Updates,
        state: PackedState,
        params: optax.Params = None,
        **extra_args: object,
    ) -> tuple[optax.Updates, PackedState]:
        grads = FlatTree(caller, "updates", updates)
        for flat in (grads, FlatTree(caller, "params", params)):
            _refuse_split_leaves(flat)
        old = _unpack(caller, state)
        updates, inner_state = tx.update(updates, old.tree, params, **extra_args)
        (layout,), new = state.layout, old.flatten_up_to("the new state", inner_state)
        if keeping_state_dtypes.value:
            new = list(map(cast_like, new, old.leaves))
        _check_kept(old, new, grads, updates)

        buffers = _join(layout, new)
        return updates, state._replace(buffers=buffers, inner_state=_placeholders(old, new))

    return optax.GradientTransformationExtraArgs(init, update)


def _check_kept(old: FlatTree, new: Sequence[Any], grads: FlatTree, updates: optax.Updates) -> None:
    """Optax lets a step broadcast or promote the state, but a buffer cannot follow."""
    entries = zip(_layout(old.leaves).split(), _layout(new).split(), strict=True)
    for index, (before, after) in enumerate(entries):
        if before != after:
            raise ValueError(
                f"{old.describe(index)} of the packed state is {before}, and this step would make "
                f"it {after}. Make the state from parameters of the gradients' shapes and dtypes, "
                "or unpack it, cast it to the dtypes that init gives, and pack it again."
            )
    flat = FlatTree(grads.caller, "updates", updates)
    pairs = zip(grads.leaves, flat.leaves, strict=True) if flat.structure == grads.structure else ()
    for index, (grad, update) in enumerate(pairs):
        if hasattr(grad, "shape") and getattr(update, "shape", grad.shape) != grad.shape:
            raise ValueError(f"{grads.describe(index)} has another shape than its packed state")


def is_packed(node: object) -> bool:
    return isinstance(node, PackedState)


def pack_state(state: optax.OptState, like: optax.OptState = None) -> optax.OptState:
    """Converts an optimizer's state to the one that it has with `packed=True`, exactly.

    `compress_state` does this too. To open a packed checkpoint of jax_mta 0.1 whose bf16 or f16
    moments are now f32, restore it into `pack_state` of Optax's own `init`. Then unpack it, cast it
    like `unpack_state(tx.init(params))`, and pack it again.

    Args:
        state: An optimizer's state.
        like: If only a part of a chain is packed, this says which. It is a state of the new chain,
            or the `jax.eval_shape` of one.

    Returns:
        The packed state.

    Raises:
        ValueError: If `state` is packed already, or is of another tree than `like`.

    >>> state = pack_state(optax.adam(0.1).init([jnp.ones(40), jnp.ones((2, 3))]))
    >>> [buffer.shape for buffer in state.buffers], unpack_state(state)[0].nu[1].shape
    ([(192,)], (2, 3))
    """
    if nodes_of(state, PackedState):
        raise ValueError("jax_mta.pack_state: the state is packed already")
    if like is None:
        return _pack("pack_state", state)

    def convert(model: PyTree, part: PyTree) -> PyTree:
        if not is_packed(model):
            return part
        packed = _pack("pack_state", part)
        if packed.format.keys() != model.format.keys():
            raise ValueError("jax_mta.pack_state: the state is of another tree than `like`")
        return packed

    flat = FlatTree("pack_state", "like", like, is_packed)
    return flat.structure.unflatten(map(convert, flat.leaves, flat.flatten_up_to("state", state)))


def unpack_state(state: optax.OptState) -> optax.OptState:
    """Converts each packed part of a state to what it is without `packed=True`, exactly.

    Args:
        state: An optimizer's state.

    Returns:
        The state with no packed part.

    Raises:
        ValueError: If a part's stamp or buffers do not fit its layout.

    >>> packed = pack_state(optax.trace(0.9).init(jnp.ones(3)))
    >>> print(packed.inner_state.trace, unpack_state(packed).trace)
    None [0. 0. 0.]
    """

    def convert(node: PyTree) -> PyTree:
        return unpack_state(_unpack("unpack_state", node).tree) if is_packed(node) else node

    return jax.tree.map(convert, state, is_leaf=is_packed)
