"""The Adam family. Signatures, state and values are Optax's."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike, DTypeLike

from jax_mta._base.arguments import chained
from jax_mta._base.dtypes import ResultType, abs_square, float_dtype, promoted, stored_as
from jax_mta._base.trees import FlatTree
from jax_mta._optax import adapters, stock
from jax_mta._optax.formats.options import Options, packed_if
from jax_mta._optax.optimizers import common
from jax_mta._optax.step import COUPLED_DECAY, Step, StepOp
from jax_mta._optax.stepping import step_trees
from jax_mta._optax.trust_ratio import TRUSTED, TrustRatio

DECAY = 1
_ADVANCED = 2


class Scalars(NamedTuple):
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


def advance(s: Scalars, grad: Any, mu: Any, nu: Any) -> tuple[Any, Any]:
    return s.one_minus_b1 * grad + s.b1 * mu, s.one_minus_b2 * abs_square(grad) + s.b2 * nu


def step_from(s: Scalars, flags: int, param: Any, mu_hat: Any, nu_hat: Any) -> Any:
    direction = mu_hat / (jnp.sqrt(nu_hat + s.eps_root) + s.eps)
    if flags & DECAY:
        direction += s.weight_decay * param
    return s.step_size * direction


def _rule(
    nesterov: bool, s: Scalars, flags: int, grad: Any, param: Any, mu: Any, nu: Any
) -> tuple[Any, ...]:
    if not flags & _ADVANCED:
        mu, nu = advance(s, grad, mu, nu)
    # The kernel always adds the gradient. On a CPU, XLA would read it again for a weight of zero.
    mu_hat = s.mu_weight * mu + s.grad_weight * grad if nesterov else s.mu_weight * mu
    return step_from(s, flags, param, mu_hat, s.nu_weight * nu), mu, nu


_OPS = {
    nesterov: StepOp("adam", Scalars, functools.partial(_rule, nesterov), param_flags=DECAY)
    for nesterov in (False, True)
}


@dataclasses.dataclass(frozen=True)
class Adam:
    caller: str
    b1: Any
    b2: Any
    eps: Any
    eps_root: Any
    _: dataclasses.KW_ONLY
    mu_dtype: Any = None
    nu_dtype: Any = None
    nesterov: bool = False
    maximize: bool = False
    mask: Any = None
    coupled_decay: Any = None
    trust_ratio: bool = False
    applied: bool = True  # The updates are meant for the parameters.

    def step(
        self,
        updates: Any,
        state: optax.ScaleByAdamState,
        params: Any,
        step_size: common.StepSize,
        decay: Any = None,
    ) -> tuple[Any, optax.ScaleByAdamState]:
        def result_types(flags: int, grad: Any, param: Any, mu: Any, nu: Any) -> tuple[Any, ...]:
            common.check_eps(stock.scale_by_adam(eps=self.eps, eps_root=self.eps_root), nu)
            new_mu = promoted(grad, mu, self.b1)
            # Bias correction ends any weak type, and so does the trust ratio.
            parts = [new_mu.dtype, promoted(grad, self.promoting(nu), self.b2, 1.0).dtype]
            parts += [grad.dtype] if self.nesterov else []
            parts += [decay, param] if flags & DECAY else []
            parts += [param.dtype] if self.trust_ratio else []
            update = step_size.scale_type(promoted(*parts, self.eps, self.eps_root))
            return update, stored_as(self.mu_dtype, new_mu), ResultType(nu.dtype)

        grads = FlatTree(self.caller, "updates", updates)
        flags = self.decay_flags(grads, decay)
        count = optax.safe_increment(state.count)
        scalars = self.scalars(count, step_size.value, decay)
        trust = None
        if self.trust_ratio:
            flags = [leaf_flags | TRUSTED for leaf_flags in flags]
            measuring = scalars._replace(step_size=1.0)
            trust = TrustRatio(1.0, 0.0, measuring, "step_size", advanced_flag=_ADVANCED)
        step = Step(_OPS[bool(self.nesterov)], scalars, self.maximize, self.coupled_decay, trust)
        moments = {"state.mu": state.mu, "state.nu": state.nu}
        updates, mu, nu = step_trees(
            step, grads, params, moments, flags, result_types, applied=self.applied
        )
        return updates, optax.ScaleByAdamState(count, mu, nu)

    def promoting(self, nu: Any) -> Any:
        """A `nu_dtype` does not widen the updates, which would cost a pass."""
        return nu if self.nu_dtype is None else None

    def decay_flags(self, grads: FlatTree, decay: Any) -> list[int]:
        decays = {DECAY: decay, COUPLED_DECAY: self.coupled_decay}
        return common.masked_flags(grads, self.mask, decays)

    def scalars(self, count: jax.Array, step_size: Any, decay: Any) -> Scalars:
        b1, b2 = common.at_least_f32(self.b1), common.at_least_f32(self.b2)
        mu_weight, grad_weight = 1 / common.bias_correction(b1, count), 0.0
        if self.nesterov:
            grad_weight = (1 - b1) * mu_weight
            mu_weight = b1 / common.bias_correction(b1, optax.safe_increment(count))
        return Scalars(
            step_size=step_size,
            b1=b1,
            one_minus_b1=1 - b1,
            b2=b2,
            one_minus_b2=1 - b2,
            eps=self.eps,
            eps_root=self.eps_root,
            mu_weight=mu_weight,
            grad_weight=grad_weight,
            nu_weight=1 / common.bias_correction(b2, count),
            weight_decay=0.0 if decay is None else decay,
        )


def scale_by_adam(
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = False,
    nu_dtype: DTypeLike | None = None,
    packed: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Adam's direction, without a learning rate, as `optax.scale_by_adam`.

        mu = b1 * mu + (1 - b1) * g
        nu = b2 * nu + (1 - b2) * g**2
        update = mu_hat / (sqrt(nu_hat + eps_root) + eps)

    `mu_hat` and `nu_hat` are as in `adam`, or with `nesterov` as in `nadam`.

    The next transformation reads its updates, so it cannot be one pass. `adam` and `adamw` are.

    >>> tx, params = scale_by_adam(), jnp.ones(2)
    >>> updates, state = tx.update(jnp.array([3.0, -4.0]), tx.init(params), params)
    >>> print(jnp.array_str(updates, precision=3))
    [ 1. -1.]
    """
    nu_dtype = float_dtype("scale_by_adam", "nu_dtype", nu_dtype)
    rule = Adam(
        "scale_by_adam",
        b1,
        b2,
        eps,
        eps_root,
        mu_dtype=mu_dtype,
        nu_dtype=nu_dtype,
        nesterov=nesterov,
        applied=False,
    )

    def update(updates: Any, state: Any, params: Any) -> tuple[Any, Any]:
        return rule.step(updates, state, params, common.StepSize(1.0))

    init = common.with_moment_dtypes(stock.scale_by_adam(mu_dtype=mu_dtype).init, nu=nu_dtype)
    return packed_if("scale_by_adam", adapters.transformation(init, update), packed)


def adam(
    learning_rate: optax.ScalarOrSchedule,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = False,
    coupled_weight_decay: ArrayLike | None = None,
    mask: Any = None,
    maximize: bool = False,
    nu_dtype: DTypeLike | None = None,
    master_weights: bool = False,
    stochastic_rounding: bool = False,
    seed: ArrayLike | None = None,
    moments: str | None = None,
    packed: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Adam, as `optax.adam`.

        mu = b1 * mu + (1 - b1) * g
        nu = b2 * nu + (1 - b2) * g**2
        mu_hat, nu_hat = mu / (1 - b1**t), nu / (1 - b2**t)  # In step t, counted from 1.
        update = -learning_rate * mu_hat / (sqrt(nu_hat + eps_root) + eps)

    Pass `params` to `update`, although Adam does not need them: the kernel then applies the update
    in the same pass.

    `maximize` negates `g`. `coupled_weight_decay` then adds that multiple of the parameter to it,
    in the leaves that `mask` selects, as the `weight_decay` of `torch.optim.Adam` does.

    The other options change how the state is stored:

    - `nu_dtype` is for `nu` what `mu_dtype` is for `mu`.
    - `master_weights` keeps an f32 master of each bf16 or f16 parameter.
    - `stochastic_rounding` rounds bf16 parameters and moments without bias, by noise from `seed`.
    - `moments="int8"` stores the moments of large leaves in a byte each.
    - `packed` keeps the state's arrays in a few flat buffers.

    With master weights or stochastic rounding, it needs `params` and comes last in a chain.

    >>> tx, params = adam(0.1), jnp.ones(2)
    >>> updates, state = tx.update(jnp.array([3.0, -4.0]), tx.init(params), params)
    >>> print(jnp.array_str(updates, precision=3))
    [-0.1  0.1]
    """
    coupled = common.extra("adam", "coupled_weight_decay", coupled_weight_decay)
    dtypes = {"mu": mu_dtype, "nu": float_dtype("adam", "nu_dtype", nu_dtype)}
    options = Options("adam", dtypes, master_weights, stochastic_rounding, seed, moments, packed)
    mu_dtype, nu_dtype = map(options.own, dtypes)
    rule = Adam(
        "adam",
        b1,
        b2,
        eps,
        eps_root,
        mu_dtype=mu_dtype,
        nu_dtype=nu_dtype,
        nesterov=nesterov,
        maximize=maximize,
        mask=mask,
        coupled_decay=coupled,
    )

    def update(updates: Any, state: Any, params: Any) -> tuple[Any, Any]:
        held, rate_state = chained(rule.caller, state, 2)
        step_size, rate_state = common.step_size(learning_rate, rate_state)
        updates, held = rule.step(updates, held, params, step_size)
        return updates, (held, rate_state)

    init = common.with_moment_dtypes(stock.adam(learning_rate, mu_dtype=mu_dtype).init, nu=nu_dtype)
    return options.around(adapters.transformation(init, update))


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
    maximize: bool = False,
    nu_dtype: DTypeLike | None = None,
    master_weights: bool = False,
    stochastic_rounding: bool = False,
    seed: ArrayLike | None = None,
    moments: str | None = None,
    packed: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Adam with decoupled weight decay, as `optax.adamw`.

        update = -learning_rate * (mu_hat / (sqrt(nu_hat + eps_root) + eps) + weight_decay * p)

    `mask` selects the leaves that decay. It is a tree of booleans, a prefix of one, or a function
    that returns either. The keyword-only options are as in `adam`.

    >>> params = {"w": jnp.ones(3)}
    >>> tx = adamw(0.1, weight_decay=0.5)
    >>> updates, state = tx.update({"w": jnp.ones(3)}, tx.init(params), params)
    >>> print(optax.apply_updates(params, updates)["w"].round(3))
    [0.85 0.85 0.85]
    """
    dtypes = {"mu": mu_dtype, "nu": float_dtype("adamw", "nu_dtype", nu_dtype)}
    options = Options("adamw", dtypes, master_weights, stochastic_rounding, seed, moments, packed)
    mu_dtype, nu_dtype = map(options.own, dtypes)
    rule = Adam(
        "adamw",
        b1,
        b2,
        eps,
        eps_root,
        mu_dtype=mu_dtype,
        nu_dtype=nu_dtype,
        nesterov=nesterov,
        maximize=maximize,
        mask=mask,
    )

    def update(updates: Any, state: Any, params: Any) -> tuple[Any, Any]:
        held, decay_state, rate_state = chained(rule.caller, state, 3)
        decay, decay_state = common.weight_decay("adamw", weight_decay, mask, decay_state, params)
        step_size, rate_state = common.step_size(learning_rate, rate_state)
        updates, held = rule.step(updates, held, params, step_size, decay)
        return updates, (held, decay_state, rate_state)

    original = stock.adamw(learning_rate, mu_dtype=mu_dtype, weight_decay=weight_decay, mask=mask)
    init = common.with_moment_dtypes(original.init, nu=nu_dtype)
    return options.around(adapters.transformation(init, update))


nadam = functools.partial(adam, nesterov=True)
nadam.__doc__ = """`adam` with Nesterov momentum, as `optax.nadam`. In step `t`, counted from 1:

        mu_hat = b1 * mu / (1 - b1**(t + 1)) + (1 - b1) * g / (1 - b1**t)
        update = -learning_rate * mu_hat / (sqrt(nu_hat + eps_root) + eps)

    >>> tx, params = nadam(0.1), jnp.ones(2)
    >>> updates, state = tx.update(jnp.array([3.0, -4.0]), tx.init(params), params)
    >>> print(jnp.array_str(updates, precision=3))
    [-0.147  0.147]
    """

nadamw = functools.partial(adamw, nesterov=True)
nadamw.__doc__ = """`adamw` with the `mu_hat` of `nadam`, as `optax.nadamw`.

        update = -learning_rate * (mu_hat / (sqrt(nu_hat + eps_root) + eps) + weight_decay * p)

    >>> tx, params = nadamw(0.1, weight_decay=0.5), jnp.ones(2)
    >>> updates, state = tx.update(jnp.array([3.0, -4.0]), tx.init(params), params)
    >>> print(jnp.array_str(updates, precision=3))
    [-0.197  0.097]
    """

# doctest does not look into a partial.
__test__ = {"nadam": nadam.__doc__, "nadamw": nadamw.__doc__}
