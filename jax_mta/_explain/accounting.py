"""For `explain`: the part of a step's update that XLA does, and what that costs.

The update is what the decorator would take. XLA's bytes are an estimate, which assumes that it
fuses all of a leaf's elementwise work between two reductions or two of our calls.
"""

import pathlib
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jax.extend.core import Jaxpr, JaxprEqn

from jax_mta._fuse import graph, jaxprs, opening, reading
from jax_mta._fuse.interface import Input, Output, Role
from jax_mta._fuse.plan.partition import plan_passes
from jax_mta._fuse.plan.passes import bytes_per_element
from jax_mta._fuse.plan.regions import Region, find_regions
from jax_mta._fuse.program import Program, program_p
from jax_mta._fuse.steps import decorator, equations, rewriting
from jax_mta._fuse.steps.finding import Argument, Scope, variables
from jax_mta._launch.reduction import ReductionCall

Shape = tuple[int, ...]

OPTAX_CLIP = "Optax's clip_by_global_norm"

_JIT = type(jax.jit(abs))
_OPTAX = pathlib.Path(optax.__file__).parent
_LIBRARIES = [pathlib.Path(jax.__file__).parent, pathlib.Path(__file__).parents[1]]


class Kernels(NamedTuple):
    """What the lowering has made of our elementwise calls."""

    sizes: Collection[int]  # Of the leaves that take a kernel.
    scale_for_optax_clip: bool


class Account(NamedTuple):
    bytes_moved: int  # By XLA.
    least_bytes: int  # Of the whole update, our kernels' part included.
    places: tuple[str, ...]  # In the source, of the work that is outside our calls.


def account(
    step: Callable[..., Any], args: Any, kwargs: Any, kernels: Kernels, shards: Mapping[Shape, int]
) -> Account:
    """`shards` has the elements on one device, for the shapes of the arrays that are split."""

    def total(regions: Sequence[Region]) -> int:
        return sum(
            bytes_per_element(pieces) * shards.get(region.nodes[0].shape, region.nodes[0].size)
            for region, pieces in plan_passes(regions).items()
        )

    scope = _scope(step, args, kwargs)
    rewritten, places = rewriting.rewrite(scope), list[str]()
    arrays = (var.aval for jaxpr in jaxprs.nested(rewritten) for var in _around_other_work(jaxpr))
    moved = least = sum(each.dtype.itemsize * shards.get(each.shape, each.size) for each in arrays)
    already = _programs(scope.jaxpr)
    for program in (each for each in _programs(rewritten) if each not in already):
        outside = _Reader(program, lambda call: False, kernels)
        # Where a leaf takes the reference, XLA fuses that with the work around it.
        whole = _Reader(program, lambda call: not isinstance(call, ReductionCall), kernels)
        regions = [each for each in outside.regions if each.nodes[0].size in kernels.sizes]
        regions += [each for each in whole.regions if each.nodes[0].size not in kernels.sizes]
        moved += total(regions)
        least += total(_Reader(program, lambda call: True, kernels).regions)
        places += outside.places()
    return Account(moved, least, tuple(dict.fromkeys(places)))


def _scope(step: Any, args: Any, kwargs: Any) -> Scope:
    trace = _trace_jit if type(step) is _JIT else _trace_wrapper
    closed, arguments = trace(step, args, kwargs)
    jaxpr = jaxprs.without_dead_code(closed.jaxpr)
    known = dict.fromkeys(jaxpr.constvars, Argument())
    known |= zip(jaxpr.invars, arguments, strict=True)
    return Scope(jaxpr, known, {}, equations.has_backward_pass(jaxpr))


def _trace_jit(step: Any, args: Any, kwargs: Any) -> tuple[Any, list[Argument]]:
    """It may have compiler options, and then cannot be called inside another trace."""
    closed = step.trace(*args, **kwargs).jaxpr
    names = closed.jaxpr.debug_info.arg_names or [""] * len(closed.jaxpr.invars)
    return closed, [Argument(name, re.split(r"(?<!args)[.[]", name)[0]) for name in names]


def _trace_wrapper(step: Any, args: Any, kwargs: Any) -> tuple[Any, list[Argument]]:
    """For pmap, Flax and Equinox. Only the arrays are traced, as the rest may be static."""
    structure: Any
    leaves, structure = jax.tree.flatten((args, kwargs))
    kinds = jax.Array, jax.ShapeDtypeStruct, np.ndarray
    arrays = {number: leaf for number, leaf in enumerate(leaves) if isinstance(leaf, kinds)}
    arguments: list[Argument] = []

    def results(traced: dict[int, Any]) -> list[Any]:
        args, kwargs = structure.unflatten(traced.get(*pair) for pair in enumerate(leaves))
        named = dict(decorator.named_leaves(step, args, kwargs))
        arguments.extend(named.get(id(array), Argument()) for array in traced.values())
        # A step of Flax NNX leaves its results in its arguments.
        outcome = step(*args, **kwargs), args, kwargs
        return [leaf for leaf in jax.tree.leaves(outcome) if isinstance(leaf, jax.core.Tracer)]

    return jax.make_jaxpr(results)(arrays), arguments


def _programs(jaxpr: Jaxpr) -> dict[Program, None]:
    eqns = (eqn for each in jaxprs.nested(jaxpr) for eqn in each.eqns)
    return dict.fromkeys(eqn.params["call"] for eqn in eqns if eqn.primitive is program_p)


def _around_other_work(jaxpr: Jaxpr) -> list[Any]:
    """The arrays that go into and out of work between two programs, such as Muon's products."""
    later: set[Any] = set()
    before_a_program = []
    for eqn in reversed(jaxpr.eqns):
        is_model = equations.is_model(eqn) or equations.is_backward(eqn)
        if eqn.primitive is program_p or not (is_model or later.isdisjoint(eqn.outvars)):
            later.update(filter(equations.is_array, variables(eqn.invars)))
            before_a_program.append(eqn)
    earlier, made, edge = set[Any](), set[Any](), dict[Any, None]()
    for eqn in reversed(before_a_program):
        arrays = list(filter(equations.is_array, variables(eqn.invars)))
        if eqn.primitive is program_p:
            edge |= dict.fromkeys(var for var in arrays if var in made)
            earlier.update(eqn.outvars)
        elif not earlier.isdisjoint(arrays):
            edge |= dict.fromkeys(var for var in arrays if var not in made)
            earlier.update(eqn.outvars)
            made.update(eqn.outvars)
    return list(edge)


class _Reader(reading.Reader):
    """Reads a program as XLA would run it. `opens` picks those of our calls that XLA does too."""

    def __init__(self, program: Program, opens: Callable[[Any], bool], kernels: Kernels) -> None:
        super().__init__([var.aval for var in program.jaxpr.invars], opens=True)
        self._is_open, self._kernels = opens, kernels
        self._equations: dict[graph.Node, JaxprEqn] = {}
        self._predicates: list[graph.Node] = []
        inputs = list(self.inputs)
        results, outputs = self.storage.expanded(self.read(program.jaxpr, inputs), program.outputs)
        results = [*results, *self._predicates]
        outputs = [*outputs, *[Output(Role.RESULT)] * len(self._predicates)]
        graph.merge_totals(results)
        described = dict(zip(inputs, program.inputs, strict=True))
        described |= {node: Input(window=window) for node, window in self.storage.windows.items()}
        regions = dict.fromkeys(find_regions(results, described, outputs).values())
        for region in regions:
            region.sinks = {k: v for k, v in region.sinks.items() if not self._is_free(k, region)}
        with_work = (region for region in regions if region.sinks or region.reductions)
        self.regions = [region for region in with_work if any(map(_is_a_leafs, region.nodes))]

    def equation(self, eqn: JaxprEqn, args: list[graph.Node]) -> list[graph.Node]:
        call = eqn.params.get("call")
        if call and not self._is_open(call):
            return self.opaque(eqn, args)
        if eqn.primitive.name == "cond" and args[0].op != "constant":
            self._predicates.append(args[0])
            longest = max(eqn.params["branches"], key=lambda branch: len(branch.jaxpr.eqns))
            return self.read(longest, args[1:])
        first = self.graph.size
        results = super().equation(eqn, args)
        # An outer equation comes last. Its place is right even if its body was traced elsewhere.
        if len(results) == 1 or eqn.primitive.name != "jit":
            self._equations |= {node: eqn for node in results if node.number >= first}
        return results

    def places(self) -> Iterator[str]:
        for region in self.regions:
            for node in (*region.sinks, *region.reductions):
                pending = [node]
                while pending:
                    node = pending.pop()
                    if node in self._equations:
                        yield _place(self._equations[node])
                    else:
                        pending += (arg for arg in node.args if arg.shape and not arg.is_source)

    def _is_free(self, node: graph.Node, region: Region) -> bool:
        """Whether XLA drops the array's work, or the kernel that reads it does that on the way."""
        eqn = self._equations.get(node)
        if node.op == "convert" and self._is_upcast(node.args[0]):
            return node.dtype == node.args[0].args[0].dtype
        if not eqn or node not in region.due or node.size not in self._kernels.sizes:
            return False
        if self._kernels.scale_for_optax_clip and _place(eqn) == OPTAX_CLIP:
            return any(arg.is_source and arg.shape for arg in node.args)
        return self._is_upcast(node)

    def _is_upcast(self, node: graph.Node) -> bool:
        eqn = self._equations.get(node)
        return bool(eqn and equations.is_upcast(eqn) and node.args[0].is_source)


def _is_a_leafs(node: graph.Node) -> bool:
    """As against a vector with a sum for each leaf, and what is made of that."""
    if node.op != "result":
        return node.op == "input"
    eqn = node.args[0].detail
    return eqn.primitive is program_p or opening.is_leaf_result(node)


def _place(eqn: JaxprEqn) -> str:
    """The function of Optax's that has made an equation, or else the line of the user's code."""
    traceback: Any = eqn.source_info.traceback
    in_optax: str | None = None
    for frame in traceback.frames if traceback else ():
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
