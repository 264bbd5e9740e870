"""Norms, maxima and finite checks, of each leaf and of a whole tree."""

import functools
import numbers

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jax_mta._base import reporting, sharding
from jax_mta._base.trees import FlatTree, PyTree
from jax_mta._foreach import table
from jax_mta._foreach.mapping import is_scalar, map_tree
from jax_mta._launch import reduction
from jax_mta._optax import deferred
from jax_mta._optax import norm as l2

_NORMS = {1: reduction.SUM_ABS, 2: reduction.SUM_SQUARES, jnp.inf: reduction.MAX_ABS}


def _norm_op(caller: str, ord: object) -> reduction.ReductionOp:
    if not isinstance(ord, numbers.Real) or ord not in _NORMS:
        raise ValueError(f"jax_mta.foreach.{caller}: ord must be 1, 2 or jnp.inf, not {ord!r}")
    return _NORMS[float(ord)]


def _sources(flat: FlatTree) -> dict[int, reduction.Reduced]:
    """The leaves that are not None, by index."""
    return {
        index: reduction.Reduced(leaf, sharding.of_concrete([leaf]), name)
        for index, (leaf, name) in enumerate(zip(flat.arrays(), flat.names(), strict=True))
        if leaf is not None
    }


def _unflatten(flat: FlatTree, results: dict[int, jax.Array]) -> PyTree:
    return flat.structure.unflatten(map(results.get, range(len(flat.leaves))))


def norm(tree: PyTree, ord: float = 2) -> PyTree:
    """Takes the norm of each leaf, over all of its elements.

    Args:
        tree: A tree of arrays. An empty leaf's norm is 0.
        ord: 1, 2 or `jnp.inf`. Any other is a `ValueError`.

    Returns:
        A tree like `tree`, with a scalar for each leaf.

    >>> print(norm({"w": jnp.array([3.0, -4.0])})["w"])
    5.0
    """
    op, flat = _norm_op("norm", ord), FlatTree("foreach.norm", "tree", tree)
    sources = _sources(flat)
    dtypes = [l2.norm_dtype(source.array) for source in sources.values()]
    norms = reduction.of_each(op, list(sources.values()), dtypes)
    return _unflatten(flat, dict(zip(sources, norms, strict=True)))


def global_norm(tree: PyTree, ord: float = 2) -> jax.Array:
    """Takes one norm over the elements of all leaves.

    Args:
        tree: A tree of arrays.
        ord: 1, 2 or `jnp.inf`. Any other is a `ValueError`.

    Returns:
        A scalar, in the dtype that the leaves promote to.
    """
    op, flat = _norm_op("global_norm", ord), FlatTree("foreach.global_norm", "tree", tree)
    if op is reduction.SUM_SQUARES:
        return l2.global_norm(flat)
    sources = list(_sources(flat).values())
    return reduction.over_all(op, sources)[0].astype(l2.norm_dtype(*(s.array for s in sources)))


def _split_for_max(flat: FlatTree) -> tuple[dict[int, reduction.Reduced], dict[int, jax.Array]]:
    """Returns the float leaves, and the maxima of the others, which the kernel would round."""
    sources, others = _sources(flat), {}
    for index, source in sources.items():
        if source.array.size == 0:
            raise ValueError(f"{flat.describe(index)} is empty, and has no maximum")
        if not jnp.issubdtype(dtype := source.array.dtype, jnp.floating):
            with reporting.by_reference("max", [source], f"no kernel takes {dtype}"):
                others[index] = jnp.max(source.array)
    return {index: source for index, source in sources.items() if index not in others}, others


def max(tree: PyTree) -> PyTree:
    """Finds the largest element of each leaf.

    Args:
        tree: A tree of arrays. An empty leaf is a `ValueError`.

    Returns:
        A tree like `tree`, with `jnp.max` of each leaf.
    """
    flat = FlatTree("foreach.max", "tree", tree)
    floats, others = _split_for_max(flat)
    dtypes = [source.array.dtype for source in floats.values()]
    maxima = reduction.of_each(reduction.MAX, list(floats.values()), dtypes)
    return _unflatten(flat, others | dict(zip(floats, maxima, strict=True)))


def global_max(tree: PyTree) -> jax.Array:
    """Finds the largest element of all leaves.

    Args:
        tree: A tree of arrays. An empty leaf, or a tree with no leaves, is a `ValueError`.

    Returns:
        A scalar, in the dtype that the leaves promote to.
    """
    floats, others = _split_for_max(FlatTree("foreach.global_max", "tree", tree))
    maxima = list(others.values())
    if floats:
        dtype = jnp.result_type(*(source.array for source in floats.values()))
        maxima.append(reduction.over_all(reduction.MAX, list(floats.values()))[0].astype(dtype))
    if not maxima:
        raise ValueError("jax_mta.foreach.global_max: the tree has no leaves, and so no maximum")
    return functools.reduce(jnp.maximum, maxima)


def all_finite(tree: PyTree) -> jax.Array:
    """Checks that no element of the tree is NaN or infinite.

    Args:
        tree: A tree of arrays.

    Returns:
        A boolean scalar on the device.
    """
    flat = FlatTree("foreach.all_finite", "tree", tree)
    return l2.measure(flat.arrays(), flat.names()).finite


def unscale_and_check(
    tree: PyTree, scale: ArrayLike, dtype: DTypeLike | None = None
) -> tuple[PyTree, jax.Array]:
    """Undoes loss scaling, and checks that the gradients are finite.

    If a jax_mta clip or optimizer comes next in the same jitted function, it does the scaling in
    its own pass, unless the result is f16.

    Args:
        tree: The gradients of a scaled loss.
        scale: The scalar that the loss was multiplied by.
        dtype: The dtype of the unscaled gradients. By default each leaf keeps its own. Give f32 for
            f16 gradients, which would otherwise underflow.

    Returns:
        The pair of `tree * (1 / scale)` and `all_finite(tree)`.

    Raises:
        ValueError: If `scale` is not a scalar.
        TypeError: For an integer leaf or `dtype`.

    >>> grads, finite = unscale_and_check({"w": jnp.array([512.0, jnp.inf])}, 1024.0)
    >>> print(grads["w"], finite)
    [0.5 inf] False
    """
    if not is_scalar(scale):
        raise ValueError("jax_mta.foreach.unscale_and_check: scale must be a scalar")
    if dtype is not None and not jnp.issubdtype(dtype, jnp.inexact):
        raise TypeError(f"jax_mta.foreach.unscale_and_check: dtype cannot be {jnp.dtype(dtype)}")
    flat = FlatTree("foreach.unscale_and_check", "tree", tree)
    leaves = flat.inexact_arrays()
    size, finite = l2.measure(leaves, flat.names())
    # `size < 0` is never true, but it makes the scaling wait for the check. XLA would otherwise
    # copy the leaves before they are scaled in place.
    factor = jnp.where(size < 0, 0, 1 / jnp.asarray(scale, size.dtype))
    unscaled = map_tree(
        "unscale_and_check",
        table.MUL,
        flat.structure.unflatten(leaves),
        {"scale": factor},
        dtype_of=lambda leaf: leaf.dtype if dtype is None else dtype,
    )
    for result, leaf in zip(flat.structure.flatten_up_to(unscaled), leaves, strict=True):
        # In f16 the product may overflow, which a later check of the raw leaf would miss.
        if result is not None and result.dtype != jnp.float16:
            deferred.note(result, deferred.origin(leaf).scaled_by(factor))
    return unscaled, finite
