"""Runs a jaxpr that was traced on a mesh as plain code, on one device's whole matrices."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import (
    ClosedJaxpr,
    Jaxpr,
    JaxprEqn,
    Literal,
    Primitive,
    jaxprs_in_params,
    primitives,
)

from jax_mta._ir import jaxprs
from jax_mta._ir.operations import CONTROL_FLOW, FACTORIZATIONS
from jax_mta._stacks.lowering import has_no_mesh

# These only say where an array is.
_PLACEMENTS = "pvary", "reshard", "sharding_constraint", "layout_constraint", "jax_mta_label"
# Unrolled calls can run side by side. XLA 0.10.2 can also hang on a loop of one trip on a mesh.
_MAX_UNROLLED = 32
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


def _refuse_a_batch(_: int, is_mapped: Sequence[bool], index: jax.Array) -> tuple[jax.Array, bool]:
    if is_mapped[0]:
        raise NotImplementedError("each matrix takes a branch of its own, and would take them all")
    return index, False


_shared = jax.custom_batching.custom_vmap(lambda index: index)
_shared.def_vmap(_refuse_a_batch)


def _checked_cond(index: jax.Array, *args: Any, **params: Any) -> Any:
    names = {x.primitive.name for body in jaxprs_in_params(params) for x in jaxprs.all_eqns(body)}
    is_long = not names.isdisjoint(["dot_general", "while", "scan", *FACTORIZATIONS])
    return primitives.cond_p.bind(_shared(index) if is_long else index, *args, **params)


def reason_not_to_batch(jaxpr: Jaxpr, shared: int) -> str | None:
    """A trial shows whether each operation has a rule for vmap, and each long branch stays one."""
    avals = jaxprs.avals(jaxpr.invars)
    types = [*avals[:shared], *(x.update(shape=(2, *x.shape)) for x in avals[shared:])]
    function = functools.partial(evaluate, jaxpr, stand_ins={"cond": _checked_cond})
    try:
        with has_no_mesh():
            jax.eval_shape(
                jax.vmap(function, (None,) * shared + (0,) * len(avals[shared:])), *types
            )
    except NotImplementedError as error:
        return f"it cannot run under vmap ({error})"
    return None


def in_turn(primitive: Primitive, *args: jax.Array, **params: Any) -> Any:
    """Under vmap, the members run one after another."""
    one = jax.custom_batching.custom_vmap(functools.partial(primitive.bind, **params))

    @one.def_vmap
    def each(size: int, is_mapped: Sequence[bool], *args: jax.Array) -> tuple[Any, Any]:
        def member(number: Any) -> Any:
            return one(*(x[number] if own else x for x, own in zip(args, is_mapped, strict=True)))

        if size > _MAX_UNROLLED:
            results = jax.lax.map(member, np.arange(size, dtype=np.int32))
        else:
            results = jax.tree.map(lambda *xs: jnp.stack(xs), *map(member, range(size)))
        return results, jax.tree.map(lambda _: True, results)

    return one(*args)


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
