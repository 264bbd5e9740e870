"""Optax's own factories, whose `init` is ours.

They are bound at import, so that a program may set `optax.adamw = jax_mta.adamw`.
"""

from optax import (
    MultiSteps,
    adagrad,
    adam,
    adamw,
    amsgrad,
    apply_if_finite,
    clip_by_global_norm,
    lamb,
    lars,
    lion,
    rmsprop,
    scale_by_adam,
    sgd,
)

__all__ = [
    "MultiSteps",
    "adagrad",
    "adam",
    "adamw",
    "amsgrad",
    "apply_if_finite",
    "clip_by_global_norm",
    "lamb",
    "lars",
    "lion",
    "rmsprop",
    "scale_by_adam",
    "sgd",
]
