"""Finds the counts and the moments in Optax's state, and puts new ones in their places.

A layout is a state with a label in the place of each count and each tree of moments. That of AdamW
with a schedule is `(ScaleByAdamState("count", "mu", "nu"), EmptyState(),
ScaleByScheduleState("learning_rate"))`.
"""

from collections.abc import Collection, Iterator, Mapping

import optax

from jax_mta._base.arguments import chained
from jax_mta._base.trees import PyTree

Layout = tuple | str

# A schedule's count has the label of the hyperparameter, which the class of its state tells.
SCHEDULES = {"ScaleByScheduleState": "learning_rate", "WeightDecaySchedule": "weight_decay"}


def labelled(state: optax.OptState, moments: Collection[str]) -> Layout:
    if type(state) is tuple:
        return tuple(labelled(part, moments) for part in state)

    def label(field: str) -> Layout:
        if field == "inner_state":
            return labelled(state.inner_state, moments)
        if getattr(getattr(state, field), "dtype", None) == "int32":
            return SCHEDULES.get(type(state).__name__, "count")
        if field not in moments:
            raise TypeError(f"jax_mta: Optax's state has {field}, which the rule does not take")
        return field

    return type(state)(*map(label, state._fields))


def _parts(caller: str, layout: tuple, state: optax.OptState) -> Iterator[tuple[Layout, PyTree]]:
    if fields := getattr(layout, "_fields", None):
        return zip(layout, [getattr(state, field) for field in fields], strict=True)
    return zip(layout, chained(caller, state, len(layout)) if layout else (), strict=True)


def read(caller: str, layout: Layout, state: optax.OptState) -> dict[str, PyTree]:
    if isinstance(layout, str):
        return {layout: state}
    found = (read(caller, *part) for part in _parts(caller, layout, state))
    return {label: value for each in found for label, value in each.items()}


def write(caller: str, layout: Layout, state: optax.OptState, new: Mapping[str, PyTree]) -> PyTree:
    """`state` with the values of `new`, in Optax's own classes."""
    if isinstance(layout, str) or not layout:
        return new.get(str(layout), state)
    parts = [write(caller, *part, new) for part in _parts(caller, layout, state)]
    return tuple(parts) if type(layout) is tuple else type(layout)(*parts)
