"""Master weights, stochastic rounding and 8-bit moments, around an optimizer that steps in f32.

All of it is plain jax.numpy, which is its reference. It becomes one pass by being fused.
"""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike, DTypeLike

from jax_mta._base import reporting, windows
from jax_mta._base.arguments import chained, needs_params, warn_of_f16_squares
from jax_mta._base.dtypes import HALF_DTYPES, dtype_of
from jax_mta._base.trees import FlatTree, PyTree
from jax_mta._optax import deferred, freezing
from jax_mta._optax.formats import initial, quantized, rounding, stamps
from jax_mta._optax.formats.leaf import StoredLeaf, master_dtype, new_master, widened
from jax_mta._optax.formats.moments import Column, Moments

# The second can have any optimizer within and a 24-bit master, and its stamp tells the half types.
FORMATS = {1: stamps.Format("precision", 1), 2: stamps.Format("precision", 2, marks=4)}

_NARROW = (*HALF_DTYPES, np.dtype(np.float32))


class PrecisionState(NamedTuple):
    """The state of an optimizer with `master_weights`, `stochastic_rounding` or `moments`."""

    format: stamps.Stamp
    step: jax.Array  # uint32, for the noise.
    masters: PyTree  # Like the parameters, with None for those that have none.
    scales: dict[str, PyTree]  # By the name of the moment, and then likewise.
    inner_state: optax.OptState


class Modes(NamedTuple):
    master_bits: int  # 32 or 24, or 0 for no master.
    stochastic: bool
    quantizes: bool

    @property
    def rounds_params(self) -> bool:
        return bool(self.master_bits) or self.stochastic


@dataclasses.dataclass(frozen=True)
class Precision:
    caller: str
    inner: optax.GradientTransformation
    modes: Modes
    seed: ArrayLike
    version: int
    # Of a built-in optimizer, the dtype that was asked for each moment. It computes in f32 itself,
    # and takes the gradients as they are. None for any other optimizer.
    dtypes: Mapping[str, DTypeLike | None] | None

    def init(self, params: optax.Params) -> PrecisionState:
        flat, modes = FlatTree(self.caller, "params", params), self.modes
        leaves = flat.arrays()
        self._check_dtypes(flat)
        scales: dict[str, dict[int, jax.Array]] = {}

        def moment(name: str, index: int, like: Any, value: jax.Array) -> jax.Array:
            param, dtype = leaves[index], self._moment_dtype(name, leaves[index], like.dtype)
            if dtype not in quantized.CODE_DTYPES:
                return jnp.zeros_like(param, dtype) + value.astype(dtype)
            code, scale = quantized.of_constant(value, dtype)
            scales.setdefault(name, {})[index] = quantized.zero_scales(param) + scale
            return jnp.zeros_like(param, dtype) + code

        inner_state = initial.state_of(self.inner, flat, moment)
        names = Moments(inner_state).trees
        if modes.quantizes and not names:
            raise ValueError(f"jax_mta.{self.caller}: {NO_MOMENTS}")
        masters = {i: new_master(x, modes.master_bits) for i, x in enumerate(leaves)}
        # A checkpoint library would cast masters of another half type, but it checks shapes.
        mark = sum(1 << i for i, half in enumerate(HALF_DTYPES) if half in map(dtype_of, leaves))
        like = next(iter(jax.tree.leaves(leaves)), None)
        return PrecisionState(
            FORMATS[self.version].stamp(self._description(names), like, mark * modes.rounds_params),
            jnp.zeros((), np.uint32),
            flat.with_leaves(masters) if modes.master_bits else None,
            {name: flat.with_leaves(scales.get(name, {})) for name in names if modes.quantizes},
            inner_state,
        )

    def _check_dtypes(self, params: FlatTree) -> None:
        bits, dtypes = self.modes.master_bits, list(map(dtype_of, params.arrays()))
        if np.float16 in dtypes and self.modes.rounds_params and bits != 32:
            option = "a 24-bit master" if bits else "stochastic_rounding"
            leaf = params.describe(dtypes.index(np.dtype(np.float16)))
            raise TypeError(
                f"{leaf} is float16, and {option} is for bfloat16. Use master_weights=True."
            )

    def _description(self, moments: Iterable[str]) -> str:
        """Nothing of the tree is in it, as `optax.tree.map_params` calls `init` on a stand-in."""
        masters = "master_weights" + "_24" * (self.modes.master_bits == 24)
        modes = zip((masters, "stochastic_rounding", "int8"), self.modes, strict=True)
        return " ".join([*moments, *(name for name, is_on in modes if is_on)])

    def _moment_dtype(self, name: str, param: jax.Array, own: np.dtype) -> DTypeLike:
        """`own` is the dtype that the optimizer within gives it."""
        _, stochastic, quantizes = self.modes
        if quantizes and param.dtype in _NARROW and param.size >= quantized.MIN_ELEMENTS:
            return np.uint8 if name.startswith("nu") else np.int8
        if (asked := (self.dtypes or {}).get(name)) is not None:
            return jax.dtypes.canonicalize_dtype(asked)
        is_rounded = stochastic and not quantizes and param.dtype == jnp.bfloat16
        return jnp.bfloat16 if is_rounded and own == np.float32 else own

    def update(
        self,
        updates: optax.Updates,
        state: PrecisionState,
        params: optax.Params = None,
        **extras: object,
    ) -> tuple[optax.Updates, PrecisionState]:
        grads, modes = FlatTree(self.caller, "updates", updates), self.modes
        state = PrecisionState(*chained(self.caller, state, len(PrecisionState._fields)))
        old = Moments(state.inner_state)
        FORMATS[self.version].check(self.caller, state.format, self._description(old.trees))
        if params is None and modes.rounds_params:
            raise needs_params(self.caller)
        columns = self._columns(grads, old)
        leaves = self._leaves(grads, state, params, columns)
        self._report(state, old)

        def tree(column: Iterable[jax.Array | None]) -> PyTree:
            return grads.structure.unflatten(column)

        decoded = [leaf.decode() for leaf in leaves]
        named = list(enumerate(columns))
        wide = {name: columns[name].replaced([x[1 + i] for x in decoded]) for i, name in named}
        wide_params = None if params is None else tree(each[0] for each in decoded)
        steps, inner_state = self._step(grads, old.replaced(wide), wide_params, extras)

        new = Moments(inner_state)
        columns = self._columns(grads, new)
        key, offsets = rounding.step_key(self.seed, state.step), rounding.leaf_offsets(len(leaves))
        skips, steps = freezing.shared_skips(grads.leaves), grads.flatten_up_to("updates", steps)
        rows = zip(
            leaves, decoded, steps, offsets, *(x.arrays for x in columns.values()), strict=True
        )
        encoded = [
            leaf.encode(own[0], step, moments, (key, offset), skips, stochastic=modes.stochastic)
            for leaf, own, step, offset, *moments in rows
        ]
        stored = {
            name: columns[name].replaced([x.moments[i] for x in encoded]) for i, name in named
        }
        return tree(x.update for x in encoded), PrecisionState(
            state.format,
            state.step + 1,
            tree(x.master for x in encoded) if modes.master_bits else None,
            {name: tree(x.scales[i] for x in encoded) for i, name in named if modes.quantizes},
            new.replaced(stored),
        )

    def _step(
        self, grads: FlatTree, state: optax.OptState, params: optax.Params, extras: Mapping
    ) -> tuple[optax.Updates, optax.OptState]:
        updates = grads.tree
        if self.dtypes is None:
            updates = grads.structure.unflatten(map(_widened_with_note, grads.arrays()))
            # With a `mu_dtype`, a `cond` around the optimizer needs that dtype on both sides.
            first = jax.eval_shape(self.inner.init, updates if params is None else params)
            moments, like = Moments(state), Moments(first).trees
            halves = [
                x for x in like if {*map(dtype_of, jax.tree.leaves(like[x]))} & {*HALF_DTYPES}
            ]
            state = moments.replaced(
                {x: optax.tree.cast_like(moments.trees[x], like[x]) for x in halves}
            )
        with jax.numpy_dtype_promotion("standard"):
            return self.inner.update(updates, state, params, **extras)

    def _columns(self, grads: FlatTree, moments: Moments) -> dict[str, Column]:
        leaves = grads.arrays()
        for name, tree in moments.trees.items() if self.dtypes is not None else ():
            grads.flatten_up_to(f"state.{name}", tree)  # For its error.
        return {name: Column(grads.structure, leaves, x) for name, x in moments.trees.items()}

    def _leaves(
        self, grads: FlatTree, state: PrecisionState, params: PyTree, columns: Mapping[str, Column]
    ) -> list[StoredLeaf]:
        def leaves_of(role: str, tree: PyTree) -> list[Any]:
            if tree is None:
                return [None] * len(grads.leaves)
            found = enumerate(grads.flatten_up_to(role, tree))
            return [None if x is None else grads.array(index, role, x) for index, x in found]

        moments = [column.arrays for column in columns.values()]
        scales = [leaves_of("state.scales", state.scales.get(name)) for name in columns]
        own = grads.arrays(), leaves_of("params", params), leaves_of("state.masters", state.masters)
        leaves = []
        for index, (grad, param, master) in enumerate(zip(*own, strict=True)):
            stored = ([column[index] for column in each] for each in (moments, scales))
            leaves.append(StoredLeaf(grad, deferred.param_origin(param).raw, master, *stored))
            if grad is not None and (misfit := self._misfit(leaves[-1])):
                raise ValueError(f"{grads.describe(index)} does not fit its state, {misfit}")
        return leaves

    def _misfit(self, leaf: StoredLeaf) -> str | None:
        shape, param = leaf.grad.shape, leaf.param
        if leaf.master is not None and dtype_of(param) == np.float32:
            return (
                "which has a master for a parameter of a half type. If adding the updates has "
                "made it float32, as eqx.apply_updates does, use optax.apply_updates, which casts "
                "the sum back. For Equinox, give it eqx.filter(model, eqx.is_array)"
            )
        fits = (
            all(array is None or array.shape == shape for array in (param, leaf.master))
            and (self.dtypes is None or all(moment is not None for moment in leaf.moments))
            and dtype_of(leaf.master) == master_dtype(param, self.modes.master_bits)
            and all(
                getattr(scales, "shape", None)
                == (windows.runs_shape(shape) if dtype_of(codes) in quantized.CODE_DTYPES else None)
                for codes, scales in zip(leaf.moments, leaf.scales, strict=True)
            )
        )
        return None if fits else "which was made for another shape or dtype, or with other options"

    def _report(self, state: PrecisionState, moments: Moments) -> None:
        warn_of_f16_squares(self.caller, [x for name, x in moments.trees.items() if "nu" in name])
        if record := reporting.record():
            rest = moments.replaced(dict.fromkeys(moments.trees))
            parts = {
                "masters": state.masters,
                **moments.trees,
                "scales": state.scales,
                "other": rest,
            }
            for name, part in parts.items():
                if arrays := [x for x in jax.tree.leaves(part) if np.ndim(x)]:
                    dtypes = tuple(sorted({each.dtype.name for each in arrays}))
                    size = sum(each.size * each.dtype.itemsize for each in arrays)
                    record.state.append(reporting.StatePart(self.caller, name, dtypes, size))


NO_MOMENTS = (
    "moments does nothing without momentum, or another average that is known to bear 8 bits"
)


def _widened_with_note(grad: jax.Array | None) -> jax.Array | None:
    wide = widened(grad)
    if wide is not grad:
        deferred.note(wide, deferred.origin(grad))
    return wide
