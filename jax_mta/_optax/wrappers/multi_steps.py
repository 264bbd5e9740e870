"""Gradient accumulation. Signature, state and values are Optax's."""

import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike, DTypeLike

from jax_mta._base.arguments import chained
from jax_mta._base.dtypes import cast_like, float_dtype, keeping_state_dtypes
from jax_mta._base.trees import FlatTree
from jax_mta._optax import adapters, deferred, fused_update, stock
from jax_mta._optax.accumulation import Accumulation
from jax_mta._optax.wrappers import skipping

_CALLER = "MultiSteps"


class MultiSteps(stock.MultiSteps):
    """Takes one step of `opt` on the mean of every k gradients, as `optax.MultiSteps`.

    A micro-step that only accumulates touches only the gradients and the accumulators. Those start
    again from zero after each step, so an infinite gradient that a guard skips costs one step.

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
        if not all(callable(getattr(opt, name, None)) for name in ("init", "update")):
            raise TypeError(f"jax_mta.{_CALLER}: opt is {type(opt)}, not a transformation")
        if isinstance(use_grad_mean, str):
            raise TypeError(f"jax_mta.{_CALLER}: use_grad_mean is text, not True or False")
        if accumulator_dtype is None or not jnp.issubdtype(accumulator_dtype, jnp.complexfloating):
            float_dtype(_CALLER, "accumulator_dtype", accumulator_dtype)
        self._takes_mean, self._should_skip = use_grad_mean, should_skip_update_fn
        options = use_grad_mean, should_skip_update_fn, accumulator_dtype
        super().__init__(adapters.taking_extras(opt), self._schedule, *options)

    def update(
        self, updates: Any, state: Any, params: Any = None, **extra_args: Any
    ) -> tuple[Any, optax.MultiStepsState]:
        """Accumulates the gradients. The updates are zero, except at every k-th call."""
        # As a program, so that an optimizer that is not ours also skips its arrays in between.
        plain = optax.GradientTransformationExtraArgs(self.init, self._micro_step)
        return fused_update.update(_CALLER, plain, updates, state, params, **extra_args)

    def _micro_step(
        self, updates: Any, state: Any, params: Any = None, /, **extra_args: Any
    ) -> tuple[Any, optax.MultiStepsState]:
        mini_step, gradient_step, old_inner, totals, _ = chained(_CALLER, state, 5)
        k = self._schedule(gradient_step)
        skip, skip_state = self._skip(updates, gradient_step, params)
        idle = jnp.not_equal(mini_step, k - 1)
        next_mini_step = optax.safe_increment(mini_step) % k
        if skip is not None:
            idle, next_mini_step = idle | skip, jnp.where(skip, mini_step, next_mini_step)
        deferred.note_mostly_set(idle)

        grads = FlatTree(_CALLER, "updates", updates)
        accumulation = _accumulation(grads, totals)

        def tree(leaves: dict[int, Any]) -> Any:
            return grads.structure.unflatten(map(leaves.get, range(len(grads.leaves))))

        added = tree(accumulation.add(mini_step + 1 if self._takes_mean else None, skip))
        with keeping_state_dtypes(True):
            updates, inner = skipping.update_unless(
                idle,
                self.inner_opt,
                FlatTree(_CALLER, "updates", added),
                old_inner,
                params,
                extra_args,
            )
        return updates, optax.MultiStepsState(
            next_mini_step,
            jnp.where(idle, gradient_step, optax.safe_increment(gradient_step)),
            jax.tree.map(cast_like, inner, old_inner),
            tree(accumulation.clear_unless(idle)),
            skip_state,
        )

    def _skip(self, updates: Any, gradient_step: jax.Array, params: Any) -> tuple[Any, Any]:
        if self._should_skip is None:
            return None, ()
        skip, skip_state = self._should_skip(updates, gradient_step, params)
        if (jnp.result_type(skip), jnp.shape(skip)) != (jnp.bool_, ()):
            raise ValueError(
                f"jax_mta.{_CALLER}: should_skip_update_fn must return a boolean scalar, not "
                f"{jax.typeof(skip)}"
            )
        return jnp.asarray(skip), skip_state


def _schedule(every_k: Any) -> Callable[[Any], Any]:
    if callable(every_k):
        return every_k
    if not isinstance(every_k, numbers.Integral):
        raise TypeError(
            f"jax_mta.{_CALLER}: every_k_schedule must be an integer or a function, not {every_k!r}"
        )
    if not 0 < int(every_k) < 2**31:
        raise ValueError(f"jax_mta.{_CALLER}: every_k_schedule must be at least 1, and fit int32")
    return lambda _: int(every_k)


def _accumulation(grads: FlatTree, totals: Any) -> Accumulation:
    role, arrays, accumulators = "state.acc_grads", {}, {}
    for index, pair in enumerate(
        zip(grads.arrays(), grads.flatten_up_to(role, totals), strict=True)
    ):
        grad, total = pair
        if grad is None and total is not None:
            raise ValueError(
                f"{grads.describe(index)} has an accumulator, but its gradient is None"
            )
        if grad is not None:
            arrays[index], accumulators[index] = grad, grads.array(index, role, total)
            grads.check_shapes(index, updates=grad, **{role: accumulators[index]})
    return Accumulation(arrays, accumulators, grads.names())
