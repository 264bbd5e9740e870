"""The dtypes that kernels store and compute in, and the types of their results."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import primitives

# As in ffi/core/dtype.h.
DTYPE_CODES = {
    np.dtype(dtype): code
    for code, dtype in enumerate((jnp.float32, jnp.bfloat16, jnp.float16, jnp.float64))
}
HALF_DTYPES = tuple(dtype for dtype in DTYPE_CODES if dtype.itemsize == 2)


# MultiSteps casts its optimizer's new state to the old dtypes. A step that knows so stores them.
keeping_state_dtypes = jax.make_user_context(False)


class ResultType(NamedTuple):
    dtype: np.dtype
    weak: bool = False

    def cast(self, array: jax.Array) -> jax.Array:
        if not self.weak:
            return array.astype(self.dtype)
        # jax.numpy has no way to ask for a weak type.
        return primitives.convert_element_type_p.bind(
            array, new_dtype=self.dtype, weak_type=True, sharding=None
        )


def promoted(*values: Any) -> ResultType:
    """The type of arithmetic on these arrays, scalars and result types. None is left out."""
    stand_ins = [
        (value.dtype.type(0).item() if value.weak else value.dtype)
        if isinstance(value, ResultType)
        else value
        for value in values
        if value is not None
    ]
    return ResultType(*jax.dtypes.result_type(*stand_ins, return_weak_type_flag=True))


def stored_as(dtype: Any, otherwise: ResultType) -> ResultType:
    return otherwise if dtype is None else ResultType(jax.dtypes.canonicalize_dtype(dtype))


def cast_like(new: Any, old: Any) -> Any:
    """The very `new`, with its notes, if it has the dtype of `old`."""
    is_alike = not hasattr(old, "dtype") or getattr(new, "dtype", None) == old.dtype
    return new if is_alike else jnp.astype(new, old.dtype)


def float_dtype(caller: str, name: str, dtype: Any) -> Any:
    if dtype is not None and not jnp.issubdtype(dtype, jnp.floating):
        raise ValueError(f"jax_mta.{caller}: {name} must be a floating-point dtype, not {dtype}")
    return None if dtype is None else jax.dtypes.canonicalize_dtype(dtype)


def math_dtype(dtypes: Iterable[np.dtype]) -> np.dtype:
    """The real dtype to compute in: f64 where anything is that precise, and otherwise f32."""
    wide = any(dtype in (jnp.float64, jnp.complex128) for dtype in dtypes)
    return np.dtype(np.float64 if wide else np.float32)


def widen(array: jax.Array, math: Any) -> jax.Array:
    """Casts to the math dtype, or to its complex counterpart."""
    return array.astype(np.promote_types(math, np.complex64) if jnp.iscomplexobj(array) else math)


def abs_square(array: jax.Array) -> jax.Array:
    return (array.conj() * array).real
