"""The `init` and `update` of every built-in optimizer.

Arguments mean here what they mean throughout Optax, so they are known by their names.
"""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import optax
from jax.typing import ArrayLike

from jax_mta._base.arguments import needs_params
from jax_mta._base.dtypes import (
    HALF_DTYPES,
    ResultType,
    float_dtype,
    keeping_state_dtypes,
    promoted,
)
from jax_mta._base.trees import FlatTree, PyTree
from jax_mta._optax.builtin import layout
from jax_mta._optax.builtin.leaf_step import COUPLED_DECAY, Step
from jax_mta._optax.builtin.oracle import Factory, Oracle, Scheduled
from jax_mta._optax.builtin.recipe import Recipe, StepInfo, extra_option, is_zero
from jax_mta._optax.builtin.storage import MomentDtypes
from jax_mta._optax.builtin.tree_step import step_trees
from jax_mta._optax.builtin.trust_ratio import TRUSTED
from jax_mta._optax.formats.moments import Moments
from jax_mta._optax.formats.options import DTYPE_OPTIONS, StateFormat

MASKS = "mask", "weight_decay_mask", "trust_ratio_mask"


class Optimizer:
    """`arguments` has all that the factory was given, and `shared` the names that Optax takes."""

    def __init__(
        self,
        caller: str,
        recipe: Recipe,
        stock: Factory,
        arguments: Mapping[str, Any],
        shared: list[str],
    ) -> None:
        self._caller, self._recipe, self._arguments = caller, recipe, dict(arguments)
        for name in ("weight_decay", "coupled_weight_decay"):
            if name not in shared:
                self._arguments[name] = extra_option(caller, name, arguments.get(name))
        self._schedules = {
            name: arguments[name]
            for name in layout.SCHEDULES.values()
            if callable(arguments.get(name))
        }
        # A schedule in the place of the learning rate makes Optax keep a count.
        counted = {"learning_rate": Scheduled(1.0)} if recipe.grad_option else {}
        stand_ins = dict.fromkeys(MASKS, True) | dict.fromkeys(self._schedules, Scheduled(1.0))
        oracle = Oracle(stock, {name: arguments[name] for name in shared})
        no_dtypes = dict.fromkeys(DTYPE_OPTIONS.values())
        generic = oracle.with_arguments(**stand_ins | no_dtypes).arguments
        self._layout = Oracle(stock, {**generic, **counted}).layout(recipe.rule.moments)
        self._moments = [m for m in recipe.rule.moments if m in jax.tree.leaves(self._layout)]

        self.format = StateFormat(caller, arguments, list(Moments(self._layout).trees))
        self._oracle = oracle.with_arguments(**no_dtypes if self.format.is_precise else {})
        self._nu_dtype = None if self.format.is_precise else self.format.nu_dtype
        self._stock_init = stock(**{**self._oracle.arguments, **counted}).init
        options = {x: DTYPE_OPTIONS[x] for x in self._moments if x in DTYPE_OPTIONS}
        real = {x: y for x, y in options.items() if not _is_complex(arguments.get(y))}
        dtypes = {x: float_dtype(caller, y, arguments.get(y)) for x, y in real.items()}
        has_count = len(jax.tree.leaves(self._layout)) > len(self._moments)
        asked = {name: dtype for name, dtype in dtypes.items() if dtype is not None}
        self._storage = MomentDtypes(caller, recipe, has_count or self.format.is_precise, asked)
        self._storage.check()
        # An 8-bit moment starts again when it overflows, as a limited spike would spoil its block.
        self._limits_spikes = recipe.squares_gradients and not arguments.get("moments")

    def init(self, params: optax.Params) -> optax.OptState:
        state = self._stock_init(params)
        old = layout.read(self._caller, self._layout, state)
        new = {name: self._storage.initial(name, old[name]) for name in self._moments}
        new |= {name: optax.tree.cast(new[name], self._nu_dtype) for name in self._second_moments}
        return layout.write(self._caller, self._layout, state, new)

    @property
    def _second_moments(self) -> list[str]:
        return [name for name in self._moments if DTYPE_OPTIONS.get(name) == "nu_dtype"]

    def update(
        self, updates: optax.Updates, state: optax.OptState, params: optax.Params | None
    ) -> tuple[optax.Updates, optax.OptState]:
        caller, recipe, arguments = self._caller, self._recipe, self._arguments
        old = layout.read(caller, self._layout, state)
        # An EmptyState has no field `count`, so looking for one finds the method of tuples.
        if recipe.grad_option and callable(old["learning_rate"]):
            needs = f"{recipe.grad_option} needs a state with a count"
            raise ValueError(f"jax_mta.{caller}: {needs}, as from init")
        if params is None and self._oracle.arguments.get("weight_decay") is not None:
            raise needs_params(caller)  # As in Optax, even for a decay of zero.
        scheduled = {name: Scheduled(of(old[name])) for name, of in self._schedules.items()}
        now = {**arguments, **{name: each.value for name, each in scheduled.items()}}
        new = {name: optax.safe_increment(old[name]) for name in old if name not in self._moments}

        rate = now.get("learning_rate")
        decay = None if is_zero(arguments.get("weight_decay")) else now.get("weight_decay")
        count: Any = new.get("count", new.get("learning_rate"))
        info = StepInfo(count, 1 if rate is None else -1 * rate, 0.0 if decay is None else decay)
        with jax.numpy_dtype_promotion("standard"):
            scalars = recipe.scalars(info)
        coupled = decay if recipe.decay_flag == COUPLED_DECAY else now["coupled_weight_decay"]
        step = Step(recipe.rule, scalars, now.get("maximize", False), trust=recipe.trust)
        any_count: Any = next(iter(new.values()), None)
        step = step._replace(
            count=any_count, decays=recipe.decays, limits_spikes=self._limits_spikes
        )
        step = step if coupled is None else step._replace(coupled_decay=coupled)

        grads = FlatTree(caller, "updates", updates)
        decay_flags = recipe.decay_flag * (decay is not None)
        updates, *moments = step_trees(
            step,
            grads,
            params,
            {f"state.{name}": old[name] for name in self._moments},
            self._flags(grads, decay_flags | COUPLED_DECAY * (coupled is not None)),
            functools.partial(self._result_types, self._oracle.with_arguments(**scheduled), decay),
        )
        new |= zip(self._moments, moments, strict=True)
        return updates, layout.write(caller, self._layout, state, new)

    def _flags(self, grads: FlatTree, decay_flags: int) -> list[int]:
        """Each leaf's flags: the rule's, and decay and trust where the masks select the leaf."""
        arguments, recipe = self._arguments, self._recipe
        mask: PyTree = arguments.get("weight_decay_mask", arguments.get("mask"))
        decays = [True] * len(grads.leaves) if mask is None else grads.mask(mask)
        flags = [recipe.flags | decay_flags * is_decayed for is_decayed in decays]
        if recipe.trust is None:
            return flags
        trusted = grads.mask(arguments.get("trust_ratio_mask", True))
        return [own | TRUSTED * is_trusted for own, is_trusted in zip(flags, trusted, strict=True)]

    def _result_types(
        self,
        oracle: Oracle,
        decay: ArrayLike | None,
        flags: int,
        grad: ResultType | None,
        *arrays: jax.Array | None,
        param_dtype: np.dtype | None = None,
    ) -> tuple[ResultType | None, ...]:
        """Optax's types for a leaf's update and moments, as our own options change them."""
        recipe, names = self._recipe, self._recipe.rule.moments
        param, *moments = (None if array is None else promoted(array) for array in arrays)
        if grad is not None:
            # A precision option computes in at least f32, even in SGD, which has no f32 moments.
            least = np.float32 if self.format.is_precise else None
            grad = promoted(grad, self._arguments.get(recipe.grad_option or ""), least)
        types = {"grad": grad, "param": param or grad or promoted(1.0)}
        types |= zip(names, moments, strict=True)
        decays = bool(flags & recipe.decay_flag)
        masks = zip(MASKS, (decays, decays, flags >= TRUSTED), strict=True)
        oracle = oracle.with_arguments(**dict(masks))
        results = dict(oracle.result_types(self._layout, types))

        widened = self._widened(types, results, param_dtype)
        chosen = self._second_moments if self._nu_dtype else []
        if grad is not None and (widened or chosen):
            # A wide moment must not widen the update, as that would cost a pass.
            weak = widened | dict.fromkeys(chosen, promoted(1.0))
            narrow = oracle.result_types(self._layout, types | weak)
            results |= {name: each for name, each in narrow.items() if name not in weak}
            results |= dict.fromkeys(widened, ResultType(np.dtype(np.float32)))
            if self._nu_dtype and not recipe.keeps_nu_dtype:
                results |= dict.fromkeys(chosen, ResultType(self._nu_dtype))
            else:  # Older Optax would promote it.
                kept = (name for name in chosen if name not in widened)
                results |= {name: ResultType(old.dtype) for name in kept if (old := types[name])}
        if grad is not None and decays and "weight_decay" not in oracle.arguments:
            results["update"] = promoted(results["update"], decay, param)
        return results["update"], *map(results.get, names)

    def _widened(
        self, types: Mapping[str, Any], results: Mapping[str, Any], param_dtype: np.dtype | None
    ) -> dict[str, ResultType]:
        """The leaf's moments that we keep in f32, each with the half type that Optax has for it."""
        own = [types[name].dtype for name in self._moments if types[name]]
        half = param_dtype or next((dtype for dtype in own if dtype in HALF_DTYPES), None)
        names = [x for x in self._moments if half in HALF_DTYPES and results[x] and types[x]]
        names = [x for x in names if results[x].dtype in (half, np.float32)]
        names = [x for x in names if self._storage.needs_f32(x, half)]  # type: ignore[arg-type]
        narrow = [name for name in names if types[name].dtype == half]
        if narrow and keeping_state_dtypes.value:
            raise ValueError(
                f"its {narrow[0]} is in {half}, where it would stall or underflow. Cast the "
                "restored state to the dtypes that init gives: optax.tree.cast_like(state, "
                "tx.init(params))"
            )
        return {name: ResultType(np.dtype(half)) for name in names}


def _is_complex(dtype: Any) -> bool:
    return not isinstance(dtype, jax.Array | None) and np.dtype(dtype).kind == "c"
