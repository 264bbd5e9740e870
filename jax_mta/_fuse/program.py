"""An optimizer's part of a step, as one primitive that holds its jaxpr.

It stands only in the jaxpr that JAX is about to lower, so it needs no rule but its lowering.
"""

import contextlib
import dataclasses
import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Jaxpr, Primitive
from jax.extend.mlir import ir
from jax.interpreters import mlir
from jax.sharding import AbstractMesh

from jax_mta._base import reporting, sharding
from jax_mta._base.sharding import Axes
from jax_mta._fuse import accounting
from jax_mta._fuse.interface import Input, Output
from jax_mta._fuse.kernels.generated import ORIGINAL_RUNS
from jax_mta._fuse.kernels.schedule import Schedule
from jax_mta._fuse.kernels.values import Values, match_aval
from jax_mta._fuse.plan import partition, policy
from jax_mta._fuse.plan.partition import DividedGraph
from jax_mta._fuse.reading.reader import Inlined, Reader
from jax_mta._fuse.views import Views
from jax_mta._ir import intrinsics, jaxprs
from jax_mta._launch import primitive, producers
from jax_mta._launch.custom_call import Operand, Target, device_count, emit_jax
from jax_mta._launch.dataflow import ownership
from jax_mta._launch.partitioning.call import peers
from jax_mta._native.backends import GENERATED, PACK

FlatFunction = Callable[..., list[jax.Array]]

SPLIT_AND_PACKED = (
    "is split over devices, and packed state would gather it. Leave packed=True out, or call the "
    "optimizer inside shard_map, where each device packs its own shards."
)


class Generation(enum.Enum):
    UNWANTED = "there is no optimizer here, only calls such as those of foreach"
    WELCOME = "the optimizer is a built-in one, which needs no compiler"
    ASKED_FOR = "the user has called fuse, tree_map or the like"


@dataclasses.dataclass(eq=False, repr=False)
class Program:
    """The parameter of `program_p`."""

    jaxpr: Jaxpr
    inputs: Sequence[Input]
    outputs: Sequence[Output]
    generation: Generation
    compiler_problem: Callable[[], str | None]
    is_a_step: bool  # Otherwise it has no optimizer.
    manual_axes: Axes  # Those that the innermost shard_map around it has made manual.
    # The jaxpr with no built-in call inlined. Planning changes a graph, so this serves only once.
    first_reading: Reader | None

    def __post_init__(self) -> None:
        self._batch_shapes = self.first_reading.graph.batch_shapes if self.first_reading else ()
        self._views: Views | None = None

    def __call__(self, *operands: jax.Array) -> list[jax.Array]:
        """JAX's caches hold a parameter weakly only if it is callable, and a jaxpr is large."""
        return jax.core.eval_jaxpr(self.jaxpr, (), *operands)

    def work(self, inlined: Inlined) -> DividedGraph:
        reader = self.first_reading if inlined == {} else None
        self.first_reading = None
        reader = reader or Reader.of_program(self.jaxpr, self._batch_shapes, inlined, self._views)
        return DividedGraph(reader, self.inputs, self.outputs)

    def lower(self, ctx: mlir.LoweringRuleContext, operands: Sequence[Operand]) -> list[ir.Value]:
        """Plans the kernels, and emits them."""
        work = self.work({})
        declared = next(filter(None, (x.sharding for x in work.reader.labels.values())), None)
        target = primitive.target_of(ctx, declared)
        setting = self._setting(target, operands)
        # XLA numbers the devices within a shard_map in its own way, which a sum would have to know.
        if not (target.is_split_by_xla and peers(ctx)):
            views = Views(
                self.jaxpr,
                self._batch_shapes,
                knows_shards=not target.is_split_by_xla and not declared,
            )
            if views and not setting.no_generation():
                self._views = views
                work = self.work({})
        if has_calls := bool(work.reader.calls):
            has_windows = bool(work.reader.storage.windows)  # Built-in kernels cannot take those.
            calls, region_of = work.reader.calls, work.region_of
            inlined = None if has_windows else policy.inlined_leaves(calls, region_of, setting)
            work = work if inlined == {} else self.work(inlined)
        plan = partition.partition(work, setting)

        for (_, reason), names in partition.leaves_of_xla(work, plan).items():
            reporting.note_reference(GENERATED, names, reason)
        if (record := reporting.record()) and not record.has_unmarked_optimizer:
            accounting.report(record, work, plan, self.work(None))
        if not (plan.passes or plan.norm_terms or has_calls):
            return emit_jax(ctx, self, operands)
        reader = work.reader
        schedule = Schedule(reader.graph, plan, work.results, in_a_step=self.is_a_step)

        scalars = self._stored_scalars(target) if plan.passes else []

        def run_plan(*arrays: jax.Array) -> list[jax.Array]:
            values = Values(reader.inputs, arrays)
            computed = schedule.run(values, reader.storage, len(reader.results), scalars)
            # Where an input becomes new state unchanged, a kernel may have made the copy.
            for index, (node, output) in enumerate(zip(reader.results, self.outputs, strict=True)):
                if output.alias is not None:
                    computed[index] = values.copies.get(node, computed[index])
            return list(map(match_aval, computed, jaxprs.avals(self.jaxpr.outvars)))

        return emit_jax(ctx, _on_mesh(run_plan, target.mesh), operands)

    def _stored_scalars(self, target: Target) -> list[int]:
        """The results that a plain custom call can write, which is only on a single device."""
        if (
            device_count(target.ctx) > 1
            or self.manual_axes
            or target.mesh
            or target.backend.problem(PACK)
        ):
            return []
        avals = enumerate(jaxprs.avals(self.jaxpr.outvars))
        return [i for i, aval in avals if aval.size == 1 and not self.outputs[i].is_fusible]

    def _setting(self, target: Target, operands: Sequence[Operand]) -> policy.Setting:
        shards = {}
        for index, operand in enumerate(operands if target.is_split_by_xla else ()):
            if declared := producers.declared_sharding(operand.value):
                shards[index] = declared.shards
        return policy.Setting(
            functools.cache(lambda: self._no_generation(target, operands)),
            on_cpu=target.backend.platform == "cpu",
            axis_sizes=target.axis_sizes,
            offloaded_inputs={i for i, x in enumerate(operands) if producers.is_moved_in(x)},
            declared_shards=shards,
        )

    def _no_generation(self, target: Target, operands: Sequence[Operand]) -> str | None:
        if self.generation is Generation.UNWANTED:
            return "XLA can fuse it with the code around it"
        if reason := primitive.reference_reason(target, GENERATED, [x.value for x in operands]):
            return reason
        problem = self.compiler_problem()
        if problem and (self.generation is Generation.ASKED_FOR or reporting.record()):
            reporting.warn_once(f"{ORIGINAL_RUNS}, because {problem}.")
        return problem


def _on_mesh(function: FlatFunction, mesh: AbstractMesh | None) -> FlatFunction:
    """Puts all operands on the Explicit mesh, as a kernel finds its mesh in its operands' types."""
    if not mesh or not mesh.explicit_axes:
        return function

    def on_mesh(*operands: jax.Array) -> list[jax.Array]:
        with jax.sharding.use_abstract_mesh(mesh):
            return function(*map(sharding.on_current_mesh, operands))

    return on_mesh


def _lower(ctx: mlir.LoweringRuleContext, *values: ir.Value, program: Program) -> list[ir.Value]:
    # On Auto axes, this is the first point at which a sharded leaf can be seen.
    packs = any(
        x.primitive is intrinsics.pack and "batch_rank" not in x.params for x in program.jaxpr.eqns
    )
    declared = filter(None, map(producers.declared_sharding, values))
    if packs and any(each.is_split for each in declared):
        raise ValueError(f"jax_mta: a leaf {SPLIT_AND_PACKED}")
    avals: Sequence[Any] = ctx.avals_in
    owners = zip(values, (each.owner for each in program.inputs), strict=True)
    x64 = jax.enable_x64(True) if jaxprs.needs_x64(program.jaxpr) else contextlib.nullcontext()
    with x64, ownership.surrounded_by(owners, program.manual_axes):
        return program.lower(ctx, list(map(Operand, values, avals)))


program_p = Primitive("jax_mta_program")
program_p.multiple_results = True
program_p.def_abstract_eval(lambda *_, program: jaxprs.avals(program.jaxpr.outvars))
# A cached lowering is emitted out of line, where it cannot see its operands' producers.
mlir.register_lowering(program_p, _lower, cacheable=False)
