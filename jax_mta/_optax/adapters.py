"""Gives `init` and `update` the form of an Optax transformation."""

import inspect
from typing import Any

import optax

from jax_mta._base.arguments import check_slots
from jax_mta._optax.formats.packed import is_packed


def transformation(init: Any, update: Any) -> optax.GradientTransformationExtraArgs:
    def update_ignoring_extras(updates: Any, state: Any, params: Any = None, **_: Any) -> Any:
        try:
            return update(updates, state, params)
        except (AttributeError, TypeError) as error:
            if not str(error).startswith("jax_mta"):  # Our own errors name their cause.
                check_slots(init, state, updates if params is None else params)
            raise

    return optax.GradientTransformationExtraArgs(init, update_ignoring_extras)


def taking_extras(tx: Any) -> optax.GradientTransformationExtraArgs:
    """Ignores only the keywords that `tx` cannot take.

    Optax's own adapter drops all of them, also for one that passes them on, as MultiSteps does.
    """
    if isinstance(tx, optax.GradientTransformationExtraArgs):
        return tx

    def update(updates: Any, state: Any, params: Any = None, **extras: Any) -> Any:
        known = dict(inspect.signature(tx.update).parameters) if extras else {}
        if not any(each.kind is each.VAR_KEYWORD for each in known.values()):
            extras = {name: value for name, value in extras.items() if name in known}
        return tx.update(updates, state, params, **extras)

    return optax.GradientTransformationExtraArgs(tx.init, update)


def with_methods_of(original: Any, wrapped: Any) -> optax.GradientTransformationExtraArgs:
    """Gives a wrapper what else the original has, such as `has_updated` of MultiSteps."""
    if type(original) in (optax.GradientTransformation, optax.GradientTransformationExtraArgs):
        return wrapped

    # A class of its own, so that it keeps the original when it is rebuilt as a pytree.
    class Wrapped(optax.GradientTransformationExtraArgs):
        def __getattr__(self, name: str) -> Any:
            if name.startswith("_"):
                raise AttributeError(name)
            found = getattr(original, name)
            if name == "gradient_transformation":
                return lambda: wrapped
            if name == "has_updated":  # Packing leaves the counts that it reads where they are.
                return lambda state: found(state.inner_state if is_packed(state) else state)
            return found

    return Wrapped(*wrapped)
