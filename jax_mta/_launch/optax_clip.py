"""Moves the scaling of Optax's clip into a step's kernel, so that XLA writes no clipped copy."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from jax_mta._launch.custom_call import Operand, Target, emit_jax
from jax_mta._launch.dataflow.bypass import constrained_like
from jax_mta._launch.dataflow.values import operands_of, producer_of
from jax_mta._launch.elementwise_types import PlacedLeaf


class _Clip(NamedTuple):
    """The MLIR values of `select(within, raw, raw / norm * limit)`. All but `raw` are scalars."""

    raw: ir.Value
    within: ir.Value
    norm: ir.Value
    limit: ir.Value


def _identity(scalar: ir.Value) -> Hashable:
    """Equal for scalars that are surely equal. JAX repeats a constant or a cast at each use."""
    if (producer := producer_of(scalar)) and producer.name == "stablehlo.constant":
        return producer.attributes["value"]
    cast = operands_of(scalar, "convert")
    return (scalar.type, _identity(cast[0])) if cast else scalar


def _match(gradient: ir.Value) -> _Clip | None:
    if not (selected := operands_of(gradient, "select")):
        return None
    within, raw, scaled = selected
    product = operands_of(scaled, "multiply")
    quotient = operands_of(product[0], "divide") if product else []
    if not quotient or quotient[0] != raw:
        return None
    arrays = within, quotient[1], product[1]
    clip = _Clip(raw, *((operands_of(each, "broadcast_in_dim") or [each])[0] for each in arrays))
    return clip if all(each.type.rank == 0 for each in clip[1:]) and _is_by_norm(clip) else None


def _is_by_norm(clip: _Clip) -> bool:
    """Whether `norm` is a square root, and `within` says that such a root is below `limit`.

    A finite root is below 2e19, so `limit / norm` does not underflow for limits above 1e-18.
    """
    compare = producer_of(clip.within)
    if compare is None or compare.name != "stablehlo.compare":
        return False
    return (
        stablehlo.ComparisonDirectionAttr(compare.attributes["comparison_direction"]).value == "LT"
        and all(operands_of(norm, "sqrt") for norm in (compare.operands[0], clip.norm))
        and _identity(compare.operands[1]) == _identity(clip.limit)
    )


def absorb(target: Target, grad_scale: Operand, leaves: Sequence[PlacedLeaf]) -> Operand:
    """If one clip is behind all the gradients, passes them unclipped, and returns their scale."""
    aval, gradients = grad_scale.aval, [leaf.operands[0] for leaf in leaves]
    if target.mesh or aval.ndim:
        return grad_scale
    # Optax rounds a narrower gradient twice, which the kernel would not.
    wide = [each for each in gradients if each and each.aval.dtype == aval.dtype]
    clips = [clip for each in wide if (clip := _match(each.value))]
    if len(clips) < len(leaves) or len({tuple(map(_identity, clip[1:])) for clip in clips}) > 1:
        return grad_scale
    for leaf, gradient, clip in zip(leaves, wide, clips, strict=True):
        leaf.operands[0] = Operand(constrained_like(clip.raw, gradient.value), gradient.aval)
        leaf.has_optax_clip = True

    def rescale(scale: jax.Array, *scalars: jax.Array) -> list[jax.Array]:
        within, norm, limit = scalars
        return [jnp.where(within, scale, scale * (limit / norm))]

    scalars = map(Operand, clips[0][1:], (aval.update(dtype=jnp.dtype(bool)), aval, aval))
    return Operand(emit_jax(target.ctx, rescale, [grad_scale, *scalars])[0], aval)
