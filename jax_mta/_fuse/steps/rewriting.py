"""Rewrites a step's jaxpr, so that its optimizer is a fused program."""

from collections.abc import Iterator, Sequence
from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn, Var, new_jaxpr_eqn

from jax_mta._base import reporting
from jax_mta._fuse.interface import Input, Output, Role
from jax_mta._fuse.program import Program, program_p
from jax_mta._fuse.steps import bodies, equations, inlining, splitting
from jax_mta._fuse.steps.finding import Finder, Scope, variables
from jax_mta._fuse.steps.lineage import Source
from jax_mta._fuse.steps.pairing import Pairing
from jax_mta._launch.elementwise import ElementwiseCall

CALLER = "fuse"


def rewrite(scope: Scope) -> Jaxpr:
    """The very jaxpr, if it has no optimizer."""
    original, jaxpr = scope.jaxpr, inlining.inlined(scope.jaxpr)
    pairs = zip(original.outvars, jaxpr.outvars, strict=True)
    paths = {
        new: scope.result_paths.get(old, ())
        for old, new in pairs
        if isinstance(old, Var) and isinstance(new, Var)
    }
    scope = scope._replace(jaxpr=jaxpr, result_paths=paths)
    found = Finder(scope)
    phases = splitting.split(scope.jaxpr, found)

    eqns: list[JaxprEqn] = []
    is_changed = False
    read_later = set(variables(scope.jaxpr.outvars))
    for before, body in reversed(phases):
        if body:
            eqns.append(_program_equation(body, scope, found, read_later))
            read_later.update(body.invars)
        for old in reversed(before):
            eqns.append(bodies.with_new_bodies(old, scope, found, rewrite))
            read_later.update(variables(old.invars))
            is_changed |= eqns[-1] is not old
    return scope.jaxpr.replace(eqns=eqns[::-1]) if is_changed or found.taken else original


def _program_equation(body: Jaxpr, scope: Scope, found: Finder, read_later: set[Var]) -> JaxprEqn:
    lineages = list(map(found.lineages.of, body.invars))
    arguments = {
        number: scope.arguments[single]  # type: ignore[index]
        for number, (_, single) in enumerate(lineages)
        if single in scope.arguments
    }
    # An array that an earlier program or loop has made is as good to replace as an argument.
    free = [
        number
        for number, var in enumerate(body.invars)
        if var not in read_later and Source.ARGUMENT in lineages[number].sources
    ]
    pairing = Pairing(body)
    olds = pairing.replaced(
        {number: arguments[number].path if number in arguments else () for number in free},
        [scope.result_paths.get(var, ()) for var in body.outvars],
    )
    outputs = tuple(
        Output(Role.REPLACEMENT, olds[number]) if number in olds else Output(Role.RESULT)
        for number in range(len(body.outvars))
    )

    told = dict(_declared_shardings(body.eqns))
    spread = {eqn.outvars[0] for eqn in scope.jaxpr.eqns if equations.broadcasts(eqn)}
    inputs = [
        told.get(var, Input())._replace(is_spare=var not in read_later, is_spread=var in spread)
        for var in body.invars
    ]
    for numbers in pairing.leaves():
        # The parameter stands for its leaf. It is replaced, and has a shorter path than its state.
        named = [number for number in numbers if number in arguments]
        first = min(
            named or numbers,
            key=lambda n: (n not in olds.values(), n in arguments and len(arguments[n].path)),
        )
        path = (first in arguments and arguments[first].name) or "(unnamed)"
        name = reporting.Name(CALLER, path) if reporting.record() else reporting.Name()
        inputs[first] = inputs[first]._replace(name=name, is_leaf=True)

    call = Program(CALLER, body, tuple(inputs), outputs)
    last = body.eqns[-1]
    return new_jaxpr_eqn(
        body.invars,
        body.outvars,
        program_p,
        {"call": call},
        frozenset(),
        last.source_info,
        last.ctx,
    )


def _declared_shardings(eqns: Sequence[JaxprEqn]) -> Iterator[tuple[Any, Input]]:
    """Those that `with_shardings` has given to our calls, for their operands."""
    for eqn in eqns:
        call = eqn.params.get("call")
        if isinstance(call, Program):
            rows = [
                (x, i.sharding, i.own_sharding)
                for x, i in zip(eqn.invars, call.inputs, strict=True)
            ]
        elif isinstance(call, ElementwiseCall):
            leaves = zip(call.leaves, call.split_operands(eqn.invars)[1], strict=True)
            rows = [(x, spec.sharding, None) for spec, arrays in leaves for x in arrays]
        else:
            continue
        for atom, sharding, own in rows:
            if sharding and isinstance(atom, Var):
                yield atom, Input(sharding=sharding, own_sharding=own)
