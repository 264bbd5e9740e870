"""Helpers that inspect, rearrange and compare jaxprs."""

import functools
import graphlib
import heapq
import itertools
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import TypeAlias, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params
from jax.interpreters import partial_eval as pe
from jax.sharding import Sharding

from jax_mta._ir.operations import CONTROL_FLOW

Atom: TypeAlias = Var | Literal

_CALLS = {"jit", "remat2", "closed_call", "custom_jvp_call", "custom_vjp_call"}
_WIDE_DTYPES = {*map(np.dtype, ("float64", "complex128", "int64", "uint64"))}


def avals(*atoms: Iterable[Atom]) -> list[ShapedArray]:
    """The types of all these atoms, which the caller knows or checks to be arrays."""
    return cast("list[ShapedArray]", [atom.aval for each in atoms for atom in each])


def variables(atoms: Iterable[Atom]) -> Iterator[Var]:
    return (atom for atom in atoms if isinstance(atom, Var))


def build(
    like: Jaxpr, invars: Iterable[Var], outvars: Iterable[Atom], eqns: list[JaxprEqn]
) -> Jaxpr:
    effects = frozenset().union(*(eqn.effects for eqn in eqns))
    debug_info = like.debug_info.with_unknown_names()
    return Jaxpr([], list(invars), list(outvars), eqns, effects, debug_info)


def has_shardings(jit: JaxprEqn) -> bool:
    shardings = (*jit.params.get("in_shardings", ()), *jit.params.get("out_shardings", ()))
    return any(isinstance(sharding, Sharding) for sharding in shardings)


def is_a_call(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name in _CALLS


def called(eqn: JaxprEqn) -> Jaxpr | ClosedJaxpr | None:
    """The body of an equation that does nothing but run it."""
    if not is_a_call(eqn) or has_shardings(eqn):
        return None
    return eqn.params["call_jaxpr" if "call_jaxpr" in eqn.params else "jaxpr"]


def must_run_as_written(eqn: JaxprEqn) -> bool:
    """Whether it has effects, runs code that JAX cannot see, or has control flow of its own."""
    name = eqn.primitive.name
    return name in (*CONTROL_FLOW, "ffi_call") or "callback" in name or bool(eqn.effects)


def walk(jaxpr: Jaxpr) -> Iterator[Jaxpr]:
    """Yields the jaxpr and every jaxpr nested in it, each once."""
    seen, pending = {jaxpr}, [jaxpr]
    while pending:
        yield (current := pending.pop())
        inner = {each for eqn in current.eqns for each in jaxprs_in_params(eqn.params)} - seen
        seen |= inner
        pending += inner


def all_eqns(*jaxprs: Jaxpr) -> Iterator[JaxprEqn]:
    return (eqn for jaxpr in jaxprs for each in walk(jaxpr) for eqn in each.eqns)


def needs_x64(jaxpr: Jaxpr) -> bool:
    atoms = (atom for eqn in all_eqns(jaxpr) for atom in (*eqn.invars, *eqn.outvars))
    return not _WIDE_DTYPES.isdisjoint(getattr(atom.aval, "dtype", None) for atom in atoms)


def hoist_floats(jaxpr: Jaxpr) -> tuple[Jaxpr, list[np.ndarray]]:
    """Turns float literals into extra inputs. 0, 1 and -1 stay, as they simplify a program."""
    hoisted: dict[Hashable, tuple[Var, np.ndarray]] = {}

    def hoist(atom: Atom, aval: ShapedArray) -> Atom:
        if type(atom) is not Literal or aval.shape or not jnp.issubdtype(aval.dtype, jnp.floating):
            return atom
        value = np.asarray(atom.val, aval.dtype)
        if value == 0 or abs(value) == 1:
            return atom
        return hoisted.setdefault((aval, value.tobytes()), (Var(aval), value))[0]

    eqns = [e.replace(invars=list(map(hoist, e.invars, avals(e.invars)))) for e in jaxpr.eqns]
    invars = [*jaxpr.invars, *(var for var, _ in hoisted.values())]
    return build(jaxpr, invars, jaxpr.outvars, eqns), [value for _, value in hoisted.values()]


def value_of(literal: Literal) -> Hashable:
    return literal.aval, np.asarray(literal.val).tobytes()


def structural_key(item: object) -> Hashable:
    """A key that is equal for two jaxprs, or two equation parameters, of the same structure."""
    if type(item) is tuple or type(item) is list:
        return tuple(map(structural_key, item))
    if not isinstance(item, Jaxpr | ClosedJaxpr) or getattr(item, "consts", None):
        return item if isinstance(item, Hashable) else object()
    jaxpr = unclosed(item)
    names: dict[Var, Hashable] = {v: n for n, v in enumerate([*jaxpr.constvars, *jaxpr.invars])}

    def key(atom: Atom) -> Hashable:
        return names[atom] if isinstance(atom, Var) else value_of(atom)

    eqns = []
    for index, eqn in enumerate(jaxpr.eqns):
        # A custom derivative is a new function in each trace, and an eager call does not need it.
        has_rule = eqn.primitive.name in ("custom_jvp_call", "custom_vjp_call")
        params = {"call_jaxpr": eqn.params["call_jaxpr"]} if has_rule else eqn.params
        own = structural_key(list(params.items()))
        eqns.append((eqn.primitive, eqn.ctx, *map(key, eqn.invars), own))
        names.update((var, (index, place)) for place, var in enumerate(eqn.outvars))
    return tuple(avals(jaxpr.invars)), tuple(eqns), tuple(map(key, jaxpr.outvars))


def unclosed(jaxpr: Jaxpr | ClosedJaxpr) -> Jaxpr:
    return cast(Jaxpr, getattr(jaxpr, "jaxpr", jaxpr))


def without_constants(closed: ClosedJaxpr) -> Jaxpr:
    """Puts a jaxpr that has constants inside a call, which holds them."""
    if not closed.consts:
        return unclosed(closed)
    jitted = jax.jit(functools.partial(jax.core.eval_jaxpr, unclosed(closed), closed.consts))
    return unclosed(jax.make_jaxpr(jitted)(*closed.in_avals))


def without_dead_code(jaxpr: Jaxpr) -> Jaxpr:
    return pe.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)[0]


def with_replacements(jaxpr: Jaxpr, new: Mapping[JaxprEqn, JaxprEqn]) -> Jaxpr:
    """Several equations may have one replacement. The rest keep their order as far as they can."""
    places = {new.get(eqn, eqn): place for place, eqn in enumerate(jaxpr.eqns)}
    producers = {var: place for eqn, place in places.items() for var in eqn.outvars}
    by_place, sorter = (
        {place: eqn for eqn, place in places.items()},
        graphlib.TopologicalSorter[int](),
    )
    for eqn, place in places.items():
        sorter.add(place, *(producers[var] for var in variables(eqn.invars) if var in producers))
    for before, after in itertools.pairwise(place for eqn, place in places.items() if eqn.effects):
        sorter.add(after, before)
    sorter.prepare()
    ready, eqns = list[int](), []
    while sorter.is_active():
        for place in sorter.get_ready():
            heapq.heappush(ready, place)
        eqns.append(by_place[place := heapq.heappop(ready)])
        sorter.done(place)
    return jaxpr.replace(eqns=eqns)
