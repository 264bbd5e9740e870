"""The list operations of one operand."""

from typing import Any, Protocol

from jax_mta._foreach import table
from jax_mta._foreach.mapping import map_tree


class _Unary(Protocol):
    def __call__(self, tree: Any) -> Any: ...


def _unary(name: str, meaning: str = "", example: str = "") -> _Unary:
    def function(tree: Any) -> Any:
        return map_tree(name, table.UNARY[name], tree)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"`{meaning or f'jnp.{name}(x)'}` for each leaf `x`.{example}"
    return function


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
