"""Reads SOAP's state leaf by leaf, with the axes that number matrices in front, and writes it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_mta._base.sharding import Shape
from jax_mta._base.trees import FlatTree
from jax_mta._optax.soap.matrices import ByAxis
from jax_mta._optax.soap.state import Preconditioner, SOAPState, check_dtype, without_variables


class Leaf(NamedTuple):
    grad: jax.Array
    mu: jax.Array
    nu: jax.Array
    statistics: ByAxis
    bases: ByAxis


def _rows(flat: FlatTree, state: SOAPState) -> list[tuple]:
    parts = zip(state._fields[1:], without_variables(state)[1:], strict=True)
    return list(zip(*(flat.flatten_up_to(f"state.{name}", x) for name, x in parts), strict=True))


def _matrix_axes(rank: int, batch: Shape) -> list[int]:
    return [axis for axis in range(rank) if axis not in batch]


def _moved(array: jax.Array, source: Sequence[int], destination: Sequence[int]) -> jax.Array:
    return array if [*source] == [*destination] else jnp.moveaxis(array, source, destination)


def read(
    flat: FlatTree, grads: Sequence[jax.Array], state: SOAPState, batches: Sequence[Shape]
) -> list[Leaf]:
    if not isinstance(state, SOAPState):
        raise ValueError(
            f"jax_mta.{flat.caller}: the state is not one that this optimizer's init made"
        )
    leaves = []
    for index, (mu, nu, *nodes) in enumerate(_rows(flat, state)):
        grad, batch = grads[index], batches[index]
        check_dtype(flat, index, grad.dtype)
        moments = [flat.array(index, "the state", each) for each in (mu, nu)]
        with flat.naming(index):
            _check(grad.shape, batch, moments, nodes)
        axes = _matrix_axes(grad.ndim, batch) if grad.size else []
        statistics, bases = (
            {
                n: jnp.asarray(x)
                for n, axis in enumerate(axes)
                if (x := node.matrices[axis]) is not None
            }
            for node in nodes
        )
        grad, mu, nu = (_moved(x, batch, range(len(batch))) for x in (grad, *moments))
        leaves.append(Leaf(grad, mu, nu, statistics, bases))
    return leaves


def _check(shape: Shape, batch: Shape, moments: Sequence[jax.Array], nodes: Sequence[Any]) -> None:
    if any(each.shape != shape for each in moments):
        raise ValueError(f"the gradient has the shape {shape}, and its moments {moments[0].shape}")
    counts = [shape[axis] for axis in batch]
    squares = [None if axis in batch else (*counts, n, n) for axis, n in enumerate(shape)]
    for node in nodes:
        if not isinstance(node, Preconditioner):
            raise ValueError(
                "its GG and Q are not those of `init`. Restore into what `init` gives."
            )
        found = [x if x is None else np.shape(x) for x in node.matrices]
        if len(found) != len(shape) or any(
            x not in (None, y) for x, y in zip(found, squares, strict=True)
        ):
            raise ValueError(
                f"its preconditioners have the shapes {found}, which do not fit the gradient's "
                f"{shape} with batch_axes={batch}. In a shard_map, each device needs them whole."
            )
    if any(x.dtype == np.float16 for x in jax.tree.leaves((moments, nodes))):
        raise ValueError(
            "its state is f16, in which small squares are zero. Cast the state to f32."
        )


def written(
    flat: FlatTree, leaves: Sequence[Leaf], state: SOAPState, batches: Sequence[Shape]
) -> tuple[list[jax.Array], SOAPState]:
    """The directions, and the state with its old count."""
    directions, rows = [], []
    for leaf, batch, (_, _, *nodes) in zip(leaves, batches, _rows(flat, state), strict=True):
        direction, mu, nu = (_moved(x, range(len(batch)), batch) for x in leaf[:3])
        axes, row = _matrix_axes(direction.ndim, batch), [mu, nu]
        for node, news in zip(nodes, (leaf.statistics, leaf.bases), strict=True):
            by_axis = dict(enumerate(node.matrices)) | {axes[n]: x for n, x in news.items()}
            row.append(Preconditioner(by_axis.values()))  # type: ignore[arg-type]
        directions.append(direction)
        rows.append(row)
    arrays = jax.tree.leaves([state.count, *zip(*rows, strict=True)])
    return directions, jax.tree.unflatten(jax.tree.structure(state), arrays)
