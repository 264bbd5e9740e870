"""Writes one operation in C++, for the kernels of `fuse` and for the built-in ones alike."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from jax_mta._base.dtypes import DTYPE_CODES
from jax_mta._ir.operations import BOOL, INTEGERS, OPERATIONS

# A value of a half type is held in a float, and rounded after each operation, as JAX defines it.
_CODECS = {np.dtype(jnp.bfloat16): "BF16", np.dtype(jnp.float16): "F16"}


def cpp_type(dtype: np.dtype) -> str:
    if dtype in DTYPE_CODES:
        return "double" if dtype.itemsize == 8 else "float"
    return "bool" if dtype == BOOL else f"{dtype.name}_t"


def expression(
    op: str, dtype: np.dtype, operand: np.dtype, args: Sequence[str], *, generic: bool = False
) -> str:
    """`dtype` is the result's, and `operand` the last argument's.

    `generic` code serves float and double alike, by the overloads of <cmath>. A compiler at run
    time has no such header, so its code names the C function for the one type.
    """
    if op in ("convert", "bitcast"):
        return (_convert if op == "convert" else _bitcast)(args[0], operand, dtype)
    operation = OPERATIONS[op]
    template = operation.template(operand)
    assert template, "`obstacle` lets no such operation through"
    suffix = "" if operand.itemsize == 8 else "f"
    libm = f"std::{operation.libm}" if generic else f"MTA_LIBM({operation.libm}{suffix})"
    code = template.format(*args, libm=libm)
    return code if operation.exact else _rounded(code, dtype)


def _rounded(code: str, dtype: np.dtype) -> str:
    return f"rounded<{_CODECS[dtype]}>({code})" if dtype in _CODECS else code


def _convert(value: str, source: np.dtype, dtype: np.dtype) -> str:
    if dtype == BOOL:
        return f"{value} != 0"
    if dtype in INTEGERS and source in DTYPE_CODES:
        limits = np.iinfo(dtype)
        return f"saturated<{cpp_type(dtype)}>({value}, {limits.min}, {limits.max})"
    if dtype in INTEGERS and source in INTEGERS and source.itemsize < dtype.itemsize:
        return f"widened({value})"
    return _rounded(value, dtype)


def _bitcast(value: str, source: np.dtype, dtype: np.dtype) -> str:
    if source in _CODECS:
        value = f"static_cast<uint16_t>({half_to_bits(value, source)})"
    if dtype in _CODECS:
        return half_from_bits(f"unsigned_bits({value})", dtype)
    return f"bit_cast<{cpp_type(dtype)}>({value})"


def half_to_bits(value: str, dtype: np.dtype) -> str:
    return f"Exact{_CODECS[dtype]}::encode({value})"


def half_from_bits(bits: str, dtype: np.dtype) -> str:
    return f"Exact{_CODECS[dtype]}::decode({bits})"
