"""Fused multi-tensor optimizers for JAX, as drop-in Optax transformations."""

from jax_mta.optimizers.adam import adam, adamw, nadam, nadamw, scale_by_adam
from jax_mta.optimizers.apply import apply_updates
from jax_mta.optimizers.clipping import clip_by_global_norm, global_norm
from jax_mta.optimizers.sgd import sgd
from jax_mta.runtime.backends import LaunchCounts, launch_counts
from jax_mta.runtime.reporting import PerformanceWarning

__version__ = "0.1.0"

__all__ = [
    "LaunchCounts",
    "PerformanceWarning",
    "adam",
    "adamw",
    "apply_updates",
    "clip_by_global_norm",
    "global_norm",
    "launch_counts",
    "nadam",
    "nadamw",
    "scale_by_adam",
    "sgd",
]
