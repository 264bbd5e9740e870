"""Converts between Optax's state with f32 parameters, and the state of the precision options."""

import functools
import re
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import DTypeLike

from jax_mta._base import sharding
from jax_mta._base.dtypes import dtype_of, float_dtype
from jax_mta._base.trees import FlatTree, PyTree, nodes_of
from jax_mta._optax.formats import leaf, quantized, stamps
from jax_mta._optax.formats.moments import Column, Moments
from jax_mta._optax.formats.packed import PackedState, pack_state, unpack_state
from jax_mta._optax.formats.precision import PrecisionState, check_stamp


def _is_precise(node: object) -> bool:
    return isinstance(node, PrecisionState)


def compress_state(
    tx: optax.GradientTransformation,
    params: optax.Params,
    state: optax.OptState,
    dtype: DTypeLike | PyTree = None,
) -> tuple[optax.Params, optax.OptState]:
    """Converts a checkpoint of Optax's to the parameters and the state that `tx` works on.

    It goes leaf by leaf, and keeps each leaf's sharding. An array that needs no change is shared
    with the arguments, and not copied.

    For `with_loss_scaling`, convert for the optimizer inside it, and then wrap that state.

    Args:
        tx: The new optimizer: the checkpoint's, with precision options or packed state.
        params: The checkpoint's parameters. What `dtype` cannot hold of them goes to the masters.
        state: The checkpoint's state.
        dtype: Of the new parameters, or a prefix of their tree with a dtype for each part. None
            keeps a leaf's dtype. Only real floats are cast.

    Returns:
        The new parameters and the new state.

    Raises:
        ValueError: If the state is of another optimizer or tree.

    >>> import jax_mta
    >>> params, tx = jnp.array([1.001]), jax_mta.sgd(0.1, master_weights=True)
    >>> narrow, state = compress_state(tx, params, optax.sgd(0.1).init(params), jnp.bfloat16)
    >>> print(narrow, decompress_state(narrow, state)[0])
    [1] [1.001]
    """
    caller = "compress_state"
    if any(nodes_of(state, kind) for kind in (PrecisionState, PackedState)):
        raise ValueError(f"jax_mta.{caller}: the state is not Optax's. Use decompress_state first.")
    flat = FlatTree(caller, "params", params)
    dtypes = [float_dtype(caller, "dtype", each) for each in flat.spread("dtype", dtype)]
    for index, param in enumerate(flat.leaves):
        if dtypes[index] is None or not jnp.issubdtype(dtype_of(param), jnp.floating):
            dtypes[index] = dtype_of(param)

    def narrowed(tree: PyTree) -> list[Any]:
        pairs = zip(flat.structure.flatten_up_to(tree), dtypes, strict=True)
        return [_cast(param, to) for param, to in pairs]

    like = jax.eval_shape(lambda tree: tx.init(flat.structure.unflatten(narrowed(tree))), params)
    new = FlatTree(caller, "the state of tx", jax.eval_shape(unpack_state, like), _is_precise)
    parts, rounded = new.flatten_up_to("state", state), dict[int, jax.Array]()
    for index, model in enumerate(new.leaves):
        if _is_precise(model):
            parts[index], own_rounded = _compressed(flat, parts[index], model)
            rounded |= own_rounded
        else:
            parts[index] = _like(new, index, parts[index], model)
    pairs = enumerate(zip(flat.leaves, dtypes, strict=True))
    params = flat.structure.unflatten(rounded[i] if i in rounded else _cast(*x) for i, x in pairs)
    state = new.structure.unflatten(parts)
    return params, pack_state(state, like) if nodes_of(like, PackedState) else state


def _cast(array: Any, dtype: np.dtype | None) -> Any:
    return array if dtype_of(array) == dtype else jnp.asarray(array, dtype)


def _like(flat: FlatTree, index: int, array: Any, model: Any) -> Any:
    _check_shape(flat, index, array, model)
    return _cast(array, model.dtype)


def _check_shape(flat: FlatTree, index: int, array: Any, model: Any) -> None:
    if np.shape(array) != model.shape:
        raise ValueError(
            f"{flat.describe(index)} of the state has shape {np.shape(array)}, and tx needs "
            f"{model.shape}"
        )


def _compressed(
    params: FlatTree, state: optax.OptState, model: PrecisionState
) -> tuple[PrecisionState, dict[int, jax.Array]]:
    """Also returns the parameters that get a master, as they are rounded in their own way."""
    if nodes_of(model.inner_state, PrecisionState):
        raise ValueError(f"jax_mta.{params.caller}: tx has precision options within others")
    masters = Column(params, model.masters)
    pairs = {i: leaf.with_master(params.leaves[i], x.dtype) for i, x in masters.by_index.items()}

    inner = FlatTree(params.caller, "the state of tx", model.inner_state, lambda _: False)
    stored = inner.flatten_up_to("state", state)
    if model.scales:
        stored = inner.flatten_up_to("state", _restarted(params, inner.structure.unflatten(stored)))
    for index, (array, like) in enumerate(zip(stored, inner.leaves, strict=True)):
        if like.dtype in quantized.CODE_DTYPES and dtype_of(array) != like.dtype:
            _check_shape(inner, index, array, like)
            stored[index] = _Coded(*quantized.to_nearest(array, like.dtype))
        else:
            stored[index] = _like(inner, index, array, like)
    moments = Moments(inner.structure.unflatten(stored)).trees

    def scales_of(name: str) -> PyTree:
        by_path = dict(jax.tree.leaves_with_path(moments[name]))
        return jax.tree.map_with_path(lambda path, _: by_path[path].scales, model.scales[name])

    return PrecisionState(
        stamps.filled(model.format, next(iter(jax.tree.leaves(params.leaves)), None)),
        jnp.zeros((), np.uint32),
        masters.replaced({index: master for index, (_, master) in pairs.items()}),
        {name: scales_of(name) for name in model.scales},
        inner.structure.unflatten(x.codes if isinstance(x, _Coded) else x for x in stored),
    ), {index: param for index, (param, _) in pairs.items()}


def _restarted(params: FlatTree, state: optax.OptState) -> optax.OptState:
    """As a step would leave the elements that have a moment that is not finite."""
    moments = Moments(state)
    columns = {name: Column(params, tree) for name, tree in moments.trees.items()}
    new: dict[str, dict[int, jax.Array]] = {name: {} for name in columns}
    for index in range(len(params.leaves)):
        own = {name: x.by_index[index] for name, x in columns.items() if index in x.by_index}
        if not all(jnp.isfinite(array).all() for array in own.values()):
            for name, array in zip(own, quantized.restarted([*own.values()]), strict=True):
                new[name][index] = array
    return moments.replaced({name: column.replaced(new[name]) for name, column in columns.items()})


class _Coded:
    """A quantized leaf, as one leaf of a tree."""

    def __init__(self, codes: jax.Array, scales: jax.Array) -> None:
        self.codes, self.scales = codes, scales


def decompress_state(
    params: optax.Params, state: optax.OptState
) -> tuple[optax.Params, optax.OptState]:
    """Converts to Optax's layout, with the masters as parameters and the moments in f32.

    It rounds nothing, and works as `compress_state` does. Parameters of a half type that have no
    master become f32 too.

    Args:
        params: The parameters that go with `state`.
        state: Any optimizer's state. Its packed parts are unpacked.

    Returns:
        The new parameters and the new state.

    Raises:
        ValueError: If the two do not belong together.

    >>> import jax_mta
    >>> params = jnp.ones(4096, jnp.bfloat16)
    >>> params, state = decompress_state(params, jax_mta.adam(0.1, moments="int8").init(params))
    >>> print(params.dtype, state[0].mu.dtype)
    float32 float32
    """
    if any(nodes_of(params, kind) for kind in (PrecisionState, PackedState)):
        raise TypeError("jax_mta.decompress_state takes the parameters first, and then the state")
    flat, masters = FlatTree("decompress_state", "params", params), dict[int, jax.Array]()
    convert = functools.partial(_decompressed, flat, masters)
    state = jax.tree.map(convert, unpack_state(state), is_leaf=_is_precise)
    if any(re.search(r"(precision|packed)_v\d+_", x) for x in FlatTree("", "", state).paths()):
        raise ValueError(
            "jax_mta.decompress_state: the state has plain containers in the place of our classes. "
            "Restore the checkpoint into the result of tx.init."
        )
    wide = (masters[i] if i in masters else leaf.widened(x) for i, x in enumerate(flat.leaves))
    return flat.structure.unflatten(wide), state


def _decompressed(params: FlatTree, masters: dict[int, jax.Array], state: PyTree) -> PyTree:
    """Adds the masters' f32 values to `masters`."""
    if not _is_precise(state):
        return state
    check_stamp(params.caller, state.format)
    own_masters = Column(params, state.masters, any_shape=True).by_index
    if len(own_masters) != len(jax.tree.leaves(state.masters)):
        raise ValueError(f"jax_mta.{params.caller}: the masters are of another tree than params")
    for index, master in own_masters.items():
        param = params.leaves[index]
        dtypes = (leaf.master_dtype(param, bits) for bits in (24, 32))
        if master.dtype not in dtypes or master.shape != param.shape:
            raise ValueError(f"{params.describe(index)} does not fit its master")
        masters[index] = _master_or_infinity(param, master)

    moments, trees = Moments(state.inner_state), {}
    for name, tree in moments.trees.items():
        scales = dict(jax.tree.leaves_with_path(state.scales.get(name)))
        trees[name] = jax.tree.map_with_path(functools.partial(_moment, scales), tree)
    convert = functools.partial(_decompressed, params, masters)
    return jax.tree.map(convert, moments.replaced(trees), is_leaf=_is_precise)


def _moment(scales: Mapping[tuple, jax.Array], path: tuple, stored: jax.Array) -> jax.Array:
    return quantized.from_stored(stored, scales[path]) if path in scales else leaf.widened(stored)


@jax.jit
def _master_or_infinity(param: jax.Array, master: jax.Array) -> jax.Array:
    return sharding.where(
        leaf.is_infinite(param), leaf.widened(param), leaf.master_value(param, master)
    )
