"""`tree_map`: any elementwise function over trees, on a generated kernel."""

import itertools
from collections.abc import Callable

from jax_mta._base.declared_shardings import declared_shardings
from jax_mta._base.reporting import Name
from jax_mta._base.trees import FlatTree, PyTree
from jax_mta._fuse import marks
from jax_mta._fuse.interface import Label
from jax_mta._fuse.marks import Mark
from jax_mta._fuse.steps import hook


def tree_map(
    f: Callable[..., PyTree],
    tree: PyTree,
    *rest: PyTree,
    is_leaf: Callable[[PyTree], bool] | None = None,
    shardings: PyTree = None,
) -> PyTree:
    """Returns `jax.tree.map(f, tree, *rest)`, with the work on all leaves in one kernel.

    Args:
        f: Takes one leaf of each tree, and returns any tree of arrays. Those reuse the buffers of
            the leaves that are donated.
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
    hook.check()
    flat = FlatTree("tree_map", "tree", tree, is_leaf or (lambda _: False))
    columns = [flat.flatten_up_to(f"tree {number}", other) for number, other in enumerate(rest, 2)]
    declared = () if shardings is None else declared_shardings(flat, "shardings", shardings)

    def apply() -> PyTree:
        results = []
        for index, (first, own) in enumerate(itertools.zip_longest(marks.named(flat), declared)):
            first = marks.label_p.bind(first, label=Label(Name(), own, own)) if own else first
            with flat.naming(index):
                results.append(f(first, *(column[index] for column in columns)))
        return flat.structure.unflatten(results)

    return marks.run(Mark.MAP, apply, flat, (flat.leaves, columns))
