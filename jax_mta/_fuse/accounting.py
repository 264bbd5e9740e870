"""Tells `explain` about XLA's part of an update: its bytes, and its places in the source.

The estimate assumes that XLA fuses all of a leaf's elementwise work between two reductions.
"""

import pathlib
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import jax
import optax
from jax.extend.core import JaxprEqn

from jax_mta._base.reporting import Record
from jax_mta._base.windows import BLOCK
from jax_mta._fuse.graph import Node
from jax_mta._fuse.plan.partition import DividedGraph, Plan
from jax_mta._fuse.plan.passes import bytes_per_element, plan_passes
from jax_mta._fuse.plan.regions import Region
from jax_mta._ir import jaxprs
from jax_mta._ir.intrinsics import INTRINSICS
from jax_mta._ir.operations import is_barrier
from jax_mta._launch.primitive import is_our_call

_OPTAX = pathlib.Path(optax.__file__).parent
_LIBRARIES = [pathlib.Path(jax.__file__).parent, pathlib.Path(__file__).parents[1]]
_MADE_IN_PASSING = "broadcast_in_dim", "iota"
_FREE = "reshape", "squeeze", "reshard"


def report(record: Record, work: DividedGraph, plan: Plan, whole: DividedGraph) -> None:
    """`whole` is the same program, with every built-in call inlined."""
    _report(record, work, plan.left_to_xla, whole)


def report_unmarked(record: Record, work: DividedGraph, whole: DividedGraph) -> None:
    """For a program that the decorator would make. As it is, XLA has all but the built-in calls."""
    _report(record, work, dict.fromkeys(work.regions), whole)
    record.has_unmarked_optimizer = bool(record.xla_bytes)


def report_equation(record: Record, eqn: JaxprEqn) -> None:
    """For one that stays outside of all programs."""
    for aval in (x for x in jaxprs.avals(eqn.invars, eqn.outvars) if x.size > 1):
        record.xla_bytes[aval.shape] += aval.dtype.itemsize
    record.xla_work[described(eqn)] = None


def _report(
    record: Record, work: DividedGraph, regions: Collection[Region], whole: DividedGraph
) -> None:
    sizes = {region.size for region in whole.regions if region.is_leaf}
    sizes = sizes or {node.size for node in work.reader.inputs}
    for region, passes in plan_passes([x for x in regions if x.is_leaf or x.size in sizes]).items():
        record.xla_bytes[region.nodes[0].shape] += bytes_per_element(passes)
        record.xla_work |= dict.fromkeys(_places(work, [*region.outputs, *region.reductions]))
    outermost = {x.args[0]: eqn for x, eqn in work.reader.equations.items() if x.op == "result"}
    by_kernel = (x for x in work.regions if x not in regions)
    sources = (x for region in by_kernel for x in region.nodes if x.op == "result")
    loaded = {x.args[0]: x for x in sources if x.size in sizes}
    for node in (node for node in work.nodes if node.op == "opaque"):
        eqn, arrays = node.eqn, [arg for arg in node.args if arg.shape and arg.size in sizes]
        is_ours = is_our_call(eqn) or eqn.primitive in INTRINSICS
        if eqn.primitive.name in _MADE_IN_PASSING:  # XLA stores it if a kernel is to read it.
            arrays = [loaded[node]] if node in loaded else []
        if arrays and not is_ours and eqn.primitive.name not in _FREE:
            for arg in arrays:
                record.xla_bytes[arg.shape] += arg.dtype.itemsize
            record.xla_work[described(eqn, outermost.get(node))] = None

    results = set(whole.results)
    for region, passes in plan_passes([each for each in whole.regions if each.is_leaf]).items():
        # An array that only passes to or from work that XLA can fuse need not be in memory.
        has_barrier = any(is_barrier(node.eqn) for node in region.opaque_neighbours)
        spilled = passes[0].region.outputs.keys() - region.outputs.keys()
        moved = (node for each in passes for node in (*each.reads, *each.writes))
        for node in (node for node in moved if node.op != "broadcast"):
            is_made = node.op == "result" and node.eqn.primitive.name in _MADE_IN_PASSING
            if (
                node.op == "input"
                or node in results
                or node in spilled
                or (has_barrier and not is_made)
            ):
                window = getattr(
                    region.inputs.get(region.outputs.get(node) or node), "window", None
                )
                share = 1 / BLOCK if window and window.per_block else 1
                record.least_bytes[node.shape] += share * node.dtype.itemsize


def _places(work: DividedGraph, nodes: Iterable[Node]) -> Iterator[str]:
    pending = list(nodes)[::-1]
    while pending:
        if (node := pending.pop()) in work.reader.equations:
            yield place(work.reader.equations[node])
        else:
            pending += (arg for arg in node.args if arg.shape and not arg.is_source)


def described(eqn: JaxprEqn, outermost: JaxprEqn | None = None) -> str:
    name, where = eqn.primitive.name, place(outermost or eqn)
    return name if where == (outermost or eqn).primitive.name else f"{name} in {where}"


def place(eqn: JaxprEqn) -> str:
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
