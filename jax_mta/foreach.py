"""Operations on all leaves of a pytree in a few launches, in place where the tree is donated.

A second operand is a tree of the same structure, whose leaves are scalars or have the shapes of the
first tree's, or else one scalar for all leaves. `alpha` and `value` are one scalar, or a tree of
scalars. A leaf that is None stays None.

Values and dtypes follow `jax.numpy`, so `sign` keeps a NaN, where PyTorch gives 0. Half types are
computed in f32 and rounded once, and transcendental functions may differ in the last bits. XLA runs
integer and complex leaves, and on a CPU the transcendental functions of large leaves.

These take one tree, and apply the function of that name to each leaf: `abs`, `acos`, `asin`,
`atan`, `ceil`, `cos`, `cosh`, `erf`, `erfc`, `exp`, `expm1`, `floor`, `frac` (`x - trunc(x)`),
`lgamma`, `log`, `log10`, `log1p`, `log2`, `neg`, `reciprocal`, `round`, `sigmoid`, `sign`, `sin`,
`sinh`, `sqrt`, `tan`, `tanh` and `trunc`. For any other, use `jax_mta.tree_map`.
"""

import inspect
from collections.abc import Callable
from typing import Protocol, TypeVar

from jax.typing import DTypeLike

from jax_mta._base.trees import PyTree
from jax_mta._foreach import table
from jax_mta._foreach.mapping import is_scalar, map_tree
from jax_mta._foreach.reductions import (
    all_finite,
    global_max,
    global_norm,
    max,
    norm,
    unscale_and_check,
)

__all__ = [
    "abs", "acos", "add", "addcdiv", "addcmul", "all_finite", "asin", "atan", "ceil", "clamp_max",
    "clamp_min", "copy", "cos", "cosh", "div", "erf", "erfc", "exp", "expm1", "floor", "frac",
    "global_max", "global_norm", "lerp", "lgamma", "log", "log1p", "log2", "log10", "max",
    "maximum", "minimum", "mul", "neg", "norm", "pow", "reciprocal", "round", "sigmoid", "sign",
    "sin", "sinh", "sqrt", "sub", "tan", "tanh", "trunc", "unscale_and_check", "zeros_like",
]  # fmt: skip

_F = TypeVar("_F", bound=Callable[..., PyTree])

_OPERAND = (
    "One scalar for all leaves, or a tree with the structure of `tree`, in which each leaf is a "
    "scalar or has the shape of the leaf of `tree`."
)
_ARGUMENTS = {
    "tree": "A pytree of arrays. A leaf that is None stays None.",
    **dict.fromkeys(["other", "first", "second", "end", "weight"], _OPERAND),
    **dict.fromkeys(["alpha", "value"], "One scalar for all leaves, or a tree of scalars."),
    **dict.fromkeys(["base", "exponent"], "As `tree` and `other` in `mul`, in either order."),
    "dtype": "The dtype of the result. By default each leaf keeps its own.",
}


def _elementwise(function: _F) -> _F:
    """Adds the arguments and the result, which these functions share, to the docstring."""
    summary, _, example = (inspect.getdoc(function) or "").partition("\n\n")
    names = inspect.signature(function).parameters
    arguments = "Args:" + "".join(f"\n    {name}: {_ARGUMENTS[name]}" for name in names)
    result = "Returns:\n    A tree with the structure and the shapes of the given one."
    function.__doc__ = "\n\n".join([summary, arguments, result, example]).rstrip()
    return function


def _unless_one(name: str, factor: PyTree) -> dict[str, PyTree]:
    return {} if type(factor) is int and factor == 1 else {name: factor}


@_elementwise
def add(tree: PyTree, other: PyTree, *, alpha: PyTree = 1) -> PyTree:
    """`tree + alpha * other`.

    >>> print(add({"w": 1.0}, {"w": 3.0}, alpha=0.5)["w"])
    2.5
    """
    return map_tree("add", table.ADD, tree, {"other": other} | _unless_one("alpha", alpha))


@_elementwise
def sub(tree: PyTree, other: PyTree, *, alpha: PyTree = 1) -> PyTree:
    """`tree - alpha * other`."""
    return map_tree("sub", table.SUB, tree, {"other": other} | _unless_one("alpha", alpha))


@_elementwise
def mul(tree: PyTree, other: PyTree) -> PyTree:
    """`tree * other`."""
    return map_tree("mul", table.MUL, tree, {"other": other})


@_elementwise
def div(tree: PyTree, other: PyTree) -> PyTree:
    """`tree / other`."""
    return map_tree("div", table.DIV, tree, {"other": other})


@_elementwise
def pow(base: PyTree, exponent: PyTree) -> PyTree:
    """`base ** exponent`. Either may be the scalar."""
    if is_scalar(base) and not is_scalar(exponent):
        return map_tree("pow", table.POW_OF_BASE, exponent, {"base": base})
    return map_tree("pow", table.POW, base, {"exponent": exponent})


@_elementwise
def maximum(tree: PyTree, other: PyTree) -> PyTree:
    """`jnp.maximum` of each leaf and `other`. A NaN in either gives NaN."""
    return map_tree("maximum", table.MAXIMUM, tree, {"other": other})


@_elementwise
def minimum(tree: PyTree, other: PyTree) -> PyTree:
    """`jnp.minimum` of each leaf and `other`. A NaN in either gives NaN."""
    return map_tree("minimum", table.MINIMUM, tree, {"other": other})


@_elementwise
def clamp_min(tree: PyTree, other: PyTree) -> PyTree:
    """Raises each element to at least `other`: the same as `maximum`."""
    return map_tree("clamp_min", table.MAXIMUM, tree, {"other": other})


@_elementwise
def clamp_max(tree: PyTree, other: PyTree) -> PyTree:
    """Lowers each element to at most `other`: the same as `minimum`."""
    return map_tree("clamp_max", table.MINIMUM, tree, {"other": other})


@_elementwise
def addcmul(tree: PyTree, first: PyTree, second: PyTree, value: PyTree = 1) -> PyTree:
    """`tree + value * (first * second)`."""
    operands = {"first": first, "second": second} | _unless_one("value", value)
    return map_tree("addcmul", table.ADDCMUL, tree, operands)


@_elementwise
def addcdiv(tree: PyTree, first: PyTree, second: PyTree, value: PyTree = 1) -> PyTree:
    """`tree + value * (first / second)`."""
    operands = {"first": first, "second": second} | _unless_one("value", value)
    return map_tree("addcdiv", table.ADDCDIV, tree, operands)


@_elementwise
def lerp(tree: PyTree, end: PyTree, weight: PyTree) -> PyTree:
    """`tree + weight * (end - tree)`. A moving average is `lerp(average, params, 1 - decay)`."""
    return map_tree("lerp", table.LERP, tree, {"end": end, "weight": weight})


@_elementwise
def zeros_like(tree: PyTree) -> PyTree:
    """Zeros in each leaf's shape and dtype. The leaves are not read."""
    return map_tree("zeros_like", table.ZEROS_LIKE, tree)


@_elementwise
def copy(tree: PyTree, dtype: DTypeLike | None = None) -> PyTree:
    """The leaves in new arrays, cast to `dtype` if there is one."""
    return map_tree("copy", table.COPY, tree, dtype_of=None if dtype is None else lambda _: dtype)


class _Unary(Protocol):
    def __call__(self, tree: PyTree) -> PyTree: ...


def _unary(name: str, meaning: str = "", example: str = "") -> _Unary:
    def function(tree: PyTree) -> PyTree:
        return map_tree(name, table.UNARY[name], tree)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"`{meaning or f'jnp.{name}(x)'}` for each leaf `x`.{example}"
    return _elementwise(function)


abs = _unary("abs")
acos = _unary("acos")
asin = _unary("asin")
atan = _unary("atan")
ceil = _unary("ceil")
cos = _unary("cos")
cosh = _unary("cosh")
erf = _unary("erf", "jax.scipy.special.erf(x)")
erfc = _unary("erfc", "jax.scipy.special.erfc(x)")
exp = _unary("exp")
expm1 = _unary("expm1")
floor = _unary("floor")
frac = _unary("frac", "x - jnp.trunc(x)")
lgamma = _unary("lgamma", "jax.scipy.special.gammaln(x)")
log = _unary("log")
log10 = _unary("log10")
log1p = _unary("log1p")
log2 = _unary("log2")
neg = _unary("neg", "-x")
reciprocal = _unary("reciprocal")
round = _unary("round")
sigmoid = _unary("sigmoid", "jax.scipy.special.expit(x)")
sign = _unary("sign")
sin = _unary("sin")
sinh = _unary("sinh")
sqrt = _unary(
    "sqrt",
    example="""

    >>> print(sqrt({"w": 9.0})["w"])
    3.0
    """,
)
tan = _unary("tan")
tanh = _unary("tanh")
trunc = _unary("trunc")
