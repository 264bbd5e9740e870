"""Finds the loops and shard_maps around the code that is being lowered.

They are not in the module yet, so only the lowering rules that are running know of them.
"""

import traceback
from collections.abc import Iterator

from jax.extend.core import primitives
from jax.interpreters import mlir

from jax_mta._base.sharding import Axes


def _running_rules() -> Iterator[mlir.LoweringRuleContext]:
    """The innermost comes first."""
    values = (v for frame, _ in traceback.walk_stack(None) for v in frame.f_locals.values())
    return (value for value in values if type(value) is mlir.LoweringRuleContext)


def is_in_a_loop() -> bool:
    loops = primitives.scan_p, primitives.while_p
    return any(rule.primitive in loops for rule in _running_rules())


def of_innermost_shard_map(axes: Axes) -> Axes:
    """Those of these manual axes that no outer shard_map has made manual."""
    for rule in _running_rules():
        if rule.primitive is not None and rule.primitive.name == "shard_map":
            return axes.difference(getattr(rule.module_context.axis_context, "manual_axes", ()))
    return frozenset()
