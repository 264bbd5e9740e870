"""Finds the scalar flags that decide whether a value is used at all.

In `where(apply, new, old)`, the norm that goes into `new` matters only if `apply` is set. So a step
that only accumulates gradients need not compute it.
"""

from collections.abc import Sequence
from typing import NamedTuple

from jax_mta._fuse.graph import Node


class Condition(NamedTuple):
    flag: Node  # A boolean scalar.
    value: bool


def conditions_of_use(
    nodes: Sequence[Node], outputs: Sequence[Node]
) -> dict[Node, frozenset[Condition]]:
    """For each node, the conditions that hold on every path from it to an output."""
    found: dict[Node, frozenset[Condition]] = dict.fromkeys(outputs, frozenset())
    for node in reversed(nodes):
        for position, arg in enumerate(node.args):
            conditions = found[node]
            if node.op == "select" and position and not node.args[0].shape:
                conditions |= {Condition(node.args[0], position == 1)}
            if any(each.flag.batch for each in conditions):
                # A flag speaks only for its own member of a batch, so not for what members share.
                rank = 0 if node.op == "opaque" else len(arg.shape or arg.batch)
                rank = min(rank, len(node.shape or node.batch))
                conditions = frozenset(x for x in conditions if len(x.flag.batch) <= rank)
            known = found.setdefault(arg, conditions)
            if known is not conditions:
                found[arg] = known & conditions
    return found
