"""The one choice between a kernel and XLA, for built-in and generated kernels alike.

XLA fuses work with whatever stands beside it, and a kernel cannot. So the choice for a leaf depends
on its neighbours. A built-in call that has none stays as it is. Otherwise its reference is read
into the graph, and goes to a generated kernel or to XLA like any other work.
"""

import collections
import math
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from jax.extend.core import JaxprEqn

from jax_mta._base import sharding, windows
from jax_mta._base.eligibility import EMPTY
from jax_mta._fuse.graph import Node
from jax_mta._fuse.plan.regions import Region, connected_components
from jax_mta._fuse.reading.builtin_calls import BuiltinCall
from jax_mta._fuse.views import View
from jax_mta._ir import operations
from jax_mta._ir.operations import is_barrier

# A result that XLA could compute inside its reader costs a kernel an extra pass. From this many
# elements on, that costs more than the launch that it saves.
FUSIBLE_OUTPUT_ELEMENTS = 1 << 16

# XLA has to write out a computed operand for a kernel. From this many elements on, those 8 bytes
# for each take longer than the launch that the kernel saves.
FUSIBLE_INPUT_ELEMENTS = 1 << 20

# State from host memory takes far longer to transfer than to update, and XLA frees it sooner around
# its own kernels. From this many elements on, that memory is worth an extra launch.
OFFLOADED_ELEMENTS = 1 << 16

# The CPU kernels call the C library for each element, which is several times slower than XLA's own
# exp or tanh. Below this, a leaf takes only microseconds, and the kernel saves compile time.
CPU_LIBM_ELEMENTS = 1 << 10

# Each row takes at least one block of threads. Beyond this many, short rows leave a GPU idle.
_MAX_SHORT_ROWS, _SHORT_ROW = 1 << 12, 1 << 8

# On the CPU, each row has a fixed cost, which XLA does not have.
_CPU_LEAST_COLUMNS, _CPU_MAX_SHORT_ROWS = 256, 256

_MAX_POSITIONS = 2**32 - 2**11  # An element's index is 32 bits, with room for one more chunk.


class Setting(NamedTuple):
    """What the choice depends on, besides the program. Inputs are given by their indices."""

    # Why no kernel can be generated. It may have to look for a compiler, so it is asked last.
    no_generation: Callable[[], str | None]
    on_cpu: bool = False
    axis_sizes: Mapping[Hashable, int] = {}  # The shape of the mesh.
    offloaded_inputs: Collection[int] = ()  # These come from host memory.
    # On Auto axes, for each input that declares a sharding: the number of shards along each axis.
    declared_shards: Mapping[int, Sequence[int]] = {}


def reason_to_leave(region: Region, setting: Setting) -> str | None:
    """Why no generated kernel can take the region, or why XLA would be faster."""
    if region.size == 0:
        return EMPTY
    calls_libm = False
    for node in region.nodes:
        last = node.args[-1] if node.is_elementwise else node
        if obstacle := operations.obstacle(node.op, node.dtype, last.dtype):
            return obstacle
        calls_libm |= getattr(operations.OPERATIONS.get(node.op), "calls_libm", False)
    if region.view and (reason := _tile_reason(region, region.view, setting)):
        return reason
    # The statistics of a larger leaf are few, and would each be a kernel of XLA's.
    if region.serves and not region.is_positional:
        return setting.no_generation()
    if calls_libm and (reason := _libm_reason(region.size, setting)):
        return reason
    if not region.is_leaf and not any(map(_is_a_leafs_array, region.nodes)):
        return "it is a side calculation"
    if region.is_positional:
        reason = _positional_obstacle(region, setting)
    elif any(given.window for given in region.inputs.values()):
        reason = None  # XLA would have to cut up the buffers, and join them again.
    else:
        reason = (
            _offload_reason([region], setting) or _spill_reason([region]) or _row_reason(region)
        )
    return reason or setting.no_generation()


def inlined_leaves(
    calls: Sequence[BuiltinCall], region_of: Mapping[Node, Region], setting: Setting
) -> dict[JaxprEqn, set[int]] | None:
    """The leaves that should not take their built-in kernels. None stands for all of them."""
    if _could_share_a_pass(calls, region_of) and not setting.no_generation():
        return None
    chained = _chained_updates(calls)
    has_libm = any(call.is_elementwise and call.call.op.calls_libm for call in calls)
    has_neighbours = any(map(_has_neighbours, region_of.values()))
    if not (chained or has_libm or has_neighbours or setting.offloaded_inputs):
        return {}
    links = [[x for x in leaf.nodes() if x in region_of] for c in calls for leaf in _own_leaves(c)]
    roots = connected_components(list(region_of), links)
    regions = collections.defaultdict[Node, dict[Region, None]](dict)
    for node, root in roots.items():
        regions[root][region_of[node]] = None
    chained = {roots[node] for node in chained if node.shape}

    inlined: dict[JaxprEqn, set[int]] = {}
    for call in calls:
        losing = {}
        for number, leaf in enumerate(call.leaves):
            for root in [roots[node] for node in leaf.nodes() if node in roots][:1]:
                is_chained = root in chained and root.size >= FUSIBLE_OUTPUT_ELEMENTS
                if _loses(call, [*regions[root]], setting) or (call.is_step and is_chained):
                    losing[number] = root.size
        if not call.is_elementwise:  # A reduction cannot be divided, so the most elements decide.
            whole = sum(leaf.operands[0].aval.size for leaf in call.leaves)
            if 2 * sum(losing.values()) > whole:
                inlined[call.eqn] = set(range(len(call.leaves)))
        elif losing:
            inlined.setdefault(call.eqn, set()).update(losing)
    return inlined


def _has_neighbours(region: Region) -> bool:
    is_fusible = region.has_fusible_output or any(x.is_fusible for x in region.inputs.values())
    return is_fusible or bool(region.outputs)


def _own_leaves(call: BuiltinCall) -> Sequence:
    return call.leaves if call.is_elementwise else ()


def _loses(call: BuiltinCall, regions: Sequence[Region], setting: Setting) -> bool:
    """Whether XLA would be faster than a built-in kernel, on a leaf that has these regions."""
    if not call.is_elementwise:
        return any(x.read_by_xla for x in regions if x.size >= FUSIBLE_INPUT_ELEMENTS) or bool(
            _fusible_input_reason(regions)
        )
    if call.call.norms:  # XLA takes far more passes than a kernel for that.
        return False
    if call.call.op.calls_libm and _libm_reason(regions[0].size, setting):
        return True
    if call.call.op.gradient is None:
        return False
    # If XLA needs a kernel for the leaf anyway, that can do the whole step for no further bytes.
    has_xla_work = any(region.outputs for region in regions)
    return has_xla_work or bool(
        _offload_reason(regions, setting) or _spill_reason(regions, generates=False)
    )


def _could_share_a_pass(calls: Sequence[BuiltinCall], region_of: Mapping[Node, Region]) -> bool:
    """One optimizer with its clip, its finiteness check and its accumulator already takes the
    fewest passes. Any other work on their leaves could join one of those passes."""
    nodes = (node for call in calls for leaf in call.leaves for node in leaf.nodes())
    if any(region_of[x].outputs or region_of[x].reductions for x in nodes if x in region_of):
        return True
    gradients, others = set[Node](), []
    for call in calls:
        if call.is_elementwise and (array := call.call.op.gradient) is not None:
            gradients.update(x.operands[array].node for x in call.leaves if x.operands[array])
        else:
            others.append(call)
    if gradients and any(x.is_elementwise or not gradients.issuperset(x.node.args) for x in others):
        return True
    return bool(_chained_updates(calls))


def _chained_updates(calls: Sequence[BuiltinCall]) -> set[Node]:
    """The updates that one built-in call writes, and another elementwise one reads."""
    updates = {node for call in calls for node in call.updates()}
    return {node for x in calls if x.is_elementwise for node in x.node.args if node in updates}


def _is_a_leafs_array(node: Node) -> bool:
    """Whether it is in memory anyway, and is not a kernel's table of sums."""
    if node.op != "result" or not is_barrier(node.eqn):
        return node.op == "input"
    has_sums = getattr(node.eqn.params.get("call"), "norms", False)
    return not has_sums or node.detail < len(node.eqn.outvars) - 1


def _libm_reason(size: int, setting: Setting) -> str | None:
    if setting.on_cpu and size >= CPU_LIBM_ELEMENTS:
        return "XLA has this function on the CPU's vector instructions, and the leaf is large"
    return None


def _offload_reason(regions: Iterable[Region], setting: Setting) -> str | None:
    inputs = (node for region in regions for node in region.inputs)
    if any(x.detail in setting.offloaded_inputs and x.size >= OFFLOADED_ELEMENTS for x in inputs):
        return "a large leaf comes from host memory, and XLA keeps fewer on the device at once"
    return None


def _spill_reason(regions: Sequence[Region], *, generates: bool = True) -> str | None:
    """Whether a kernel would need an array in memory that XLA would never store."""
    # XLA needs a pass for each further reduction, and computes both sides of every select.
    if any(len(x.reductions) > 1 or any(y.op == "select" for y in x.outputs) for x in regions):
        return None
    neighbours = (x.eqn for region in regions for x in region.opaque_neighbours if generates)
    names = [eqn.primitive.name for eqn in neighbours if not is_barrier(eqn)]
    # XLA repeats a small array in less time than a kernel for the leaf would take to start.
    is_small = all(region.size < FUSIBLE_INPUT_ELEMENTS for region in regions)
    if name := next((x for x in names if not (is_small and x == "broadcast_in_dim")), None):
        return f"XLA can fuse it with {name}, which no kernel takes here, and so moves fewer bytes"
    if any(x.has_fusible_output and x.size >= FUSIBLE_OUTPUT_ELEMENTS for x in regions):
        return "other code reads the update of a large leaf, and XLA can fuse the two"
    return _fusible_input_reason(regions)


def _fusible_input_reason(regions: Iterable[Region]) -> str | None:
    inputs = (each for region in regions for each in region.inputs.items())
    if any(given.is_fusible and node.size >= FUSIBLE_INPUT_ELEMENTS for node, given in inputs):
        return "other code computes on a large leaf first, and XLA can fuse the two"
    return None


def _row_reason(region: Region) -> str | None:
    rows = math.prod(region.batch)
    is_slow = rows > _MAX_SHORT_ROWS and region.size // rows < _SHORT_ROW
    return "the leaf has very many short rows, each with scalars of its own" if is_slow else None


def _tile_reason(region: Region, view: View, setting: Setting) -> str | None:
    count, columns = math.prod(view.shape[: view.rows]), math.prod(view.shape[view.columns :])
    if region.size > _MAX_POSITIONS:
        return "the leaf has more elements than a kernel can number"
    if count > _MAX_SHORT_ROWS and region.size // count < _SHORT_ROW:
        return "the leaf has very many small matrices"
    if (
        setting.on_cpu
        and columns < _CPU_LEAST_COLUMNS
        and region.size // columns > _CPU_MAX_SHORT_ROWS
    ):
        return "the leaf has many short rows, which XLA is faster at on the CPU"
    if columns % windows.BLOCK and region.has_blocks:
        return f"the leaf's rows cut through its blocks of {windows.BLOCK} elements"
    return None


def _positional_obstacle(region: Region, setting: Setting) -> str | None:
    if region.size // math.prod(region.batch) > _MAX_POSITIONS:
        return "the leaf has more elements than a kernel can number"
    declared = [setting.declared_shards.get(node.detail, ()) for node in region.inputs]
    for node in (node for node in region.nodes if node.op == "block_max"):
        spec, rank = region.sharding.spec if region.sharding else node.spec, len(node.batch)
        choices = [sharding.shard_counts(spec, setting.axis_sizes), *declared]
        cuts = (cut for shards in choices for cut in enumerate(shards[rank:]))
        if any(windows.cuts_a_block(node.shape[rank:], *cut) for cut in cuts):
            return f"the leaf's shards cut through its blocks of {windows.BLOCK} elements"
    return None
