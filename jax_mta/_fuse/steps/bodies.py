"""The loops, branches and `shard_map`s of a step that may have an optimizer inside."""

from collections.abc import Callable, Iterator
from typing import Any

from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from jax_mta._fuse.steps import equations
from jax_mta._fuse.steps.equations import Kind
from jax_mta._fuse.steps.finding import Argument, Finder, Scope, variables
from jax_mta._fuse.steps.lineage import Source

_PARAMETERS = {
    "cond": "branches",
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "scan": "jaxpr",
    "shard_map": "jaxpr",
    "while": "body_jaxpr",
}


def with_new_bodies(
    eqn: JaxprEqn, outer: Scope, found: Finder, rewrite: Callable[[Scope], Jaxpr]
) -> JaxprEqn:
    """The very equation, unless `rewrite` returns another jaxpr for a body."""
    parameter = _PARAMETERS.get(eqn.primitive.name)
    if not parameter or eqn in found.lineages.candidates or equations.is_model(eqn):
        return eqn

    def rewritten(body: Any) -> Any:
        jaxpr = getattr(body, "jaxpr", body)
        scope = _scope(eqn, jaxpr, outer, found)
        new = rewrite(scope) if scope else jaxpr
        return body if new is jaxpr else new if body is jaxpr else body.replace(jaxpr=new)

    old = eqn.params[parameter]
    new = tuple(map(rewritten, old)) if isinstance(old, tuple) else rewritten(old)
    return eqn if new == old else eqn.replace(params=eqn.params | {parameter: new})


def _scope(eqn: JaxprEqn, body: Jaxpr, outer: Scope, found: Finder) -> Scope | None:
    operands = eqn.invars[len(eqn.invars) - len(body.invars) :]
    is_loop = eqn.primitive.name in ("scan", "while")
    arguments = dict.fromkeys(body.constvars, Argument())
    for var, operand in zip(body.invars, operands, strict=True):
        sources, single = found.lineages.of(operand)
        known = outer.arguments.get(single, Argument())  # type: ignore[arg-type]
        # What a loop is given may be the parameters that an earlier loop has trained.
        arguments[var] = known._replace(
            source=sources if sources and not is_loop else Source.ARGUMENT
        )
    paths = [outer.result_paths.get(var, ()) for var in eqn.outvars]
    differentiates = equations.has_backward_pass(body)
    if is_loop:
        if not differentiates and not _applies_updates(body, outer):
            return None
        for number, var in enumerate(_carry(eqn, body, operands)):
            paths[number] = ("carry", number)
            arguments[var] = arguments[var]._replace(path=paths[number])
    else:
        differentiates |= outer.differentiates
    pairs = zip(body.outvars, paths, strict=True)
    result_paths = {atom: path for atom, path in pairs if not isinstance(atom, Literal)}
    return Scope(body, arguments, result_paths, differentiates, is_loop or outer.is_loop)


def _carry(eqn: JaxprEqn, body: Jaxpr, operands: Any) -> Iterator[Any]:
    """It comes before the arrays that are scanned over, which have one more axis outside."""

    def differing(outside: Any, inside: Any) -> int:
        return sum(a.aval.shape != b.aval.shape for a, b in zip(outside, inside, strict=True))

    end = len(body.invars) - differing(operands, body.invars)
    count = len(body.outvars) - differing(eqn.outvars, body.outvars)
    return variables(body.invars[end - count : end])


def _applies_updates(body: Jaxpr, outer: Scope) -> bool:
    """For a loop that takes no gradient. It may as well run an environment, or a model's layers."""
    places = (source_info_util.summarize(eqn.source_info) for eqn in body.eqns)
    if any(map(equations.is_ours, body.eqns)) or any("apply_update" in each for each in places):
        return True
    kinds = set(map(equations.Classifier(), body.eqns))
    return not outer.differentiates and kinds <= {Kind.FUSABLE, Kind.JOIN}
