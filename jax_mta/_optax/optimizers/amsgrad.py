"""AMSGrad. Signature, state and values are Optax's."""

from typing import Any

import jax.numpy as jnp
import optax
from jax.typing import ArrayLike, DTypeLike

from jax_mta._base.arguments import chained
from jax_mta._base.dtypes import float_dtype, promoted, stored_as
from jax_mta._base.trees import FlatTree
from jax_mta._optax import adapters, stock
from jax_mta._optax.formats.options import Options
from jax_mta._optax.optimizers import common
from jax_mta._optax.optimizers.adam import DECAY, Adam, Scalars, advance, step_from
from jax_mta._optax.step import Step, StepOp
from jax_mta._optax.stepping import step_trees


def _rule(s: Scalars, flags: int, grad: Any, param: Any, *moments: Any) -> tuple[Any, ...]:
    mu, nu = advance(s, grad, *moments[:2])
    nu_max = jnp.maximum(moments[2], s.nu_weight * nu)
    return step_from(s, flags, param, s.mu_weight * mu, nu_max), mu, nu, nu_max


_OP = StepOp("amsgrad", Scalars, _rule, param_flags=DECAY)


def amsgrad(
    learning_rate: optax.ScalarOrSchedule,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    mu_dtype: DTypeLike | None = None,
    bias_correction_mu: bool = True,
    bias_correction_nu: bool = True,
    *,
    weight_decay: ArrayLike | None = None,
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
    """Adam with a second moment that never falls, as `optax.amsgrad`.

        nu_max = max(nu_max, nu_hat)
        update = -learning_rate * (mu_hat / (sqrt(nu_max + eps_root) + eps) + weight_decay * p)

    `weight_decay` is decoupled, as in `adamw`. The other keyword-only options are as in `adam`.

    >>> tx, params = amsgrad(0.1, weight_decay=0.5), jnp.ones(2)
    >>> updates, state = tx.update(jnp.array([3.0, -4.0]), tx.init(params), params)
    >>> print(jnp.array_str(updates, precision=3))
    [-0.15  0.05]
    """
    decay = common.extra("amsgrad", "weight_decay", weight_decay)
    coupled = common.extra("amsgrad", "coupled_weight_decay", coupled_weight_decay)
    nu_dtype = float_dtype("amsgrad", "nu_dtype", nu_dtype)
    dtypes = {"mu": mu_dtype, "nu": nu_dtype, "nu_max": nu_dtype}
    options = Options("amsgrad", dtypes, master_weights, stochastic_rounding, seed, moments, packed)
    mu_dtype, nu_dtype = options.own("mu"), options.own("nu")
    rule = Adam(
        "amsgrad", b1, b2, eps, eps_root, mask=mask, coupled_decay=coupled, nu_dtype=nu_dtype
    )

    def update(updates: Any, state: Any, params: Any) -> tuple[Any, Any]:
        held, rate_state = chained("amsgrad", state, 2)
        step_size, rate_state = common.step_size(learning_rate, rate_state)

        def result_types(flags: int, grad: Any, param: Any, *old: Any) -> tuple[Any, ...]:
            common.check_eps(optax.scale_by_amsgrad(eps=eps, eps_root=eps_root), old[1])
            mu, nu = (
                promoted(grad, old[0], b1),
                promoted(grad, rule.promoting(old[1]), b2),
            )
            # Bias correction ends any weak type.
            nu_max = promoted(rule.promoting(old[2]), nu.dtype if bias_correction_nu else nu)
            parts = [mu.dtype if bias_correction_mu else mu, nu_max, eps, eps_root]
            direction = promoted(*parts, *((decay, param) if flags & DECAY else ()))
            stored = map(stored_as, (mu_dtype, nu_dtype, nu_dtype), (mu, nu, nu_max))
            return step_size.scale_type(direction), *stored

        count = optax.safe_increment(held.count)
        scalars = rule.scalars(count, step_size.value, decay)
        scalars = scalars._replace(
            mu_weight=scalars.mu_weight if bias_correction_mu else 1.0,
            nu_weight=scalars.nu_weight if bias_correction_nu else 1.0,
        )
        grads = FlatTree("amsgrad", "updates", updates)
        trees = {"state.mu": held.mu, "state.nu": held.nu, "state.nu_max": held.nu_max}
        step, flags = Step(_OP, scalars, maximize, coupled), rule.decay_flags(grads, decay)
        updates, *new = step_trees(step, grads, params, trees, flags, result_types)
        return updates, (optax.ScaleByAmsgradState(count, *new), rate_state)

    original = stock.amsgrad(learning_rate, mu_dtype=mu_dtype)
    init = common.with_moment_dtypes(original.init, nu=nu_dtype, nu_max=nu_dtype)
    return options.around(adapters.transformation(init, update))
