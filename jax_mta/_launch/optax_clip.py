"""Takes the scaling of Optax's clip into a step's kernel. XLA would write a clipped copy for it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_mta._launch.custom_call import Operand, Target, emit_jax
from jax_mta._launch.producers import constrained_like, is_less_than, operands_of, scalar_identity

if TYPE_CHECKING:
    from jax_mta._launch.kernel_call import PlacedLeaf


class _Clip(NamedTuple):
    """The MLIR values of `select(within, raw, raw / norm * limit)`. All but `raw` are scalars."""

    raw: Any
    within: Any
    norm: Any
    limit: Any

    def scalars(self) -> list[Any]:
        return list(map(scalar_identity, self[1:]))


def _scalar_in(value: Any) -> Any:
    (source,) = operands_of(value, "broadcast_in_dim") or [value]
    return source if source.type.rank == 0 else None


def _clip_behind(gradient: Any) -> _Clip | None:
    if not (selected := operands_of(gradient, "select")):
        return None
    within, raw, scaled = selected
    product = operands_of(scaled, "multiply")
    quotient = product and operands_of(product[0], "divide")
    if not quotient or quotient[0] != raw:
        return None
    clip = _Clip(raw, _scalar_in(within), _scalar_in(quotient[1]), _scalar_in(product[1]))
    return clip if all(clip) and _shrinks_by_a_root(clip) else None


def _shrinks_by_a_root(clip: _Clip) -> bool:
    """A finite root is below 2e19, so a clip's `limit / norm` is normal for limits above 1e-18."""
    compared = operands_of(clip.within, "compare")
    return (
        is_less_than(clip.within)
        and all(operands_of(norm, "sqrt") for norm in (compared[0], clip.norm))
        and scalar_identity(compared[1]) == scalar_identity(clip.limit)
    )


def absorb(target: Target, grad_scale: Operand, leaves: Sequence[PlacedLeaf]) -> Operand:
    """If one clip is behind all the gradients, passes them raw, and returns their new scale."""
    if target.mesh or grad_scale.aval.ndim:
        return grad_scale
    clips: list[_Clip] = []
    for leaf in leaves:
        gradient = leaf.operands[0]
        # Optax rounds a narrower gradient twice, which the kernel would not.
        is_wide = gradient and gradient.aval.dtype == grad_scale.aval.dtype
        clip = is_wide and _clip_behind(gradient.value)
        if not clip or (clips and clip.scalars() != clips[0].scalars()):
            return grad_scale
        clips.append(clip)
    for leaf, clip in zip(leaves, clips, strict=True):
        raw = constrained_like(clip.raw, leaf.operands[0].value)
        leaf.operands[0], leaf.has_optax_clip = leaf.operands[0]._replace(value=raw), True

    def rescale(scale: jax.Array, within: jax.Array, norm: jax.Array, limit: jax.Array) -> Any:
        return [jnp.where(within, scale, scale * (limit / norm))]

    aval = grad_scale.aval
    scalars = map(Operand, clips[0][1:], (aval.update(dtype=jnp.dtype(bool)), aval, aval))
    return Operand(emit_jax(target.ctx, rescale, [grad_scale, *scalars])[0], aval)
