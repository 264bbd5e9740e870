"""Makes an optimizer's public factory, with the options that the optimizers share."""

import functools
import inspect
import typing
from collections.abc import Callable
from typing import ParamSpec, TypedDict

import jax
import numpy as np
import optax
from jax.typing import ArrayLike, DTypeLike
from optax import GradientTransformationExtraArgs as Transformation

from jax_mta._base.arguments import check_hyperparameter
from jax_mta._optax import adapters
from jax_mta._optax.builtin.optimizer import MASKS, Optimizer
from jax_mta._optax.builtin.oracle import Factory
from jax_mta._optax.builtin.recipe import Recipe, at_least_f32

P = ParamSpec("P")


# The docstring of `adam` says what each of these does.
class Options(TypedDict, total=False):
    maximize: bool
    master_weights: bool | str
    stochastic_rounding: bool
    seed: ArrayLike | None
    moments: str | None
    packed: bool


class AdamOptions(Options, total=False):
    nu_dtype: DTypeLike | None


_CHECKED_BY_FORMAT = "master_weights", "stochastic_rounding", "seed", "moments", "packed"
_ORDER = "maximize", "nu_dtype", *_CHECKED_BY_FORMAT  # In signatures.


def _public_signature(describe: Callable[..., Recipe]) -> inspect.Signature:
    """Spells out `**options: Unpack[...]`, as `optax.inject_hyperparams` reads the signature."""
    parameters = list(inspect.signature(describe).parameters.values())
    if parameters[-1].kind == inspect.Parameter.VAR_KEYWORD:
        options = typing.get_args(parameters.pop().annotation)[0].__annotations__
        for name in sorted(options, key=_ORDER.index):
            default = False if options[name] in (bool, bool | str) else None
            kind = inspect.Parameter.KEYWORD_ONLY
            parameters += [inspect.Parameter(name, kind, default=default, annotation=options[name])]
    return inspect.Signature(parameters, return_annotation=Transformation)


def built_in(
    stock: Factory, caller: str = ""
) -> Callable[[Callable[P, Recipe]], Callable[P, Transformation]]:
    """Decorates a function that takes the arguments of Optax's `stock`, and returns a `Recipe`.

    The result has the state and the dtypes of `stock`. Schedules, masks and the options are handled
    here, so the function only has to compute the rule's scalars. Errors name it, or `caller`.
    """
    stock_names = inspect.signature(stock).parameters

    def decorate(describe: Callable[P, Recipe]) -> Callable[P, Transformation]:
        known_as, signature = caller or describe.__name__, _public_signature(describe)
        shared = [name for name in signature.parameters if name in stock_names]

        @functools.wraps(describe)
        def factory(*args: P.args, **kwargs: P.kwargs) -> Transformation:
            try:
                bound = signature.bind(*args, **kwargs)
            except TypeError as error:
                raise TypeError(f"jax_mta.{known_as}: {error}") from None
            bound.apply_defaults()
            arguments = {
                name: _checked(known_as, signature.parameters[name], value, shared)
                for name, value in bound.arguments.items()
            }
            widened = {name: at_least_f32(value) for name, value in arguments.items()}
            recipe = describe(**widened)  # type: ignore[arg-type, call-arg]
            optimizer = Optimizer(known_as, recipe, stock, arguments, shared)
            return optimizer.format.around(
                adapters.transformation(optimizer.init, optimizer.update)
            )

        factory.__signature__ = signature  # type: ignore[attr-defined]
        factory.__annotations__ = {n: each.annotation for n, each in signature.parameters.items()}
        factory.__annotations__["return"] = Transformation
        return factory

    return decorate


def _checked(caller: str, parameter: inspect.Parameter, value: object, shared: list[str]) -> object:
    name, default, in_optax = parameter.name, parameter.default, parameter.name in shared
    if not in_optax and parameter.kind != parameter.KEYWORD_ONLY and value is not default:
        raise TypeError(f"jax_mta.{caller}: {name} needs a newer Optax than {optax.__version__}")
    if isinstance(value, str) and (name in MASKS or (name.endswith("dtype") and _no_dtype(value))):
        check_hyperparameter(caller, name, value)
    if name in (*MASKS, *_CHECKED_BY_FORMAT) or name.endswith("dtype"):
        return value
    check_hyperparameter(caller, name, value)
    if name == "weight_decay" and value is None and default is not None:
        return 0.0
    is_switch = isinstance(default, bool) and not isinstance(value, jax.core.Tracer)
    return bool(value) if is_switch else value


def _no_dtype(text: str) -> bool:
    """YAML reads None as text."""
    try:
        np.dtype(text)
    except TypeError:
        return True
    return False
