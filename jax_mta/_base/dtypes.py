"""The dtypes that kernels store and compute in, and the types of their results."""

from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import primitives
from jax.typing import ArrayLike, DTypeLike

# As in ffi/core/dtype.h.
DTYPE_CODES = {
    np.dtype(dtype): code
    for code, dtype in enumerate((jnp.float32, jnp.bfloat16, jnp.float16, jnp.float64))
}
HALF_DTYPES = tuple(dtype for dtype in DTYPE_CODES if dtype.itemsize == 2)

# Set by MultiSteps, which casts new state to the old dtypes, so that a step stores those at once.
keeping_state_dtypes = jax.make_user_context(False)


class ResultType(NamedTuple):
    dtype: np.dtype
    weak: bool = False

    def stand_in(self) -> np.dtype | complex:
        """Promotes as this type does. A weak type needs a Python scalar for that."""
        return self.dtype.type(0).item() if self.weak else self.dtype

    def cast(self, array: jax.Array) -> jax.Array:
        if not self.weak:
            return array.astype(self.dtype)
        # jax.numpy has no way to ask for a weak type.
        return primitives.convert_element_type_p.bind(
            array, new_dtype=self.dtype, weak_type=True, sharding=None
        )


def promoted(*values: ArrayLike | DTypeLike | ResultType | None) -> ResultType:
    """The type of arithmetic on these arrays, scalars and result types. None is left out."""
    stand_ins = [x.stand_in() if isinstance(x, ResultType) else x for x in values if x is not None]
    return ResultType(*jax.dtypes.result_type(*stand_ins, return_weak_type_flag=True))


def dtype_of(leaf: object) -> np.dtype:
    """What is no array has a dtype of its own here, as NumPy would take a bare None for f64."""
    return getattr(leaf, "dtype", np.dtype(np.void))


def cast_like(new: jax.Array, old: jax.Array) -> jax.Array:
    """Casts only if the dtypes differ, as deferred work is tied to the identity of `new`."""
    is_alike = not hasattr(old, "dtype") or getattr(new, "dtype", None) == old.dtype
    return new if is_alike else jnp.astype(new, old.dtype)


def float_dtype(caller: str, name: str, dtype: DTypeLike | None) -> np.dtype | None:
    if isinstance(dtype, jax.Array):
        raise TypeError(
            f"jax_mta.{caller}: {name} is an array. optax.inject_hyperparams takes a type such as "
            'jnp.float32 for a schedule, so write it as text, as in "float32".'
        )
    if dtype is not None and not jnp.issubdtype(dtype, jnp.floating):
        raise ValueError(f"jax_mta.{caller}: {name} must be a floating-point dtype, not {dtype}")
    return None if dtype is None else jax.dtypes.canonicalize_dtype(dtype)


def math_dtype(dtypes: Iterable[np.dtype]) -> np.dtype:
    """The real dtype to compute in: f64 where anything is that precise, and otherwise f32."""
    wide = any(dtype in (jnp.float64, jnp.complex128) for dtype in dtypes)
    return np.dtype(np.float64 if wide else np.float32)


def widens(narrow: np.dtype, wide: np.dtype) -> bool:
    """Whether a cast between these floats changes no value, and so costs a kernel nothing."""
    return {narrow, wide} <= DTYPE_CODES.keys() and narrow.itemsize < wide.itemsize


def widen(array: jax.Array, math: DTypeLike) -> jax.Array:
    """Casts to the math dtype, or to its complex counterpart."""
    return array.astype(np.promote_types(math, np.complex64) if jnp.iscomplexobj(array) else math)


def abs_square(array: jax.Array) -> jax.Array:
    return (array.conj() * array).real


def safe_sqrt(array: jax.Array) -> jax.Array:
    """The square root, with a derivative of zero at zero, where JAX's would make a NaN."""
    is_zero = array == 0
    return jnp.where(is_zero, 0, jnp.sqrt(jnp.where(is_zero, 1, array)))
