"""Gradient accumulation. Signature, state and values are Optax's."""

import numbers
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike, DTypeLike

from jax_mta._base.arguments import chained
from jax_mta._base.dtypes import cast_like, float_dtype, keeping_state_dtypes
from jax_mta._base.trees import FlatTree, PyTree
from jax_mta._optax import adapters, deferred, fused_update, stock
from jax_mta._optax.accumulation import Accumulation
from jax_mta._optax.wrappers import skipping

_CALLER = "MultiSteps"


class MultiSteps(stock.MultiSteps):
    """Takes one step of `opt` on the mean of every k gradients, as `optax.MultiSteps`.

    A micro-step that only accumulates touches only the gradients and the accumulators. Those start
    again from zero after each step, so an infinite gradient that a guard skips costs one step. With
    the guard around `MultiSteps`, it costs only that micro-step. An accumulator in bf16 or f16 is
    rounded without bias from its 17th gradient on.

    Args:
        opt: The optimizer.
        every_k_schedule: k, or a function from the number of steps taken to k.
        use_grad_mean: Whether `opt` gets the mean of the gradients, or their sum.
        should_skip_update_fn: Says whether to leave a micro-step's gradients out.
        accumulator_dtype: The dtype that the gradients are accumulated in, also those in f64. A
            complex leaf keeps its own, unless this one is complex too.

    Returns:
        An `optax.MultiSteps`, with its `has_updated`, `inner_opt` and `gradient_transformation`.
        Its state is `MultiStepsState(mini_step, gradient_step, inner_opt_state, acc_grads,
        skip_state)`.

    Raises:
        TypeError: Unless `every_k_schedule` is an integer or a function.
        ValueError: If it is below 1, or `accumulator_dtype` is not a float.

    >>> tx = MultiSteps(optax.sgd(1.0), 2)
    >>> params = jnp.zeros(1)
    >>> first, state = tx.update(jnp.array([1.0]), tx.init(params), params)
    >>> second, state = tx.update(jnp.array([4.0]), state, params)
    >>> print(first, second, tx.has_updated(state))
    [0.] [-2.5] True
    """

    def __init__(
        self,
        opt: optax.GradientTransformation,
        every_k_schedule: int | Callable[[ArrayLike], ArrayLike],
        use_grad_mean: bool = True,
        should_skip_update_fn: optax.ShouldSkipUpdateFunction | None = None,
        accumulator_dtype: DTypeLike = jnp.float32,
    ) -> None:
        self._schedule = _schedule(every_k_schedule)
        if not adapters.is_transformation(opt):
            raise TypeError(f"jax_mta.{_CALLER}: opt is {type(opt)}, not a transformation")
        if isinstance(use_grad_mean, str):
            raise TypeError(f"jax_mta.{_CALLER}: use_grad_mean is text, not True or False")
        if accumulator_dtype is None or not jnp.issubdtype(accumulator_dtype, jnp.complexfloating):
            float_dtype(_CALLER, "accumulator_dtype", accumulator_dtype)
        self._takes_mean, self._should_skip = use_grad_mean, should_skip_update_fn
        self._total_dtype = accumulator_dtype
        options = use_grad_mean, should_skip_update_fn
        super().__init__(adapters.taking_extras(opt), self._schedule, *options)

    def init(self, params: PyTree) -> optax.MultiStepsState:
        """Returns Optax's state. It is made here, as older Optax has no `accumulator_dtype`."""
        mini_step, gradient_step = (jnp.zeros((), jnp.int32) for _ in range(2))
        skip_state = ()
        if self._should_skip is not None:
            _, skip_state = self._should_skip(optax.tree.zeros_like(params), gradient_step, params)
        dtype = self._total_dtype
        dtype = None if dtype is None else jax.dtypes.canonicalize_dtype(dtype)

        def total(param: jax.Array) -> jax.Array:
            is_too_narrow = dtype is not None and dtype.kind != "c" and jnp.iscomplexobj(param)
            return jnp.zeros_like(param, None if is_too_narrow else dtype)

        totals = jax.tree.map(total, params)
        inner = self.inner_opt.init(params)
        return optax.MultiStepsState(mini_step, gradient_step, inner, totals, skip_state)

    def update(
        self, updates: PyTree, state: PyTree, params: PyTree = None, **extra_args: object
    ) -> tuple[optax.Updates, optax.MultiStepsState]:
        """Accumulates the gradients. The updates are zero, except at every k-th call."""
        # Fused, so that even a plain Optax optimizer leaves its arrays untouched between steps.
        plain = optax.GradientTransformationExtraArgs(self.init, self._micro_step)
        return fused_update.update(_CALLER, plain, updates, state, params, **extra_args)

    def _micro_step(
        self, updates: PyTree, state: PyTree, params: PyTree = None, /, **extras: object
    ) -> tuple[optax.Updates, optax.MultiStepsState]:
        mini_step, gradient_step, old_inner, totals, _ = chained(_CALLER, state, 5)
        k = self._schedule(gradient_step)
        skip, skip_state = None, ()
        if self._should_skip is not None:
            skip, skip_state = self._should_skip(updates, gradient_step, params)
            skip = _checked_flag(skip)
        idle = jnp.not_equal(mini_step, k - 1)  # The optimizer takes no step in this micro-step.
        next_mini_step = optax.safe_increment(mini_step) % k
        if skip is not None:
            idle, next_mini_step = idle | skip, jnp.where(skip, mini_step, next_mini_step)
        deferred.note(idle, deferred.MostlySet())

        accumulation = Accumulation(FlatTree(_CALLER, "updates", updates), totals)
        added = accumulation.add(mini_step + 1, skip, mean=bool(self._takes_mean))
        with keeping_state_dtypes(True):
            updates, inner = skipping.update_unless(
                idle, _CALLER, self.inner_opt, added, old_inner, params, extras
            )
        return updates, optax.MultiStepsState(
            next_mini_step,
            jnp.where(idle, gradient_step, optax.safe_increment(gradient_step)),
            jax.tree.map(cast_like, inner, old_inner),
            accumulation.clear_unless(idle),
            skip_state,
        )


def _checked_flag(skip: ArrayLike) -> jax.Array:
    if (jnp.result_type(skip), jnp.shape(skip)) != (jnp.bool_, ()):
        raise ValueError(
            f"jax_mta.{_CALLER}: should_skip_update_fn must return a boolean scalar, not "
            f"{jax.typeof(skip)}"
        )
    return jnp.asarray(skip)


def _schedule(every_k: object) -> Callable[[jax.Array], ArrayLike]:
    if callable(every_k):
        return every_k
    if not isinstance(every_k, numbers.Integral):
        raise TypeError(
            f"jax_mta.{_CALLER}: every_k_schedule must be an integer or a function, not {every_k!r}"
        )
    if not 0 < int(every_k) < 2**31:
        raise ValueError(f"jax_mta.{_CALLER}: every_k_schedule must be at least 1, and fit int32")
    return lambda _: int(every_k)
