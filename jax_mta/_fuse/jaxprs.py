"""Rearranges and compares jaxprs."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Var, jaxprs_in_params
from jax.interpreters import partial_eval as pe

_WIDE_DTYPES = {*map(np.dtype, ("float64", "complex128", "int64", "uint64"))}


def rebuilt(like: Jaxpr, invars: Any, outvars: Any, eqns: Sequence[Any]) -> Jaxpr:
    effects = frozenset().union(*(eqn.effects for eqn in eqns))
    return Jaxpr(
        [], list(invars), list(outvars), eqns, effects, like.debug_info.with_unknown_names()
    )


def without_dead_code(jaxpr: Jaxpr) -> Jaxpr:
    """It keeps all of its inputs."""
    return pe.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)[0]


def split_effects(jaxpr: Jaxpr) -> tuple[Jaxpr, Jaxpr]:
    """Splits a jaxpr that has only constants in two, the second of which has no effects.

    Collectives and callbacks have to be seen by the transformations around them. The first part
    has them, with all that they need. The second takes the constants and the first's results.
    """
    needed: set[Any] = set()
    early, late = [], []
    for eqn in reversed(jaxpr.eqns):
        if eqn.effects or (needed and not needed.isdisjoint(eqn.outvars)):
            needed.update(atom for atom in eqn.invars if isinstance(atom, Var))
            early.append(eqn)
        else:
            late.append(eqn)
    early, late = early[::-1], late[::-1]
    handed = [var for eqn in early for var in eqn.outvars if type(var) is Var]
    return (
        rebuilt(jaxpr, jaxpr.constvars, handed, early),
        rebuilt(jaxpr, [*jaxpr.constvars, *handed], jaxpr.outvars, late),
    )


def nested(jaxpr: Jaxpr) -> Iterator[Jaxpr]:
    """The jaxpr and all that are inside it, each once."""
    seen, pending = {jaxpr}, [jaxpr]
    while pending:
        yield (current := pending.pop())
        inner = {each for eqn in current.eqns for each in jaxprs_in_params(eqn.params)} - seen
        seen |= inner
        pending += inner


def needs_x64(jaxpr: Jaxpr) -> bool:
    eqns = (eqn for each in nested(jaxpr) for eqn in each.eqns)
    avals = (atom.aval for eqn in eqns for atom in (*eqn.invars, *eqn.outvars))
    return not _WIDE_DTYPES.isdisjoint(getattr(aval, "dtype", None) for aval in avals)


def lift_floats(jaxpr: Jaxpr) -> tuple[Jaxpr, list[Any]]:
    """Makes further operands of float literals, but for those that simplify a program."""
    lifted: dict[Any, tuple[Var, Any]] = {}

    def lift(atom: Any) -> Any:
        aval = atom.aval
        if type(atom) is not Literal or aval.shape or not jnp.issubdtype(aval.dtype, jnp.floating):
            return atom
        value = np.asarray(atom.val, aval.dtype)
        if value == 0 or abs(value) == 1:
            return atom
        return lifted.setdefault((aval, value.tobytes()), (Var(aval), value))[0]

    eqns = [eqn.replace(invars=list(map(lift, eqn.invars))) for eqn in jaxpr.eqns]
    invars = [*jaxpr.invars, *(var for var, _ in lifted.values())]
    return rebuilt(jaxpr, invars, jaxpr.outvars, eqns), [value for _, value in lifted.values()]


def form(item: Any) -> Hashable:
    """A key that is equal for two jaxprs, or two parameters of one, that compute the same."""
    if type(item) in (tuple, list):
        return tuple(map(form, item))
    if not isinstance(item, Jaxpr | ClosedJaxpr) or getattr(item, "consts", None):
        return item if isinstance(item, Hashable) else object()
    jaxpr: Any = getattr(item, "jaxpr", item)
    numbers = {var: number for number, var in enumerate([*jaxpr.constvars, *jaxpr.invars])}

    def atoms(each: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(
            (atom.aval, np.asarray(atom.val).tobytes()) if type(atom) is Literal else numbers[atom]
            for atom in each
        )

    eqns = []
    for index, eqn in enumerate(jaxpr.eqns):
        # A derivative's rule is a new function in each trace, and an eager call does not need it.
        has_rule = eqn.primitive.name in ("custom_jvp_call", "custom_vjp_call")
        params = [(k, form(v)) for k, v in eqn.params.items() if not has_rule or k == "call_jaxpr"]
        eqns.append((eqn.primitive, atoms(eqn.invars), *params))
        numbers.update((var, (index, place)) for place, var in enumerate(eqn.outvars))  # type: ignore[misc]
    return tuple(var.aval for var in jaxpr.invars), tuple(eqns), atoms(jaxpr.outvars)
