"""`map_matrices`."""

import collections
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.sharding import PartitionSpec

from jax_mta._base import sharding
from jax_mta._base.reporting import Name
from jax_mta._base.sharding import Shape
from jax_mta._base.trees import FlatTree, PyTree
from jax_mta._ir import jaxprs
from jax_mta._optax.matrices import dimensions
from jax_mta._optax.matrices.dimensions import Dimensions
from jax_mta._stacks import mapping
from jax_mta._stacks.layout import Form, Item
from jax_mta._stacks.mapping import Leaf, Mapped


def map_matrices(
    f: Callable[..., Any], tree: PyTree, *trees: PyTree, dimension_numbers: PyTree = None
) -> PyTree:
    """As `jax.tree.map`, for a function of whole matrices. It runs on stacks of equal ones.

    On a mesh, the devices share out the matrices, and `f` runs with no collective.

    Args:
        f: Takes one matrix of `tree`, and what each other tree has for that matrix. It returns any
            tree of arrays. It is traced once for each shape, and is under `vmap`.
        tree: Its leaves are matrices, or have dimension numbers.
        *trees: Each has an array or a tree of arrays in the place of a leaf. One with the leaf's
            shape is arranged as the leaf is. Any other is a scalar, or starts with the axes that
            number the leaf's matrices.
        dimension_numbers: A prefix of the tree, or a function that gives one, of
            `optax.contrib.MuonDimensionNumbers`. The reduction axes become a matrix's rows, and the
            output axes its columns. The other axes number the matrices.

    Returns:
        A tree like `tree`, in which each leaf is what `f` returns for it. A result with the
        matrix's shape gets the leaf's. Any other starts with the axes that number the matrices.

    Raises:
        ValueError: For a leaf that is no matrix and has no dimension numbers, or if another tree
            does not fit.

    >>> grams = map_matrices(lambda x: x @ x.T, [jnp.ones((2, 3)), jnp.eye(2, 3)])
    >>> print(grams[0].tolist(), grams[1].tolist())
    [[3.0, 3.0], [3.0, 3.0]] [[1.0, 0.0], [0.0, 1.0]]
    """
    flat = FlatTree("map_matrices", "tree", tree, lambda _: False)
    columns = [flat.flatten_up_to(f"tree {number}", other) for number, other in enumerate(trees, 2)]
    numbers, leaves = dimensions.spread(flat, "dimension_numbers", dimension_numbers), []
    for index, (first, name) in enumerate(zip(flat.arrays(), flat.names(), strict=True)):
        others, structure = jax.tree.flatten([column[index] for column in columns])
        others = [flat.array(index, "a further tree", each) for each in others]
        with flat.naming(index):
            axes = Dimensions.of(numbers[index], first.shape)
            # Muon follows Optax, in which an axis that is out of range wraps around.
            if any(
                not -first.ndim <= x < first.ndim
                for x in jax.tree.leaves([*(numbers[index] or ())])
            ):
                raise ValueError(f"{numbers[index]} names an axis that {first.shape} lacks")
            leaves.append(Arguments.of(first, others, structure, axes, name))

    def on_one(structure: Any, first: jax.Array, *others: jax.Array) -> PyTree:
        return f(first, *structure.unflatten(others))

    return flat.structure.unflatten(mapped(on_one, leaves, flat.naming))


class Arguments(NamedTuple):
    """One leaf's arrays, with the axes that number its matrices in front."""

    arrays: Sequence[jax.Array]
    forms: tuple[Form, ...]
    static: Hashable  # The function's first argument.
    axes: Dimensions
    name: Name
    unchecked: str = ""

    @classmethod
    def of(
        cls,
        first: jax.Array,
        others: Sequence[jax.Array],
        static: Hashable,
        axes: Dimensions,
        name: Name,
    ) -> "Arguments":
        batch, arrays, forms = tuple(first.shape[axis] for axis in axes.batch), [], []
        for array in first, *others:
            if jax.typeof(array).sharding.spec.unreduced:
                raise ValueError("it is unreduced over a mesh axis. Sum it with jax.reshard first.")
            if array.shape == first.shape:
                arrays.append(jnp.moveaxis(array, axes.batch, axes.leading))
                forms.append(axes.form(first.shape))
                continue
            if array.ndim and array.shape[: len(batch)] != batch:
                raise ValueError(
                    f"it holds {batch} matrices, so a further array cannot have the shape "
                    f"{array.shape}. It must have the leaf's, or start with {batch}."
                )
            arrays.append(array if array.ndim else jax.lax.broadcast(array, batch))
            forms.append(Form.plain(array.shape[len(batch) :]))
        return cls(arrays, tuple(forms), static, axes, name)

    def types(self) -> tuple[ShapedArray, ...]:
        pairs = zip(map(jax.typeof, self.arrays), self.forms, strict=True)
        return tuple(
            aval.update(shape=form.shape, sharding=aval.sharding.update(spec=PartitionSpec()))
            for aval, form in pairs
        )

    def form_of(self, result: Shape) -> Form:
        return self.forms[0] if result == self.forms[0].shape else Form.plain(result)


def mapped(
    function: Callable[..., PyTree], leaves: Sequence[Arguments], naming: Callable[[int], Any]
) -> list[PyTree]:
    """Traces the function once for the leaves of each kind, and makes one call for them."""
    groups, results = collections.defaultdict[tuple, list[int]](list), {}
    for index, leaf in enumerate(leaves):
        groups[leaf.static, leaf.types()].append(index)
    for (static, types), indices in groups.items():
        with naming(indices[0]):
            trace = jax.make_jaxpr(lambda *xs, own=static: function(own, *xs), return_shape=True)
            closed, returned = trace(*types)
        structure: Any
        body, (outputs, structure) = closed.jaxpr, jax.tree.flatten(returned)
        jaxpr = jaxprs.build(body, [*body.constvars, *body.invars], body.outvars, body.eqns)
        own = [leaves[index] for index in indices]
        items = (
            Item(len(x.axes.batch), x.forms, tuple(x.form_of(y.shape) for y in outputs))
            for x in own
        )
        described = [Leaf(item, x.name, x.unchecked) for item, x in zip(items, own, strict=True)]
        call = Mapped.of(jaxpr, len(closed.consts), described, sharding.tracked_axes())
        flat = mapping.run(call, [*closed.consts, *(array for x in own for array in x.arrays)])
        for index, leaf, arrays in zip(indices, own, call.layout.outputs(flat), strict=True):
            back = leaf.axes.leading, leaf.axes.batch
            results[index] = structure.unflatten(
                jnp.moveaxis(array, *back) if like.shape == leaf.forms[0].shape else array
                for array, like in zip(arrays, outputs, strict=True)
            )
    return [results[index] for index in range(len(leaves))]
