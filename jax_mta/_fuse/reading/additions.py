"""Recognizes `param + update` where whoever has made the update also has the sum."""

import numpy as np

from jax_mta._base.dtypes import widens
from jax_mta._fuse.graph import Graph, Node
from jax_mta._fuse.reading.builtin_calls import BuiltinCall
from jax_mta._ir.operations import BOOL


def before_upcast(node: Node) -> Node:
    is_upcast = node.op == "convert" and widens(node.args[0].dtype, node.dtype)
    return node.args[0] if is_upcast else node


class Additions:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._steps: dict[Node, tuple[BuiltinCall, int]] = {}  # By the update of each leaf.
        self._differences: dict[Node, tuple[Node, Node]] = {}  # The new and the old parameter.

    def add_call(self, call: BuiltinCall) -> None:
        self._steps.update((node, (call, leaf)) for node, leaf in call.updates().items())

    def difference(self, new: Node, old: Node) -> Node:
        """Reads `intrinsics.difference`."""
        apply, zero = self._graph.apply, self._graph.constant(0, np.float32)
        step = apply("sub", *(apply("convert", each, dtype=np.float32) for each in (new, old)))
        node = apply("select", apply("eq", new, old, dtype=BOOL), zero, step)
        self._differences[node] = new, old
        return node

    def known_sum(self, first: Node, second: Node, dtype: np.dtype) -> Node | None:
        """`first + second`, rounded to `dtype`, if that needs no addition."""
        terms = before_upcast(first), before_upcast(second)
        for param, update in (terms, terms[::-1]):
            if update in self._steps and param.dtype == dtype:
                call, leaf = self._steps[update]
                return call.applied(self._graph, leaf, param)
            if self._differences and (new := self._new_param(param, update)):
                return self._graph.apply("convert", new, dtype=dtype)
        return None

    def _new_param(self, param: Node, update: Node) -> Node | None:
        if update in self._differences:
            new, old = self._differences[update]
            return new if old is param else None
        if update.op != "select" or update.args[0].shape:  # Or else a guard may have zeroed it.
            return None
        flag, *cases = update.args
        then, otherwise = (param if x.equals(0) else self._new_param(param, x) for x in cases)
        return self._graph.apply("select", flag, then, otherwise) if then and otherwise else None
