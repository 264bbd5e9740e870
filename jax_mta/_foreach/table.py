"""The elementwise list operations: each one's kernel, its code there, and its meaning in JAX."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy import special

from jax_mta._launch.elementwise import LeafSpec

# The flags that make a kernel take y or z from its scalars.
SCALAR_FLAGS = (32, 16)


@dataclasses.dataclass(frozen=True)
class Operation:
    name: str  # The kernel's: a header in ffi/ops.
    code: int
    # Of x, then of y and z if it has them, and last of alpha if there is one.
    formula: Callable[..., jax.Array]
    operands: int = 1
    has_alpha: bool = False
    reads_inputs: bool = True
    calls_libm: bool = False

    is_step = mostly_skips = False
    gradient = None

    def evaluate(self, scalars: Sequence[Any], spec: LeafSpec, arrays: list[Any]) -> list[Any]:
        x, *others = arrays
        others = [scalars[i] if other is None else other for i, other in enumerate(others)]
        alpha = scalars[2:] if self.has_alpha else ()
        return [self.formula(x, *others, *alpha), *[None] * len(others)]

    def needs(self, spec: LeafSpec, array: int) -> bool:
        return True


def _add(x: Any, y: Any, alpha: Any = None) -> jax.Array:
    return jnp.add(x, y if alpha is None else alpha * y)


def _sub(x: Any, y: Any, alpha: Any = None) -> jax.Array:
    return jnp.subtract(x, y if alpha is None else alpha * y)


COPY = Operation("arithmetic", 0, jnp.copy)
ZEROS_LIKE = Operation("arithmetic", 1, jnp.zeros_like, reads_inputs=False)
ADD = Operation("arithmetic", 2, _add, 2, has_alpha=True)
SUB = Operation("arithmetic", 3, _sub, 2, has_alpha=True)
MUL = Operation("arithmetic", 4, jnp.multiply, 2)
DIV = Operation("arithmetic", 5, jnp.divide, 2)
MAXIMUM = Operation("arithmetic", 6, jnp.maximum, 2)
MINIMUM = Operation("arithmetic", 7, jnp.minimum, 2)
ADDCMUL = Operation("arithmetic", 8, lambda x, y, z, *a: _add(x, y * z, *a), 3, has_alpha=True)
ADDCDIV = Operation(
    "arithmetic", 9, lambda x, y, z, *a: _add(x, jnp.divide(y, z), *a), 3, has_alpha=True
)
LERP = Operation("arithmetic", 10, lambda x, y, z: x + z * (y - x), 3)

# In the order of their codes.
_UNARY: dict[str, Any] = {
    "abs": jnp.abs,
    "acos": jnp.acos,
    "asin": jnp.asin,
    "atan": jnp.atan,
    "ceil": jnp.ceil,
    "cos": jnp.cos,
    "cosh": jnp.cosh,
    "erf": special.erf,
    "erfc": special.erfc,
    "exp": jnp.exp,
    "expm1": jnp.expm1,
    "floor": jnp.floor,
    "frac": lambda x: jnp.modf(x)[0],
    "lgamma": special.gammaln,
    "log": jnp.log,
    "log10": jnp.log10,
    "log1p": jnp.log1p,
    "log2": jnp.log2,
    "neg": jnp.negative,
    "reciprocal": jnp.reciprocal,
    "round": jnp.round,
    "sigmoid": special.expit,
    "sign": jnp.sign,
    "sin": jnp.sin,
    "sinh": jnp.sinh,
    "sqrt": jnp.sqrt,
    "tan": jnp.tan,
    "tanh": jnp.tanh,
    "trunc": jnp.trunc,
}
_INSTRUCTIONS = {
    "abs",
    "ceil",
    "floor",
    "frac",
    "neg",
    "reciprocal",
    "round",
    "sign",
    "sqrt",
    "trunc",
}
UNARY = {
    name: Operation("functions", code, formula, calls_libm=name not in _INSTRUCTIONS)
    for code, (name, formula) in enumerate(_UNARY.items())
}
POW = Operation("functions", 29, jnp.power, 2, calls_libm=True)
POW_OF_BASE = Operation("functions", 30, lambda x, base: jnp.power(base, x), 2, calls_libm=True)
