"""Reads a jaxpr into a graph. An equation that no kernel can compute becomes an opaque node."""

import functools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import compress
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var
from jax.typing import ArrayLike

from jax_mta._base import eligibility, reporting
from jax_mta._base.dtypes import DTYPE_CODES
from jax_mta._base.sharding import Shape
from jax_mta._fuse import marks
from jax_mta._fuse.graph import Graph, Node, ancestors
from jax_mta._fuse.interface import Label
from jax_mta._fuse.reading.additions import Additions, before_upcast
from jax_mta._fuse.reading.axes import Axes, only_moves_ones
from jax_mta._fuse.reading.broadcasts import Broadcasts
from jax_mta._fuse.reading.builtin_calls import BuiltinCall
from jax_mta._fuse.reading.concatenation import Concatenations
from jax_mta._fuse.reading.reductions import Reductions
from jax_mta._fuse.reading.simplification import as_in_xla
from jax_mta._fuse.reading.storage import Storage, batch_rank
from jax_mta._fuse.views import Views
from jax_mta._ir import intrinsics, jaxprs
from jax_mta._ir.operations import BOOL, OPERATIONS, POSITIONAL
from jax_mta._launch import primitive
from jax_mta._launch.elementwise import ElementwiseCall
from jax_mta._stacks.mapping import map_p

# Derivatives have been taken by now, so the graph can drop what only matters to them.
_IDENTITIES = {"copy", "stop_gradient", "name", "pvary"}
_LAYOUTS = {"broadcast_in_dim", "reshape", "squeeze", "transpose", "reshard"}
_RENAMED = {"add_any": "add", "convert_element_type": "convert"}
_COMPOSED = "bitcast_convert_type", "select_n", "clamp", "square", "integer_pow", "round"
ELEMENTWISE = {*_IDENTITIES, *_RENAMED, *_COMPOSED, "polynomial", *OPERATIONS}

# For each built-in call, the leaves whose reference to read. None stands for all leaves of all.
Inlined = Mapping[JaxprEqn, Collection[int]] | None


@functools.lru_cache(maxsize=4096)
def _is_numeric_array(aval: object) -> bool:
    if not isinstance(aval, ShapedArray) or eligibility.placement_reason(aval):
        return False
    return aval.dtype == BOOL or jnp.issubdtype(aval.dtype, jnp.number)


class Reader:
    """Builds one graph, whose inputs have these types. Without `views`, XLA works along axes."""

    def __init__(
        self,
        avals: Sequence[ShapedArray],
        batch_shapes: Collection[Shape] = (),
        inlined: Inlined = None,
        views: Views | None = None,
    ) -> None:
        self.graph, self._inlined = Graph(batch_shapes), inlined
        self.inputs = [self.graph.source(aval, i) for i, aval in enumerate(avals)]
        self.results: list[Node] = []
        self.storage, self._additions = Storage(self.graph, self.inputs), Additions(self.graph)
        self._concatenations = functools.cache(functools.partial(Concatenations, self.graph))
        self._reductions = Reductions(self.graph, self._concatenations)
        self._broadcasts = Broadcasts(self.graph, self.opaque)
        self._axes = Axes(self.graph, views, self.opaque) if views else None
        self.calls: list[BuiltinCall] = []  # The built-in ones that stay kernels of their own.
        self.labels: dict[Node, Label] = {}
        self.equations: dict[Node, JaxprEqn] = {}  # Where each node is from, for `explain`.
        self._is_recording = bool(reporting.record())

    @classmethod
    def of_program(
        cls,
        jaxpr: Jaxpr,
        batch_shapes: Collection[Shape],
        inlined: Inlined,
        views: Views | None = None,
    ) -> Self:
        """Its `results` are the nodes of the jaxpr's outputs."""
        self = cls(jaxprs.avals(jaxpr.invars), batch_shapes, inlined, views)
        self.results = self.read(jaxpr, list(self.inputs))
        for call in self.calls:
            call.node.args = tuple(each.node for each in call.operands())
        used = set(ancestors(self.results))
        self.calls = [each for each in self.calls if each.node in used]
        for call in self.calls:
            call.finish(used)
        return self

    def read(self, jaxpr: Jaxpr | ClosedJaxpr, args: Sequence[Node]) -> list[Node]:
        """Applies a jaxpr to these nodes, and returns the nodes of its outputs."""
        consts, jaxpr = getattr(jaxpr, "consts", ()), jaxprs.unclosed(jaxpr)
        nodes = dict(zip(jaxpr.invars, args, strict=True))
        for var, const in zip(jaxpr.constvars, consts, strict=True):
            nodes[var] = self._literal(const, var)

        def node_of(atom: jaxprs.Atom) -> Node:
            return self._literal(atom.val, atom) if isinstance(atom, Literal) else nodes[atom]

        for eqn in jaxpr.eqns:
            operands, first = list(map(node_of, eqn.invars)), self.graph.size
            results = self._translate(eqn, operands)
            results = self.opaque(eqn, operands) if results is None else results
            nodes.update(zip(eqn.outvars, results, strict=True))
            # The outermost equation wins: its source line is right even if JAX has cached its body.
            if self._is_recording and (len(results) == 1 or not jaxprs.is_a_call(eqn)):
                self.equations |= {node: eqn for node in results if node.number >= first}
        return list(map(node_of, jaxpr.outvars))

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
        if body := jaxprs.called(eqn):
            return self.read(body, args)
        if eqn.primitive is marks.label_p:
            self._add_label(args[0], params["label"])
            return args
        if name == "cond":
            return self._cond(eqn, *args)
        if not all(_is_numeric_array(atom.aval) for atom in (*eqn.invars, *eqn.outvars)):
            return None
        if eqn.primitive is primitive.multi_tensor_p:
            return self._builtin_call(eqn, args)
        if primitive.is_our_call(eqn) and eqn.primitive is not map_p:  # Its jaxpr has fixed dtypes.
            return self._taking_narrow_arrays(eqn, args, range(len(args)))
        if eqn.primitive in intrinsics.INTRINSICS:
            return self._intrinsic(eqn, args)
        node = self._single_result(eqn, name, args) if len(eqn.outvars) == 1 else None
        return [node] if node else None

    def _add_label(self, node: Node, label: Label) -> None:
        known = self.labels.get(node, Label())
        name = known.name if known.name.path else label.name
        self.labels[node] = (known if known.sharding else label)._replace(name=name)

    def _intrinsic(self, eqn: JaxprEqn, args: list[Node]) -> list[Node] | None:
        avals = jaxprs.avals(eqn.outvars)
        if eqn.primitive is intrinsics.unpack:
            return self.storage.unpack(args[0], eqn, avals)
        if eqn.primitive is intrinsics.spread:
            return self.storage.spread(args[0], eqn, avals[0])
        if eqn.primitive is intrinsics.difference:
            return [self._additions.difference(*args)]
        op = eqn.primitive.name.removeprefix("jax_mta_")
        if op in POSITIONAL and args[0].shape:
            batch = args[0].shape[: batch_rank(eqn)]
            return [self.graph.positional(op, args[0], avals[0].dtype, batch)]
        return None

    def _single_result(self, eqn: JaxprEqn, name: str, args: list[Node]) -> Node | None:
        (aval,), batch = jaxprs.avals(eqn.outvars), self.graph.batch_of(*jaxprs.avals(eqn.outvars))
        if name in _LAYOUTS and not args[0].shape:
            return args[0] if _keeps_batch(eqn, args[0]) else None
        if (name.startswith("reduce_") and "axes" in eqn.params) or name == "dot_general":
            if batch is not None:
                return self._reductions.read(eqn, args, batch)
            return self._axes.reduction(eqn, args, aval) if self._axes else None
        if self._axes and only_moves_ones(eqn) and (sums := self._axes.reshaped(args[0], aval)):
            return sums
        if name == "slice" and batch is not None:
            parts = self._concatenations(len(batch)).slice_or_pad(eqn, args)
            return parts[0].node if parts else None
        if name in ELEMENTWISE or name == "broadcast_in_dim":
            axes = eqn.params.get("broadcast_dimensions", range(aval.ndim))
            with eqn.ctx.manager:
                args = [self._broadcast(arg, aval, axes) or arg for arg in args]
        for arg in args:
            if arg.shape != aval.shape if arg.shape else arg.batch != aval.shape[: len(arg.batch)]:
                return None
        if name in _IDENTITIES or (name in _LAYOUTS and name != "transpose"):
            node = None if eqn.params.get("dimensions") else args[0]
        else:
            node = self._elementwise(eqn, _RENAMED.get(name, name), args, aval.dtype)
        # An equation may also reshard its result.
        if node and (name == "reshard" or eqn.params.get("sharding")):
            if node.shape:
                return self.graph.split(node, tuple(aval.sharding.spec.partitions))
            return node if _keeps_batch(eqn, node) else None
        return node

    def _broadcast(self, node: Node, like: ShapedArray, axes: Sequence[int]) -> Node | None:
        in_kernel = self._axes and self._axes.broadcast(node, like, axes)
        return in_kernel or self._broadcasts.over_batch(node, like, axes)

    def _elementwise(
        self, eqn: JaxprEqn, op: str, args: list[Node], dtype: np.dtype
    ) -> Node | None:
        apply, params = self.graph.apply, eqn.params
        if op == "convert":
            is_narrowed_sum = args[0].op == "add" and dtype.itemsize < args[0].dtype.itemsize
            known = is_narrowed_sum and self._additions.known_sum(*args[0].args, dtype)  # type: ignore[call-arg, arg-type]
            return known or apply(op, *args, dtype=dtype)
        if op == "add" and (known := self._additions.known_sum(args[0], args[1], dtype)):
            return known
        if simpler := as_in_xla(self.graph, op, args, *jaxprs.avals(eqn.outvars)):
            return simpler
        if op == "polynomial":  # Its coefficients rise by degree.
            x, *coefficients = args
            return functools.reduce(
                lambda total, c: apply("add", apply("mul", total, x), c), coefficients[::-1]
            )
        if op == "bitcast_convert_type" and dtype.itemsize == args[0].dtype.itemsize:
            return apply("bitcast", *args, dtype=dtype)
        if op == "select_n" and len(args) == 3 and args[0].dtype == BOOL:
            return self.storage.select(args[0], args[2], args[1])
        if op == "select_n" and args[0].dtype != BOOL:  # vmap makes one of a `cond`.
            return self._choice(args[0], args[1:])
        if op == "clamp":
            return apply("min", apply("max", args[0], args[1]), args[2])
        if op in ("square", "integer_pow"):
            return self._power(args[0], params.get("y", 2))
        if op == "round":
            is_even = params["rounding_method"] == jax.lax.RoundingMethod.TO_NEAREST_EVEN
            return apply("round_even" if is_even else "round_away", *args)
        if op == "pow":
            args = [args[0], apply("convert", args[1], dtype=dtype)]
            if (
                args[0].shape
                and dtype in DTYPE_CODES
                and (args[1].equals(0.5) or args[1].equals(-0.5))
            ):
                return self._root(args[0], "sqrt" if args[1].equals(0.5) else "rsqrt")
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

    def _root(self, base: Node, op: str) -> Node:
        """A power takes ten times as long. It differs only in taking -0 and -inf as positive."""
        apply, constant = self.graph.apply, self.graph.constant
        zero, infinite = (
            apply("eq", base, constant(x, base.dtype), dtype=BOOL) for x in (0, -np.inf)
        )
        return apply(op, apply("select", apply("or", zero, infinite), apply("abs", base), base))

    def _cond(self, eqn: JaxprEqn, index: Node, *args: Node) -> list[Node] | None:
        """Turns a `cond` into selects, unless a branch has array work that stays with XLA.

        The kernel still skips what the taken branch does not need: see _ir/cases.py.
        """
        branches = eqn.params["branches"]
        if eqn.params.get("branches_platforms") or eqn.effects:
            return None
        if index.op == "constant" and 0 <= index.detail < len(branches):
            return self.read(branches[index.detail], args)
        first = self.graph.size
        results, *others = (self.read(branch, args) for branch in branches)
        if not all(self._is_understood(ancestors(each, first)) for each in (results, *others)):
            return None
        return [self._choice(index, cases) for cases in zip(results, *others, strict=True)]

    def _choice(self, index: Node, cases: Sequence[Node]) -> Node:
        result = cases[0]
        for number, case in enumerate(cases[1:]):
            limit = self.graph.constant(number, index.dtype)
            result = self.storage.select(
                self.graph.apply("gt", index, limit, dtype=BOOL), case, result
            )
        return result

    def _is_understood(self, nodes: Iterable[Node]) -> bool:
        """Whether kernels can do all of their work on arrays, and leave XLA only scalars."""
        largest = max(map(math.prod, [(), *self.graph.batch_shapes]))
        for eqn in (node.eqn for node in nodes if node.op == "opaque"):
            avals = jaxprs.avals(eqn.invars, eqn.outvars)
            is_ours = eqn.primitive.name.startswith("jax_mta")
            if jaxprs.must_run_as_written(eqn) or not (
                is_ours or all(aval.size <= largest for aval in avals)
            ):
                return False
        return True

    def _builtin_call(self, eqn: JaxprEqn, args: list[Node]) -> list[Node]:
        call = eqn.params["call"]
        inlined = range(len(call.leaves)) if self._inlined is None else self._inlined.get(eqn, ())
        if len(inlined) in (0, len(call.leaves)):
            return (self._reference if inlined else self._kernel)(eqn, args)
        by_leaf = call.split_results(range(len(eqn.outvars)))
        chosen = {index for leaf in inlined for index in by_leaf[leaf]}
        results: dict[Var, Node] = {}
        for read, is_chosen in (self._reference, True), (self._kernel, False):
            used = [(index in chosen) == is_chosen for index in range(len(eqn.outvars))]
            part, needed = call.pruned(used)
            invars, outvars = [*compress(eqn.invars, needed)], [*compress(eqn.outvars, used)]
            own = eqn.replace(invars=invars, outvars=outvars, params={"call": part})
            results.update(zip(outvars, read(own, [*compress(args, needed)]), strict=True))
        return [results[var] for var in eqn.outvars]

    def _reference(self, eqn: JaxprEqn, args: list[Node]) -> list[Node]:
        """Reads a built-in call's jax.numpy reference, so that it can be fused with other work."""
        call, firsts = eqn.params["call"], args
        if isinstance(call, ElementwiseCall):
            firsts = [next(filter(None, arrays)) for arrays in call.split_operands(args)[1]]
        for leaf, node in zip(call.leaves, firsts, strict=True):
            self._add_label(node, Label(leaf.name, leaf.sharding))
        with eqn.ctx.manager:
            reference = jax.make_jaxpr(call.reference)(*(atom.aval for atom in eqn.invars))
        return self.read(reference, args)

    def _kernel(self, eqn: JaxprEqn, args: list[Node]) -> list[Node]:
        call, only_read = eqn.params["call"], list(range(len(args)))
        if isinstance(call, ElementwiseCall):
            leaves = zip(call.leaves, call.split_operands(only_read)[1], strict=True)
            only_read = [own[array] for spec, own in leaves for array in call.roles(spec)[1]]
        results = self._taking_narrow_arrays(eqn, args, set(only_read))
        self.calls.append(BuiltinCall(results[0].args[0], results))
        self._additions.add_call(self.calls[-1])
        return results

    def _taking_narrow_arrays(
        self, eqn: JaxprEqn, args: list[Node], only_read: Collection[int]
    ) -> list[Node]:
        """Our kernels widen what they load, so they read an array from before its upcast."""
        invars, args = list(eqn.invars), list(args)
        for index in range(eqn.params["call"].scalar_count, len(args)):
            narrow = before_upcast(args[index])
            if index in only_read and narrow.shape and narrow is not args[index]:
                args[index] = narrow
                invars[index] = Var(invars[index].aval.update(dtype=narrow.dtype))
        return self.opaque(eqn if invars == eqn.invars else eqn.replace(invars=invars), args)


def _keeps_batch(eqn: JaxprEqn, scalar: Node) -> bool:
    """Whether a change of layout leaves the axes of a scalar's batch as they are."""
    if not (rank := len(scalar.batch)):
        return True
    (aval,), params = jaxprs.avals(eqn.outvars), eqn.params
    order = params.get("broadcast_dimensions", params.get("permutation", range(rank)))
    return (
        (eqn.primitive.name != "reshape" or not params["dimensions"])
        and (aval.shape[:rank], tuple(order[:rank])) == (scalar.batch, tuple(range(rank)))
        and tuple(aval.sharding.spec.partitions)[:rank] == scalar.spec
    )
