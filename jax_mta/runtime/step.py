"""Runs an optimizer step on flat leaves: groups them, binds the primitive and leaves the notes."""

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_mta.runtime import deferred, primitive, reporting
from jax_mta.runtime.custom_call import DTYPE_CODES
from jax_mta.runtime.eligibility import lie_alike, math_dtype, reference_reason, widen
from jax_mta.runtime.step_call import LeafSpec, ResultType, StepCall, StepOp


class Leaf(NamedTuple):
    """One leaf's work. The parameter and the moments are None where there is none."""

    grad: jax.Array
    param: Any
    moments: tuple[Any, ...]
    flags: int
    update_type: ResultType
    moment_types: tuple[ResultType | None, ...]


class _Member(NamedTuple):
    position: int
    spec: LeafSpec
    arrays: tuple[Any, ...]


class _Group(NamedTuple):
    """What the leaves of one call have in common."""

    math: np.dtype
    factor_ids: tuple[int, ...]
    reference_reason: str | None


def run_step(op: StepOp, scalars: Any, leaves: Sequence[Leaf]) -> list[tuple[Any, ...]]:
    """Returns `(update, *new_moments)` for each leaf."""
    scalars = [jnp.asarray(scalar) for scalar in scalars]
    plain = all(scalar.ndim == 0 and not jnp.iscomplexobj(scalar) for scalar in scalars)
    scalar_reason = None if plain else "a hyperparameter is not a real scalar"

    groups = collections.defaultdict(list)
    factors_of = {}
    for position, leaf in enumerate(leaves):
        grad, factors = deferred.unscaled(leaf.grad)
        spec, arrays = _describe(op, leaf._replace(grad=grad), offer_param=plain)
        avals = [jax.typeof(array) for array in arrays if array is not None]
        dtypes = [aval.dtype for aval in avals] + [t.dtype for t in spec.types if t]
        reason = scalar_reason or reference_reason(avals)
        group = _Group(math_dtype(dtypes), tuple(map(id, factors)), reason)
        groups[group].append(_Member(position, spec, arrays))
        factors_of[group] = factors

    results: list[Any] = [None] * len(leaves)
    for group, members in groups.items():
        operands = [widen(scalar, group.math) for scalar in scalars]
        for factor in factors_of[group]:
            operands[0] *= factor.astype(group.math)
        operands += [array for member in members for array in member.arrays if array is not None]
        eager = not any(isinstance(operand, jax.core.Tracer) for operand in operands)
        call = StepCall(op, group.math, tuple(member.spec for member in members), eager)
        if group.reference_reason:
            reporting.log_reference(op.name, [group.reference_reason] * len(members))
            flat = call.reference(*operands)
        else:
            flat = primitive.bind(call, *operands)
        for member, (update, new_param, *moments) in zip(
            members, call.split_results(flat), strict=True
        ):
            if new_param is not None:
                deferred.note_applied(update, member.arrays[1], new_param)
            results[member.position] = (update, *moments)
    return results


def _describe(op: StepOp, leaf: Leaf, offer_param: bool) -> tuple[LeafSpec, tuple[Any, ...]]:
    param_type = _new_param_type(leaf) if offer_param else None
    param = leaf.param if param_type or leaf.flags & op.param_flags else None
    arrays = (leaf.grad, param, *leaf.moments)
    types = (leaf.update_type, param_type, *leaf.moment_types)
    given = tuple(array is not None for array in arrays)
    return LeafSpec(leaf.flags, given, tuple(t is not None for t in types), types), arrays


def _new_param_type(leaf: Leaf) -> ResultType | None:
    """The type of `param + update` in the parameter's dtype, if the kernel should offer it."""
    # Nothing would drop an unused new parameter from an eager call.
    if not isinstance(leaf.param, jax.core.Tracer):
        return None
    param, update = jax.typeof(leaf.param), leaf.update_type
    if not {param.dtype, update.dtype} <= DTYPE_CODES.keys():
        return None
    if not lie_alike(param, jax.typeof(leaf.grad)):
        return None
    # A weak type would make JAX add in the narrower dtype.
    if (param.weak_type or update.weak) and param.dtype != update.dtype:
        return None
    return ResultType(param.dtype, param.weak_type and update.weak)
