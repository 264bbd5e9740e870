"""The elementwise operations that kernels are generated for: each in JAX and in C++."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn
from jax.typing import ArrayLike

from jax_mta._base import windows
from jax_mta._base.dtypes import DTYPE_CODES
from jax_mta._ir.intrinsics import row_major_index

BOOL = np.dtype(bool)
INTEGERS = frozenset(np.dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32))
KERNEL_DTYPES = frozenset({BOOL, *INTEGERS, *DTYPE_CODES})

Function = Callable[..., jax.Array]


class Operation(NamedTuple):
    """Its function in JAX, and its C++ template for each kind of dtype that it takes."""

    evaluate: Function
    floats: str | None = None
    integers: str | None = None
    booleans: str | None = None
    exact: bool = False  # Its result fits the operands' dtype without rounding.
    libm: str = ""  # The function of the C library that `{libm}` stands for in a template.
    calls_libm: bool = False  # That function is a real call, not one instruction.

    def template(self, operand: np.dtype) -> str | None:
        if operand in DTYPE_CODES:
            return self.floats
        return self.booleans if operand == BOOL else self.integers


def _arithmetic(evaluate: Function, symbol: str) -> Operation:
    wrapping = f"unsigned_bits({{0}}) {symbol} unsigned_bits({{1}})"
    return Operation(evaluate, f"{{0}} {symbol} {{1}}", wrapping)


def _any_kind(evaluate: Function, code: str) -> Operation:
    return Operation(evaluate, code, code, code, exact=True)


def _bitwise(evaluate: Function, symbol: str) -> Operation:
    code = f"{{0}} {symbol} {{1}}"
    return Operation(evaluate, None, code, code)


def _extremum(evaluate: Function, name: str, symbol: str) -> Operation:
    plain = f"{{0}} {symbol} {{1}} ? {{0}} : {{1}}"
    return Operation(evaluate, name + "({0}, {1})", plain, plain, exact=True)


def _function(evaluate: Function, name: str, *, arity: int = 1, exact: bool = False) -> Operation:
    arguments = ", ".join(f"{{{index}}}" for index in range(arity))
    code = f"{{libm}}({arguments})"
    return Operation(evaluate, code, exact=exact, libm=name, calls_libm=not exact or arity > 1)


_LIBM = (
    "acos acosh asin asinh atan atanh cbrt cos cosh erf erfc exp exp2 expm1 log log1p sin sinh tan "
    "tanh"
)
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_SHIFTS = ("shift_left", "shift_right_logical", "shift_right_arithmetic")

# By the name of JAX's primitive, where there is one. `convert` and `bitcast` are apart.
OPERATIONS = {
    "add": _arithmetic(lax.add, "+"),
    "sub": _arithmetic(lax.sub, "-"),
    "mul": _arithmetic(lax.mul, "*"),
    "div": Operation(lax.div, "{0} / {1}"),
    "neg": Operation(lax.neg, "-{0}", "-unsigned_bits({0})", exact=True),
    "abs": Operation(lax.abs, "magnitude({0})", "{0} < 0 ? -unsigned_bits({0}) : {0}", exact=True),
    "sign": Operation(lax.sign, "sign({0})", "({0} > 0) - ({0} < 0)", exact=True),
    "max": _extremum(lax.max, "maximum", ">"),
    "min": _extremum(lax.min, "minimum", "<"),
    "sqrt": Operation(lax.sqrt, "root({0})"),
    "rsqrt": Operation(lax.rsqrt, "1 / root({0})"),
    "logistic": Operation(lax.logistic, "1 / (1 + {libm}(-{0}))", libm="exp", calls_libm=True),
    "is_finite": Operation(lax.is_finite, "magnitude({0}) < infinity()"),
    "floor": _function(lax.floor, "floor", exact=True),
    "ceil": _function(lax.ceil, "ceil", exact=True),
    "round_away": _function(lax.round, "round", exact=True),
    "round_even": _function(jnp.rint, "rint", exact=True),
    "rem": _function(lax.rem, "fmod", arity=2, exact=True),
    "pow": _function(lax.pow, "pow", arity=2),
    "atan2": _function(lax.atan2, "atan2", arity=2),
    "log2": _function(jnp.log2, "log2"),
    "select": _any_kind(jnp.where, "{0} ? {1} : {2}"),
    "and": _bitwise(lax.bitwise_and, "&"),
    "or": _bitwise(lax.bitwise_or, "|"),
    "xor": _bitwise(lax.bitwise_xor, "^"),
    "not": Operation(lax.bitwise_not, None, "~{0}", "!{0}"),
    **{name: _function(getattr(lax, name), name) for name in _LIBM.split()},
    **{n: _any_kind(getattr(lax, n), f"{{0}} {s} {{1}}") for n, s in _COMPARISONS.items()},
    **{name: Operation(getattr(lax, name), None, name + "({0}, {1})") for name in _SHIFTS},
}

# These depend on where an element lies. source.py has their C++.
POSITIONAL: dict[str, Function] = {"position": row_major_index, "block_max": windows.block_max}

FOLDS: dict[str, Function] = {"add": jnp.sum, "max": jnp.max, "and": jnp.all, "or": jnp.any}

# These give each element its row's total. phases.py splits a kernel at them.
ROW_TOTALS = {"row_add": "add", "row_max": "max"}

CONTROL_FLOW = ("cond", "scan", "while")
FACTORIZATIONS = "qr", "eigh", "eig", "svd", "cholesky", "lu", "triangular_solve"
_BARRIERS = {
    *("dot_general", "conv_general_dilated", "sort", "fft", "optimization_barrier", "ffi_call"),
    *("reshard", *FACTORIZATIONS, *CONTROL_FLOW),
    *("jax_mta", "jax_mta_orthogonalize", "jax_mta_map_matrices"),
}


def is_barrier(eqn: JaxprEqn) -> bool:
    """Whether XLA writes out its operands and results anyway.

    Any other operation XLA can fuse with the elementwise work beside it, which a kernel cannot.
    """
    return eqn.primitive.name in _BARRIERS


def evaluate(op: str, dtype: np.dtype, operands: Sequence[ArrayLike]) -> jax.Array:
    """`dtype` is the result's. Operands have one shape, or are scalars."""
    if op == "convert":
        return lax.convert_element_type(operands[0], dtype)
    if op == "bitcast":
        return lax.bitcast_convert_type(operands[0], dtype)
    return (POSITIONAL.get(op) or OPERATIONS[op].evaluate)(*operands)


def row_total(op: str, array: jax.Array, axes: Sequence[int]) -> jax.Array:
    total = FOLDS[ROW_TOTALS[op]](array, tuple(axes), keepdims=True)
    placed = jax.typeof(array).sharding
    return jnp.broadcast_to(total, array.shape, out_sharding=placed if any(placed.spec) else None)


@functools.cache
def obstacle(op: str, dtype: np.dtype, operand: np.dtype) -> str | None:
    """Why no kernel can compute this, given the dtypes of its result and its last operand."""
    for each in (dtype, operand):
        if each not in KERNEL_DTYPES:
            return f"no kernel takes {each}"
    if op in OPERATIONS and OPERATIONS[op].template(operand) is None:
        return f"no kernel has {op} for {operand}"
    return None
