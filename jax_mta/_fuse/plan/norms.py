"""Hands a global norm to the built-in norm kernel, which needs no compiler and no scalars."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from jax.sharding import NamedSharding

from jax_mta._base.dtypes import HALF_DTYPES
from jax_mta._base.reporting import Name
from jax_mta._fuse.graph import Node
from jax_mta._fuse.interface import Label
from jax_mta._fuse.plan.passes import Pass
from jax_mta._fuse.plan.regions import Region
from jax_mta._ir.operations import is_barrier
from jax_mta._launch.reduction import shrinkage


class NormTerm(NamedTuple):
    """The sum of one array's squares, which is used only in a total over the leaves."""

    array: Node
    # The kernel's second sum, whose elements are scaled so that it cannot overflow.
    is_shrunk: bool
    sharding: NamedSharding | None
    name: Name


def only_summed(nodes: Sequence[Node], uses: Mapping[Node, int]) -> set[Node]:
    """The nodes whose one use is as a term of a total."""
    totals = (node for node in nodes if (node.op, node.detail) == ("total", "add"))
    return {
        arg for total in totals for arg in total.args if uses[arg] == 1 and arg.batch == total.batch
    }


def extract(
    passes: Sequence[Pass],
    left_to_xla: Sequence[Region],
    candidates: Collection[Node],
    labels: Mapping[Node, Label],
) -> tuple[list[Pass], dict[Node, NormTerm]]:
    """Returns the passes that remain, and the norm term that replaces each reduction.

    The norm kernel takes the stages that do nothing else, and any terms in the regions left to XLA.
    """

    def term(node: Node, region: Region) -> NormTerm | None:
        if node not in candidates or not (match := _match_sum_of_squares(node)):
            return None
        declared = labels.get(match[0], Label()).own_sharding or region.sharding
        return NormTerm(*match, None if node.batch else declared, region.name)

    found = {node: term(node, each.region) for each in passes for node in each.reductions}
    busy_stages = {
        each.stage
        for each in passes
        if each.writes or each.conditions or not all(map(found.get, each.reductions))
    }
    terms = {
        n: found[n] for each in passes if each.stage not in busy_stages for n in each.reductions
    }
    terms |= {node: term(node, region) for region in left_to_xla for node in region.reductions}
    remaining = [each for each in passes if each.stage in busy_stages]
    return remaining, {node: each for node, each in terms.items() if each}


def _match_sum_of_squares(reduction: Node) -> tuple[Node, bool] | None:
    """Returns the array, which has to be in memory anyway, and whether it is shrunk first."""
    square = reduction.args[0]
    if square.op != "mul" or square.args[0] is not square.args[1] or square.dtype.itemsize < 4:
        return None
    unshrunk = _match_shrinking(square.args[0])
    array = unshrunk or square.args[0]
    if array.op == "convert" and array.args[0].dtype in HALF_DTYPES and square.dtype == "f4":
        array = array.args[0]
    is_in_memory = array.op == "input" or (array.op == "result" and is_barrier(array.eqn))
    return (array, unshrunk is not None) if is_in_memory and reduction.detail == "add" else None


def _match_shrinking(node: Node) -> Node | None:
    """Returns the `x` of `max(x * c, -(x * c))`, which is how the norm's reference shrinks it."""
    if node.op != "max" or node.args[1].op != "neg" or node.args[1].args[0] is not node.args[0]:
        return None
    product = node.args[0]
    is_shrunk = product.op == "mul" and product.args[1].equals(shrinkage(node.dtype))
    return product.args[0] if is_shrunk else None
