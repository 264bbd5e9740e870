"""`fuse`: any Optax transformation, or a whole training step, on generated kernels."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, overload

import jax
import optax
from jax.typing import ArrayLike

from jax_mta._base import reporting
from jax_mta._base.arguments import IN_A_HALF_TYPE, is_ruined
from jax_mta._base.dtypes import dtype_of
from jax_mta._base.trees import NNX_ADVICE, PyTree, has_nnx_variables
from jax_mta._fuse import marks
from jax_mta._fuse.steps import hook
from jax_mta._native.backends import GENERATED
from jax_mta._optax import adapters
from jax_mta._optax.formats.moments import has_moments
from jax_mta._optax.formats.options import StateFormat

P = ParamSpec("P")
R = TypeVar("R")

JIT_GOES_ABOVE = (
    "fuse is above the step's jit, where it does nothing. Put @jax.jit above @jax_mta.fuse."
)
_F16_SQUARES = (
    "fuse got a second moment in f16, where the square of a gradient below about 5e-3 adds "
    "nothing, so steps can be many times the learning rate. Use jax_mta's own optimizer, or give "
    "fuse master_weights=True."
)
_INJECTED = optax.InjectStatefulHyperparamsState


@overload
def fuse(tx: Callable[P, R]) -> Callable[P, R]: ...


@overload
def fuse(
    tx: optax.GradientTransformation | optax.MultiSteps,
    *,
    master_weights: bool | str = False,
    stochastic_rounding: bool = False,
    seed: ArrayLike | None = None,
    moments: str | None = None,
    packed: bool = False,
) -> optax.GradientTransformationExtraArgs: ...


def fuse(
    tx: Any,
    *,
    master_weights: bool | str = False,
    stochastic_rounding: bool = False,
    seed: ArrayLike | None = None,
    moments: str | None = None,
    packed: bool = False,
) -> Any:
    """Returns a step or a transformation with the same results, on kernels generated from it.

    Elementwise work on all leaves becomes one kernel for each stage between reductions. What is not
    elementwise stays with XLA. `explain` shows which.

    Args:
        tx: A transformation, or a function to be called under `jax.jit`. The function may be a
            whole training step, or only apply the gradients.
        master_weights, stochastic_rounding, seed, moments: For a transformation, as in `adam`.
            Every part of it sees f32 parameters and gradients.
        packed: Whether a transformation's state is stored in a few flat buffers.

    In a function, it finds the optimizer's part itself, and leaves the model as it is. Logged
    norms, an average of the parameters and a guard against bad steps all join the optimizer's pass.

    Without `jit`, a transformation is traced at each call, so it has to be pure. One that reads the
    values of arrays or has side effects then runs as it is. With 8-bit moments, a division by a
    scalar becomes a product with its reciprocal, which may change the last bit.

    Returns:
        A function with the signature of `tx`, or a transformation. Without options, its state is
        that of `tx`.

    Raises:
        TypeError: If `tx` is neither, if it is a factory such as `optax.adam` that has not been
            called, and for an option with a function.

    >>> import jax, jax.numpy as jnp
    >>> tx = optax.sgd(0.5)
    >>> @jax.jit(donate_argnums=(0, 1))
    ... @fuse
    ... def step(params, state, x):
    ...     grads = jax.grad(lambda params: params @ x)(params)
    ...     updates, state = tx.update(grads, state)
    ...     return optax.apply_updates(params, updates), state, optax.tree.norm(updates)
    >>> params, _, norm = step(jnp.zeros(2), tx.init(jnp.zeros(2)), jnp.array([6.0, 8.0]))
    >>> print(params, norm)
    [-3. -4.] 5.0

    Of a transformation, it fuses the update with the `apply_updates` that follows.

    >>> tx = fuse(optax.chain(optax.clip_by_global_norm(1.0), optax.adabelief(0.1)))
    >>> params = {"w": jnp.ones(3)}
    >>> updates, state = tx.update({"w": jnp.ones(3)}, tx.init(params), params)
    >>> round(float(updates["w"][0]), 3)
    -0.111
    """
    of_params = {"master_weights": master_weights, "stochastic_rounding": stochastic_rounding}
    options = {**of_params, "seed": seed, "moments": moments, "packed": packed}
    if adapters.is_transformation(tx) and not isinstance(tx, type):
        update = _with_warnings(adapters.taking_extras(tx).update)
        checked = optax.GradientTransformationExtraArgs(tx.init, update)
        return adapters.with_methods_of(tx, StateFormat("fuse", options).fused(checked))
    if not callable(tx):
        raise TypeError(f"jax_mta.fuse: tx is {type(tx)}, neither a function nor a transformation")
    if adapters.is_transformation(tx) or _makes_a_transformation(tx):
        raise TypeError(
            f"jax_mta.fuse: tx is {type(tx)}, which makes a transformation. Call it first, as in "
            "fuse(optax.adam(1e-3))."
        )
    for name, value in options.items():
        if value is not False and value is not None:
            raise TypeError(f"jax_mta.fuse: {name} is for a transformation, and tx is a function")
    return _marked(tx)


def _marked(step: Callable[P, R]) -> Callable[P, R]:
    # Attributes are not copied, as those of a jitted function, like `lower`, would bypass `marked`.
    @functools.wraps(step, updated=())
    def marked(*args: P.args, **kwargs: P.kwargs) -> R:
        if marks.is_being_compiled():
            hook.check()
        else:
            if hasattr(step, "lower") and not jax.config.values["jax_disable_jit"]:
                reporting.warn_once(JIT_GOES_ABOVE)
            reporting.note_reference(GENERATED, [reporting.Name()], "the step is not under jit")
        with jax.named_scope(marks.Mark.STEP.scope):
            return step(*args, **kwargs)

    marked.is_above_a_jit = hasattr(step, "lower")  # type: ignore[attr-defined]
    return marked


def _with_warnings(function: Callable[P, R]) -> Callable[P, R]:
    """Code that is given to `fuse` keeps its results, also those that its author will not want."""

    @functools.wraps(function)
    def checked(*args: P.args, **kwargs: P.kwargs) -> R:
        for argument in (*args, *kwargs.values()):
            _check_states(argument)
        try:
            return function(*args, **kwargs)
        except ValueError as error:
            # A variable that is in no argument comes from a mask or labels within the optimizer.
            if "flax.nnx" in str(error) and not has_nnx_variables((args, kwargs)):
                error.add_note(f"jax_mta.fuse: {NNX_ADVICE}")
            raise

    return checked


def _check_states(tree: PyTree) -> None:
    for node in jax.tree.leaves(
        tree, lambda node: isinstance(node, _INJECTED) or has_moments(node)
    ):
        if isinstance(node, _INJECTED):
            if any(is_ruined(*each) for each in node.hyperparams.items()):
                message = f"fuse got hyperparameters in a half type. {IN_A_HALF_TYPE}"
                reporting.warn_once(message, reporting.PrecisionWarning)
            _check_states(node.inner_state)
        elif "float16" in (dtype_of(x).name for x in jax.tree.leaves(getattr(node, "nu", None))):
            reporting.warn_once(_F16_SQUARES, reporting.PrecisionWarning)


def _makes_a_transformation(function: Callable[..., object]) -> bool:
    with contextlib.suppress(ValueError):  # Some callables have no signature.
        return "GradientTransformation" in str(inspect.signature(function).return_annotation)
    return False
