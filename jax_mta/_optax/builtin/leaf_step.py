"""Runs an optimizer step on flat leaves: groups them, runs the calls and leaves the notes."""

import collections
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.typing import ArrayLike

from jax_mta._base import sharding
from jax_mta._base.dtypes import HALF_DTYPES, ResultType, math_dtype
from jax_mta._base.eligibility import PLACED_APART, reference_reason
from jax_mta._base.reporting import Name
from jax_mta._base.sharding import Axes
from jax_mta._ir.rule import FLAG_MASK, Rule
from jax_mta._launch import elementwise
from jax_mta._launch.elementwise import LeafSpec, Member, Op
from jax_mta._optax import deferred
from jax_mta._optax.builtin import trust_ratio
from jax_mta._optax.formats import rounding
from jax_mta._optax.grouping import LeafGroup

# As in ffi/core/step.h. A step's arrays are the gradient, the parameter, then the moments.
_PARAM = 1
COUPLED_DECAY = 1 << 5


def reads_param(rule: Rule, flags: int) -> bool:
    return bool(flags & (COUPLED_DECAY | trust_ratio.TRUSTED)) or rule.reads_param(flags)


@dataclasses.dataclass(frozen=True)
class _StepOp(Op):
    """The Python twin of `Step` in ffi/core/step.h, which adds to a rule what all of them share."""

    name: str
    rule: Rule
    may_skip: bool
    mostly_skips: bool = False
    unbiased: tuple[bool, ...] = ()  # For each moment, whether it has a threshold to be rounded at.
    limits_spikes: bool = False

    is_step, gradient = True, 0

    def needs(self, spec: LeafSpec, array: int) -> bool:
        return array != _PARAM or spec.wanted[_PARAM] or reads_param(self.rule, spec.flags)

    def evaluate(self, scalars: Sequence[Any], spec: LeafSpec, arrays: list[Any]) -> list[Any]:
        grad_scale, skip, coupled_decay, limit, *own = scalars
        thresholds, own = own[: len(self.unbiased)], own[len(self.unbiased) :]
        grad, param, *old = arrays
        if self.may_skip and grad is not None:
            # The results are dropped, but a NaN or a root of zero would still spoil a derivative.
            grad, grad_scale = (jnp.where(skip != 0, 1, x) for x in (grad, grad_scale))
        grad = 0 if grad is None else grad * grad_scale
        if spec.flags & COUPLED_DECAY:
            grad += coupled_decay * param
        if self.limits_spikes and isinstance(grad, jax.Array) and not jnp.iscomplexobj(grad):
            grad = _limited(grad, limit)
        flags = spec.flags & FLAG_MASK
        update, *new = self.rule.update(self.rule.scalars(*own), flags, grad, param, *old)
        for number, stored in enumerate(spec.types[2:]):
            if self.unbiased[number] and stored and stored.dtype in HALF_DTYPES:
                new[number] = rounding.round_at(stored.dtype, thresholds[number], new[number])
        if self.may_skip:
            update = jnp.where(skip != 0, 0, update)
            pairs = zip(old, new, strict=True)
            new = [b if a is None else jnp.where(skip != 0, a, b) for a, b in pairs]
        if not spec.wanted[_PARAM]:
            return [update, None, *new]
        return [update, param + spec.types[0].cast(update), *new]


@jax.jit
def _limited(grad: jax.Array, limit: jax.Array) -> jax.Array:
    """A second moment that had overflowed would stop its element for good."""
    is_a_spike = jnp.isfinite(grad) & (jnp.abs(grad) > limit)
    return sharding.where(is_a_spike, jnp.where(grad < 0, -limit, limit), grad)


class Step(NamedTuple):
    rule: Rule
    scalars: Any  # Of the class `rule.scalars`.
    maximize: bool = False
    coupled_decay: ArrayLike = 0.0
    trust: trust_ratio.TrustRatio | None = None
    count: jax.Array | None = None  # type: ignore[assignment]
    decays: Mapping[str, object] = {}  # As in `Recipe`.
    limits_spikes: bool = False


class StepLeaf(NamedTuple):
    """One leaf's work. The parameter and the moments are None where there is none."""

    grad: jax.Array
    param: jax.Array | None
    moments: tuple[jax.Array | None, ...]
    flags: int
    update_type: ResultType
    moment_types: tuple[ResultType | None, ...]
    name: Name


def grouped(step: Step, leaves: Sequence[StepLeaf]) -> dict[LeafGroup, dict[int, Member]]:
    """The leaves that can share a call, by their positions."""
    trust_settings = (step.trust.coefficient, step.trust.eps) if step.trust else ()
    settings = list(map(jnp.asarray, (*step.scalars, step.coupled_decay, *trust_settings)))
    real_scalars = all(value.ndim == 0 and not jnp.iscomplexobj(value) for value in settings)
    varying = sharding.varying_axes(settings)

    groups = collections.defaultdict[LeafGroup, dict[int, Member]](dict)
    for position, leaf in enumerate(leaves):
        group, member = _describe(step.rule, leaf, varying, real_scalars=real_scalars)
        groups[group][position] = member
    return groups


def run_step(step: Step, leaves: Sequence[StepLeaf]) -> list[tuple[jax.Array, ...]]:
    """Returns `(update, *new_moments)` for each leaf."""
    results: list[tuple[jax.Array, ...]] = [()] * len(leaves)
    for group, members in grouped(step, leaves).items():
        run, own = runner(step, group), [*members.values()]
        if step.trust:
            outputs = trust_ratio.run_twice(run, step.trust, step.scalars, own, group.math)
        else:
            outputs = run(step.scalars, own)[0]
        for position, (update, _, *moments) in zip(members, outputs, strict=True):
            leaf = leaves[position]
            for new, kept in zip((update, *moments), (None, *leaf.moments), strict=True):
                deferred.note_frozen(new, kept, group.skips)
            results[position] = (update, *moments)
    return results


def runner(step: Step, group: LeafGroup) -> Callable[..., trust_ratio.Results]:
    """Returns a function that makes one call, from the rule's scalars and members of the group."""
    grad_scale, skip = group.grad_scale(-1.0 if step.maximize else 1.0), group.skip()
    mostly_skips = any(map(deferred.is_mostly_set, group.skips))
    limit = 2.0 ** (jnp.finfo(group.math).maxexp // 2 - 2) if step.limits_spikes else jnp.inf

    def run(own: tuple, members: Sequence[Member], *, norms: bool = False) -> trust_ratio.Results:
        unbiased = _unbiased(step, members)
        op = _StepOp(
            step.rule.name, step.rule, bool(group.skips), mostly_skips, unbiased, step.limits_spikes
        )
        threshold = rounding.threshold(step.count) if any(unbiased) else -1.0  # type: ignore[arg-type]
        thresholds = [threshold if is_so else -1.0 for is_so in unbiased]
        scalars = [grad_scale, skip, step.coupled_decay, limit, *thresholds, *own]
        return elementwise.run(
            op, group.math, scalars, members, group.reference_reason, norms=norms
        )

    return run


def _unbiased(step: Step, members: Sequence[Member]) -> tuple[bool, ...]:
    """The moments that would stall. The others are rounded to the nearest, as in Optax."""
    found = {member.spec.types[2:] for member in members if step.count is not None}
    return tuple(
        any(x[i] and rounding.stalls(step.decays.get(name), x[i].dtype) for x in found)
        for i, name in enumerate(step.rule.moments)
    ) or (False,)


def _describe(
    rule: Rule, leaf: StepLeaf, varying: Axes, *, real_scalars: bool
) -> tuple[LeafGroup, Member]:
    """Finds the arrays behind a leaf's notes, and the group of leaves that can share its call."""
    origin, param_origin = deferred.origin(leaf.grad), deferred.param_origin(leaf.param)
    grad, param = origin.raw, param_origin.raw if reads_param(rule, leaf.flags) else None
    moments = [moment for moment in leaf.moments if moment is not None]

    arrays = [array for array in (grad, param, *moments) if array is not None]
    # The new parameter is asked for only when the finished jaxpr shows that the update is added.
    types = (leaf.update_type, None, *leaf.moment_types)
    declared = origin.state_sharding or param_origin.state_sharding or sharding.of_concrete(arrays)
    mesh = None if declared is None else declared.mesh
    with_grad = sharding.varying_axes([grad, *origin.factors, *origin.skips])
    varying |= with_grad | sharding.varying_axes(arrays)
    avals = [jax.typeof(array) for array in arrays]

    reason = reference_reason(avals) if real_scalars else "a hyperparameter is not a real scalar"
    if not reason and not _keeps_placements(grad, moments, avals, with_grad, varying):
        reason = PLACED_APART
    math = math_dtype([aval.dtype for aval in avals] + [t.dtype for t in types if t])
    group = LeafGroup(math, origin.factors, origin.skips, mesh, varying, reason)
    all_arrays = (grad, param, *leaf.moments)
    return group, Member.of(leaf.flags, all_arrays, types, sharding=declared, name=leaf.name)


def _keeps_placements(
    grad: jax.Array,
    moments: Sequence[jax.Array],
    avals: Sequence[ShapedArray],
    varying_with_grad: Axes,
    varying: Axes,
) -> bool:
    """A kernel's results share one sharding, while Optax's moments follow the gradient alone."""
    spec = sharding.merged_spec(avals)
    return all(
        sharding.merged_spec([jax.typeof(grad), jax.typeof(moment)]) == spec
        and varying_with_grad | sharding.varying_axes([moment]) == varying
        for moment in moments
    )
