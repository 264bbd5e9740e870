"""The list operations that have operands or options."""

from typing import Any

from jax.typing import DTypeLike

from jax_mta._foreach import table
from jax_mta._foreach.mapping import is_scalar, map_tree


def _unless_one(name: str, factor: Any) -> dict[str, Any]:
    return {} if type(factor) is int and factor == 1 else {name: factor}


def add(tree: Any, other: Any, *, alpha: Any = 1) -> Any:
    """`tree + alpha * other`.

    >>> print(add({"w": 1.0}, {"w": 3.0}, alpha=0.5)["w"])
    2.5
    """
    return map_tree("add", table.ADD, tree, {"other": other} | _unless_one("alpha", alpha))


def sub(tree: Any, other: Any, *, alpha: Any = 1) -> Any:
    """`tree - alpha * other`."""
    return map_tree("sub", table.SUB, tree, {"other": other} | _unless_one("alpha", alpha))


def mul(tree: Any, other: Any) -> Any:
    """`tree * other`."""
    return map_tree("mul", table.MUL, tree, {"other": other})


def div(tree: Any, other: Any) -> Any:
    """`tree / other`."""
    return map_tree("div", table.DIV, tree, {"other": other})


def pow(base: Any, exponent: Any) -> Any:
    """`base ** exponent`. Either may be the scalar."""
    if is_scalar(base) and not is_scalar(exponent):
        return map_tree("pow", table.POW_OF_BASE, exponent, {"base": base})
    return map_tree("pow", table.POW, base, {"exponent": exponent})


def maximum(tree: Any, other: Any) -> Any:
    """`jnp.maximum` of each leaf and `other`. A NaN in either gives NaN."""
    return map_tree("maximum", table.MAXIMUM, tree, {"other": other})


def minimum(tree: Any, other: Any) -> Any:
    """`jnp.minimum` of each leaf and `other`. A NaN in either gives NaN."""
    return map_tree("minimum", table.MINIMUM, tree, {"other": other})


def clamp_min(tree: Any, other: Any) -> Any:
    """Raises each element to at least `other`: the same as `maximum`."""
    return map_tree("clamp_min", table.MAXIMUM, tree, {"other": other})


def clamp_max(tree: Any, other: Any) -> Any:
    """Lowers each element to at most `other`: the same as `minimum`."""
    return map_tree("clamp_max", table.MINIMUM, tree, {"other": other})


def addcmul(tree: Any, first: Any, second: Any, value: Any = 1) -> Any:
    """`tree + value * (first * second)`."""
    operands = {"first": first, "second": second} | _unless_one("value", value)
    return map_tree("addcmul", table.ADDCMUL, tree, operands)


def addcdiv(tree: Any, first: Any, second: Any, value: Any = 1) -> Any:
    """`tree + value * (first / second)`."""
    operands = {"first": first, "second": second} | _unless_one("value", value)
    return map_tree("addcdiv", table.ADDCDIV, tree, operands)


def lerp(tree: Any, end: Any, weight: Any) -> Any:
    """`tree + weight * (end - tree)`. A moving average is `lerp(average, params, 1 - decay)`."""
    return map_tree("lerp", table.LERP, tree, {"end": end, "weight": weight})


def zeros_like(tree: Any) -> Any:
    """Zeros in each leaf's shape and dtype. The leaves are not read."""
    return map_tree("zeros_like", table.ZEROS_LIKE, tree)


def copy(tree: Any, dtype: DTypeLike | None = None) -> Any:
    """The leaves in new arrays, cast to `dtype` if there is one."""
    return map_tree("copy", table.COPY, tree, dtype_of=None if dtype is None else lambda _: dtype)
