"""The first state of an optimizer that steps in f32, without ever holding all of it in f32."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jax_mta._base.trees import FlatTree, PyTree
from jax_mta._optax.formats.leaf import widened
from jax_mta._optax.formats.moments import Column, Moments

# From a moment's name, a parameter, the dtype that Optax gives their array, and its one value.
MakeMoment = Callable[[str, int, jax.ShapeDtypeStruct, jax.Array], jax.Array]


def state_of(
    tx: optax.GradientTransformation, params: FlatTree, make: MakeMoment
) -> optax.OptState:
    """`tx.init` of the widened parameters, with `make`'s arrays for the moments.

    It takes all elements of a moment to start at one value, as they do in Optax.
    """
    leaves, structure = params.arrays(), params.structure

    def moments(arrays: list[Any]) -> tuple[Moments, dict[str, Column]]:
        found = Moments(tx.init(structure.unflatten(map(widened, arrays))))
        return found, {name: Column(structure, arrays, x) for name, x in found.trees.items()}

    types: dict[str, list[Any]] = {}

    def first_values() -> dict[str, jax.Array]:
        values = {}
        _, columns = moments([None if x is None else jnp.zeros(x.shape, x.dtype) for x in leaves])
        for name, column in columns.items():
            types[name] = [None if x is None else jax.typeof(x) for x in column.arrays]
            first = next((x for x in column.arrays if x is not None and x.size), jnp.zeros(()))
            values[name] = first[(0,) * first.ndim]
        return values

    def without_moments(arrays: list[Any]) -> optax.OptState:
        found, columns = moments(arrays)
        return found.replaced(
            {name: x.replaced([None] * len(leaves)) for name, x in columns.items()}
        )

    # Under jit, what is not returned is never made.
    values = jax.jit(first_values)()
    rest = Moments(_placed_like(params, without_moments)(leaves))
    trees = {}
    for name, tree in rest.trees.items():
        if any(types[name]):
            rows = enumerate(zip(types[name], structure.flatten_up_to(tree), strict=True))
            made = (make(name, i, like, values[name]) if like else x for i, (like, x) in rows)
            trees[name] = structure.unflatten(made)
    return rest.replaced(trees)


def _placed_like(params: FlatTree, function: Callable[[list[Any]], PyTree]) -> Callable:
    """Jits `function`. A result lies where the parameter does whose path its own path ends in."""
    jitted, found = jax.jit(function), jax.tree.leaves_with_path(params.tree)
    placed = {path: x for path, x in found if _is_placed(x)}
    if not placed:
        return jitted

    def sharding(path: tuple, result: jax.ShapeDtypeStruct) -> jax.sharding.Sharding | None:
        ends = (placed.get(path[start:]) for start in range(len(path) + 1))
        return next((x.sharding for x in ends if x is not None and x.shape == result.shape), None)

    shardings = jax.tree.map_with_path(sharding, jitted.eval_shape(params.arrays()))
    return jax.jit(function, out_shardings=shardings)


def _is_placed(leaf: object) -> bool:
    return isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer) and leaf.committed
