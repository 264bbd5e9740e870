"""The optimizers that are measured, and the passes over a tree that each needs at the least."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from optax import contrib


class Rule(NamedTuple):
    passes: int
    # From a library, a schedule and a decay mask. AdamW also takes our own options.
    make: Callable[..., Any]


RULES = {
    "adamw": Rule(7, lambda lib, rate, mask, **options: lib.adamw(rate, mask=mask, **options)),
    "adam": Rule(7, lambda lib, rate, mask: lib.adam(rate)),
    "amsgrad": Rule(9, lambda lib, rate, mask: lib.amsgrad(rate)),
    "adamax": Rule(7, lambda lib, rate, mask: lib.adamax(rate)),
    "adabelief": Rule(7, lambda lib, rate, mask: lib.adabelief(rate)),
    "radam": Rule(7, lambda lib, rate, mask: lib.radam(rate)),
    "adagrad": Rule(5, lambda lib, rate, mask: lib.adagrad(rate)),
    "rmsprop": Rule(5, lambda lib, rate, mask: lib.rmsprop(rate)),
    "lion": Rule(5, lambda lib, rate, mask: lib.lion(rate, mask=mask)),
    "sgd": Rule(3, lambda lib, rate, mask: lib.sgd(rate)),
    "momentum": Rule(5, lambda lib, rate, mask: lib.sgd(rate, 0.9)),
    "lamb": Rule(10, lambda lib, rate, mask: lib.lamb(rate, weight_decay=0.01, mask=mask)),
    "lars": Rule(7, lambda lib, rate, mask: lib.lars(rate, 1e-4, mask)),
}


class Precision(NamedTuple):
    dtype: Any  # Of parameters and gradients.
    options: dict[str, Any]
    bytes_moved: float  # By AdamW, for each element of a large leaf.


PRECISIONS = {
    "masters": Precision(jnp.bfloat16, {"master_weights": True}, 26),
    "rounding": Precision(jnp.bfloat16, {"stochastic_rounding": True}, 14),
    "int8": Precision(jnp.float32, {"moments": "int8"}, 16.125),
    "masters+int8": Precision(jnp.bfloat16, {"master_weights": True, "moments": "int8"}, 14.125),
    "24bit+int8": Precision(jnp.bfloat16, {"master_weights": "24bit", "moments": "int8"}, 12.125),
}


def _hand_built(rate: Any) -> Any:
    def chain(learning_rate: Any, decay: Any) -> Any:
        def matrices(tree: Any) -> Any:
            return jax.tree.map(lambda leaf: leaf.ndim > 1, tree)

        return optax.chain(
            optax.clip_by_global_norm(1.0),
            optax.scale_by_belief(),
            optax.add_decayed_weights(decay, matrices),
            optax.scale_by_learning_rate(learning_rate),
        )

    return optax.inject_hyperparams(chain)(optax.cosine_decay_schedule(rate, 10_000), 0.1)


_OF_OPTAX = (
    "adabelief adadelta adafactor adagrad adam adamax adamaxw adamw adan amsgrad fromage lamb lars "
    "lion nadam nadamw novograd optimistic_adam_v2 optimistic_gradient_descent radam rmsprop rprop "
    "sgd sign_sgd signum sm3 yogi"
)
_OF_CONTRIB = (
    "acprop ademamix adopt cocob dadapt_adamw dog dowg galore madgrad muon prodigy "
    "schedule_free_adamw schedule_free_sgd simplified_ademamix"
)

# For `fuse`: each of Optax's optimizers that needs only gradients, from a learning rate. An older
# Optax lacks a few.
STOCK: dict[str, Callable[[Any], Any]] = {
    **{name: getattr(optax, name) for name in _OF_OPTAX.split() if hasattr(optax, name)},
    **{name: getattr(contrib, name) for name in _OF_CONTRIB.split() if hasattr(contrib, name)},
    "lbfgs": lambda rate: optax.lbfgs(rate, linesearch=None),
    "noisy_sgd": lambda rate: optax.noisy_sgd(rate, key=0),
    "optimistic_adam": lambda rate: optax.optimistic_adam(rate),
    "mechanize": lambda rate: contrib.mechanize(optax.adam(rate)),
    "sam": lambda rate: contrib.sam(
        optax.adam(rate), optax.chain(contrib.normalize(), optax.sgd(rate))
    ),
    "schedule_free": lambda rate: contrib.schedule_free(optax.rmsprop(rate), rate),
    "hand-built": _hand_built,
}

# The passes of those whose byte limit is given.
STOCK_PASSES = {"adabelief": 7, "radam": 7, "ademamix": 9, "adan": 11}
