"""Estimates the bytes that XLA moves for its part of a step's update, and finds that code.

The update is what the decorator would fuse. The estimate assumes that XLA fuses all of a leaf's
elementwise work between two reductions or two of our calls.
"""

import pathlib
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var

from jax_mta._base.sharding import Shape
from jax_mta._base.trees import PyTree
from jax_mta._fuse import builtin_calls, graph, jaxprs, reading
from jax_mta._fuse.interface import Output, Role
from jax_mta._fuse.plan.passes import bytes_per_element, plan_passes
from jax_mta._fuse.plan.regions import Region, find_regions
from jax_mta._fuse.program import Program, program_p
from jax_mta._fuse.steps import decorator, equations, rewriting
from jax_mta._fuse.steps.scope import Argument, Scope
from jax_mta._launch.reduction import ReductionCall

OPTAX_CLIP = "Optax's clip_by_global_norm"

_Traced = tuple[ClosedJaxpr, list[Argument]]
_JIT = type(jax.jit(abs))
_OPTAX = pathlib.Path(optax.__file__).parent
_LIBRARIES = [pathlib.Path(jax.__file__).parent, pathlib.Path(__file__).parents[1]]


class Kernels(NamedTuple):
    """What the lowering has made of our elementwise calls."""

    sizes: Collection[int]  # The sizes of the leaves that take a kernel.
    apply_optax_clip: bool  # They do the scaling of Optax's clip_by_global_norm.


class Account(NamedTuple):
    bytes_moved: int  # By XLA.
    least_bytes: int  # For the whole update if it were fused, our kernels' part included.
    places: tuple[str, ...]  # Where the work outside our calls is in the source code.
    has_stock_muon: bool


def account(
    step: Callable, args: PyTree, kwargs: PyTree, kernels: Kernels, shards: Mapping[Shape, int]
) -> Account:
    """`shards` maps the shape of each sharded array to the number of elements on one device."""

    def total(regions: Sequence[Region]) -> int:
        return sum(
            bytes_per_element(passes) * shards.get(region.nodes[0].shape, region.nodes[0].size)
            for region, passes in plan_passes(regions).items()
        )

    scope = _scope(step, args, kwargs)
    rewritten, places = rewriting.rewrite(scope), list[str]()
    arrays = jaxprs.avals(*map(_between_programs, jaxprs.walk(rewritten)))
    moved = least = sum(each.dtype.itemsize * shards.get(each.shape, each.size) for each in arrays)
    existing = _programs(scope.jaxpr)
    for program in (each for each in _programs(rewritten) if each not in existing):
        outside = _XlaReader(program, kernels, kept=(object,))
        # Where a leaf takes the reference, XLA fuses that with the work around it.
        whole = _XlaReader(program, kernels, kept=(ReductionCall,))
        regions = [each for each in outside.regions if each.nodes[0].size in kernels.sizes]
        regions += [each for each in whole.regions if each.nodes[0].size not in kernels.sizes]
        moved += total(regions)
        least += total(_XlaReader(program, kernels, kept=()).regions)
        places += outside.places()
    has_stock_muon = any(map(_is_stock_muons_product, jaxprs.all_eqns(scope.jaxpr)))
    return Account(moved, least, tuple(dict.fromkeys(places)), has_stock_muon)


def _is_stock_muons_product(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name != "dot_general":
        return False
    files = (pathlib.Path(x.file_name) for x in getattr(eqn.source_info.traceback, "frames", []))
    return any("muon" in path.name and path.is_relative_to(_OPTAX) for path in files)


def _scope(step: Callable, args: PyTree, kwargs: PyTree) -> Scope:
    trace = _trace_jit if type(step) is _JIT else _trace_wrapper
    closed, arguments = trace(step, args, kwargs)
    jaxpr = jaxprs.without_dead_code(closed.jaxpr)
    known = dict.fromkeys(jaxpr.constvars, Argument())
    known |= zip(jaxpr.invars, arguments, strict=True)
    return Scope(jaxpr, known, {}, equations.has_backward_pass(jaxpr))


def _trace_jit(step: Any, args: PyTree, kwargs: PyTree) -> _Traced:
    """Uses the jit's own trace, as one with compiler options cannot be called inside another."""
    closed = step.trace(*args, **kwargs).jaxpr
    names = closed.jaxpr.debug_info.arg_names or [""] * len(closed.jaxpr.invars)
    return closed, [Argument(name, re.split(r"(?<!args)[.[]", name)[0]) for name in names]


def _trace_wrapper(step: Callable, args: PyTree, kwargs: PyTree) -> _Traced:
    """For pmap, Flax and Equinox. Only the arrays are traced, as the rest may be static."""
    leaves, structure = jax.tree.flatten((args, kwargs))
    kinds = jax.Array, jax.ShapeDtypeStruct, np.ndarray
    arrays = {number: leaf for number, leaf in enumerate(leaves) if isinstance(leaf, kinds)}
    arguments: list[Argument] = []

    def results(traced: dict[int, jax.Array]) -> list[jax.core.Tracer]:
        args, kwargs = jax.tree.unflatten(structure, map(traced.get, range(len(leaves)), leaves))
        named = decorator.describe_leaves(step, args, kwargs)
        arguments.extend(named.get(id(array), Argument()) for array in traced.values())
        # A step of Flax NNX leaves its results in its arguments.
        outcome = step(*args, **kwargs), args, kwargs
        return [leaf for leaf in jax.tree.leaves(outcome) if isinstance(leaf, jax.core.Tracer)]

    return jax.make_jaxpr(results)(arrays), arguments


def _programs(jaxpr: Jaxpr) -> dict[Program, None]:
    eqns = jaxprs.all_eqns(jaxpr)
    return dict.fromkeys(eqn.params["call"] for eqn in eqns if eqn.primitive is program_p)


def _between_programs(jaxpr: Jaxpr) -> list[Var]:
    """The arrays that go into and out of work between two programs, such as Muon's products."""
    later, before_a_program = set[Var](), []
    for eqn in reversed(jaxpr.eqns):
        is_model = equations.is_model(eqn) or equations.is_backward(eqn)
        if eqn.primitive is program_p or not (is_model or later.isdisjoint(eqn.outvars)):
            later.update(filter(equations.is_array, jaxprs.variables(eqn.invars)))
            before_a_program.append(eqn)
    earlier, made, edge = set[Var](), set[Var](), dict[Var, None]()
    for eqn in reversed(before_a_program):
        arrays = list(filter(equations.is_array, jaxprs.variables(eqn.invars)))
        if eqn.primitive is program_p:
            edge |= dict.fromkeys(var for var in arrays if var in made)
            earlier.update(eqn.outvars)
        elif not earlier.isdisjoint(arrays):
            edge |= dict.fromkeys(var for var in arrays if var not in made)
            earlier.update(eqn.outvars)
            made.update(eqn.outvars)
    return list(edge)


class _XlaReader(reading.Reader):
    """Finds the regions of a program that XLA runs. Our calls of the types `kept` stay kernels."""

    def __init__(self, program: Program, kernels: Kernels, kept: tuple[type, ...]) -> None:
        super().__init__(jaxprs.avals(program.jaxpr.invars), inline_builtins=True)
        self._kept, self._kernels = kept, kernels
        self._equations: dict[graph.Node, JaxprEqn] = {}
        self._predicates: list[graph.Node] = []
        nodes = self.read(program.jaxpr, list(self.inputs))
        results, inputs, outputs = self.storage.expand(nodes, program.inputs, program.outputs)
        results += self._predicates
        outputs += [Output(Role.RESULT)] * len(self._predicates)
        graph.merge_totals(results)
        regions = dict.fromkeys(find_regions(results, inputs, outputs).values())
        for each in regions:
            each.outputs = {k: v for k, v in each.outputs.items() if not self._is_free(k, each)}
        with_work = (region for region in regions if region.outputs or region.reductions)
        self.regions = [region for region in with_work if any(map(_is_leaf_source, region.nodes))]

    def equation(self, eqn: JaxprEqn, args: list[graph.Node]) -> list[graph.Node]:
        call = eqn.params.get("call")
        if call and isinstance(call, self._kept):
            return self.opaque(eqn, args)
        if eqn.primitive.name == "cond" and args[0].op != "constant":
            self._predicates.append(args[0])
            longest = max(eqn.params["branches"], key=lambda branch: len(branch.jaxpr.eqns))
            return self.read(longest, args[1:])
        first = self.graph.size
        results = super().equation(eqn, args)
        # The outermost equation wins: its source line is right even if JAX has cached its body.
        if len(results) == 1 or eqn.primitive.name != "jit":
            self._equations |= {node: eqn for node in results if node.number >= first}
        return results

    def places(self) -> Iterator[str]:
        for region in self.regions:
            for node in (*region.outputs, *region.reductions):
                pending = [node]
                while pending:
                    node = pending.pop()
                    if node in self._equations:
                        yield _place(self._equations[node])
                    else:
                        pending += (arg for arg in node.args if arg.shape and not arg.is_source)

    def _is_free(self, node: graph.Node, region: Region) -> bool:
        """Whether XLA drops the array's work, or the kernel that reads it does it in passing."""
        eqn = self._equations.get(node)
        if node.op == "convert" and self._is_upcast(node.args[0]):
            return node.dtype == node.args[0].args[0].dtype
        if not eqn or node not in region.read_by_xla or node.size not in self._kernels.sizes:
            return False
        if self._kernels.apply_optax_clip and _place(eqn) == OPTAX_CLIP:
            return any(arg.is_source and arg.shape for arg in node.args)
        return self._is_upcast(node)

    def _is_upcast(self, node: graph.Node) -> bool:
        eqn = self._equations.get(node)
        return bool(eqn and equations.is_upcast(eqn) and node.args[0].is_source)


def _is_leaf_source(node: graph.Node) -> bool:
    """Whether it loads a leaf's array, and not a vector with one sum for each leaf."""
    if node.op != "result":
        return node.op == "input"
    return node.eqn.primitive is program_p or builtin_calls.is_leaf_result(node)


def _place(eqn: JaxprEqn) -> str:
    """The Optax function that an equation comes from, or else the line of the user's code."""
    frames: list[Any] = getattr(eqn.source_info.traceback, "frames", [])
    in_optax: str | None = None
    for frame in frames:
        path = pathlib.Path(frame.file_name)
        if path.is_relative_to(_OPTAX):
            function = frame.function_name.split(".")[0]
            is_a_step = ".update" in frame.function_name
            in_optax = function if is_a_step or not function.startswith("_") else in_optax
            if is_a_step:
                break
        elif not any(map(path.is_relative_to, _LIBRARIES)):
            if not in_optax:
                return f"{path.name}:{frame.line_num}"
            break
    return f"Optax's {in_optax}" if in_optax else eqn.primitive.name
