"""Runs a jaxpr that was traced on a mesh as plain code, on one device's whole matrices."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Primitive, Var, jaxprs_in_params

from jax_mta._ir import jaxprs
from jax_mta._ir.operations import CONTROL_FLOW, FACTORIZATIONS
from jax_mta._stacks.lowering import has_no_mesh

# These only say where an array is.
_PLACEMENTS = "pvary", "reshard", "sharding_constraint", "layout_constraint", "jax_mta_label"
_OTHER_KEYS = "its kind of random keys gives other numbers in a batch"
# By a primitive's name, a function that takes its operands and parameters, and runs in its place.
StandIns = Mapping[str, Callable[..., Any]]


def reason_against(jaxpr: Jaxpr) -> str | None:
    """Why the function would not give a member of a stack what it gives one matrix."""
    for eqn in jaxprs.all_eqns(jaxpr):
        name = eqn.primitive.name
        if "axis_name" in eqn.params or "axis_index_groups" in eqn.params:
            return f"it has the collective {name}"
        if name.startswith("jax_mta") and "call" in eqn.params:
            return "it calls jax_mta"
        is_opaque = jaxprs.must_run_as_written(eqn) and name not in CONTROL_FLOW
        if is_opaque or name in ("shard_map", "pallas_call", "custom_partitioning", "device_put"):
            return f"it has {name}, which must run as it is written"
        if name == "rng_bit_generator" or _has_other_keys([*eqn.invars, *eqn.outvars]):
            return _OTHER_KEYS
    return _OTHER_KEYS if _has_other_keys([*jaxpr.invars, *jaxpr.outvars]) else None


def _has_other_keys(atoms: Sequence[jaxprs.Atom]) -> bool:
    dtypes = (str(getattr(atom.aval, "dtype", "")) for atom in atoms)
    return any(x[:3] == "key" and x != "key<fry>" for x in dtypes)


def branches_apart(jaxpr: Jaxpr, differs: Sequence[bool]) -> bool:
    """Whether members may take different long branches. Under vmap each would take all of them.

    `differs` says which inputs differ between the members.
    """
    varying = set(itertools.compress(jaxpr.invars, differs))
    for eqn in jaxpr.eqns:
        flags, name = [isinstance(x, Var) and x in varying for x in eqn.invars], eqn.primitive.name
        if not any(flags):
            continue
        varying.update(eqn.outvars)
        if name == "cond" and flags.pop(0) and any(map(_is_long, jaxprs_in_params(eqn.params))):
            return True
        for body in jaxprs_in_params(eqn.params):
            is_direct = name == "cond" or jaxprs.is_a_call(eqn)
            if branches_apart(body, flags if is_direct else [True] * len(body.invars)):
                return True
    return False


def _is_long(branch: Jaxpr) -> bool:
    names = {eqn.primitive.name for eqn in jaxprs.all_eqns(branch)}
    return not names.isdisjoint(["dot_general", "while", "scan", *FACTORIZATIONS])


def in_turn(primitive: Primitive, *args: jax.Array, **params: Any) -> Any:
    """Under vmap, the members run one after another."""
    return jax.custom_batching.sequential_vmap(functools.partial(primitive.bind, **params))(*args)


def bare(aval: Any) -> ShapedArray:
    return ShapedArray(aval.shape, aval.dtype, weak_type=aval.weak_type)


def evaluate(closed: Jaxpr | ClosedJaxpr, *args: Any, stand_ins: StandIns) -> list[Any]:
    jaxpr = jaxprs.unclosed(closed)
    values = dict(zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True))
    values |= zip(jaxpr.invars[::-1], args[::-1], strict=False)

    def read(atoms: Sequence[jaxprs.Atom]) -> list[Any]:
        return [_bare_value(atom) if isinstance(atom, Literal) else values[atom] for atom in atoms]

    for eqn in jaxpr.eqns:
        with eqn.ctx.manager, has_no_mesh():
            values.update(
                zip(eqn.outvars, _equation(eqn, read(eqn.invars), stand_ins), strict=True)
            )
    return read(jaxpr.outvars)


def _bare_value(literal: Literal) -> Any:
    """A literal's value can have a type of its own, which names the mesh."""
    (aval,) = jaxprs.avals([literal])
    if not hasattr(literal.val, "aval") or not isinstance(literal.val, np.ndarray):
        return literal.val
    return literal.val.item() if aval.weak_type else np.array(literal.val, aval.dtype)


def _equation(eqn: JaxprEqn, args: list[Any], stand_ins: StandIns) -> Sequence[Any]:
    name = eqn.primitive.name
    if name in _PLACEMENTS:
        return args
    if jaxprs.is_a_call(eqn):  # Derivatives have been taken, so their rules are not needed.
        body = eqn.params["call_jaxpr" if "call_jaxpr" in eqn.params else "jaxpr"]
        return evaluate(body, *args, stand_ins=stand_ins)
    params = {key: _parameter(value, stand_ins) for key, value in eqn.params.items()}
    results = stand_ins.get(name, eqn.primitive.bind)(*args, **params)
    return results if eqn.primitive.multiple_results else [results]


def _parameter(value: Any, stand_ins: StandIns) -> Any:
    if isinstance(value, jax.NamedSharding):
        return None
    if isinstance(value, tuple) and any(isinstance(x, Jaxpr | ClosedJaxpr) for x in value):
        return getattr(value, "_make", tuple)(_parameter(each, stand_ins) for each in value)
    if not isinstance(value, Jaxpr | ClosedJaxpr):
        return value
    types = (bare(var.aval) for var in jaxprs.unclosed(value).invars)
    new = jax.make_jaxpr(functools.partial(evaluate, value, stand_ins=stand_ins))(*types)
    return new if isinstance(value, ClosedJaxpr) else new.jaxpr
