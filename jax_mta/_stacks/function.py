"""The work that is any traced function of one item's matrices."""

import functools
import hashlib
import math
import weakref
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Jaxpr

from jax_mta._base import reporting
from jax_mta._base.dtypes import DTYPE_CODES, math_dtype
from jax_mta._ir import jaxprs
from jax_mta._ir.operations import FACTORIZATIONS
from jax_mta._native.backends import MAP_MATRICES
from jax_mta._stacks import plain, qr, split
from jax_mta._stacks.lowering import has_no_mesh
from jax_mta._stacks.plan import Stack
from jax_mta._stacks.work import Arrays, Source, Work

# XLA joins a few arrays, or tiny ones, as fast as a kernel does, and can fuse that with more.
_LEAST_PACKED, _LEAST_ELEMENTS = 4, 1 << 10

# jaxlib's batched factorizations wait for XLA's thread pool from within it. As many at once as
# the pool has threads would wait for ever.
_ON_A_CPU = {
    name: functools.partial(plain.in_turn, getattr(jax.lax.linalg, f"{name}_p"))
    for name in FACTORIZATIONS
}

_lowered: weakref.WeakValueDictionary[str, "Function"] = weakref.WeakValueDictionary()


class Function(Work):
    """The jaxpr takes the shared operands first."""

    op = MAP_MATRICES

    def __init__(self, jaxpr: Jaxpr, shared: int, platform: str, *, may_pack: bool) -> None:
        self._jaxpr, self._platform, self._may_pack = jaxpr, platform, may_pack
        on_a_gpu = {"qr": functools.partial(qr.on_a_gpu, by_kernel=may_pack)}
        stand_ins = _ON_A_CPU if platform == "cpu" else on_a_gpu
        self._plain = functools.partial(plain.evaluate, jaxpr, stand_ins=stand_ins)
        self.inputs = jaxprs.avals(jaxpr.invars[shared:])
        self._mapped = jax.jit(jax.vmap(self._plain, (None,) * shared + (0,) * len(self.inputs)))

    @property
    def dtypes(self) -> list[np.dtype]:
        return [aval.dtype for aval in jaxprs.avals(self._jaxpr.outvars)]

    def scratch(self) -> int:
        arrays = (var.aval for eqn in jaxprs.all_eqns(self._jaxpr) for var in eqn.outvars)
        # The bound is on memory, and is stated for f32.
        sizes = (x.size * x.dtype.itemsize // 4 for x in arrays if isinstance(x, ShapedArray))
        return max(sizes, default=0)

    @functools.cached_property
    def _digest(self) -> str:
        """Of its lowered form, which unlike a jaxpr's text leaves nothing out."""
        types = map(plain.bare, jaxprs.avals(self._jaxpr.invars))
        with has_no_mesh(), reporting.recording(None):
            traced = jax.jit(self._plain, keep_unused=True).trace(*types)
            text = traced.lower(lowering_platforms=(self._platform,)).as_text()
        return hashlib.sha256(f"{len(self.inputs)} {self._may_pack} {text}".encode()).hexdigest()

    def remembered(self) -> "Function":
        """An equal one that `from_json` finds, for as long as the caller keeps it."""
        return _lowered.setdefault(self._digest, self)

    def to_json(self) -> str:
        return self._digest

    @classmethod
    def from_json(cls, fields: Any) -> Self:
        return _lowered[fields]  # type: ignore[return-value]

    def packs_by_kernel(self, stack: Stack, array: int) -> bool:
        return (
            self._may_pack
            and self.inputs[array].dtype in DTYPE_CODES
            and stack.size == len(stack.pieces) >= _LEAST_PACKED
            and math.prod(stack.shapes[array]) >= _LEAST_ELEMENTS
        )

    def pack(self, shared: Sequence[jax.Array], source: Source) -> Arrays:
        def packed(array: int, dtype: np.dtype) -> jax.Array:
            if not self.packs_by_kernel(source.stack, array):
                return source.joined(array)
            # The absent second array reads as zeros. Adding minus those keeps the sign of a zero.
            row = np.array([1, -1, 0], math_dtype([dtype]))
            scalars = jnp.asarray(np.tile(row, (source.stack.size, 1)))
            return source.by_kernel([array], scalars, dtype, mostly_skips=False)

        return {array: packed(array, aval.dtype) for array, aval in enumerate(self.inputs)}

    def apply(self, shared: Sequence[jax.Array], stacks: Sequence[Arrays]) -> list[list[jax.Array]]:
        # After a barrier, a kernel reads its leaves in the stack, and XLA makes no copy of each.
        with jax.disable_jit(False):
            return [
                jax.lax.optimization_barrier(self._mapped(*shared, *x.values())) for x in stacks
            ]


split.register(Function)
