"""The primitive that applies a traced function to every matrix of some leaves, and its rules."""

import dataclasses
import functools
import itertools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import Jaxpr
from jax.extend.mlir import ir
from jax.interpreters import mlir
from jax.sharding import PartitionSpec

from jax_mta._base import reporting, sharding
from jax_mta._base.eligibility import EMPTY, SYMBOLIC, placement_reason
from jax_mta._base.reporting import MatrixStack, Name
from jax_mta._ir import jaxprs
from jax_mta._ir.operations import FACTORIZATIONS
from jax_mta._launch import primitive
from jax_mta._launch.custom_call import Operand, device_count, emit_reference
from jax_mta._native.backends import MAP_MATRICES
from jax_mta._stacks import lowering, plain, qr
from jax_mta._stacks.function import Function
from jax_mta._stacks.layout import Form, Item, Layout
from jax_mta._stacks.lowering import Lowering

# A CPU has no launches to save, and a stack of larger matrices would not stay in its cache.
_MAX_ON_ONE_CPU = 1 << 15


class Leaf(NamedTuple):
    item: Item
    name: Name
    # How an error names it, if it is a shard of a shard_map that has to hold whole matrices.
    unchecked: str = ""


@dataclasses.dataclass(frozen=True, repr=False)
class Mapped:
    """The jaxpr takes `scalar_count` shared operands first. See `primitive.Call` for the rest."""

    jaxpr: Jaxpr = dataclasses.field(compare=False)
    structure: Hashable  # The jaxpr's, so that equal eager calls are compiled once.
    scalar_count: int
    leaves: tuple[Leaf, ...]
    tracked: sharding.Axes
    # Whether the jaxpr is a part of a step, whose types say how an Explicit mesh splits its arrays.
    is_found: bool = False

    name = MAP_MATRICES

    @classmethod
    def of(cls, jaxpr: Jaxpr, shared: int, leaves: Sequence[Leaf], tracked: sharding.Axes) -> Self:
        return cls(jaxpr, jaxprs.structural_key(jaxpr), shared, tuple(leaves), tracked)

    def __repr__(self) -> str:
        return f"{self.name}[{len(self.leaves)} leaves]"

    @property
    def layout(self) -> Layout:
        return Layout(self.scalar_count, tuple(leaf.item for leaf in self.leaves))

    @functools.cached_property
    def needs_x64(self) -> bool:
        return jaxprs.needs_x64(self.jaxpr)

    def kind(self, avals: Sequence[ShapedArray]) -> Hashable:
        """Calls of one kind can be merged."""
        return dataclasses.replace(self, leaves=()), _varying(avals)

    def whole_matrices(self) -> list[tuple[str, Sequence[int], int]]:
        """For each result: its leaf, the lead's place, and how many last axes must not be cut."""
        places = self.layout.inputs(range(self.scalar_count + len(self.leaves) * self._inputs))
        return [
            (unchecked, [own[item.lead]], len(lead.sizes) if unchecked and form == lead else 0)
            for (item, _, unchecked), own in zip(self.leaves, places, strict=True)
            for lead, form in itertools.product([item.inputs[item.lead]], item.outputs)
        ]

    @property
    def _inputs(self) -> int:
        return len(self.jaxpr.invars) - self.scalar_count

    def result_avals(self, avals: Sequence[ShapedArray]) -> list[ShapedArray]:
        results, outputs = list[ShapedArray](), jaxprs.avals(self.jaxpr.outvars)
        for (item, *_), own in zip(self.leaves, self.layout.inputs(avals), strict=True):
            lead, rank = own[item.lead], item.batch_rank
            inputs = (*avals[: self.scalar_count], *own)
            # A vmap with `spmd_axis_name` makes the operands vary along an axis that is new.
            new = _varying(inputs) - _varying(jaxprs.avals(self.jaxpr.invars))
            for form, aval in zip(item.outputs, outputs, strict=True):
                spec = (*lead.sharding.spec[:rank], *[None] * len(form.sizes))
                if self.is_found:
                    spec = tuple(aval.sharding.spec)
                elif (partner := item.partner(form)) is not None:
                    used, cuts = sharding.axes_of(spec), own[partner].sharding.spec[rank:]
                    spec = (
                        *spec[:rank],
                        *(None if used & sharding.axes_of([x]) else x for x in cuts),
                    )
                result = lead.update(
                    shape=(*lead.shape[:rank], *form.sizes),
                    dtype=aval.dtype,
                    weak_type=aval.weak_type,
                    sharding=lead.sharding.update(spec=PartitionSpec(*spec)),
                    manual_axis_type=lead.manual_axis_type.update(varying=_varying([aval]) | new),
                )
                results.append(result)
        return results

    def pruned(self, used_results: Sequence[bool]) -> tuple[Self, list[bool]] | None:
        used = self.layout.outputs(used_results)
        if any(any(own) != all(own) for own in used):
            return None
        leaves = tuple(itertools.compress(self.leaves, map(any, used)))
        needed = (any(own) for own in used for _ in range(self._inputs))
        return dataclasses.replace(self, leaves=leaves), [*[True] * self.scalar_count, *needed]

    def reference(self, *operands: jax.Array) -> list[jax.Array]:
        """Leaf by leaf. XLA splits the work as it likes."""
        shared, results = operands[: self.scalar_count], list[jax.Array]()
        types = self.layout.outputs(self.result_avals(list(map(jax.typeof, operands))))
        # Under vmap a cond takes all its branches. See function.py on batched factorizations.
        names = {eqn.primitive.name for eqn in jaxprs.all_eqns(self.jaxpr)}
        in_turn = bool(names & {"cond", *FACTORIZATIONS} or plain.reason_against(self.jaxpr))
        rows = zip(self.leaves, self.layout.inputs(operands), types, strict=True)
        for (item, *_), inputs, own_types in rows:
            function: Any = functools.partial(jax.core.eval_jaxpr, self.jaxpr, (), *shared)
            for _ in range(item.batch_rank):
                function = functools.partial(_for_each_member, function, in_turn)
            outputs = function(*(x.arranged(y) for x, y in zip(item.inputs, inputs, strict=True)))
            each = zip(item.outputs, outputs, own_types, strict=True)
            results += (form.restored(jnp.asarray(x), like) for form, x, like in each)
        return results


def _varying(avals: Sequence[ShapedArray]) -> sharding.Axes:
    return frozenset().union(*(each.manual_axis_type.varying for each in avals))


def _for_each_member(function: Any, in_turn: bool, *arrays: jax.Array) -> list[jax.Array]:
    if in_turn:
        return jax.lax.map(lambda own: function(*own), arrays)
    return jax.vmap(function)(*sharding.with_one_leading_split(arrays))


def _batch(
    operands: Sequence[jax.Array], axes: primitive.BatchAxes, *, call: Mapped
) -> tuple[list[jax.Array], primitive.BatchAxes]:
    """The members of a vmap are further matrices, each with its own of any mapped shared array."""
    count, layout, jaxpr = call.scalar_count, call.layout, call.jaxpr
    moved = [number for number in range(count) if axes[number] is not None]
    kept = [number for number in range(count) if number not in moved]
    order = *kept, *moved, *range(count, len(jaxpr.invars))
    batched, leaves, out_axes = [operands[number] for number in kept], [], list[int | None]()
    for leaf, numbers in zip(call.leaves, layout.inputs(range(len(operands))), strict=True):
        item, own = leaf.item, [operands[number] for number in (*moved, *numbers)]
        own_axes = tuple(axes[number] for number in (*moved, *numbers))
        if is_mapped := any(axis is not None for axis in own_axes):
            own = jax.vmap(functools.partial(_repeated, len(moved), item.batch_rank), own_axes)(
                *own
            )
        rank = item.batch_rank + is_mapped
        forms = (Form.plain(x.shape[rank:]) for x in own[: len(moved)])
        leaves.append(
            leaf._replace(
                item=Item(rank, (*forms, *item.inputs), item.outputs, len(moved) + item.lead)
            )
        )
        batched += own
        out_axes += [0 if is_mapped else None] * len(item.outputs)
    jaxpr = jaxprs.build(jaxpr, (jaxpr.invars[i] for i in order), jaxpr.outvars, jaxpr.eqns)
    return run(Mapped.of(jaxpr, len(kept), leaves, call.tracked), batched), out_axes


def _repeated(count: int, batch_rank: int, *arrays: jax.Array) -> list[jax.Array]:
    """Gives the first arrays the batch of the last."""
    batch = arrays[-1].shape[:batch_rank]
    return [*(jax.lax.broadcast(array, batch) for array in arrays[:count]), *arrays[count:]]


def _on_bare_data(call: Mapped, operands: Sequence[Operand]) -> tuple[Mapped, list[Operand]]:
    """The same call with no mesh in its jaxpr, and with each random key as its two words."""
    inputs, outputs = (jaxprs.avals(x) for x in (call.jaxpr.invars, call.jaxpr.outvars))

    def function(*data: jax.Array) -> list[jax.Array]:
        wrap = functools.partial(jax.random.wrap_key_data, impl="threefry2x32")
        args = (wrap(x) if _is_key(aval) else x for x, aval in zip(data, inputs, strict=True))
        results = plain.evaluate(call.jaxpr, *args, stand_ins={})
        return [jax.random.key_data(x) if _is_key(jax.typeof(x)) else x for x in results]

    def forms(own: Sequence[Form], avals: Sequence[ShapedArray]) -> tuple[Form, ...]:
        return tuple(
            Form((*x.sizes, 2), (*x.groups, (len(x.sizes),))) if _is_key(aval) else x
            for x, aval in zip(own, avals, strict=True)
        )

    def of_data(item: Item) -> Item:
        own = forms(item.inputs, inputs[call.scalar_count :]), forms(item.outputs, outputs)
        return Item(item.batch_rank, *own, item.lead)

    with lowering.has_no_mesh():
        closed = jax.make_jaxpr(function)(*(plain.bare(_of_data(aval)) for aval in inputs))
    leaves = tuple(leaf._replace(item=of_data(leaf.item)) for leaf in call.leaves)
    call = dataclasses.replace(call, jaxpr=jaxprs.without_constants(closed), leaves=leaves)
    return call, [each._replace(aval=_of_data(each.aval)) for each in operands]


def _is_key(aval: ShapedArray) -> bool:
    return jnp.issubdtype(aval.dtype, jax.dtypes.prng_key)


def _of_data(aval: ShapedArray) -> ShapedArray:
    return aval.update(shape=(*aval.shape, 2), dtype=jnp.dtype("uint32")) if _is_key(aval) else aval


def _lower(ctx: mlir.LoweringRuleContext, *values: ir.Value, call: Mapped) -> list[ir.Value]:
    avals: Sequence[Any] = ctx.avals_in
    operands, is_split = list(map(Operand, values, avals)), device_count(ctx) > 1
    reason: str | None = "another process would not have the function"
    if not (is_split and ctx.module_context.lowering_parameters.for_export):
        reason = lowering.reference_reason(ctx, values)
    largest = max(aval.size for aval in jaxprs.avals(call.jaxpr.invars[call.scalar_count :]))
    if primitive.platforms(ctx)[0] == "cpu" and not is_split and largest > _MAX_ON_ONE_CPU:
        reason = reason or "on one CPU, large matrices are faster one by one"
    call, operands = _on_bare_data(call, operands)
    if reason := reason or plain.reason_not_to_batch(call.jaxpr, call.scalar_count):
        with lowering.has_no_mesh():
            bare = [each._replace(aval=plain.bare(each.aval)) for each in operands]
            return emit_reference(ctx, call, bare, reason)
    stacks = Lowering(ctx, call.layout, [x.name for x in call.leaves], call.tracked, operands)
    may_pack = stacks.may_pack_by_kernel()
    work = Function(call.jaxpr, call.scalar_count, stacks.platform, may_pack=may_pack)
    if is_split:
        ctx.module_context.add_keepalive(work := work.remembered())
    if record := reporting.record():
        lead = call.leaves[0].item.lead
        if stacks.platform != "cpu":
            record.remarks += qr.routes(call.jaxpr, by_kernel=may_pack)
        for stack in stacks.stacks(work):
            facts = stack.size, stack.shapes[lead], work.inputs[lead].dtype.name, None, None
            record.stacks.append(MatrixStack(stacks.paths(stack), *facts, stack.team.size))
            for array, aval in enumerate(work.inputs):
                if work.packs_by_kernel(stack, array):
                    stacks.report_pack(stack, array, [aval.dtype] * 2)
    return stacks.emit(work)


def reference_reason(call: Mapped, avals: Sequence[ShapedArray]) -> str | None:
    shapes = [each.shape for each in (*avals, *jaxprs.avals(call.jaxpr.outvars))]
    if not all(isinstance(size, int) for shape in shapes for size in shape):
        return SYMBOLIC
    if any(0 in shape for shape in shapes) or not call.jaxpr.outvars:
        return EMPTY
    placed = map(placement_reason, (*avals, *jaxprs.avals(call.jaxpr.outvars)))
    return next(filter(None, placed), plain.reason_against(call.jaxpr))


def run(call: Mapped, operands: Sequence[jax.Array]) -> list[jax.Array]:
    if reason := reference_reason(call, list(map(jax.typeof, operands))):
        return primitive.run(call, operands, reason)
    return map_p.bind(*operands, call=call)


map_p = primitive.define("jax_mta_map_matrices", _batch, _lower)
