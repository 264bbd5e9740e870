"""Reads a jaxpr into a graph. What is not understood becomes an opaque node."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal
from jax.sharding import Sharding

from jax_mta._base import eligibility
from jax_mta._base.dtypes import math_dtype
from jax_mta._fuse import opening
from jax_mta._fuse.concatenation import Concatenations
from jax_mta._fuse.graph import Graph, Node, ancestors
from jax_mta._fuse.storage import Storage
from jax_mta._ir import intrinsics
from jax_mta._ir.operations import BOOL, CONTROL_FLOW, OPERATIONS, POSITIONAL
from jax_mta._launch import primitive

# Derivatives come from the jaxpr, so the graph may drop all that only matters to them.
_IDENTITIES = {"copy", "stop_gradient", "name", "pvary"}
_INNER_JAXPR = {
    "jit": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "remat2": "jaxpr",
}
_LAYOUTS = {"broadcast_in_dim", "reshape", "squeeze", "transpose", "reshard"}
_EXACT_COUNT = 1 << 24  # The most that an f32 can count.
_RENAMED = {"add_any": "add", "convert_element_type": "convert"}


@functools.lru_cache(maxsize=4096)
def _is_plain(aval: Any) -> bool:
    if not isinstance(aval, jax.core.ShapedArray) or eligibility.placement_reason(aval):
        return False
    return aval.dtype == BOOL or jnp.issubdtype(aval.dtype, jnp.number)


def is_foreign(eqn: Any) -> bool:
    """Whether it may run code that JAX knows nothing of, or never end. It must run as written."""
    name = eqn.primitive.name
    return name in (*CONTROL_FLOW, "ffi_call") or "callback" in name or bool(eqn.effects)


def is_understood(nodes: Iterable[Node]) -> bool:
    """Whether XLA would be left with nothing of these but plain work on scalars."""
    for eqn in (node.detail for node in nodes if node.op == "opaque"):
        has_arrays = any(atom.aval.size != 1 for atom in (*eqn.invars, *eqn.outvars))
        if is_foreign(eqn) or (has_arrays and not eqn.primitive.name.startswith("jax_mta")):
            return False
    return True


def has_shardings(jit: Any) -> bool:
    shardings = (*jit.params.get("in_shardings", ()), *jit.params.get("out_shardings", ()))
    return any(isinstance(sharding, Sharding) for sharding in shardings)


class Reader:
    """If it `opens` our own calls, it reads them by their references. Otherwise they are opaque."""

    def __init__(self, avals: Sequence[Any], opens: bool) -> None:
        self.graph = Graph()
        self.inputs = [self.graph.source(aval, i) for i, aval in enumerate(avals)]
        self.storage = Storage(self.graph, self.inputs)
        self.has_met_our_calls = False
        self._concatenations = Concatenations(self.graph)
        self._opens = opens

    def read(self, jaxpr: Any, args: Sequence[Node]) -> list[Node]:
        """Takes a closed jaxpr too."""
        consts, jaxpr = getattr(jaxpr, "consts", ()), getattr(jaxpr, "jaxpr", jaxpr)
        nodes = dict(zip(jaxpr.invars, args, strict=True))
        for var, const in zip(jaxpr.constvars, consts, strict=True):
            nodes[var] = self._literal(const, var.aval)

        def node_of(atom: Any) -> Node:
            return self._literal(atom.val, atom.aval) if type(atom) is Literal else nodes[atom]

        for eqn in jaxpr.eqns:
            results = self.equation(eqn, list(map(node_of, eqn.invars)))
            nodes.update(zip(eqn.outvars, results, strict=True))
        return list(map(node_of, jaxpr.outvars))

    def equation(self, eqn: Any, args: list[Node]) -> list[Node]:
        results = self._understood(eqn, args)
        return self.opaque(eqn, args) if results is None else results

    def opaque(self, eqn: Any, args: Sequence[Node]) -> list[Node]:
        node = self.graph.opaque(eqn, args)
        return [self.graph.source(var.aval, i, node) for i, var in enumerate(eqn.outvars)]

    def _literal(self, value: Any, aval: Any) -> Node:
        if not aval.shape and _is_plain(aval):
            return self.graph.constant(value, aval.dtype)
        equation = jax.make_jaxpr(jnp.copy)(aval).eqns[0].replace(invars=[Literal(value, aval)])
        return self.graph.source(aval, 0, self.graph.opaque(equation, []))

    def _understood(self, eqn: Any, args: list[Node]) -> list[Node] | None:
        name, params = eqn.primitive.name, eqn.params
        if primitive.is_moved_to_host(eqn.ctx):
            return None
        if name in _INNER_JAXPR:
            return None if has_shardings(eqn) else self.read(params[_INNER_JAXPR[name]], args)
        if name == "jax_mta_fused" and not params["call"].maps:
            return self.read(params["call"].jaxpr, args)
        if name == "cond":
            return self._cond(eqn, *args)
        if not all(_is_plain(atom.aval) for atom in (*eqn.invars, *eqn.outvars)):
            return None
        if eqn.primitive is primitive.multi_tensor_p:
            return self._our_call(eqn, args)
        if name.startswith("jax_mta_"):
            return self._intrinsic(eqn, args)
        node = self._single_result(eqn, name, args) if len(eqn.outvars) == 1 else None
        return [node] if node else None

    def _intrinsic(self, eqn: Any, args: list[Node]) -> list[Node] | None:
        avals = [var.aval for var in eqn.outvars]
        if eqn.primitive is intrinsics.unpack:
            return self.storage.unpacked(args[0], eqn.params["parts"], avals)
        if eqn.primitive is intrinsics.spread:
            return self.storage.spread(args[0], avals[0])
        op = eqn.primitive.name.removeprefix("jax_mta_")
        if op in POSITIONAL and args[0].shape:
            return [self.graph.apply(op, args[0], dtype=avals[0].dtype)]
        return None

    def _single_result(self, eqn: Any, name: str, args: list[Node]) -> Node | None:
        aval = eqn.outvars[0].aval
        if name in _LAYOUTS and not args[0].shape:
            return args[0]
        if name.startswith("reduce_") and "axes" in eqn.params:
            return self._reduction(eqn, name, args[0])
        if name == "slice" and aval.size == 1:
            picked = self._concatenations.picked(eqn, tuple(args))
            return picked[0].node if picked else None
        if name == "dot_general":
            return self._inner_product(eqn, args)
        if any(arg.shape and arg.shape != aval.shape for arg in args):
            return None
        if name in _IDENTITIES or (name in _LAYOUTS and name != "transpose"):
            node = None if eqn.params.get("dimensions") else args[0]
        else:
            node = self._elementwise(eqn, _RENAMED.get(name, name), args, aval.dtype)
        # An equation may also move its result.
        if node and node.shape and (name == "reshard" or eqn.params.get("sharding")):
            return self.graph.split(node, tuple(aval.sharding.spec.partitions))
        return node

    def _elementwise(self, eqn: Any, op: str, args: list[Node], dtype: Any) -> Node | None:
        apply, params = self.graph.apply, eqn.params
        if op == "convert":
            return apply(op, *args, dtype=dtype)
        if op == "bitcast_convert_type" and dtype.itemsize == args[0].dtype.itemsize:
            return apply("bitcast", *args, dtype=dtype)
        if op == "select_n" and len(args) == 3 and args[0].dtype == BOOL:
            return self.storage.select(args[0], args[2], args[1])
        if op == "clamp":
            return apply("min", apply("max", args[0], args[1]), args[2])
        if op in ("square", "integer_pow"):
            return self._power(args[0], params.get("y", 2))
        if op == "round":
            is_even = params["rounding_method"] == jax.lax.RoundingMethod.TO_NEAREST_EVEN
            return apply("round_even" if is_even else "round_away", *args)
        if op == "pow":
            args = [args[0], apply("convert", args[1], dtype=dtype)]
        if op not in OPERATIONS or params.get("accuracy"):
            return None
        if params.get("out_dtype") not in (None, args[0].dtype) or args[0].dtype != args[-1].dtype:
            return None
        return apply(op, *args, dtype=dtype)

    def _power(self, base: Node, exponent: int) -> Node:
        """By squaring, as JAX lowers it."""
        apply = self.graph.apply
        result = one = self.graph.constant(1, base.dtype)
        for bit in reversed(f"{abs(exponent):b}"):
            result = apply("mul", result, base) if bit == "1" else result
            base = apply("mul", base, base)
        return apply("div", one, result) if exponent < 0 else result

    def _reduction(self, eqn: Any, name: str, arg: Node) -> Node | None:
        graph, apply = self.graph, self.graph.apply
        size = eqn.invars[0].aval.size
        if eqn.outvars[0].aval.size != 1 or size == 0:
            return None
        if arg.dtype == BOOL and name in ("reduce_or", "reduce_and"):
            fold = name.removeprefix("reduce_")
            return self._folded(fold, arg, size, functools.partial(self._any_or_all, fold))
        if name == "reduce_sum" and arg.dtype.kind in "iu":
            return self._folded("add", arg, size, self._integer_sum)
        if not jnp.issubdtype(arg.dtype, jnp.floating):
            return None
        if name == "reduce_sum":
            return self._sum(arg, size)
        largest = functools.partial(graph.reduce, "max")
        if name == "reduce_min":
            return apply("neg", self._folded("max", apply("neg", arg), size, largest))
        return self._folded("max", arg, size, largest) if name == "reduce_max" else None

    def _folded(self, op: str, arg: Node, size: int, reduce: Callable[[Node, int], Node]) -> Node:
        results = (reduce(*part) for part in self._concatenations.parts(arg, size))
        return functools.reduce(functools.partial(self.graph.apply, op), results)

    def _sum(self, arg: Node, size: int) -> Node:
        """The sums of an array's parts stay wide until they are added up."""
        apply, math = self.graph.apply, math_dtype([arg.dtype])
        is_joined = len(self._concatenations.parts(arg, size)) > 1
        wide = apply("convert", arg, dtype=math) if is_joined else arg
        total = self._folded("add", wide, size, functools.partial(self.graph.reduce, "add"))
        return apply("convert", total, dtype=arg.dtype)

    def _count(self, flags: Node, size: int) -> Node:
        """As a float, which is what kernels add up."""
        return self.graph.reduce("add", self.graph.apply("convert", flags, dtype=np.float32), size)

    def _any_or_all(self, fold: str, flags: Node, size: int) -> Node:
        if not flags.shape:
            return flags
        apply, zero = self.graph.apply, self.graph.constant(0, np.float32)
        if fold == "or":
            return apply("ne", self._count(flags, size), zero, dtype=BOOL)
        return apply("eq", self._count(apply("not", flags), size), zero, dtype=BOOL)

    def _integer_sum(self, arg: Node, size: int) -> Node:
        counts = arg.op == "convert" and arg.args[0].dtype == BOOL and arg.dtype.itemsize >= 4
        if counts and size <= _EXACT_COUNT:
            return self.graph.apply("convert", self._count(arg.args[0], size), dtype=arg.dtype)
        return self.graph.reduce("add", arg, size)

    def _inner_product(self, eqn: Any, args: list[Node]) -> Node | None:
        """Over all axes, or as from jnp.vdot, which flattens its operands first."""
        size, result = eqn.invars[0].aval.size, eqn.outvars[0].aval
        left_axes, right_axes = eqn.params["dimension_numbers"][0]
        if result.ndim or size == 0 or tuple(left_axes) != tuple(right_axes):
            return None
        if not jnp.issubdtype(result.dtype, jnp.floating):
            return None
        apply, math = self.graph.apply, math_dtype([result.dtype])
        product = apply("mul", *(apply("convert", factor, dtype=math) for factor in args))
        return apply("convert", self._sum(product, size), dtype=result.dtype)

    def _cond(self, eqn: Any, index: Node, *args: Node) -> list[Node] | None:
        """Reads every branch and selects, if none has array work that would stay with XLA.

        A kernel then skips what the branch that is taken does not need: see cases.py.
        """
        branches, apply = eqn.params["branches"], self.graph.apply
        if eqn.params.get("branches_platforms") or eqn.effects:
            return None
        if index.op == "constant" and 0 <= index.detail < len(branches):
            return self.read(branches[index.detail], args)
        first = self.graph.size
        results, *others = (self.read(branch, args) for branch in branches)
        if not all(is_understood(ancestors(outcome, first)) for outcome in (results, *others)):
            return None
        for number, outcome in enumerate(others):
            is_later = apply("gt", index, self.graph.constant(number, index.dtype), dtype=BOOL)
            results = [
                self.storage.select(is_later, a, b) for a, b in zip(outcome, results, strict=True)
            ]
        return results

    def _our_call(self, eqn: Any, args: list[Node]) -> list[Node] | None:
        """Reads a call of ours by its reference, so that it can join its neighbours."""
        call, self.has_met_our_calls = eqn.params["call"], True
        if not self._opens or call.batch_rank:
            return None
        with eqn.ctx.manager:
            reference = jax.make_jaxpr(call.reference)(*(atom.aval for atom in eqn.invars))
        return self.read(reference, args)


def read(jaxpr: Any) -> tuple[Reader, list[Node]]:
    """Returns the reader, which has the graph, and the outputs.

    Our own optimizers keep their built-in kernels, unless there is other work to fuse with them,
    or their state lies in windows.
    """

    def attempt(opens: bool) -> tuple[Reader, list[Node]]:
        reader = Reader([var.aval for var in jaxpr.invars], opens)
        return reader, reader.read(jaxpr, list(reader.inputs))

    reader, outputs = attempt(opens=False)
    if reader.has_met_our_calls and (reader.storage.windows or opening.has_work_to_join(outputs)):
        return attempt(opens=True)
    return reader, outputs
