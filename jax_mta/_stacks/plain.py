"""Runs a jaxpr that was traced on a mesh as plain code, on one device's whole matrices."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from jax_mta._ir import jaxprs
from jax_mta._ir.operations import CONTROL_FLOW
from jax_mta._stacks.lowering import has_no_mesh

# These only say where an array is.
_PLACEMENTS = "pvary", "reshard", "sharding_constraint", "layout_constraint", "jax_mta_label"
# On a GPU, JAX's batched form of these is slower than a loop, beyond this side.
_MAX_BATCHED_SIDE = {"qr": 64}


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
        dtypes = (str(getattr(atom.aval, "dtype", "")) for atom in eqn.invars)
        if name == "rng_bit_generator" or any(x[:3] == "key" and x != "key<fry>" for x in dtypes):
            return "its kind of random keys gives other numbers in a batch"
    return None


def bare(aval: Any) -> ShapedArray:
    return ShapedArray(aval.shape, aval.dtype, weak_type=aval.weak_type)


def evaluate(closed: Jaxpr | ClosedJaxpr, *args: Any, on_gpu: bool) -> list[Any]:
    jaxpr = jaxprs.unclosed(closed)
    values = dict(zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True))
    values |= zip(jaxpr.invars[::-1], args[::-1], strict=False)

    def read(atoms: Sequence[jaxprs.Atom]) -> list[Any]:
        return [atom.val if isinstance(atom, Literal) else values[atom] for atom in atoms]

    for eqn in jaxpr.eqns:
        with eqn.ctx.manager, has_no_mesh():
            values.update(zip(eqn.outvars, _equation(eqn, read(eqn.invars), on_gpu), strict=True))
    return read(jaxpr.outvars)


def _equation(eqn: JaxprEqn, args: list[Any], on_gpu: bool) -> Sequence[Any]:
    name = eqn.primitive.name
    if name in _PLACEMENTS:
        return args
    if jaxprs.is_a_call(eqn):  # Derivatives have been taken, so their rules are not needed.
        body = eqn.params["call_jaxpr" if "call_jaxpr" in eqn.params else "jaxpr"]
        return evaluate(body, *args, on_gpu=on_gpu)
    params = {key: _parameter(value, on_gpu) for key, value in eqn.params.items()}
    bind: Any = functools.partial(eqn.primitive.bind, **params)
    if on_gpu and name in _MAX_BATCHED_SIDE and min(args[0].shape[-2:]) > _MAX_BATCHED_SIDE[name]:
        bind = jax.custom_batching.sequential_vmap(bind)
    return bind(*args) if eqn.primitive.multiple_results else [bind(*args)]


def _parameter(value: Any, on_gpu: bool) -> Any:
    if isinstance(value, jax.NamedSharding):
        return None
    if isinstance(value, tuple) and any(isinstance(x, Jaxpr | ClosedJaxpr) for x in value):
        return getattr(value, "_make", tuple)(_parameter(each, on_gpu) for each in value)
    if not isinstance(value, Jaxpr | ClosedJaxpr):
        return value
    types = (bare(var.aval) for var in jaxprs.unclosed(value).invars)
    new = jax.make_jaxpr(functools.partial(evaluate, value, on_gpu=on_gpu))(*types)
    return new if isinstance(value, ClosedJaxpr) else new.jaxpr
