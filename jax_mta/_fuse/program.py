"""A whole update as one primitive.

It is partitioned only when it is lowered. By then it is known which results are used, and on
which platform. Until then it is its own jaxpr, which so defines its derivatives and its fallback.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.core import ShapedArray
from jax.extend.core import Jaxpr
from jax.interpreters import partial_eval as pe

from jax_mta._base import reporting, sharding
from jax_mta._base.eligibility import SYMBOLIC
from jax_mta._fuse import graph, jaxprs, reading
from jax_mta._fuse.interface import Input, Output, Role
from jax_mta._fuse.kernels.generated import without_compiler
from jax_mta._fuse.kernels.schedule import Schedule
from jax_mta._fuse.plan.partition import Partition, Setting, partition
from jax_mta._fuse.values import Values, conform
from jax_mta._ir import intrinsics
from jax_mta._launch import primitive, targets
from jax_mta._launch.custom_call import Operand, Target, emit_jax
from jax_mta._launch.producers import (
    comes_from_arithmetic,
    declared_sharding,
    is_moved_in,
    needs_its_own_pass,
)
from jax_mta._native.backends import GENERATED
from jax_mta._native.compilers import CompilerError

Axes = tuple[int | None, ...]

SPLIT_AND_PACKED = (
    "is split over devices, and packed state would gather it. Leave packed=True out, or call the "
    "optimizer inside shard_map, where each device packs its own shards."
)


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    caller: str
    jaxpr: Jaxpr
    inputs: tuple[Input, ...]
    outputs: tuple[Output, ...]
    # For each vmap around it, from the inside: its size, and the operands' axes.
    maps: tuple[tuple[int, Axes], ...] = ()
    eager: bool = False

    name = GENERATED
    scalar_count = 0

    def __call__(self, *operands: Any) -> list[Any]:
        """JAX's caches hold only a callable parameter weakly, and a jaxpr is too large to keep."""
        return self.reference(*operands)

    def __repr__(self) -> str:
        return f"{self.caller}[{len(self.jaxpr.eqns)} equations]"

    @functools.cached_property
    def leaves(self) -> Sequence[Input]:
        """The first tells of the mesh, if any does."""
        leaves = [each for each in self.inputs if each.is_leaf]
        told = next(filter(None, (each.sharding for each in self.inputs)), None)
        first, *others = leaves or [Input(reporting.Name(self.caller))]
        return [first._replace(sharding=told), *others]

    @functools.cached_property
    def needs_x64(self) -> bool:
        return jaxprs.needs_x64(self.jaxpr)

    def result_avals(self, avals: Sequence[ShapedArray]) -> list[Any]:
        if self.maps:
            return list(jax.make_jaxpr(self.reference)(*avals).out_avals)
        return [atom.aval for atom in self.jaxpr.outvars]

    def reference(self, *operands: Any) -> list[Any]:
        return self._mapped(functools.partial(jax.core.eval_jaxpr, self.jaxpr, ()))(*operands)

    def _mapped(self, function: Callable[..., list[Any]]) -> Callable[..., list[Any]]:
        for size, axes in self.maps:
            function = jax.vmap(function, axes, axis_size=size)
        return function

    def pruned(self, used_results: Sequence[bool]) -> tuple["Program", list[bool]]:
        jaxpr, needed = pe.dce_jaxpr(self.jaxpr, list(used_results))
        places = {old: new for new, old in enumerate(_kept(range(len(needed)), needed))}
        outputs = [each._replace(old=places.get(each.old)) for each in self.outputs]
        program = dataclasses.replace(
            self,
            jaxpr=jaxpr,
            inputs=_kept(self.inputs, needed),
            outputs=_kept(outputs, used_results),
            maps=tuple((size, _kept(axes, needed)) for size, axes in self.maps),
        )
        return program, needed

    def run(self, operands: Sequence[Any], wanted: Sequence[bool]) -> list[Any]:
        program, needed = self.pruned(wanted)
        operands = _kept(operands, needed)
        sizes = [var.aval.size for var in program.jaxpr.invars]  # type: ignore[attr-defined]
        if not all(isinstance(size, int) for size in sizes):
            return primitive.run(program, operands, SYMBOLIC)
        if not any(each.is_leaf for each in program.inputs) and set(sizes) <= {1}:
            return program.reference(*operands)  # Only counts, or nothing at all.
        return program_p.bind(*operands, call=program) if any(wanted) else []

    def lower(self, target: Target, operands: Sequence[Operand]) -> list[Any]:
        reader, read = reading.read(self.jaxpr)
        storage, inputs = reader.storage, reader.inputs[: len(operands)]
        results, outputs = storage.expanded(read, self.outputs)
        graph.merge_totals(results)
        described = dict(zip(inputs, self.inputs, strict=True))
        described |= {node: Input(window=window) for node, window in storage.windows.items()}
        plan = partition(results, described, outputs, self._setting(target, operands))
        try:
            if plan.pieces:
                targets.compiler_for(target)
        except CompilerError as error:
            return without_compiler(self, target, operands, error)

        self._report(plan)
        if not plan.pieces and not plan.squares:
            return emit_jax(target.ctx, self.reference, operands)

        in_a_step = all(output.role is not Role.MAPPED for output in self.outputs)
        schedule = Schedule(reader.graph, plan, results, in_a_step)

        def planned(*arrays: Any) -> list[Any]:
            values = Values(inputs, arrays)
            return self._conformed(read, schedule.run(values, storage, len(read)), values)

        return emit_jax(target.ctx, _on_mesh(self._mapped(planned), target.mesh), operands)

    def _conformed(
        self, nodes: Sequence[graph.Node], computed: Sequence[Any], values: Values
    ) -> list[Any]:
        """In the jaxpr's types. A result that replaces an input is a kernel's copy, if any."""
        rows = zip(nodes, computed, self.outputs, self.jaxpr.outvars, strict=True)
        return [
            conform(value if output.old is None else values.copies.get(node, value), atom.aval)
            for node, value, output, atom in rows
        ]

    def _setting(self, target: Target, operands: Sequence[Operand]) -> Setting:
        pairs = enumerate(zip(self.inputs, operands, strict=True))
        computed = {i for i, (a, b) in pairs if a.is_leaf and comes_from_arithmetic(b)}
        costly = {index for index in computed if needs_its_own_pass(operands[index])}
        on_cpu = target.backend.platform == "cpu"
        shards = {}
        for number, operand in enumerate(operands if target.is_split_by_xla else ()):
            if not self.maps and (declared := declared_sharding(operand.value)):
                shards[number] = declared.shards
        offloaded = {number for number, operand in enumerate(operands) if is_moved_in(operand)}
        return Setting(on_cpu, self.eager, computed, target.axis_sizes, costly, shards, offloaded)

    def _report(self, plan: Partition) -> None:
        for reason, names in plan.left.items():
            own = [name._replace(caller=self.caller) for name in names]
            reporting.note_reference(self.name, own, reason)


def _kept(items: Any, flags: Sequence[bool]) -> tuple[Any, ...]:
    return tuple(item for item, keep in zip(items, flags, strict=True) if keep)


def _on_mesh(function: Callable[..., list[Any]], mesh: Any) -> Callable[..., list[Any]]:
    """An operand that is not on the Explicit mesh would leave its kernel without one."""

    def placed(*operands: Any) -> list[Any]:
        with jax.sharding.use_abstract_mesh(mesh):
            return function(*map(sharding.on_current_mesh, operands))

    return placed if mesh and mesh.explicit_axes else function


def _batch(operands: Sequence[Any], axes: Sequence[Any], *, call: Program) -> tuple[Any, Any]:
    """A kernel maps all of its results, so those that are not mapped are a program of their own."""
    mapped = primitive.dependent_outputs(
        call.jaxpr, [i for i, a in enumerate(axes) if a is not None]
    )
    out_axes = [0 if differs else None for differs in mapped]
    if reason := primitive.reason_not_to_batch(call, operands, axes, has_unmapped_results=False):
        reference = jax.vmap(lambda *xs: primitive.run(call, xs, reason), tuple(axes), out_axes)
        return reference(*operands), out_axes
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    whole = {False: call, True: dataclasses.replace(call, maps=(*call.maps, (size, tuple(axes))))}
    parts = {kind: iter(whole[kind].run(operands, [x is kind for x in mapped])) for kind in whole}
    return [next(parts[kind]) for kind in mapped], out_axes


class _Eager:
    """An eager call traces its program anew, so its compilation is found by the program's form."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self._form = jaxprs.form(program.jaxpr), program.inputs, program.outputs, program.maps

    def __hash__(self) -> int:
        return hash(self._form)

    def __eq__(self, other: Any) -> bool:
        return self._form == other._form


@functools.lru_cache(maxsize=64)
def _jitted(eager: _Eager) -> Callable[..., list[Any]]:
    return jax.jit(lambda *operands: program_p.bind(*operands, call=eager.program))


def _run_eagerly(*operands: Any, call: Program) -> list[Any]:
    if reason := primitive.reason_not_to_jit():
        return primitive.run(call, operands, reason)
    # So that a number that changes from step to step does not compile each step.
    jaxpr, floats = jaxprs.lift_floats(call.jaxpr)
    lifted = dataclasses.replace(
        call,
        jaxpr=jaxpr,
        inputs=call.inputs + (Input(),) * len(floats),
        maps=tuple((size, axes + (None,) * len(floats)) for size, axes in call.maps),
        eager=True,
    )
    with jax.disable_jit(False):
        return _jitted(_Eager(lifted))(*operands, *floats)


def _lower(ctx: Any, *values: Any, call: Program) -> list[Any]:
    # On Auto axes, nothing tells of it sooner.
    packs = any(eqn.primitive is intrinsics.pack for eqn in call.jaxpr.eqns)
    if packs and not call.maps and any(x and x.is_split for x in map(declared_sharding, values)):
        raise ValueError(f"jax_mta.{call.caller}: a leaf {SPLIT_AND_PACKED}")
    return primitive.lower(ctx, *values, call=call)


program_p = primitive.define("jax_mta_fused", _run_eagerly, _batch, _lower)
