"""`tree_map`: any elementwise function over trees, on a generated kernel."""

import itertools
from collections.abc import Callable

import jax

from jax_mta._base.declared_shardings import declared_shardings
from jax_mta._base.trees import FlatTree, PyTree
from jax_mta._fuse.interface import Input, Role
from jax_mta._fuse.tracing import Result, run_fused


def tree_map(
    f: Callable[..., PyTree],
    tree: PyTree,
    *rest: PyTree,
    is_leaf: Callable[[PyTree], bool] | None = None,
    shardings: PyTree = None,
) -> PyTree:
    """Returns `jax.tree.map(f, tree, *rest)`, with the work on all leaves in one kernel.

    Args:
        f: Takes one leaf of each tree. If it returns several arrays, the n-th reuses the buffer of
            the n-th tree, if that is donated.
        tree, *rest, is_leaf: As for `jax.tree.map`.
        shardings: As for `with_shardings`. It is seldom needed.

    Returns:
        A tree like `tree`, in which each leaf is what `f` returns for it.

    Raises:
        ValueError: If the trees differ in structure. A `TypeError` or `ValueError` from `f` gets
            the leaf's path added.

    >>> import jax.numpy as jnp
    >>> ema = tree_map(lambda e, p: e + 0.25 * (p - e), [jnp.zeros(2)], [jnp.ones(2)])
    >>> print(ema[0])
    [0.25 0.25]
    """
    flat = FlatTree("tree_map", "tree", tree, is_leaf or (lambda _: False))
    columns = [flat.flatten_up_to(f"tree {number}", other) for number, other in enumerate(rest, 2)]
    rows = list(zip(flat.leaves, *columns, strict=True))
    declared = () if shardings is None else declared_shardings(flat, "shardings", shardings)
    described = [
        (leaf, Input(name, is_leaf=leaf is row[0], is_spare=True, sharding=own, own_sharding=own))
        for row, name, own in itertools.zip_longest(rows, flat.names(), declared)
        for leaf in row
    ]
    structures: list[jax.tree_util.PyTreeDef] = []

    def apply(index: int) -> PyTree:
        with flat.naming(index):
            return f(*rows[index])

    def trace() -> list[Result]:
        results = []
        for index, row in enumerate(rows):
            values, structure = jax.tree.flatten(apply(index))
            structures.append(structure)
            olds = [*row, *[None] * len(values)]
            results += [Result(a, Role.MAPPED, b) for a, b in zip(values, olds, strict=False)]
        return results

    values = run_fused("tree_map", trace, described)
    if values is None:
        return flat.structure.unflatten(map(apply, range(len(rows))))
    remaining = iter(values)
    return flat.structure.unflatten(
        each.unflatten(itertools.islice(remaining, each.num_leaves)) for each in structures
    )
