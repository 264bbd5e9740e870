"""The Adam family. Signatures, state and values are Optax's."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike, DTypeLike

from jax_mta.optimizers import common
from jax_mta.optimizers.trees import FlatTree
from jax_mta.runtime.step_call import ResultType, StepOp

_DECAY = 1


class _Scalars(NamedTuple):
    grad_scale: Any
    step_size: Any
    b1: Any
    one_minus_b1: Any
    b2: Any
    one_minus_b2: Any
    eps: Any
    eps_root: Any
    mu_weight: Any
    grad_weight: Any
    nu_weight: Any
    weight_decay: Any


def _reference(s: _Scalars, flags: int, grad: Any, param: Any, mu: Any, nu: Any) -> tuple[Any, ...]:
    mu = s.one_minus_b1 * grad + s.b1 * mu
    nu = s.one_minus_b2 * (grad.conj() * grad).real + s.b2 * nu
    mu_hat = s.mu_weight * mu + s.grad_weight * grad
    direction = mu_hat / (jnp.sqrt(s.nu_weight * nu + s.eps_root) + s.eps)
    if flags & _DECAY:
        direction += s.weight_decay * param
    return s.step_size * direction, mu, nu


_OP = StepOp("adam", _Scalars, _reference, param_flags=_DECAY)


@dataclasses.dataclass(frozen=True)
class _Adam:
    caller: str
    b1: Any
    b2: Any
    eps: Any
    eps_root: Any
    mu_dtype: Any
    nesterov: bool

    def step(
        self,
        updates: Any,
        state: optax.ScaleByAdamState,
        params: Any,
        step_size: common.StepSize,
        weight_decay: Any = None,
        mask: Any = None,
    ) -> tuple[Any, optax.ScaleByAdamState]:
        grads = FlatTree(self.caller, "updates", updates)
        for index, nu in enumerate(grads.beside("state.nu", state.nu)):
            if grads.leaves[index] is None and nu is not None:
                raise ValueError(f"{grads.describe(index)} has moments, but its gradient is None")
        selected = [True] * len(grads.leaves) if mask is None else grads.mask(mask)
        flags = [_DECAY if decays and weight_decay is not None else 0 for decays in selected]

        def result_types(flags: int, grad: Any, param: Any, mu: Any, nu: Any) -> tuple[Any, ...]:
            self._check_eps(nu)
            new_mu = common.promoted(grad, mu, self.b1)
            # Bias correction ends any weak type.
            hats = [new_mu.dtype, common.promoted(grad, nu, self.b2, 1.0).dtype]
            hats += [grad.dtype] if self.nesterov else []
            decay = (weight_decay, param) if flags & _DECAY else ()
            update = step_size.scale_type(common.promoted(*hats, self.eps, self.eps_root, *decay))
            return update, common.stored_as(self.mu_dtype, new_mu), ResultType(nu.dtype)

        count = optax.safe_increment(state.count)
        scalars = self._scalars(count, step_size.value, weight_decay)
        moments = {"state.mu": state.mu, "state.nu": state.nu}
        updates, mu, nu = common.step_trees(
            _OP, scalars, grads, params, moments, flags, result_types
        )
        return updates, optax.ScaleByAdamState(count, mu, nu)

    def _scalars(self, count: jax.Array, step_size: Any, weight_decay: Any) -> _Scalars:
        b1, b2 = common.at_least_f32(self.b1), common.at_least_f32(self.b2)
        mu_weight, grad_weight = 1 / _bias_correction(b1, count), 0.0
        if self.nesterov:
            grad_weight = (1 - b1) * mu_weight
            mu_weight = b1 / _bias_correction(b1, optax.safe_increment(count))
        return _Scalars(
            grad_scale=1.0,
            step_size=step_size,
            b1=b1,
            one_minus_b1=1 - b1,
            b2=b2,
            one_minus_b2=1 - b2,
            eps=self.eps,
            eps_root=self.eps_root,
            mu_weight=mu_weight,
            grad_weight=grad_weight,
            nu_weight=1 / _bias_correction(b2, count),
            weight_decay=0.0 if weight_decay is None else weight_decay,
        )

    def _check_eps(self, nu: jax.Array) -> None:
        # An f16 nu underflows long before a tiny eps could protect the division. Optax 0.2.9
        # refuses that, and earlier versions do not, so let the installed one decide.
        if nu.dtype == jnp.float16:
            stock = optax.scale_by_adam(eps=self.eps, eps_root=self.eps_root)
            jax.eval_shape(lambda leaf: stock.update(leaf, stock.init(leaf)), nu)


@functools.partial(jax.jit, inline=True)
def _bias_correction(decay: Any, count: jax.Array) -> jax.Array:
    # The rounding of this power shows in the result: it makes the first step 0.9999933, not 1. So
    # take it as Optax does, on traced values. A concrete count would become repeated products.
    with jax.numpy_dtype_promotion("standard"):
        return 1 - decay**count


def scale_by_adam(
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Adam's direction, without a learning rate, as `optax.scale_by_adam`.

    The next transformation reads its updates, so it cannot be one pass. `adam` and `adamw` are.
    """
    rule = _Adam("scale_by_adam", b1, b2, eps, eps_root, mu_dtype, nesterov)

    def update(updates: Any, state: Any, params: Any) -> tuple[Any, Any]:
        return rule.step(updates, state, params, common.StepSize(1.0))

    return common.transformation(optax.scale_by_adam(mu_dtype=mu_dtype).init, update)


def adam(
    learning_rate: optax.ScalarOrSchedule,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Adam, as `optax.adam`.

        mu = b1 * mu + (1 - b1) * g
        nu = b2 * nu + (1 - b2) * g**2
        update = -learning_rate * mu_hat / (sqrt(nu_hat + eps_root) + eps)

    `mu_hat` and `nu_hat` are the bias-corrected moments. Pass `params` to `update`, although Adam
    does not need them: the kernel then applies the update in the same pass.
    """
    rule = _Adam("adam", b1, b2, eps, eps_root, mu_dtype, nesterov)

    def update(updates: Any, state: Any, params: Any) -> tuple[Any, Any]:
        moments, rate_state = common.chained(rule.caller, state, 2)
        common.warn_if_traced_without_params(rule.caller, updates, params)
        step_size, rate_state = common.step_size(learning_rate, rate_state)
        updates, moments = rule.step(updates, moments, params, step_size)
        return updates, (moments, rate_state)

    return common.transformation(optax.adam(learning_rate, mu_dtype=mu_dtype).init, update)


def adamw(
    learning_rate: optax.ScalarOrSchedule,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    mu_dtype: DTypeLike | None = None,
    weight_decay: optax.ScalarOrSchedule = 1e-4,
    mask: Any = None,
    *,
    nesterov: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Adam with decoupled weight decay, as `optax.adamw`.

        update = -learning_rate * (mu_hat / (sqrt(nu_hat + eps_root) + eps) + weight_decay * p)

    `mask` selects the leaves that decay. It is a tree of booleans, a prefix of one, or a function
    that returns either.

    >>> params = {"w": jnp.ones(3)}
    >>> tx = adamw(0.1, weight_decay=0.5)
    >>> updates, state = tx.update({"w": jnp.ones(3)}, tx.init(params), params)
    >>> print(optax.apply_updates(params, updates)["w"].round(3))
    [0.85 0.85 0.85]
    """
    rule = _Adam("adamw", b1, b2, eps, eps_root, mu_dtype, nesterov)
    never_decays = isinstance(weight_decay, int | float) and weight_decay == 0

    def update(updates: Any, state: Any, params: Any) -> tuple[Any, Any]:
        moments, decay_state, rate_state = common.chained(rule.caller, state, 3)
        if params is None:
            raise ValueError("jax_mta.adamw needs params: call update(grads, state, params)")
        if mask is None:
            decay, decay_state = common.evaluate(weight_decay, decay_state)
        else:
            decay, inner_state = common.evaluate(weight_decay, decay_state.inner_state)
            decay_state = optax.MaskedState(inner_state)
        step_size, rate_state = common.step_size(learning_rate, rate_state)
        updates, moments = rule.step(
            updates, moments, params, step_size, None if never_decays else decay, mask
        )
        return updates, (moments, decay_state, rate_state)

    stock = optax.adamw(learning_rate, mu_dtype=mu_dtype, weight_decay=weight_decay, mask=mask)
    return common.transformation(stock.init, update)


nadam = functools.partial(adam, nesterov=True)
nadam.__doc__ = "`adam` with Nesterov momentum, as `optax.nadam`."

nadamw = functools.partial(adamw, nesterov=True)
nadamw.__doc__ = "`adamw` with Nesterov momentum, as `optax.nadamw`."
