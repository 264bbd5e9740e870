"""Rewrites a step's jaxpr, so that its optimizer is a fused program."""

from collections.abc import Mapping

from jax.extend.core import Effect, Jaxpr, JaxprEqn, Var, new_jaxpr_eqn

from jax_mta._base import reporting
from jax_mta._base.eligibility import SYMBOLIC
from jax_mta._fuse import accounting, batches
from jax_mta._fuse.interface import Input, Output
from jax_mta._fuse.marks import Mark, label_p
from jax_mta._fuse.matrices import stacking
from jax_mta._fuse.plan import aliasing
from jax_mta._fuse.program import Generation, Program, program_p
from jax_mta._fuse.reading.reader import Reader
from jax_mta._fuse.steps import equations, inlining
from jax_mta._fuse.steps.buffers import ArgumentBuffers
from jax_mta._fuse.steps.control_flow import Bodies, Rewritten
from jax_mta._fuse.steps.lineage import Provenance
from jax_mta._fuse.steps.outlining import Outliner
from jax_mta._fuse.steps.scope import Scope
from jax_mta._fuse.steps.slicing import OptimizerSlice
from jax_mta._ir import jaxprs
from jax_mta._launch import primitive
from jax_mta._native.backends import GENERATED

_ARITHMETIC = "add", "sub", "mul", "div", "select_n"


def rewrite(scope: Scope) -> Rewritten:
    """Gives `scope.jaxpr` itself if there is nothing to fuse in it."""
    original = scope.jaxpr
    if not (scope.mark or scope.is_in_an_update) and not equations.content_of(original).is_ours:
        return original, {}
    jaxpr = jaxprs.without_dead_code(original)
    scope = scope._replace(jaxpr=inlining.inline_calls(jaxpr, scope.mark))
    scope = scope._replace(jaxpr=(jaxpr := stacking.on_stacks(scope)))
    optimizer = OptimizerSlice(scope)
    _report_what_stays(scope, optimizer)
    sequence = Outliner(jaxpr, optimizer).sequence()
    buffers = ArgumentBuffers(scope, sequence, optimizer.lineages.kinds)
    bodies, producers = Bodies(scope, optimizer, buffers, rewrite), dict[Var, JaxprEqn]()

    eqns = []
    for position, each in enumerate(sequence):
        if isinstance(each, Jaxpr):
            program = _program(each, scope, optimizer, buffers, position, producers)
            context = frozenset[Effect](), each.eqns[-1].source_info, each.eqns[-1].ctx
            params = {"program": program}
            eqns.append(new_jaxpr_eqn(each.invars, each.outvars, program_p, params, *context))
        else:
            eqns.append(bodies.rewritten(each, position))
            producers |= dict.fromkeys(each.outvars, each)
    if all(new is old for new, old in zip(eqns, sequence, strict=True)):
        return original, {}
    indices = {var: index for index, var in enumerate(jaxpr.invars)}
    taken = enumerate(map(buffers.argument_of, jaxpr.outvars))
    return jaxpr.replace(eqns=eqns), {i: indices[var] for i, var in taken if var in indices}


def _program(
    body: Jaxpr,
    scope: Scope,
    optimizer: OptimizerSlice,
    buffers: ArgumentBuffers,
    position: int,
    producers: Mapping[Var, JaxprEqn],
) -> Program:
    """Describes the inputs and outputs of an outlined jaxpr."""

    def describe(var: Var) -> Input:
        origins, base, is_from_memory = optimizer.lineages.of(var)
        argument = scope.arguments.get(buffers.argument_of(var) or base)  # type: ignore[arg-type]
        is_computed = var in producers and producers[var].primitive.name in _ARITHMETIC
        return Input(
            buffers.owner(var, position),
            argument.name if argument else "",
            is_state=Provenance.ARGUMENT in origins or not equations.is_array(var) or not origins,
            is_fusible=buffers.is_fusible(var) or (is_computed and is_from_memory),
        )

    inputs, reader = (
        list(map(describe, body.invars)),
        Reader.of_program(body, batches.find(body), {}),
    )
    aliases = aliasing.choose(reader, inputs, buffers.partners(body.invars, body.outvars))
    results = list(jaxprs.variables(body.outvars))
    outputs = [Output(aliases.get(i), not buffers.is_stored(x)) for i, x in enumerate(results)]
    buffers.note(body.invars, results, aliases)

    generation = Generation.WELCOME if optimizer.has_optimizer else Generation.UNWANTED
    if any(optimizer.mark(eqn) for eqn in body.eqns):
        generation = Generation.ASKED_FOR
    facts = scope.compiler_problem, optimizer.has_optimizer, scope.manual_axes
    return Program(body, inputs, outputs, generation, *facts, reader)


def _report_what_stays(scope: Scope, optimizer: OptimizerSlice) -> None:
    """Reports the marked code that no program can take, and XLA's work between the programs."""
    names: dict[str, list[reporting.Name]] = {}
    for eqn in (eqn for eqn in scope.jaxpr.eqns if eqn not in optimizer.eqns):
        if not optimizer.mark(eqn) & (Mark.UPDATE | Mark.MAP):
            continue
        if equations.is_model(eqn):
            reason = "the call is differentiated"
        elif primitive.is_moved_to_host(eqn.ctx):
            reason = "compute_on has moved it to the host"
        elif not equations.has_fixed_shapes(eqn):
            reason = SYMBOLIC
        else:
            continue
        own = names.setdefault(reason, [])
        own += [eqn.params["label"].name] if eqn.primitive is label_p else []
    for reason, own in names.items():
        reporting.note_reference(
            GENERATED, [x for x in own if x.path] or [reporting.Name("fuse")], reason
        )
    if record := reporting.record():
        for eqn in optimizer.work_beside():
            accounting.report_equation(record, eqn)
