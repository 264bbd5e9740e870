"""SOAP's state, in the layout of SOAP_JAX 0.2.2, so that its checkpoints open."""

import dataclasses
import operator
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jax_mta._base.dtypes import DTYPE_CODES
from jax_mta._base.sharding import Shape
from jax_mta._base.trees import FlatTree, PyTree


@jax.tree_util.register_pytree_node_class
class Preconditioner:
    """A square matrix, or None, for each axis of a leaf. As a pytree node it has no keys."""

    def __init__(self, matrices: Iterable[Any]) -> None:
        self.matrices = tuple(matrices)

    def __repr__(self) -> str:
        return f"Preconditioner({self.matrices})"

    def tree_flatten(self) -> tuple[tuple[Any, ...], None]:
        return self.matrices, None

    @classmethod
    def tree_unflatten(cls, _: None, matrices: Iterable[Any]) -> Self:
        return cls(matrices)


class SOAPState(NamedTuple):
    count: jax.Array  # type: ignore[assignment]
    exp_avg: PyTree  # Both moments are in the basis Q.
    exp_avg_sq: PyTree
    GG: PyTree  # The statistics: moving averages of the gradient's Gram matrices.
    Q: PyTree


class PostDecayState(NamedTuple):
    count: jax.Array  # type: ignore[assignment]


def without_variables(tree: PyTree) -> PyTree:
    """An NNX variable would hand its metadata on to matrices that have other shapes."""
    variable = getattr(sys.modules.get("flax.nnx"), "Variable", ())

    def value(node: Any) -> Any:
        return node.get_raw_value() if isinstance(node, variable) else node

    return jax.tree.map(value, tree, is_leaf=lambda node: isinstance(node, variable))


def flattened(caller: str, role: str, tree: PyTree) -> FlatTree:
    return FlatTree(caller, role, without_variables(tree), is_leaf=lambda _: False)


def batch_axes_of(flat: FlatTree, given: PyTree) -> list[Shape]:
    """For each leaf, the axes that only number its matrices, in rising order."""

    def is_leaf(node: object) -> bool:
        is_axes = isinstance(node, tuple | list) and all(isinstance(x, int) for x in node)
        return node is None or (is_axes and type(node) in (tuple, list))

    given = flat.resolved(given)
    own, found = FlatTree(flat.caller, "batch_axes", without_variables(given), is_leaf), []
    for axes, below in zip(own.leaves, own.flatten_up_to("the leaves", flat.tree), strict=True):
        if all(isinstance(x, tuple | list) for x in (axes, below)) and len(axes) == len(below):
            raise ValueError(
                f"jax_mta.{flat.caller}: batch_axes={axes!r} could mean one axis for each of "
                f"{len(axes)} subtrees, or all of them for each. Give each subtree a tuple."
            )
    for index, axes in enumerate(flat.spread("batch_axes", own.tree, is_leaf)):
        rank, listed = np.ndim(flat.leaves[index]), [] if axes is None else np.ravel(axes).tolist()
        if not all(type(axis) is int and -rank <= axis < rank for axis in listed):
            raise ValueError(
                f"{flat.describe(index)} has {rank} axes, so batch_axes cannot be {axes!r} for it"
            )
        found.append(tuple(sorted({axis % rank for axis in listed})))
    return found


def check_dtype(flat: FlatTree, index: int, dtype: np.dtype) -> None:
    if dtype not in DTYPE_CODES:
        raise TypeError(
            f"{flat.describe(index)} is {dtype}, and SOAP takes f16, bf16, f32 and f64. Give the "
            "leaf to another optimizer with optax.partition."
        )


@dataclasses.dataclass(frozen=True)
class StateOptions:
    """The options that decide what the state holds."""

    caller: str
    max_precond_dim: Any
    precondition_1d: bool
    mu_dtype: np.dtype | None
    qr_dtype: np.dtype | None
    batch_axes: PyTree

    def init(self, params: PyTree) -> SOAPState:
        if isinstance(self.max_precond_dim, jax.core.Tracer):
            raise TypeError(
                f"jax_mta.{self.caller}: max_precond_dim decides shapes, so it cannot be traced. "
                'Give optax.inject_hyperparams static_args="max_precond_dim".'
            )
        flat = flattened(self.caller, "params", params)
        leaves, batches = flat.arrays(), batch_axes_of(flat, self.batch_axes)
        for index, leaf in enumerate(leaves):
            check_dtype(flat, index, leaf.dtype)

        def moments() -> PyTree:
            zeros = (jnp.zeros_like(x, _stored(self.mu_dtype, x.dtype)) for x in leaves)
            return flat.structure.unflatten(zeros)

        def matrices() -> PyTree:
            return flat.structure.unflatten(map(self._zeros, leaves, batches))

        return SOAPState(jnp.zeros((), jnp.int32), moments(), moments(), matrices(), matrices())

    def _zeros(self, leaf: jax.Array, batch: Shape) -> Preconditioner:
        counts, dtype = [leaf.shape[axis] for axis in batch], _stored(self.qr_dtype, leaf.dtype)
        has_any = leaf.ndim - len(batch) > 1 or self.precondition_1d
        longest = operator.index(self.max_precond_dim)
        return Preconditioner(
            jnp.zeros((*counts, side, side), dtype)
            if has_any and axis not in batch and side <= longest
            else None
            for axis, side in enumerate(leaf.shape)
        )


def _stored(named: np.dtype | None, own: np.dtype) -> np.dtype:
    """In f16, the square of a small gradient is zero."""
    return named if named is not None else np.dtype(np.float32) if own == np.float16 else own
