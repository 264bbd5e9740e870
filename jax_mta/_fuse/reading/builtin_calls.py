"""The calls of built-in kernels in a graph. Each is an opaque node, and this knows its leaves."""

import dataclasses
import itertools
from collections.abc import Collection, Sequence
from typing import NamedTuple

from jax.core import ShapedArray
from jax.extend.core import Var

from jax_mta._base.dtypes import DTYPE_CODES, ResultType
from jax_mta._fuse.graph import Graph, Node
from jax_mta._ir.jaxprs import avals
from jax_mta._launch.elementwise import ElementwiseCall
from jax_mta._launch.elementwise_types import PerArray

_UPDATE, _PARAM = 0, 1  # Among a step's arrays.


class Typed(NamedTuple):
    node: Node
    aval: ShapedArray


class CallLeaf(NamedTuple):
    operands: PerArray[Typed]
    results: PerArray[Typed]

    def nodes(self) -> list[Node]:
        return [each.node for each in (*self.operands, *self.results) if each]


class BuiltinCall:
    def __init__(self, node: Node, results: Sequence[Node]) -> None:
        self.node, self.eqn, self.call = node, node.eqn, node.eqn.params["call"]
        operands = list(map(Typed, node.args, avals(self.eqn.invars)))
        typed = list(map(Typed, results, avals(self.eqn.outvars)))
        self.is_elementwise = isinstance(self.call, ElementwiseCall)
        self.is_step = self.is_elementwise and self.call.is_step
        self._scalars, self._sums = operands[: self.call.scalar_count], typed
        self.leaves = [CallLeaf([each], []) for each in operands]
        if self.is_elementwise:
            by_leaf = self.call.split_operands(operands)[1], self.call.split_results(typed)
            self.leaves, self._sums = list(map(CallLeaf, *by_leaf)), typed[-1:] * self.call.norms
        self._specs = list(self.call.leaves)

    def operands(self) -> list[Typed]:
        return [*self._scalars, *(x for leaf in self.leaves for x in leaf.operands if x)]

    def updates(self) -> dict[Node, int]:
        """The updates that a step gives, each with the number of its leaf."""
        results = (leaf.results[_UPDATE] for leaf in self.leaves if self.is_step)
        return {each.node: number for number, each in enumerate(results) if each}

    def applied(self, graph: Graph, number: int, param: Node) -> Node | None:
        """Has a step add a leaf's update to `param` too. Returns the sum, in that one's dtype."""
        operands, results = self.leaves[number]
        update, aval = results[_UPDATE]
        if operands[_PARAM] and operands[_PARAM].node is not param:
            return None
        if not results[_PARAM]:
            if not self._can_take(param, update):
                return None
            aval, spec = aval.update(dtype=param.dtype, weak_type=False), self._specs[number]
            operands[_PARAM] = Typed(param, aval)
            results[_PARAM] = Typed(graph.source(aval, -1, self.node), aval)
            self._specs[number] = spec._replace(
                given=tuple(map(bool, operands)),
                wanted=tuple(map(bool, results)),
                types=(spec.types[_UPDATE], ResultType(param.dtype), *spec.types[_PARAM + 1 :]),
            )
        return results[_PARAM].node

    def _can_take(self, param: Node, update: Node) -> bool:
        return (
            param.is_source
            and param.number < self.node.number
            and param.level <= self.node.level - bool(update.shape)
            and (param.shape, param.batch) == (update.shape, update.batch)
            and param.dtype in DTYPE_CODES
            and param.dtype.itemsize <= self.call.math.itemsize
            and param.varying <= update.varying
            and all(own in (None, of) for own, of in zip(param.spec, update.spec, strict=True))
        )

    def finish(self, used: Collection[Node]) -> None:
        """Gives the node the equation that takes all added parameters, and gives what is `used`."""
        if not self.is_step:
            return
        results = [*(x for leaf in self.leaves for x in leaf.results if x), *self._sums]
        is_used = [each.node in used for each in results]
        call, needed = dataclasses.replace(self.call, leaves=tuple(self._specs)).pruned(is_used)
        operands = list(itertools.compress(self.operands(), needed))
        results = list(itertools.compress(results, is_used))
        for index, result in enumerate(results):
            result.node.detail = index
        invars, outvars = ([Var(x.aval) for x in each] for each in (operands, results))
        self.node.args = tuple(each.node for each in operands)
        self.node.detail = self.eqn.replace(
            invars=[*invars], outvars=outvars, params={"call": call}
        )
