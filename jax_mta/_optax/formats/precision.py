"""Master weights, stochastic rounding and 8-bit moments, around an optimizer that steps in f32.

All of it is plain jax.numpy, which is its reference. It becomes one pass by being fused.
"""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike, DTypeLike

from jax_mta._base import reporting, windows
from jax_mta._base.arguments import chained, needs_params
from jax_mta._base.dtypes import HALF_DTYPES, dtype_of
from jax_mta._base.trees import FlatTree, PyTree
from jax_mta._optax import deferred
from jax_mta._optax.formats import annotations, initial, quantized, rounding, stamps
from jax_mta._optax.formats.leaf import StoredLeaf, master_dtype, new_master, widened
from jax_mta._optax.formats.moments import Column, Moments

FORMAT = stamps.Format("precision", 2, shapes_vary=True)
VERSION_1 = stamps.Format("precision", 1)  # It differs only in its stamp.

_NARROW = (*HALF_DTYPES, np.dtype(np.float32))
_CAST_BACK = (
    "If adding the updates has widened it, as eqx.apply_updates does, use optax.apply_updates, "
    "which casts the sum back. For Equinox, give it eqx.filter(model, eqx.is_array)"
)


class PrecisionState(NamedTuple):
    """The state under `master_weights`, `stochastic_rounding` or `moments`, as a named tuple.

    Moments are recognized by their Optax state class, so keep nothing else in those classes. One
    that is not shaped like its parameter, as under `optax.flatten` or `lookahead`, stays in f32.
    With `lookahead`, give `init` the `LookaheadParams`, which all get masters.

    With masters, moments are f32, unless `stochastic_rounding` makes those of bf16 parameters bf16.
    f16 parameters need a full master. If other code changes a parameter, its master follows to
    within a rounding. An infinite parameter stays infinite.

    In 8 bits, a first moment below about 2**-15 of its block's largest becomes zero. A second
    moment is kept at about 2**-31 of it or more, so an outlier never makes its neighbours' steps
    larger. An element whose moment overflows or is NaN starts again from zero.

    Attributes:
        format: The stamp, which identifies the format's version and the options.
        step: The uint32 count of steps, which varies the random rounding.
        masters: A tree like the parameters, with None for those that have no master.
        scales: For each 8-bit moment, by its name, such a tree with its blocks' scales.
        inner_state: Optax's state, in which an 8-bit moment holds its codes.
    """

    format: stamps.Stamp
    step: jax.Array
    masters: PyTree
    scales: dict[str, PyTree]
    inner_state: optax.OptState


class Modes(NamedTuple):
    master_bits: int  # 32 or 24, or 0 for no master.
    stochastic: bool
    quantizes: bool

    @property
    def rounds_params(self) -> bool:
        return bool(self.master_bits) or self.stochastic


def check_stamp(caller: str, stamp: stamps.Stamp, description: str | None = None) -> None:
    (VERSION_1 if stamps.version_of(stamp) == 1 else FORMAT).check(caller, stamp, description)


@dataclasses.dataclass(frozen=True)
class Precision:
    caller: str
    inner: optax.GradientTransformation
    modes: Modes
    seed: ArrayLike
    is_built_in: bool  # It then computes in f32 by itself, and takes the gradients as they are.
    dtypes: Mapping[str, DTypeLike | None]  # For its moments, the dtypes that were asked for.

    @property
    def _has_named_dtypes(self) -> bool:
        return any(dtype is not None for dtype in self.dtypes.values())

    def init(self, params: optax.Params) -> PrecisionState:
        flat, modes = FlatTree(self.caller, "params", params), self.modes
        leaves = flat.arrays()
        self._check_dtypes(flat)
        scales: dict[str, dict[int, jax.Array]] = {}  # With an entry for each moment that is made.

        def moment(name: str, index: int, value: jax.Array) -> jax.Array:
            with flat.naming(index):
                dtype = self._moment_dtype(name, leaves[index], value.dtype)
            own_scales = scales.setdefault(name, {})
            if dtype in quantized.CODE_DTYPES:
                value, scale = quantized.of_constant(value, dtype)
                own_scales[index] = quantized.full_scales(leaves[index], scale)
            return jnp.full_like(leaves[index], value, dtype)

        inner_state = initial.state_of(self.inner, flat, moment)
        names = Moments(inner_state).trees
        if modes.quantizes and jax.tree.leaves(leaves) and not scales:
            raise ValueError(f"jax_mta.{self.caller}: {NO_MOMENTS}")
        masters = {i: new_master(x, modes.master_bits) for i, x in enumerate(leaves)}
        like = next(iter(jax.tree.leaves(leaves)), None)
        return PrecisionState(
            FORMAT.stamp(self._description(names), like, self._details(leaves)),
            jnp.zeros((), np.uint32),
            flat.with_leaves(masters) if modes.master_bits else None,
            {
                name: annotations.fitted(flat.with_leaves(scales.get(name, {})), flat.tree)
                for name in names
                if modes.quantizes
            },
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

    def _details(self, params: Iterable[jax.Array | None]) -> str:
        """Orbax would cast the masters for other dtypes, but it refuses another shape."""
        return " ".join(x.dtype.name for x in params if x is not None and self.modes.rounds_params)

    def _moment_dtype(self, name: str, param: jax.Array, own: np.dtype) -> DTypeLike:
        """`own` is the dtype that the optimizer within gives it."""
        _, stochastic, quantizes = self.modes
        if own in HALF_DTYPES and (stochastic or quantizes):
            raise ValueError(
                f"the optimizer rounds its {name} to {own} by itself, which loses the small steps "
                "that stochastic_rounding and moments are to keep. Leave its dtype option out"
            )
        if quantizes and param.dtype in _NARROW and param.size >= quantized.MIN_ELEMENTS:
            return np.uint8 if name.startswith("nu") else np.int8
        if (asked := self.dtypes.get(name)) is not None:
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
        # Lookahead has two parameters for each gradient, and both are stepped.
        is_paired = isinstance(params, optax.LookaheadParams) and type(updates) is not type(params)
        of_params = optax.LookaheadParams(updates, updates) if is_paired else updates
        grads, modes = FlatTree(self.caller, "updates", of_params), self.modes
        state = PrecisionState(*chained(self.caller, state, len(PrecisionState._fields)))
        old = Moments(state.inner_state)
        check_stamp(self.caller, state.format, description := self._description(old.trees))
        if params is None and modes.rounds_params:
            raise needs_params(self.caller)
        columns = self._columns(grads, old)
        leaves = self._leaves(grads, state, params, columns)
        if stamps.version_of(state.format) == FORMAT.version:  # The leaves have clearer errors.
            FORMAT.check(
                self.caller, state.format, description, self._details(x.param for x in leaves)
            )
        self._report(state, old)

        def tree(column: Iterable[jax.Array | None]) -> PyTree:
            return grads.structure.unflatten(column)

        def trees(
            columns: Mapping[str, Column], by_leaf: Sequence[Sequence[Any]]
        ) -> dict[str, PyTree]:
            """From each leaf's moments to each moment's tree."""
            return {
                name: column.replaced({index: by_leaf[index][i] for index in column.by_index})
                for i, (name, column) in enumerate(columns.items())
            }

        decoded = [leaf.decode(stochastic=modes.stochastic) for leaf in leaves]
        # With masters alone, a chain keeps its moments in its own dtypes, and they are not widened.
        # A `cond` around an optimizer with a `mu_dtype` needs that dtype on both sides.
        inner_state = state.inner_state
        if self.is_built_in or modes.stochastic or modes.quantizes:
            inner_state = old.replaced(trees(columns, [moments for _, *moments in decoded]))
        if not self.is_built_in:
            updates = jax.tree.map(_widened_with_note, updates)
        wide_params = None if params is None else tree(each[0] for each in decoded)
        with jax.numpy_dtype_promotion("standard"):
            steps, inner_state = self.inner.update(updates, inner_state, wide_params, **extras)

        new = Moments(inner_state)
        columns = self._columns(grads, new)
        key, offsets = rounding.step_key(self.seed, state.step), rounding.leaf_offsets(len(leaves))
        steps = grads.flatten_up_to("updates", steps)
        threshold = rounding.threshold(state.step + 1) if self._has_named_dtypes else None
        encoded = []
        for index, (leaf, own) in enumerate(zip(leaves, decoded, strict=True)):
            moments = [column.by_index.get(index) for column in columns.values()]
            noise = key, offsets[index]
            encoded.append(leaf.encode(own[0], steps[index], moments, noise, threshold))
        stored, named = trees(columns, [each.moments for each in encoded]), enumerate(columns)

        def scales(number: int, name: str) -> PyTree:
            column = Column(grads, state.scales[name], any_shape=True)
            return column.replaced({i: encoded[i].scales[number] for i in column.by_index})

        return tree(x.update for x in encoded), PrecisionState(
            state.format,
            state.step + 1,
            tree(x.master for x in encoded) if modes.master_bits else None,
            {name: scales(i, name) for i, name in named if modes.quantizes},
            new.replaced(stored),
        )

    def _columns(self, grads: FlatTree, moments: Moments) -> dict[str, Column]:
        for name, tree in moments.trees.items() if self.is_built_in else ():
            grads.flatten_up_to(f"state.{name}", tree)  # For its error.
        return {name: Column(grads, tree) for name, tree in moments.trees.items()}

    def _leaves(
        self, grads: FlatTree, state: PrecisionState, params: PyTree, columns: Mapping[str, Column]
    ) -> list[StoredLeaf]:
        def leaves_of(role: str, tree: PyTree) -> list[Any]:
            if tree is None:
                return [None] * len(grads.leaves)
            found = enumerate(grads.flatten_up_to(role, tree))
            return [None if x is None else grads.array(index, role, x) for index, x in found]

        moments = [[*map(x.by_index.get, range(len(grads.leaves)))] for x in columns.values()]
        # They are found by their paths, as their boxes may be annotated in another way.
        found = (Column(grads, state.scales.get(name), any_shape=True) for name in columns)
        scales = [[*map(x.by_index.get, range(len(grads.leaves)))] for x in found]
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
            return f"which has a master for a parameter of a half type. {_CAST_BACK}"
        # Only a bf16 parameter gets moments in bf16 without asking for them.
        is_rounded = self.modes.stochastic and not self._has_named_dtypes
        if (
            is_rounded
            and dtype_of(param) == np.float32
            and jnp.bfloat16 in map(dtype_of, leaf.moments)
        ):
            return f"which is for a parameter in bf16. {_CAST_BACK}"
        fits = (
            all(array is None or array.shape == shape for array in (param, leaf.master))
            and (not self.is_built_in or all(moment is not None for moment in leaf.moments))
            and dtype_of(leaf.master) == master_dtype(param, self.modes.master_bits)
            and all(
                getattr(scales, "shape", None)
                == (
                    windows.blocks_shape(shape)
                    if dtype_of(codes) in quantized.CODE_DTYPES
                    else None
                )
                for codes, scales in zip(leaf.moments, leaf.scales, strict=True)
            )
        )
        return None if fits else "which was made for another shape or dtype, or with other options"

    def _report(self, state: PrecisionState, moments: Moments) -> None:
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


NO_MOMENTS = "moments does nothing without momentum, or another known average of the leaves' shapes"


def _widened_with_note(grad: jax.Array | None) -> jax.Array | None:
    wide = widened(grad)
    if wide is not grad:
        deferred.note(wide, deferred.origin(grad))
    return wide
