"""Turns each pass into a variant, which is code that leaves can share, and groups the passes."""

import collections
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jax_mta._base.dtypes import math_dtype
from jax_mta._base.sharding import Shape
from jax_mta._base.slots import Access
from jax_mta._fuse.graph import Graph, Node, Spec
from jax_mta._fuse.plan.passes import Pass
from jax_mta._ir import operations
from jax_mta._ir.kernel import Instruction, Variant

# Each variant lengthens the compilation, and the most demanding one sets the registers for all.
MAX_VARIANTS_PER_KERNEL = 16

_WORD = np.dtype(np.uint32)
# The fields of a `PassGroup`, the mesh, the varying axes, and whether it is tiled.
_GroupKey = tuple[int, np.dtype, Shape, Spec, object, object, bool]


class GroupMember(NamedTuple):
    """A pass, with its code and the scalars that the code reads."""

    pass_: Pass
    variant: Variant
    scalars: tuple[Node, ...]


class PassGroup(NamedTuple):
    """The passes that share a generated kernel. There is at least one."""

    stage: int
    math: np.dtype
    batch: Shape
    batch_spec: Spec
    members: list[GroupMember]


def group_passes(graph: Graph, passes: Sequence[Pass]) -> Iterator[PassGroup]:
    alike: dict[_GroupKey, dict[Variant, list[GroupMember]]] = collections.defaultdict(dict)
    for each in passes:
        math = math_dtype(node.dtype for node in each.region.nodes)
        member = _Builder(graph, each, math).member()
        mesh = each.region.sharding.mesh if each.region.sharding else None
        varying = (each.writes or each.reductions)[0].varying
        rows = each.region.batch, _batch_spec(each)
        variants = alike[each.stage, math, *rows, mesh, varying, bool(member.variant.access)]
        variants.setdefault(member.variant, []).append(member)
    for (stage, math, batch, spec, *_), variants in alike.items():
        by_variant = list(variants.values())
        for first in range(0, len(by_variant), MAX_VARIANTS_PER_KERNEL):
            share = by_variant[first : first + MAX_VARIANTS_PER_KERNEL]
            members = [member for members in share for member in members]
            # In the tree's order, so that a call waits only for neighbouring gradients.
            members.sort(key=lambda member: member.pass_.region.nodes[0].number)
            yield PassGroup(stage, math, batch, spec, members)


def _batch_spec(pass_: Pass) -> Spec:
    arrays = *pass_.writes, *(node.args[0] for node in pass_.reductions)
    return max((node.spec[: len(pass_.region.batch)] for node in arrays), key=any)


class _Builder:
    def __init__(self, graph: Graph, pass_: Pass, math: np.dtype) -> None:
        self._graph, self._pass, self._math = graph, pass_, math
        self._instructions: list[Instruction] = []
        self._number_of: dict[Node, int] = {}
        self._scalars: list[Node] = []

    def member(self) -> GroupMember:
        pass_, arrays = self._pass, self._pass.arrays()
        replaced: list[int] = []
        spare: list[int] = []
        for index, (read, written) in enumerate(arrays):
            if read:
                self._number_of[read] = self._emit("array", (), read.dtype, index)
            if read in pass_.spare and read.op != "broadcast":
                (replaced if written and read in pass_.region.replaced else spare).append(index)
        results = tuple(
            (self._term if new in pass_.reductions else self._visit)(new) if new else None
            for _, new in arrays
        )
        sums, maxima = (tuple(map(self._term, pass_.folded_by(fold))) for fold in ("add", "max"))
        code, roles = tuple(self._instructions), (tuple(replaced), tuple(spare))
        variant = Variant(code, results, sums, maxima, *roles, pass_.region.is_positional)
        access = tuple(self._access(node) for pair in arrays for node in pair)
        if variant.takes_whole_rows or set(access) != {Access.FULL}:
            variant = variant._replace(access=access)
        return GroupMember(pass_, variant, tuple(self._scalars))

    def _access(self, node: Node | None) -> int:
        if node in self._pass.reductions:
            return node.access | Access.MAXIMA * (node.detail == "max")
        return node.access if node and node.op == "broadcast" else Access.FULL

    def _term(self, reduction: Node) -> int:
        """The term is zero while the reduction is unused, so that the kernel can skip its work."""
        term, zero = reduction.args[0], self._graph.constant(0, reduction.dtype)
        for flag, value in self._pass.conditions.get(reduction, ()):
            term = self._graph.apply("select", flag, *((term, zero) if value else (zero, term)))
        return self._visit(term)

    def _emit(self, op: str, args: Sequence[int], dtype: np.dtype, detail: int = 0) -> int:
        self._instructions.append(Instruction(op, tuple(args), dtype, detail))
        return len(self._instructions) - 1

    def _visit(self, target: Node) -> int:
        number_of, pending = self._number_of, [target]
        while pending:
            node = pending.pop()
            if node in number_of:
                continue
            if not node.shape:
                number_of[node] = self._scalar(node)
            elif missing := [arg for arg in node.args if arg not in number_of]:
                pending += [node, *reversed(missing)]
            elif node.op == "split":
                number_of[node] = number_of[node.args[0]]
            else:
                number_of[node] = self._emit(node.op, [number_of[a] for a in node.args], node.dtype)
        return number_of[target]

    def _scalar(self, node: Node) -> int:
        """Floats stay out of the source, so that a new hyperparameter needs no new kernel."""
        if node.op == "constant" and (node.dtype.kind in "iub" or _is_unit_or_zero(node.detail)):
            return self._emit("constant", (), node.dtype, int(node.detail))
        if node.dtype not in operations.INTEGERS or node.dtype.itemsize < 4:
            return self._from_table(node)
        # The table holds floats, which cannot hold all 32 bits, so an integer goes in two halves.
        apply, constant = self._graph.apply, self._graph.constant
        word = apply("bitcast", node, dtype=_WORD)
        high = self._from_table(apply("shift_right_logical", word, constant(16, _WORD)))
        low = self._from_table(apply("and", word, constant(0xFFFF, _WORD)))
        high = self._emit("shift_left", (high, self._emit("constant", (), _WORD, 16)), _WORD)
        return self._emit("bitcast", [self._emit("or", (high, low), _WORD)], node.dtype)

    def _from_table(self, node: Node) -> int:
        number = self._emit("scalar", (), self._math, len(self._scalars))
        self._scalars.append(self._graph.apply("convert", node, dtype=self._math))
        return number if node.dtype == self._math else self._emit("convert", [number], node.dtype)


def _is_unit_or_zero(value: np.floating) -> bool:
    return bool(abs(value) == 1 or (value == 0 and not np.signbit(value)))
