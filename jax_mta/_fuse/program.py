"""A whole update as one primitive, which holds the update's jaxpr.

Kernels are planned only at lowering, when the platform and the used results are known. Until then
the primitive behaves as its jaxpr, which also gives its derivatives and its fallback.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from itertools import compress

import jax
from jax.core import ShapedArray
from jax.extend.core import Jaxpr
from jax.extend.mlir import ir
from jax.interpreters import mlir
from jax.interpreters import partial_eval as pe
from jax.sharding import AbstractMesh

from jax_mta._base import reporting, sharding
from jax_mta._base.eligibility import SYMBOLIC
from jax_mta._fuse import graph, jaxprs, reading
from jax_mta._fuse.interface import Input, Output, Role
from jax_mta._fuse.kernels.generated import without_compiler
from jax_mta._fuse.kernels.schedule import Schedule
from jax_mta._fuse.plan.partition import Setting, partition
from jax_mta._fuse.values import Values, match_aval
from jax_mta._ir import intrinsics
from jax_mta._launch import primitive, producers, targets
from jax_mta._launch.custom_call import Operand, Target, emit_jax
from jax_mta._launch.primitive import BatchAxes
from jax_mta._native.backends import GENERATED
from jax_mta._native.compilers import CompilerError

FlatFunction = Callable[..., list[jax.Array]]

SPLIT_AND_PACKED = (
    "is split over devices, and packed state would gather it. Leave packed=True out, or call the "
    "optimizer inside shard_map, where each device packs its own shards."
)


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """The parameter of `program_p`. It implements `primitive.Call`."""

    caller: str
    jaxpr: Jaxpr
    inputs: tuple[Input, ...]
    outputs: tuple[Output, ...]
    # For each vmap around it, innermost first: its size, and the operands' batch axes.
    vmaps: tuple[tuple[int, BatchAxes], ...] = ()
    eager: bool = False

    name = GENERATED
    scalar_count = 0

    def __call__(self, *operands: jax.Array) -> list[jax.Array]:
        """JAX's caches hold a parameter weakly only if it is callable, and a jaxpr is large."""
        return self.reference(*operands)

    def __repr__(self) -> str:
        return f"{self.caller}[{len(self.jaxpr.eqns)} equations]"

    @functools.cached_property
    def leaves(self) -> Sequence[Input]:
        """The lowering takes the mesh from the first leaf, so that gets any input's sharding."""
        leaves = [each for each in self.inputs if each.is_leaf]
        declared = next(filter(None, (each.sharding for each in self.inputs)), None)
        first, *others = leaves or [Input(reporting.Name(self.caller))]
        return [first._replace(sharding=declared), *others]

    @functools.cached_property
    def needs_x64(self) -> bool:
        return jaxprs.needs_x64(self.jaxpr)

    def result_avals(self, avals: Sequence[ShapedArray]) -> list[ShapedArray]:
        jaxpr = jax.make_jaxpr(self.reference)(*avals).jaxpr if self.vmaps else self.jaxpr
        return jaxprs.avals(jaxpr.outvars)

    def reference(self, *operands: jax.Array) -> list[jax.Array]:
        return self._vmapped(functools.partial(jax.core.eval_jaxpr, self.jaxpr, ()))(*operands)

    def _vmapped(self, function: FlatFunction) -> FlatFunction:
        for size, axes in self.vmaps:
            function = jax.vmap(function, axes, axis_size=size)
        return function

    def pruned(self, used_results: Sequence[bool]) -> tuple["Program", list[bool]]:
        jaxpr, needed = pe.dce_jaxpr(self.jaxpr, list(used_results))
        kept: dict[int | None, int] = {
            old: new for new, old in enumerate(compress(range(len(needed)), needed))
        }
        outputs = compress(self.outputs, used_results)
        program = dataclasses.replace(
            self,
            jaxpr=jaxpr,
            inputs=tuple(compress(self.inputs, needed)),
            outputs=tuple(each._replace(alias=kept.get(each.alias)) for each in outputs),
            vmaps=tuple((size, tuple(compress(axes, needed))) for size, axes in self.vmaps),
        )
        return program, needed

    def run(self, operands: Sequence[jax.Array], wanted: Sequence[bool]) -> list[jax.Array]:
        """Binds the primitive for the wanted results, unless no kernel could take any of them."""
        program, needed = self.pruned(wanted)
        operands = tuple(compress(operands, needed))
        sizes = [aval.size for aval in jaxprs.avals(program.jaxpr.invars)]
        if not all(isinstance(size, int) for size in sizes):
            return primitive.run(program, operands, SYMBOLIC)
        if not any(each.is_leaf for each in program.inputs) and set(sizes) <= {1}:
            return program.reference(*operands)  # It has only step counts, or nothing at all.
        return program_p.bind(*operands, call=program) if any(wanted) else []

    def lower(self, target: Target, operands: Sequence[Operand]) -> list[ir.Value]:
        """Reads the jaxpr into a graph, plans its kernels, and emits them."""
        reader, nodes = reading.read(self.jaxpr)
        results, inputs, outputs = reader.storage.expand(nodes, self.inputs, self.outputs)
        graph.merge_totals(results)
        plan = partition(results, inputs, outputs, self._setting(target, operands))
        try:
            if plan.passes:
                targets.compiler_for(target)
        except CompilerError as error:
            return without_compiler(self, target, operands, error)

        for reason, names in plan.left_to_xla.items():
            own = [name._replace(caller=self.caller) for name in names]
            reporting.note_reference(self.name, own, reason)
        if not plan.passes and not plan.norm_terms:
            return emit_jax(target.ctx, self.reference, operands)

        in_a_step = all(output.role is not Role.MAPPED for output in self.outputs)
        schedule = Schedule(reader.graph, plan, results, in_a_step=in_a_step)

        def run_plan(*arrays: jax.Array) -> list[jax.Array]:
            values = Values(reader.inputs[: len(arrays)], arrays)
            computed = schedule.run(values, reader.storage, len(nodes))
            # Where an input becomes new state unchanged, a kernel may have made the copy.
            for index, (node, output) in enumerate(zip(nodes, self.outputs, strict=True)):
                if output.alias is not None:
                    computed[index] = values.copies.get(node, computed[index])
            return list(map(match_aval, computed, jaxprs.avals(self.jaxpr.outvars)))

        return emit_jax(target.ctx, _on_mesh(self._vmapped(run_plan), target.mesh), operands)

    def _setting(self, target: Target, operands: Sequence[Operand]) -> Setting:
        leaves = [index for index, each in enumerate(self.inputs) if each.is_leaf]
        computed = {index for index in leaves if producers.comes_from_arithmetic(operands[index])}
        shards = {}
        for index, operand in enumerate(operands if target.is_split_by_xla else ()):
            if not self.vmaps and (declared := producers.declared_sharding(operand.value)):
                shards[index] = declared.shards
        return Setting(
            on_cpu=target.backend.platform == "cpu",
            eager=self.eager,
            axis_sizes=target.axis_sizes,
            computed_inputs=computed,
            costly_inputs={i for i in computed if producers.needs_its_own_pass(operands[i])},
            offloaded_inputs={i for i, x in enumerate(operands) if producers.is_moved_in(x)},
            declared_shards=shards,
        )


def _on_mesh(function: FlatFunction, mesh: AbstractMesh | None) -> FlatFunction:
    """Puts all operands on the Explicit mesh, as a kernel finds its mesh in its operands' types."""
    if not mesh or not mesh.explicit_axes:
        return function

    def on_mesh(*operands: jax.Array) -> list[jax.Array]:
        with jax.sharding.use_abstract_mesh(mesh):
            return function(*map(sharding.on_current_mesh, operands))

    return on_mesh


def _batch(
    operands: Sequence[jax.Array], axes: BatchAxes, *, call: Program
) -> tuple[list[jax.Array], BatchAxes]:
    """A kernel batches all of its results, so the unbatched ones become a program of their own."""
    sizes = {i: operands[i].shape[axis] for i, axis in enumerate(axes) if axis is not None}
    is_batched = primitive.dependent_outputs(call.jaxpr, list(sizes))
    out_axes = [0 if each else None for each in is_batched]
    if reason := primitive.reason_not_to_batch(call, operands, axes, has_unmapped_results=False):
        reference = jax.vmap(lambda *xs: primitive.run(call, xs, reason), tuple(axes), out_axes)
        return reference(*operands), out_axes
    vmapped = dataclasses.replace(call, vmaps=(*call.vmaps, (sizes[min(sizes)], tuple(axes))))
    unbatched = iter(call.run(operands, [not each for each in is_batched]))
    batched = iter(vmapped.run(operands, is_batched))
    return [next(batched if each else unbatched) for each in is_batched], out_axes


@dataclasses.dataclass(frozen=True)
class _CacheKey:
    """Each eager call traces a new program, so its executable is looked up by its structure."""

    structure: Hashable
    program: Program = dataclasses.field(compare=False)


@functools.lru_cache(maxsize=64)
def _jitted(key: _CacheKey) -> FlatFunction:
    return jax.jit(lambda *operands: program_p.bind(*operands, call=key.program))


def _run_eagerly(*operands: jax.Array, call: Program) -> list[jax.Array]:
    if reason := primitive.reason_not_to_jit():
        return primitive.run(call, operands, reason)
    # A Python float that changes from step to step would otherwise compile each step.
    jaxpr, floats = jaxprs.hoist_floats(call.jaxpr)
    inputs = call.inputs + (Input(),) * len(floats)
    vmaps = tuple((size, (*axes, *[None] * len(floats))) for size, axes in call.vmaps)
    program = Program(call.caller, jaxpr, inputs, call.outputs, vmaps, eager=True)
    key = _CacheKey((jaxprs.structural_key(jaxpr), inputs, call.outputs, vmaps), program)
    with jax.disable_jit(False):
        return _jitted(key)(*operands, *floats)


def _lower(ctx: mlir.LoweringRuleContext, *values: ir.Value, call: Program) -> list[ir.Value]:
    # On Auto axes, this is the first point at which a sharded leaf can be seen.
    packs = any(eqn.primitive is intrinsics.pack for eqn in call.jaxpr.eqns)
    declared = filter(None, map(producers.declared_sharding, values))
    if packs and not call.vmaps and any(each.is_split for each in declared):
        raise ValueError(f"jax_mta.{call.caller}: a leaf {SPLIT_AND_PACKED}")
    return primitive.lower(ctx, *values, call=call)


program_p = primitive.define("jax_mta_fused", _batch, _lower, _run_eagerly)
