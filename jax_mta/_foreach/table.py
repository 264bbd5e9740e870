"""The elementwise list operations. `make rules` writes their C++ from these formulas."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy import special
from jax.typing import ArrayLike

from jax_mta._launch.elementwise import LeafSpec, Op

# The flags that make a kernel take y or z from its scalars.
SCALAR_FLAGS = (32, 16)


@dataclasses.dataclass(frozen=True)
class ListOperation(Op):
    name: str  # Of the op that holds it.
    code: int  # Its number there, which is in a leaf's flags.
    # Of x, then of y and z if it has them, and last of alpha if there is one.
    formula: Callable[..., jax.Array]
    operands: int = 1
    has_alpha: bool = False
    reads_inputs: bool = True
    calls_libm: bool = False
    cpp: str | None = None  # Where C has one function for what JAX composes of several.

    def evaluate(self, scalars: Sequence[Any], spec: LeafSpec, arrays: list[Any]) -> list[Any]:
        x, *others = arrays
        others = [scalars[i] if other is None else other for i, other in enumerate(others)]
        alpha = scalars[2:] if self.has_alpha else ()
        return [self.formula(x, *others, *alpha), *[None] * len(others)]


def _add(x: ArrayLike, y: ArrayLike, alpha: ArrayLike | None = None) -> jax.Array:
    return jnp.add(x, y if alpha is None else alpha * y)


def _sub(x: ArrayLike, y: ArrayLike, alpha: ArrayLike | None = None) -> jax.Array:
    return jnp.subtract(x, y if alpha is None else alpha * y)


OPS: dict[str, dict[str, ListOperation]] = {"arithmetic": {}, "functions": {}}


def _row(op: str, label: str, formula: Callable[..., jax.Array], **fields: Any) -> ListOperation:
    """Rows are numbered in order. Exported programs hold the numbers, so a new row goes last."""
    OPS[op][label] = ListOperation(op, len(OPS[op]), formula, **fields)
    return OPS[op][label]


_arithmetic = functools.partial(_row, "arithmetic")
_with_alpha = functools.partial(_arithmetic, has_alpha=True)
COPY = _arithmetic("copy", jnp.copy)
ZEROS_LIKE = _arithmetic("zero", jnp.zeros_like, reads_inputs=False)
ADD = _with_alpha("add", _add, operands=2)
SUB = _with_alpha("sub", _sub, operands=2)
MUL = _arithmetic("mul", jnp.multiply, operands=2)
DIV = _arithmetic("div", jnp.divide, operands=2)
MAXIMUM = _arithmetic("maximum", jnp.maximum, operands=2)
MINIMUM = _arithmetic("minimum", jnp.minimum, operands=2)
ADDCMUL = _with_alpha("addcmul", lambda x, y, z, *a: _add(x, y * z, *a), operands=3)
ADDCDIV = _with_alpha("addcdiv", lambda x, y, z, *a: _add(x, jnp.divide(y, z), *a), operands=3)
LERP = _arithmetic("lerp", lambda x, y, z: x + z * (y - x), operands=3)

_cheap = functools.partial(_row, "functions")
_libm = functools.partial(_cheap, calls_libm=True)
_cheap("abs", jnp.abs)
_libm("acos", jnp.acos)
_libm("asin", jnp.asin)
_libm("atan", jnp.atan)
_cheap("ceil", jnp.ceil)
_libm("cos", jnp.cos)
_libm("cosh", jnp.cosh)
_libm("erf", special.erf)
_libm("erfc", special.erfc)
_libm("exp", jnp.exp)
_libm("expm1", jnp.expm1)
_cheap("floor", jnp.floor)
_cheap("frac", lambda x: x - jnp.trunc(x), cpp="x[i] - std::trunc(x[i])")
_libm("lgamma", special.gammaln, cpp="log_gamma(x[i])")
_libm("log", jnp.log)
_libm("log10", jnp.log10, cpp="std::log10(x[i])")
_libm("log1p", jnp.log1p)
_libm("log2", jnp.log2, cpp="std::log2(x[i])")
_cheap("neg", jnp.negative)
_cheap("reciprocal", jnp.reciprocal)
_cheap("round", jnp.round)
_libm("sigmoid", special.expit)
_cheap("sign", jnp.sign)
_libm("sin", jnp.sin)
_libm("sinh", jnp.sinh)
_cheap("sqrt", jnp.sqrt)
_libm("tan", jnp.tan)
_libm("tanh", jnp.tanh)
_cheap("trunc", jnp.trunc, cpp="std::trunc(x[i])")
UNARY = dict(OPS["functions"])
POW = _libm("pow", jnp.power, operands=2)
POW_OF_BASE = _libm("pow_of_base", lambda x, base: jnp.power(base, x), operands=2)
