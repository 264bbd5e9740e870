"""Converts between Optax's state with f32 parameters, and the state of the precision options."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import DTypeLike

from jax_mta._base.dtypes import dtype_of, float_dtype
from jax_mta._base.trees import FlatTree, PyTree, nodes_of
from jax_mta._optax.formats import leaf, quantized, stamps
from jax_mta._optax.formats.moments import Column, Moments
from jax_mta._optax.formats.packed import PackedState, pack_state, unpack_state
from jax_mta._optax.formats.precision import FORMATS, PrecisionState


def _is_precise(node: object) -> bool:
    return isinstance(node, PrecisionState)


def compress_state(
    tx: optax.GradientTransformation,
    params: optax.Params,
    state: optax.OptState,
    dtype: DTypeLike | PyTree = None,
) -> tuple[optax.Params, optax.OptState]:
    """Converts a checkpoint of Optax's to the parameters and the state that `tx` works on.

    It goes leaf by leaf, keeps each leaf's sharding, and leaves its arguments as they are.

    Args:
        tx: The new optimizer: the checkpoint's, with precision options or packed state.
        params: The checkpoint's parameters. What `dtype` cannot hold of them goes to the masters.
        state: The checkpoint's state.
        dtype: Of the new parameters, or a prefix of their tree with a dtype for each part. None
            keeps a leaf's dtype. Only real floats are cast.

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
    rounded: dict[int, jax.Array] = {}
    parts = [
        _compressed(flat, part, model, rounded)
        if _is_precise(model)
        else _like(new, i, part, model)
        for i, (model, part) in enumerate(
            zip(new.leaves, new.flatten_up_to("state", state), strict=True)
        )
    ]
    pairs = enumerate(zip(flat.leaves, dtypes, strict=True))
    params = flat.structure.unflatten(rounded[i] if i in rounded else _cast(*x) for i, x in pairs)
    state = new.structure.unflatten(parts)
    return params, pack_state(state, like) if nodes_of(like, PackedState) else state


def _cast(array: Any, dtype: np.dtype | None) -> Any:
    return array if dtype_of(array) == dtype else jnp.asarray(array, dtype)


def _like(flat: FlatTree, index: int, array: Any, model: Any) -> Any:
    if np.shape(array) != model.shape:
        raise ValueError(
            f"{flat.describe(index)} of the state has shape {np.shape(array)}, and tx needs "
            f"{model.shape}"
        )
    return _cast(array, model.dtype)


def _compressed(
    params: FlatTree, state: optax.OptState, model: PrecisionState, rounded: dict[int, jax.Array]
) -> PrecisionState:
    """Adds to `rounded` the parameters that get a master, as they are rounded in their own way."""
    masters = {}
    for index, like in _by_index(params, model.masters).items():
        rounded[index], masters[index] = leaf.with_master(params.leaves[index], like.dtype)

    inner = FlatTree(params.caller, "the state of tx", model.inner_state, lambda _: False)
    arrays = inner.flatten_up_to("state", state)
    stored: list[Any] = []
    for index, (array, like) in enumerate(zip(arrays, inner.leaves, strict=True)):
        is_coded = like.dtype in quantized.CODE_DTYPES and dtype_of(array) != like.dtype
        own = _like(inner, index, array, like.update(dtype=dtype_of(array)) if is_coded else like)
        stored.append(_Coded(*quantized.to_nearest(own, like.dtype)) if is_coded else own)
    moments = Moments(inner.structure.unflatten(stored))

    def scales(name: str) -> PyTree:
        coded = params.flatten_up_to(name, moments.trees[name])
        pairs = zip(coded, params.flatten_up_to("scales", model.scales[name]), strict=True)
        return params.structure.unflatten(getattr(x, "scales", like) for x, like in pairs)

    has_scales = [name for name, tree in model.scales.items() if jax.tree.leaves(tree)]
    like = next(iter(jax.tree.leaves(params.leaves)), None)
    return PrecisionState(
        stamps.filled(model.format, like),
        jnp.zeros((), np.uint32),
        None if model.masters is None else _filled(params, model.masters, masters),
        model.scales | {name: scales(name) for name in has_scales},
        inner.structure.unflatten(x.codes if isinstance(x, _Coded) else x for x in stored),
    )


class _Coded:
    """A quantized leaf, as one leaf of a tree."""

    def __init__(self, codes: jax.Array, scales: jax.Array) -> None:
        self.codes, self.scales = codes, scales


def _by_index(params: FlatTree, tree: PyTree) -> dict[int, Any]:
    """The arrays of a tree like the parameters, which has None or a mask's node for the rest."""
    entries = params.flatten_up_to("the masters or scales", tree) if jax.tree.leaves(tree) else []
    return {index: entry for index, entry in enumerate(entries) if hasattr(entry, "dtype")}


def _filled(params: FlatTree, tree: PyTree, arrays: dict[int, jax.Array]) -> PyTree:
    entries = enumerate(params.flatten_up_to("the masters", tree))
    return params.structure.unflatten(arrays.get(index, entry) for index, entry in entries)


def decompress_state(
    params: optax.Params, state: optax.OptState
) -> tuple[optax.Params, optax.OptState]:
    """Converts to Optax's layout, with the masters as parameters and the moments in f32.

    It is exact. It goes leaf by leaf, keeps each leaf's sharding, and leaves its arguments as they
    are. Parameters of a half type that have no master become f32 too.

    Args:
        params: The parameters that go with `state`.
        state: Any optimizer's state. Its packed parts are unpacked.

    >>> import jax_mta
    >>> params = jnp.ones(4096, jnp.bfloat16)
    >>> params, state = decompress_state(params, jax_mta.adam(0.1, moments="int8").init(params))
    >>> print(params.dtype, state[0].mu.dtype)
    float32 float32
    """
    flat, masters = FlatTree("decompress_state", "params", params), dict[int, jax.Array]()
    convert = functools.partial(_decompressed, flat, masters)
    state = jax.tree.map(convert, unpack_state(state), is_leaf=_is_precise)
    wide = (masters[i] if i in masters else leaf.widened(x) for i, x in enumerate(flat.leaves))
    return flat.structure.unflatten(wide), state


def _decompressed(params: FlatTree, masters: dict[int, jax.Array], state: PyTree) -> PyTree:
    """Adds the masters' f32 values to `masters`."""
    if not _is_precise(state):
        return state
    FORMATS[min(stamps.version_of(state.format), max(FORMATS))].check(params.caller, state.format)
    for index, master in _by_index(params, state.masters).items():
        param = params.leaves[index]
        dtypes = (leaf.master_dtype(param, bits) for bits in (24, 32))
        if master.dtype not in dtypes or master.shape != param.shape:
            raise ValueError(f"{params.describe(index)} does not fit its master")
        masters[index] = leaf.master_value(param, master)

    moments, trees = Moments(state.inner_state), {}
    for name, tree in moments.trees.items():
        column = Column(params.structure, params.leaves, tree)
        arrays = list(map(leaf.widened, column.arrays))
        for index, scales in _by_index(params, state.scales.get(name)).items():
            if arrays[index] is None:
                raise ValueError(f"{params.describe(index)} does not fit its moments")
            arrays[index] = quantized.from_stored(arrays[index], scales)
        trees[name] = column.replaced(arrays)
    return moments.replaced(trees)
