"""Master weights, stochastic rounding and 8-bit moments, around an optimizer that steps in f32.

All of it is plain jax.numpy, which is its reference. It becomes one pass by being fused.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike, DTypeLike

from jax_mta._base import sharding, windows
from jax_mta._base.arguments import chained, needs_params
from jax_mta._base.dtypes import HALF_DTYPES
from jax_mta._base.trees import FlatTree, PyTree
from jax_mta._optax import deferred, freezing
from jax_mta._optax.formats import quantized, rounding, stamps
from jax_mta._optax.formats.leaf import MASTER_DTYPES, StoredLeaf, dtype_of, new_master

FORMAT = stamps.Format("precision", 1)

_NARROW = (*HALF_DTYPES, np.dtype(np.float32))


class PrecisionState(NamedTuple):
    """The state of an optimizer with `master_weights`, `stochastic_rounding` or `moments`."""

    format: stamps.Stamp
    step: jax.Array  # uint32, for the noise.
    masters: PyTree  # Like the parameters, with None for those that have none.
    scales: dict[str, PyTree]  # By the name of the moment, and then likewise.
    inner_state: optax.OptState


@dataclasses.dataclass(frozen=True)
class Precision:
    """Its `inner` optimizer has the moments in the first part of its state."""

    caller: str
    inner: optax.GradientTransformation
    dtypes: Mapping[str, DTypeLike | None]  # For each moment, the dtype that was asked for.
    master_weights: bool
    stochastic: bool
    quantizes: bool
    seed: ArrayLike

    def init(self, params: optax.Params) -> PrecisionState:
        flat = FlatTree(self.caller, "params", params)
        leaves = flat.arrays()
        for index, leaf in enumerate(leaves):
            if self.stochastic and not self.master_weights and dtype_of(leaf) == jnp.float16:
                raise TypeError(
                    f"{flat.describe(index)} is float16, and stochastic_rounding is for bfloat16. "
                    "Use master_weights=True."
                )

        def by_leaf(make: Callable[[jax.Array], jax.Array | None]) -> PyTree:
            return flat.structure.unflatten(None if x is None else make(x) for x in leaves)

        # Optax's moments are let go before ours take their memory.
        first, *others = self.inner.init(params)
        first = first._replace(**dict.fromkeys(self.dtypes))
        moments = {name: by_leaf(functools.partial(self._moment, name)) for name in self.dtypes}
        inner_state = first._replace(**moments), *others
        scales = {name: by_leaf(self._scales) for name in self.dtypes if self.quantizes}
        masters = by_leaf(new_master) if self.master_weights else None
        stamp = FORMAT.stamp(self._description, next(iter(jax.tree.leaves(leaves)), None))
        return PrecisionState(stamp, jnp.zeros((), np.uint32), masters, scales, inner_state)

    @property
    def _description(self) -> str:
        """Nothing of the tree is in it, as `optax.tree.map_params` calls `init` on a stand-in."""
        flags = self.master_weights, self.stochastic, self.quantizes
        modes = zip(("master_weights", "stochastic_rounding", "int8"), flags, strict=True)
        return " ".join([*self.dtypes, *(name for name, is_on in modes if is_on)])

    def _moment(self, name: str, param: jax.Array) -> jax.Array:
        return jnp.zeros_like(param, self._moment_dtype(name, param))

    def _is_quantized(self, leaf: jax.Array) -> bool:
        return self.quantizes and leaf.dtype in _NARROW and leaf.size >= quantized.MIN_ELEMENTS

    def _moment_dtype(self, name: str, param: jax.Array) -> DTypeLike:
        if self._is_quantized(param):
            return np.uint8 if name.startswith("nu") else np.int8
        if (asked := self.dtypes[name]) is not None:
            return jax.dtypes.canonicalize_dtype(asked)
        is_rounded = self.stochastic and not self.quantizes and param.dtype == jnp.bfloat16
        return np.float32 if param.dtype in HALF_DTYPES and not is_rounded else param.dtype

    def _scales(self, param: jax.Array) -> jax.Array | None:
        if not self._is_quantized(param):
            return None
        placed = sharding.of_array(param)
        spec = None
        if isinstance(placed, jax.NamedSharding):
            spec = windows.runs_spec(param.shape, placed.spec, placed.mesh.shape)
        return stamps.on_mesh_of(param, jnp.zeros(windows.runs_shape(param.shape), np.uint8), spec)

    def update(
        self,
        updates: optax.Updates,
        state: PrecisionState,
        params: optax.Params = None,
        **_: object,
    ) -> tuple[optax.Updates, PrecisionState]:
        grads = FlatTree(self.caller, "updates", updates)
        state = self._checked(state, params)
        first, *others = state.inner_state
        leaves = self._leaves(grads, state, params)

        def tree(column: Iterable[jax.Array | None]) -> PyTree:
            return grads.structure.unflatten(column)

        decoded = [leaf.decode() for leaf in leaves]
        wide = {name: tree(each[i] for each in decoded) for i, name in enumerate(self.dtypes, 1)}
        wide_params = None if params is None else tree(each[0] for each in decoded)
        with jax.numpy_dtype_promotion("standard"):  # The gradients stay as a mask expects them.
            steps, (first, *others) = self.inner.update(
                updates, (first._replace(**wide), *others), wide_params
            )

        columns = [grads.flatten_up_to(name, getattr(first, name)) for name in self.dtypes]
        key, offsets = rounding.step_key(self.seed, state.step), rounding.leaf_offsets(len(leaves))
        skips = freezing.shared_skips(grads.leaves)
        rows = zip(
            leaves, decoded, grads.flatten_up_to("updates", steps), offsets, *columns, strict=True
        )
        encoded = [
            leaf.encode(own[0], step, moments, (key, offset), skips, stochastic=self.stochastic)
            for leaf, own, step, offset, *moments in rows
        ]
        names = list(enumerate(self.dtypes))
        first = first._replace(**{name: tree(x.moments[i] for x in encoded) for i, name in names})
        return tree(x.update for x in encoded), PrecisionState(
            state.format,
            state.step + 1,
            tree(x.master for x in encoded) if self.master_weights else None,
            {name: tree(x.scales[i] for x in encoded) for i, name in names if self.quantizes},
            (first, *others),
        )

    def _checked(self, state: optax.OptState, params: optax.Params) -> PrecisionState:
        state = PrecisionState(*chained(self.caller, state, len(PrecisionState._fields)))
        FORMAT.check(self.caller, state.format, self._description)
        if params is None and (self.master_weights or self.stochastic):
            raise needs_params(self.caller)
        return state

    def _leaves(
        self, grads: FlatTree, state: PrecisionState, params: optax.Params
    ) -> list[StoredLeaf]:
        def leaves_of(role: str, tree: PyTree) -> list[Any]:
            if tree is None:
                return [None] * len(grads.leaves)
            found = enumerate(grads.flatten_up_to(role, tree))
            return [None if x is None else grads.array(index, role, x) for index, x in found]

        moments = [leaves_of(f"state.{n}", getattr(state.inner_state[0], n)) for n in self.dtypes]
        scales = [leaves_of("state.scales", state.scales.get(name)) for name in self.dtypes]
        columns = (
            grads.arrays(),
            leaves_of("params", params),
            leaves_of("state.masters", state.masters),
        )
        leaves = []
        for index, (grad, param, master) in enumerate(zip(*columns, strict=True)):
            own = ([column[index] for column in each] for each in (moments, scales))
            leaves.append(StoredLeaf(grad, deferred.param_origin(param).raw, master, *own))
            if grad is not None and not self._fits(leaves[-1]):
                raise ValueError(
                    f"{grads.describe(index)} does not fit its state, which was made for another "
                    "shape or dtype, or with other options"
                )
        return leaves

    def _fits(self, leaf: StoredLeaf) -> bool:
        shape, param = leaf.grad.shape, leaf.param
        given = [array for array in (param, leaf.master, *leaf.moments) if array is not None]
        master = MASTER_DTYPES.get(dtype_of(param if self.master_weights else None), dtype_of(None))
        return (
            all(array.shape == shape for array in given)
            and dtype_of(leaf.master) == master
            and all(
                getattr(scales, "shape", None)
                == (windows.runs_shape(shape) if dtype_of(codes) in (np.int8, np.uint8) else None)
                for codes, scales in zip(leaf.moments, leaf.scales, strict=True)
            )
        )
