"""Those of XLA's simplifications that give a number where the operations as written would not.

A jitted step has always had their results, so a kernel has to give them too.
"""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax.core import ShapedArray

from jax_mta._fuse.graph import Graph, Node
from jax_mta._ir.operations import BOOL


def as_in_xla(graph: Graph, op: str, args: Sequence[Node], result: ShapedArray) -> Node | None:
    """What XLA computes in the place of this operation. None if that makes no such difference."""
    if op not in ("mul", "div", "log", "sqrt") or not jnp.issubdtype(result.dtype, jnp.floating):
        return None
    apply, first, last, zero = graph.apply, args[0], args[-1], graph.constant(0, result.dtype)
    if op == "mul":
        for flag, other in (first, last), (last, first):
            # A NaN times False is 0, unless that is one boolean for a whole array.
            is_cast = flag.op == "convert" and flag.args[0].dtype == BOOL
            if is_cast and (flag.shape or result.size == math.prod(flag.batch)):
                return apply("select", *flag.args, other, zero)
    if op == "sqrt":
        is_a_square = last.op == "mul" and last.args[0] is last.args[1]
        return apply("abs", last.args[0]) if is_a_square else None
    if op == "log" and last.op == "pow":
        base, exponent = last.args
        product = apply("mul", apply("log", apply("abs", base)), exponent)
        return apply("select", apply("eq", exponent, zero, dtype=BOOL), zero, product)
    # The rest keep an exponential from overflow. XLA does not look through a broadcast for them.
    if last.op != "exp" or first.shape != last.shape:
        return None
    if op == "log":
        return last.args[0]
    if first.op == "exp":
        return apply("exp", apply("add" if op == "mul" else "sub", *first.args, *last.args))
    return apply("mul", first, apply("exp", apply("neg", *last.args))) if op == "div" else None
