"""Reads a jaxpr into a graph. An equation that no kernel can compute becomes an opaque node."""

import functools
from collections.abc import Callable, Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal
from jax.sharding import Sharding
from jax.typing import ArrayLike

from jax_mta._base import eligibility
from jax_mta._base.dtypes import math_dtype
from jax_mta._fuse import builtin_calls, jaxprs
from jax_mta._fuse.concatenation import Concatenations
from jax_mta._fuse.graph import Graph, Node, ancestors
from jax_mta._fuse.storage import Storage
from jax_mta._ir import intrinsics
from jax_mta._ir.operations import BOOL, CONTROL_FLOW, OPERATIONS, POSITIONAL
from jax_mta._launch import primitive

# Derivatives are taken of the jaxpr, so the graph can drop what only matters to them.
_IDENTITIES = {"copy", "stop_gradient", "name", "pvary"}
_CALLS = {"jit", "remat2", "closed_call", "custom_jvp_call", "custom_vjp_call"}
_LAYOUTS = {"broadcast_in_dim", "reshape", "squeeze", "transpose", "reshard"}
_EXACT_COUNT = 1 << 24  # The most that an f32 can count.
_RENAMED = {"add_any": "add", "convert_element_type": "convert"}


@functools.lru_cache(maxsize=4096)
def _is_numeric_array(aval: object) -> bool:
    if not isinstance(aval, ShapedArray) or eligibility.placement_reason(aval):
        return False
    return aval.dtype == BOOL or jnp.issubdtype(aval.dtype, jnp.number)


def must_run_as_written(eqn: JaxprEqn) -> bool:
    """Whether it has effects, runs code that JAX cannot see, or has control flow of its own."""
    name = eqn.primitive.name
    return name in (*CONTROL_FLOW, "ffi_call") or "callback" in name or bool(eqn.effects)


def is_understood(nodes: Iterable[Node]) -> bool:
    """Whether kernels can do all of their work on arrays, and leave XLA only scalar arithmetic."""
    for eqn in (node.eqn for node in nodes if node.op == "opaque"):
        has_arrays = any(aval.size != 1 for aval in jaxprs.avals(eqn.invars, eqn.outvars))
        if must_run_as_written(eqn) or (
            has_arrays and not eqn.primitive.name.startswith("jax_mta")
        ):
            return False
    return True


def has_shardings(jit: JaxprEqn) -> bool:
    shardings = (*jit.params.get("in_shardings", ()), *jit.params.get("out_shardings", ()))
    return any(isinstance(sharding, Sharding) for sharding in shardings)


class Reader:
    """Builds one graph. Calls of built-in kernels are opaque, unless `inline_builtins`."""

    def __init__(self, avals: Sequence[ShapedArray], *, inline_builtins: bool) -> None:
        self.graph = Graph()
        self.inputs = [self.graph.source(aval, i) for i, aval in enumerate(avals)]
        self.storage = Storage(self.graph, self.inputs)
        self.has_met_our_calls = False
        self._concatenations = Concatenations(self.graph)
        self._inline_builtins = inline_builtins

    def read(self, jaxpr: Jaxpr | ClosedJaxpr, args: Sequence[Node]) -> list[Node]:
        """Applies a jaxpr to these nodes, and returns the nodes of its outputs."""
        consts, jaxpr = getattr(jaxpr, "consts", ()), jaxprs.unclosed(jaxpr)
        nodes = dict(zip(jaxpr.invars, args, strict=True))
        for var, const in zip(jaxpr.constvars, consts, strict=True):
            nodes[var] = self._literal(const, var)

        def node_of(atom: jaxprs.Atom) -> Node:
            return self._literal(atom.val, atom) if isinstance(atom, Literal) else nodes[atom]

        for eqn in jaxpr.eqns:
            results = self.equation(eqn, list(map(node_of, eqn.invars)))
            nodes.update(zip(eqn.outvars, results, strict=True))
        return list(map(node_of, jaxpr.outvars))

    def equation(self, eqn: JaxprEqn, args: list[Node]) -> list[Node]:
        results = self._translate(eqn, args)
        return self.opaque(eqn, args) if results is None else results

    def opaque(self, eqn: JaxprEqn, args: Sequence[Node]) -> list[Node]:
        node = self.graph.opaque(eqn, args)
        return [self.graph.source(x, i, node) for i, x in enumerate(jaxprs.avals(eqn.outvars))]

    def _literal(self, value: ArrayLike, atom: jaxprs.Atom) -> Node:
        """A scalar becomes a constant, and anything else the result of an opaque copy."""
        (aval,) = jaxprs.avals([atom])
        if not aval.shape and _is_numeric_array(aval):
            return self.graph.constant(value, aval.dtype)
        equation = jax.make_jaxpr(jnp.copy)(aval).eqns[0].replace(invars=[Literal(value, aval)])
        return self.graph.source(aval, 0, self.graph.opaque(equation, []))

    def _translate(self, eqn: JaxprEqn, args: list[Node]) -> list[Node] | None:
        name, params = eqn.primitive.name, eqn.params
        if primitive.is_moved_to_host(eqn.ctx):
            return None
        if name in _CALLS:
            body = params["call_jaxpr" if name.endswith("_call") else "jaxpr"]
            return None if has_shardings(eqn) else self.read(body, args)
        if name == "jax_mta_fused" and not params["call"].vmaps:
            return self.read(params["call"].jaxpr, args)
        if name == "cond":
            return self._cond(eqn, *args)
        if not all(_is_numeric_array(atom.aval) for atom in (*eqn.invars, *eqn.outvars)):
            return None
        if eqn.primitive is primitive.multi_tensor_p:
            return self._builtin_call(eqn, args)
        if name.startswith("jax_mta_"):
            return self._intrinsic(eqn, args)
        node = self._single_result(eqn, name, args) if len(eqn.outvars) == 1 else None
        return [node] if node else None

    def _intrinsic(self, eqn: JaxprEqn, args: list[Node]) -> list[Node] | None:
        avals = jaxprs.avals(eqn.outvars)
        if eqn.primitive is intrinsics.unpack:
            return self.storage.unpack(args[0], eqn.params["parts"], avals)
        if eqn.primitive is intrinsics.spread:
            return self.storage.spread(args[0], avals[0])
        op = eqn.primitive.name.removeprefix("jax_mta_")
        if op in POSITIONAL and args[0].shape:
            return [self.graph.apply(op, args[0], dtype=avals[0].dtype)]
        return None

    def _single_result(self, eqn: JaxprEqn, name: str, args: list[Node]) -> Node | None:
        (aval,) = jaxprs.avals(eqn.outvars)
        if name in _LAYOUTS and not args[0].shape:
            return args[0]
        if name.startswith("reduce_") and "axes" in eqn.params:
            return self._reduction(eqn, name, args[0])
        if name == "slice" and aval.size == 1:
            parts = self._concatenations.slice_or_pad(eqn, args)
            return parts[0].node if parts else None
        if name == "dot_general":
            return self._inner_product(eqn, args)
        if any(arg.shape and arg.shape != aval.shape for arg in args):
            return None
        if name in _IDENTITIES or (name in _LAYOUTS and name != "transpose"):
            node = None if eqn.params.get("dimensions") else args[0]
        else:
            node = self._elementwise(eqn, _RENAMED.get(name, name), args, aval.dtype)
        # An equation may also reshard its result.
        if node and node.shape and (name == "reshard" or eqn.params.get("sharding")):
            return self.graph.split(node, tuple(aval.sharding.spec.partitions))
        return node

    def _elementwise(
        self, eqn: JaxprEqn, op: str, args: list[Node], dtype: np.dtype
    ) -> Node | None:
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
        # With 8-bit moments a kernel is bound by its instructions, and noise hides a last bit.
        divides_by_a_scalar = op == "div" and args[0].shape and not args[1].shape
        if divides_by_a_scalar and self.storage.is_quantized and dtype == np.float32:
            return apply("mul", args[0], apply("div", self.graph.constant(1, dtype), args[1]))
        return apply(op, *args, dtype=dtype)

    def _power(self, base: Node, exponent: int) -> Node:
        """An integer power by repeated squaring, as JAX lowers it."""
        apply = self.graph.apply
        result = one = self.graph.constant(1, base.dtype)
        for bit in reversed(f"{abs(exponent):b}"):
            result = apply("mul", result, base) if bit == "1" else result
            base = apply("mul", base, base)
        return apply("div", one, result) if exponent < 0 else result

    def _reduction(self, eqn: JaxprEqn, name: str, arg: Node) -> Node | None:
        graph, apply = self.graph, self.graph.apply
        size, result_size = (aval.size for aval in jaxprs.avals(eqn.invars, eqn.outvars))
        if result_size != 1 or size == 0:
            return None
        if arg.dtype == BOOL and name in ("reduce_or", "reduce_and"):
            fold = name.removeprefix("reduce_")
            return self._by_parts(fold, arg, size, functools.partial(self._any_or_all, fold))
        if name == "reduce_sum" and arg.dtype.kind in "iu":
            return self._by_parts("add", arg, size, self._integer_sum)
        if not jnp.issubdtype(arg.dtype, jnp.floating):
            return None
        if name == "reduce_sum":
            return self._sum(arg, size)
        largest = functools.partial(graph.reduce, "max")
        if name == "reduce_min":
            return apply("neg", self._by_parts("max", apply("neg", arg), size, largest))
        return self._by_parts("max", arg, size, largest) if name == "reduce_max" else None

    def _by_parts(self, op: str, arg: Node, size: int, reduce: Callable[[Node, int], Node]) -> Node:
        """Reduces each part of a concatenation by itself, and combines the results with `op`."""
        results = (reduce(*part) for part in self._concatenations.parts(arg, size))
        return functools.reduce(functools.partial(self.graph.apply, op), results)

    def _sum(self, arg: Node, size: int) -> Node:
        """The sums of a concatenation's parts are not rounded to a half type before the end."""
        apply, math = self.graph.apply, math_dtype([arg.dtype])
        has_parts = len(self._concatenations.parts(arg, size)) > 1
        wide = apply("convert", arg, dtype=math) if has_parts else arg
        total = self._by_parts("add", wide, size, functools.partial(self.graph.reduce, "add"))
        return apply("convert", total, dtype=arg.dtype)

    def _count(self, flags: Node, size: int) -> Node:
        """Counts the true flags in a float, as kernels add up only floats."""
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

    def _inner_product(self, eqn: JaxprEqn, args: list[Node]) -> Node | None:
        """Reads a product that contracts all axes. That includes jnp.vdot, which flattens."""
        left, _, result = jaxprs.avals(eqn.invars, eqn.outvars)
        left_axes, right_axes = eqn.params["dimension_numbers"][0]
        if result.ndim or left.size == 0 or tuple(left_axes) != tuple(right_axes):
            return None
        if not jnp.issubdtype(result.dtype, jnp.floating):
            return None
        apply, math = self.graph.apply, math_dtype([result.dtype])
        product = apply("mul", *(apply("convert", factor, dtype=math) for factor in args))
        return apply("convert", self._sum(product, left.size), dtype=result.dtype)

    def _cond(self, eqn: JaxprEqn, index: Node, *args: Node) -> list[Node] | None:
        """Turns a `cond` into selects, unless a branch has array work that stays with XLA.

        The kernel still skips what the taken branch does not need: see _ir/cases.py.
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

    def _builtin_call(self, eqn: JaxprEqn, args: list[Node]) -> list[Node] | None:
        """Inlines a built-in call by reading its jax.numpy reference, so that it can be fused."""
        call, self.has_met_our_calls = eqn.params["call"], True
        if not self._inline_builtins or call.batch_rank:
            return None
        with eqn.ctx.manager:
            reference = jax.make_jaxpr(call.reference)(*(atom.aval for atom in eqn.invars))
        return self.read(reference, args)


def read(jaxpr: Jaxpr, *, always_inline: bool = False) -> tuple[Reader, list[Node]]:
    """Returns the reader, which holds the graph, and the nodes of the jaxpr's outputs.

    Built-in optimizers keep their own kernels, unless there is other work to fuse with them, or
    their state is packed or quantized.
    """
    reader = Reader(jaxprs.avals(jaxpr.invars), inline_builtins=always_inline)
    outputs = reader.read(jaxpr, list(reader.inputs))
    has_opaque_calls = reader.has_met_our_calls and not always_inline
    if has_opaque_calls and (reader.storage.windows or builtin_calls.should_inline(outputs)):
        return read(jaxpr, always_inline=True)
    return reader, outputs
