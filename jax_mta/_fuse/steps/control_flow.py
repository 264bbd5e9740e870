"""Looks for an optimizer inside a step's loops, branches, calls and `shard_map`s."""

from collections.abc import Callable, Iterable, Sequence

from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var

from jax_mta._fuse.jaxprs import Atom, unclosed
from jax_mta._fuse.steps import equations
from jax_mta._fuse.steps.equations import Kind, shape_of
from jax_mta._fuse.steps.lineage import Lineages, Provenance
from jax_mta._fuse.steps.scope import Argument, Scope

_BODY_PARAMETERS = {
    "cond": "branches",
    "while": "body_jaxpr",
    **dict.fromkeys(["jit", "remat2", "scan", "shard_map"], "jaxpr"),
}


def rewrite_bodies(
    eqn: JaxprEqn, outer: Scope, lineages: Lineages, rewrite: Callable[[Scope], Jaxpr]
) -> JaxprEqn:
    """Applies `rewrite` to the equation's bodies. Returns `eqn` itself if none of them changes."""
    parameter = _BODY_PARAMETERS.get(eqn.primitive.name)
    if not parameter or eqn in lineages.candidates or equations.is_model(eqn):
        return eqn

    def rewritten(body: Jaxpr | ClosedJaxpr) -> Jaxpr | ClosedJaxpr:
        scope = _scope(eqn, jaxpr := unclosed(body), outer, lineages)
        if not scope or (new := rewrite(scope)) is jaxpr:
            return body
        return new if body is jaxpr else body.replace(jaxpr=new)

    old = eqn.params[parameter]
    new = tuple(map(rewritten, old)) if isinstance(old, tuple) else rewritten(old)
    return eqn if new == old else eqn.replace(params=eqn.params | {parameter: new})


def _scope(eqn: JaxprEqn, body: Jaxpr, outer: Scope, lineages: Lineages) -> Scope | None:
    """Carries what is known about the operands into the body. None if it is no training loop."""
    operands = eqn.invars[len(eqn.invars) - len(body.invars) :]
    is_loop = eqn.primitive.name in ("scan", "while")
    arguments = dict.fromkeys(body.constvars, Argument())
    for var, operand in zip(body.invars, operands, strict=True):
        origins, base = lineages.of(operand)
        known = outer.arguments.get(base, Argument()) if base else Argument()
        # Any operand of a loop counts as an argument: an earlier loop may have trained it.
        arguments[var] = known._replace(
            origins=Provenance.ARGUMENT if is_loop or not origins else origins
        )
    paths = [outer.result_paths.get(var, ()) for var in eqn.outvars]
    differentiates = equations.has_backward_pass(body) or (outer.differentiates and not is_loop)
    if is_loop:
        if not differentiates and not _applies_updates(body, outer):
            return None
        for index, var in enumerate(_carry(eqn, body, operands)):
            paths[index] = ("carry", index)
            arguments[var] = arguments[var]._replace(path=paths[index])
    pairs = zip(body.outvars, paths, strict=True)
    result_paths = {atom: path for atom, path in pairs if isinstance(atom, Var)}
    return Scope(body, arguments, result_paths, differentiates, is_loop or outer.is_loop)


def _carry(eqn: JaxprEqn, body: Jaxpr, operands: Sequence[Atom]) -> Sequence[Var]:
    """The body's carry. It comes just before the scanned arrays, which lose an axis inside."""

    def count_scanned(outside: Iterable[Atom], inside: Iterable[Atom]) -> int:
        return sum(shape_of(a) != shape_of(b) for a, b in zip(outside, inside, strict=True))

    end = len(body.invars) - count_scanned(operands, body.invars)
    count = len(body.outvars) - count_scanned(eqn.outvars, body.outvars)
    return body.invars[end - count : end]


def _applies_updates(body: Jaxpr, outer: Scope) -> bool:
    """Tells a loop that applies given gradients from one over layers or an environment's steps."""
    places = (source_info_util.summarize(eqn.source_info) for eqn in body.eqns)
    if any(map(equations.is_ours, body.eqns)) or any("apply_update" in each for each in places):
        return True
    kinds = set(map(equations.Classifier(), body.eqns))
    return not outer.differentiates and kinds <= {Kind.FUSABLE, Kind.CONCATENATION}
