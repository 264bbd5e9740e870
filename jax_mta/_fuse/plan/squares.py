"""Gives a global norm to the built-in norm kernel, which needs no compiling and no scalars."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from jax.sharding import NamedSharding

from jax_mta._base.dtypes import HALF_DTYPES
from jax_mta._base.reporting import Name
from jax_mta._fuse.graph import Node
from jax_mta._fuse.interface import Input
from jax_mta._fuse.plan.passes import Piece
from jax_mta._fuse.plan.regions import Region
from jax_mta._ir.operations import is_barrier
from jax_mta._launch.reduction import shrinkage


class Square(NamedTuple):
    """A sum of one array's squares that only goes into a total, as the norm kernel takes it."""

    array: Node
    term: int  # Which of the kernel's two sums it is.
    sharding: NamedSharding | None
    name: Name


def summed(nodes: Sequence[Node], uses: Mapping[Node, int]) -> set[Node]:
    """The nodes that only go into a total."""
    totals = (node for node in nodes if (node.op, node.detail) == ("total", "add"))
    return {arg for total in totals for arg in total.args if uses[arg] == 1}


def take(
    pieces: Sequence[Piece],
    left: Sequence[Region],
    only_summed: Collection[Node],
    inputs: Mapping[Node, Input],
) -> tuple[list[Piece], dict[Node, Square]]:
    """Returns the pieces that remain, and the squares by their reductions.

    It takes the stages that have nothing else to do, and what it can of the regions left to XLA.
    """

    def square(node: Node, region: Region) -> Square | None:
        if node not in only_summed or not (found := _squared_array(node)):
            return None
        told = inputs.get(found[0], Input()).own_sharding or region.sharding
        return Square(*found, told, region.name)

    found = {node: square(node, piece.region) for piece in pieces for node in piece.reductions}
    busy = {
        piece.stage
        for piece in pieces
        if piece.writes or piece.conditions or not all(map(found.get, piece.reductions))
    }
    taken = {n: found[n] for piece in pieces if piece.stage not in busy for n in piece.reductions}
    taken |= {node: square(node, region) for region in left for node in region.reductions}
    remaining = [piece for piece in pieces if piece.stage in busy]
    return remaining, {node: each for node, each in taken.items() if each}


def _squared_array(reduction: Node) -> tuple[Node, int] | None:
    square = reduction.args[0]
    if square.op != "mul" or square.args[0] is not square.args[1] or square.dtype.itemsize < 4:
        return None
    unshrunk = _before_shrinking(square.args[0])
    array = unshrunk or square.args[0]
    if array.op == "convert" and array.args[0].dtype in HALF_DTYPES and square.dtype == "f4":
        array = array.args[0]
    exists = array.op == "input" or (array.op == "result" and is_barrier(array.args[0].detail))
    return (array, int(bool(unshrunk))) if exists and reduction.detail == "add" else None


def _before_shrinking(node: Node) -> Node | None:
    """The `x` of `max(x * c, -(x * c))`, as the reference of the second sum has it."""
    if node.op != "max" or node.args[1].op != "neg" or node.args[1].args[0] is not node.args[0]:
        return None
    product = node.args[0]
    is_shrunk = product.op == "mul" and product.args[1].equals(shrinkage(node.dtype))
    return product.args[0] if is_shrunk else None
