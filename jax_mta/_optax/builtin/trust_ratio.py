"""The two passes of LAMB and LARS: one measures each leaf's step, and one takes it, scaled."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_mta._base.dtypes import ResultType, widen
from jax_mta._launch.elementwise import Member, PerLeaf
from jax_mta._launch.reduction import norm_from

# Marks the leaves whose step is scaled. It is above the flags that a kernel sees.
TRUSTED = 1 << 6

Results = tuple[list[list[jax.Array]], jax.Array]  # Each leaf's, and its sums of squares.


class TrustRatio(NamedTuple):
    coefficient: ArrayLike
    eps: ArrayLike
    # With these values for its scalars, the rule's update is the direction that is measured.
    measuring: Mapping[str, float]
    # The name of the scalar that the ratio multiplies.
    scaled: str
    # The rule's flags, such as momentum, that the measuring pass turns off. It reads no moments.
    later_flags: int = 0
    # The rule's flag for moments that the first pass has advanced.
    advanced_flag: int = 0


def run_twice(
    run: Callable[..., Results],
    trust: TrustRatio,
    scalars: Any,
    members: Sequence[Member],
    math: np.dtype,
) -> list[list[jax.Array]]:
    """`run(scalars, members, norms)` is `elementwise.run`. Returns each member's results."""
    trusted = [i for i, member in enumerate(members) if member.spec.flags & TRUSTED]
    if not trusted:
        return run(scalars, members)[0]
    firsts = [_first_pass(members[i], trust, math) for i in trusted]
    first_results, norms = run(scalars._replace(**trust.measuring), firsts, norms=True)

    seconds, advanced = list(members), {}
    for scalar_set, (i, (_, _, *moments)) in enumerate(zip(trusted, first_results, strict=True), 1):
        spec, arrays = members[i]
        spec = spec._replace(flags=spec.flags & ~TRUSTED, scalar_set=scalar_set)
        if all(moment is not None for moment in moments):
            advanced[i], arrays = moments, (None, arrays[1], *moments)
            spec = spec._replace(
                flags=spec.flags | trust.advanced_flag,
                given=(False, *spec.given[1:]),
                wanted=spec.wanted[:2] + (False,) * len(moments),
            )
        seconds[i] = Member(spec, arrays)

    scaled = _scaled_by_ratios(getattr(scalars, trust.scaled), norms, trust)
    results, _ = run(scalars._replace(**{trust.scaled: PerLeaf(scaled)}), seconds)
    for i, moments in advanced.items():
        results[i][2:] = moments
    return results


def _first_pass(member: Member, trust: TrustRatio, math: np.dtype) -> Member:
    spec, (grad, param, *moments) = member
    absent = [None] * len(moments)
    # The second pass may start from stored moments only if storing them rounds nothing. Otherwise
    # it does the whole step again.
    advances = trust.advanced_flag and all(t.dtype == math for t in spec.types[2:])
    first = Member.of(
        spec.flags & ~(TRUSTED | trust.later_flags),
        (grad, param, *(absent if trust.later_flags else moments)),
        (None, None, *(spec.types[2:] if advances else absent)),
        sharding=spec.sharding,
        name=spec.name,
    )
    return first._replace(spec=first.spec._replace(types=(ResultType(math), *first.spec.types[1:])))


def _scaled_by_ratios(value: ArrayLike, sums: jax.Array, trust: TrustRatio) -> jax.Array:
    """A vector: `value` for the leaves that are not scaled, then `value * ratio` for each other."""
    settings = [widen(jnp.asarray(x), sums.dtype) for x in (value, *trust[:2])]
    value, coefficient, eps = settings
    padded = jnp.pad(sums, ((1, 0), (0, 0)))
    # A hyperparameter that is an array broadcasts against the leaf.
    padded = padded.reshape(-1, 4, *[1] * max(setting.ndim for setting in settings))
    step_norm, param_norm = (norm_from(padded[:, i], padded[:, i + 1]) for i in (0, 2))
    has_zero = (step_norm == 0) | (param_norm == 0)
    # The inner `where` keeps the derivative finite at a norm of zero.
    ratio = coefficient * param_norm / jnp.where(has_zero, 1, step_norm + eps)
    return value * jnp.where(has_zero, 1, ratio)
