"""Gives `init` and `update` the form of an Optax transformation."""

import inspect
from collections.abc import Callable

import optax

from jax_mta._base.arguments import check_slots
from jax_mta._base.trees import PyTree
from jax_mta._optax.formats.packed import PackedState
from jax_mta._optax.formats.precision import PrecisionState


def is_transformation(tx: object) -> bool:
    return all(callable(getattr(tx, name, None)) for name in ("init", "update"))


def transformation(
    init: optax.TransformInitFn, update: Callable[[PyTree, PyTree, PyTree], tuple[PyTree, PyTree]]
) -> optax.GradientTransformationExtraArgs:
    """Ignores extra arguments, and explains an error that comes from another optimizer's state."""

    def checked(updates: PyTree, state: PyTree, params: PyTree = None, **_: object) -> PyTree:
        try:
            return update(updates, state, params)
        except (AttributeError, TypeError) as error:
            if not str(error).startswith("jax_mta"):  # Our own errors name their cause.
                check_slots(init, state, updates if params is None else params)
            raise

    # Only a plain function equals its deep copy. Flax compares the `tx` of two states.
    return optax.GradientTransformationExtraArgs(lambda params: init(params), checked)


def taking_extras(tx: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Accepts any extra arguments, and passes on those that `tx.update` takes.

    Optax's own adapter drops all of them, even if `tx` would forward them, as MultiSteps does.
    """
    if isinstance(tx, optax.GradientTransformationExtraArgs):
        return tx

    def update(updates: PyTree, state: PyTree, params: PyTree = None, **extras: object) -> PyTree:
        known = dict(inspect.signature(tx.update).parameters) if extras else {}
        if not any(each.kind is each.VAR_KEYWORD for each in known.values()):
            extras = {name: value for name, value in extras.items() if name in known}
        return tx.update(updates, state, params, **extras)

    return optax.GradientTransformationExtraArgs(tx.init, update)


def _innermost(state: optax.OptState) -> optax.OptState:
    """The state within our formats. Its counts are as they would be without them."""
    is_stored = isinstance(state, PackedState | PrecisionState)
    return _innermost(state.inner_state) if is_stored else state


def with_methods_of(
    original: object, wrapped: optax.GradientTransformationExtraArgs
) -> optax.GradientTransformationExtraArgs:
    """Gives a wrapper the original's other attributes, such as `has_updated` of MultiSteps."""
    if type(original) in (optax.GradientTransformation, optax.GradientTransformationExtraArgs):
        return wrapped

    # The class holds the original, as an instance would lose it when it is rebuilt as a pytree.
    class Wrapped(optax.GradientTransformationExtraArgs):
        def __getattr__(self, name: str) -> object:
            if name.startswith("_"):
                raise AttributeError(name)
            found = getattr(original, name)
            if name == "gradient_transformation":
                return lambda: wrapped
            if name == "has_updated":
                return lambda state: found(_innermost(state))
            return found

    return Wrapped(*wrapped)
