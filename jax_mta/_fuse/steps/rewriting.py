"""Rewrites a step's jaxpr, so that its optimizer is a fused program."""

from collections.abc import Iterator, Sequence

from jax.extend.core import Effect, Jaxpr, JaxprEqn, Var, new_jaxpr_eqn

from jax_mta._base import reporting
from jax_mta._fuse.interface import Input, Output, Role
from jax_mta._fuse.jaxprs import variables
from jax_mta._fuse.program import Program, program_p
from jax_mta._fuse.steps import control_flow, equations, inlining
from jax_mta._fuse.steps.aliasing import Dataflow
from jax_mta._fuse.steps.lineage import Lineages, Provenance
from jax_mta._fuse.steps.outlining import Outliner
from jax_mta._fuse.steps.scope import Scope
from jax_mta._fuse.steps.slicing import OptimizerSlice
from jax_mta._launch.elementwise import ElementwiseCall

CALLER = "fuse"


def rewrite(scope: Scope) -> Jaxpr:
    """Returns `scope.jaxpr` itself if it has no optimizer."""
    original, jaxpr = scope.jaxpr, inlining.inline_calls(scope.jaxpr)
    paths = {
        new: scope.result_paths.get(old, ())
        for old, new in zip(original.outvars, jaxpr.outvars, strict=True)
        if isinstance(old, Var) and isinstance(new, Var)
    }
    scope = scope._replace(jaxpr=jaxpr, result_paths=paths)
    optimizer = OptimizerSlice(scope)

    eqns: list[JaxprEqn] = []
    is_changed = bool(optimizer.eqns)
    read_later = set(variables(jaxpr.outvars))
    for before, body in reversed(Outliner(jaxpr, optimizer).phases()):
        if body:
            params = {"call": _program(body, scope, optimizer.lineages, read_later)}
            context = frozenset[Effect](), body.eqns[-1].source_info, body.eqns[-1].ctx
            eqns.append(new_jaxpr_eqn(body.invars, body.outvars, program_p, params, *context))
            read_later.update(body.invars)
        for old in reversed(before):
            eqns.append(control_flow.rewrite_bodies(old, scope, optimizer.lineages, rewrite))
            read_later.update(variables(old.invars))
            is_changed |= eqns[-1] is not old
    return jaxpr.replace(eqns=eqns[::-1]) if is_changed else original


def _program(body: Jaxpr, scope: Scope, lineages: Lineages, read_later: set[Var]) -> Program:
    """Describes the inputs and outputs of an outlined jaxpr."""
    bases = enumerate(lineages.of(var).base for var in body.invars)
    arguments = {i: scope.arguments[base] for i, base in bases if base and base in scope.arguments}
    # An array that an earlier program or loop has made from an argument can be replaced too.
    replaceable = {
        index: arguments[index].path if index in arguments else ()
        for index, var in enumerate(body.invars)
        if var not in read_later and Provenance.ARGUMENT in lineages.of(var).origins
    }
    dataflow = Dataflow(body)
    result_paths = [scope.result_paths.get(var, ()) for var in variables(body.outvars)]
    aliases = dataflow.aliases(replaceable, result_paths)
    outputs = tuple(
        Output(Role.REPLACEMENT, aliases[index]) if index in aliases else Output(Role.RESULT)
        for index in range(len(body.outvars))
    )

    declared = dict(_declared_shardings(body.eqns))
    broadcast = {eqn.outvars[0] for eqn in scope.jaxpr.eqns if equations.broadcasts(eqn)}
    inputs = [
        declared.get(x, Input())._replace(is_spare=x not in read_later, is_broadcast=x in broadcast)
        for x in body.invars
    ]
    replaced = set(aliases.values())
    for indices in dataflow.inputs_by_leaf():
        # Reports name a leaf by its parameter, which is replaced and has the shortest path.
        lengths = {index: len(arguments[index].path) for index in indices if index in arguments}
        param = min(lengths or indices, key=lambda i: (i not in replaced, lengths.get(i, 0)))
        path = (arguments[param].name if param in arguments else "") or reporting.UNNAMED
        name = reporting.Name(CALLER, path) if reporting.record() else reporting.Name()
        inputs[param] = inputs[param]._replace(name=name, is_leaf=True)
    return Program(CALLER, body, tuple(inputs), outputs)


def _declared_shardings(eqns: Sequence[JaxprEqn]) -> Iterator[tuple[Var, Input]]:
    """Yields the shardings that `with_shardings` has declared for the operands of our calls."""
    for eqn in eqns:
        call = eqn.params.get("call")
        if isinstance(call, Program):
            pairs = zip(eqn.invars, call.inputs, strict=True)
            rows = [(atom, each.sharding, each.own_sharding) for atom, each in pairs]
        elif isinstance(call, ElementwiseCall):
            leaves = zip(call.leaves, call.split_operands(eqn.invars)[1], strict=True)
            rows = [(x, spec.sharding, None) for spec, arrays in leaves for x in arrays if x]
        else:
            continue
        for atom, sharding, own in rows:
            if sharding and isinstance(atom, Var):
                yield atom, Input(sharding=sharding, own_sharding=own)
