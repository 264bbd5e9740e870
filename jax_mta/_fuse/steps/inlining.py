"""Inlines the calls that may hold the optimizer, or a part of it, so that it can be seen whole."""

from collections.abc import Iterator, Sequence
from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn, Literal

from jax_mta._fuse import reading
from jax_mta._fuse.steps import equations
from jax_mta._launch.primitive import is_moved_to_host


def inlined(jaxpr: Jaxpr) -> Jaxpr:
    """XLA inlines such calls too, so this changes nothing in the compiled program."""
    eqns: list[JaxprEqn] = []
    outvars = _copy(jaxpr, None, None, eqns)
    return jaxpr.replace(eqns=eqns, outvars=outvars)


def _copy(jaxpr: Any, args: Sequence[Any] | None, scope: Any, eqns: list[JaxprEqn]) -> list[Any]:
    """Appends the equations, and returns the outputs.

    An inner jaxpr, which has `args` and a `scope`, gets new variables, as it may be called twice.
    """
    renamed = {} if args is None else dict(zip(jaxpr.invars, args, strict=True))

    def atoms(old: Sequence[Any]) -> Iterator[Any]:
        return (atom if type(atom) is Literal else renamed.get(atom, atom) for atom in old)

    for old in jaxpr.eqns:
        eqn = old.replace(invars=list(atoms(old.invars)))
        if args is not None:
            info = eqn.source_info.replace(name_stack=scope + eqn.source_info.name_stack)
            eqn = eqn.replace(
                outvars=[type(var)(var.aval) for var in eqn.outvars], source_info=info
            )
        results: Sequence[Any] = eqn.outvars
        if (body := _body(eqn)) is None:
            eqns.append(eqn)
        else:
            operands = eqn.invars[len(eqn.invars) - len(body.invars) :]
            results = _copy(body, operands, eqn.source_info.name_stack, eqns)
        renamed.update(zip(old.outvars, results, strict=True))
    return list(atoms(jaxpr.outvars))


def _body(eqn: JaxprEqn) -> Jaxpr | None:
    name, params = eqn.primitive.name, eqn.params
    if name not in ("jit", "cond") or equations.is_model(eqn) or is_moved_to_host(eqn.ctx):
        return None
    if name == "cond":  # optax.MultiSteps has one whose predicate is a constant.
        index = eqn.invars[0]
        is_known = isinstance(index, Literal) and not params.get("branches_platforms")
        closed = params["branches"][int(index.val)] if is_known else None  # type: ignore[union-attr]
    elif reading.has_shardings(eqn) or params.get("compiler_options_kvs"):
        closed = None
    else:  # Those of jax.numpy have one result, and are understood or not as a whole.
        closed = params["jaxpr"] if len(eqn.outvars) > 1 or equations.is_backward(eqn) else None
    return None if closed is None or closed.consts else closed.jaxpr
