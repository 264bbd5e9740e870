"""The first state of an optimizer that steps in f32, without ever holding all of it in f32."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.extend.core import jaxpr_as_fun

from jax_mta._base.trees import FlatTree, PyTree
from jax_mta._launch.primitive import dependent_outputs
from jax_mta._optax.formats.leaf import widened
from jax_mta._optax.formats.moments import Column, Moments

# Makes a moment's array from its name, the leaf's index, and the value that all elements start at.
MakeMoment = Callable[[str, int, jax.Array], jax.Array]


def state_of(
    tx: optax.GradientTransformation, params: FlatTree, make: MakeMoment
) -> optax.OptState:
    """`tx.init` of the widened parameters, with `make`'s arrays for the moments.

    A moment that does not depend on the parameters' values is taken to start at one value for each
    dtype, as in Optax. One that does depend on them stays as `tx` makes it.
    """
    leaves = params.arrays()

    def moments(arrays: list[Any]) -> tuple[Moments, dict[str, Column]]:
        found = Moments(tx.init(params.structure.unflatten(map(widened, arrays))))
        return found, {name: Column(params, tree) for name, tree in found.trees.items()}

    def moment_arrays(arrays: list[Any]) -> dict[str, dict[int, jax.Array]]:
        return {name: column.by_index for name, column in moments(arrays)[1].items()}

    stand_ins = [None if x is None else jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves]
    closed, types = jax.make_jaxpr(moment_arrays, return_shape=True)(stand_ins)
    structure: Any
    flat, structure = jax.tree.flatten(types)
    depends = structure.unflatten(dependent_outputs(closed.jaxpr, range(len(closed.in_avals))))
    constant = {name: own for name, own in types.items() if not any(depends[name].values())}

    def first_values() -> dict[tuple[str, str], jax.Array]:
        zeros = (jnp.zeros(aval.shape, aval.dtype) for aval in closed.in_avals)
        arrays = structure.unflatten(jaxpr_as_fun(closed)(*zeros))
        # Of the arrays of one dtype, the largest comes last, and so gives the value.
        by_size = (
            (name, x) for name in constant for x in sorted(arrays[name].values(), key=jnp.size)
        )
        samples = {(name, x.dtype.name): x for name, x in by_size}
        return {key: x[(0,) * x.ndim] if x.size else x.sum() for key, x in samples.items()}

    def without_moments(arrays: list[Any]) -> optax.OptState:
        found, columns = moments(arrays)
        return found.replaced(
            {x: columns[x].replaced(dict.fromkeys(constant[x])) for x in constant}
        )

    # Under jit, what is not returned is never made.
    values = jax.jit(first_values)() if flat else {}
    rest = Moments(_placed_like(params, without_moments)(leaves))
    trees = {}
    for name, own in constant.items():
        made = {index: make(name, index, values[name, x.dtype.name]) for index, x in own.items()}
        trees[name] = Column(params, rest.trees[name]).replaced(made)
    return rest.replaced(trees)


def _placed_like(params: FlatTree, function: Callable[[list[Any]], PyTree]) -> Callable:
    """Jits `function`. A result lies where the parameter does whose path its own path ends in."""
    jitted, found = jax.jit(function), jax.tree.leaves_with_path(params.tree)
    placed = {path: x for path, x in found if _is_placed(x)}
    if not placed:
        return jitted
    if len({frozenset(x.sharding.device_set) for x in placed.values()}) > 1:
        return function  # No one program runs on them all.

    def sharding(path: tuple, result: jax.ShapeDtypeStruct) -> jax.sharding.Sharding | None:
        ends = (placed.get(path[start:]) for start in range(len(path) + 1))
        return next((x.sharding for x in ends if x is not None and x.shape == result.shape), None)

    shardings = jax.tree.map_with_path(sharding, jitted.eval_shape(params.arrays()))
    return jax.jit(function, out_shardings=shardings)


def _is_placed(leaf: object) -> bool:
    return isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer) and leaf.committed
