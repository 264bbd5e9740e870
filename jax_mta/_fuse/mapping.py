"""`tree_map`: any elementwise function over trees, on a generated kernel."""

import itertools
from collections.abc import Callable
from typing import Any

import jax

from jax_mta._base.declared_shardings import declared_shardings
from jax_mta._base.trees import FlatTree
from jax_mta._fuse.interface import Input, Role
from jax_mta._fuse.tracing import Result, run_fused


def tree_map(
    f: Callable[..., Any],
    tree: Any,
    *rest: Any,
    is_leaf: Callable[[Any], bool] | None = None,
    shardings: Any = None,
) -> Any:
    """Returns `jax.tree.map(f, tree, *rest)`, with the work on all leaves in one kernel.

    Where `f` returns several arrays, each leaf becomes what `f` returns, as in `jax.tree.map`. The
    n-th of them takes the buffer of the n-th tree, if that is donated. `shardings` is as for
    `with_shardings`, and is seldom needed.

    >>> import jax.numpy as jnp
    >>> ema = tree_map(lambda e, p: e + 0.25 * (p - e), [jnp.zeros(2)], [jnp.ones(2)])
    >>> print(ema[0])
    [0.25 0.25]
    """
    flat = FlatTree("tree_map", "tree", tree, is_leaf or (lambda _: False))
    columns = [flat.flatten_up_to(f"tree {number}", other) for number, other in enumerate(rest, 2)]
    rows = list(zip(flat.leaves, *columns, strict=True))
    told = (
        [None] * len(rows)
        if shardings is None
        else declared_shardings(flat, "shardings", shardings)
    )
    described = [
        (leaf, Input(name, leaf is row[0], True, own, own))
        for row, name, own in zip(rows, flat.names(), told, strict=True)
        for leaf in row
    ]
    structures: list[Any] = []

    def apply(index: int) -> Any:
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
