"""Fused multi-tensor optimizers for JAX, as drop-in Optax transformations."""

from jax_mta import foreach
from jax_mta.explanation import Explanation, Route, explain
from jax_mta.formats.packed import PackedState, pack_state, unpack_state
from jax_mta.formats.precision import PrecisionState
from jax_mta.fusion.mapping import tree_map
from jax_mta.optimizers.adagrad import adagrad
from jax_mta.optimizers.adam import adam, adamw, nadam, nadamw, scale_by_adam
from jax_mta.optimizers.amsgrad import amsgrad
from jax_mta.optimizers.apply import apply_updates
from jax_mta.optimizers.clipping import clip_by_global_norm, global_norm
from jax_mta.optimizers.fuse import fuse
from jax_mta.optimizers.lamb import lamb
from jax_mta.optimizers.lion import lion
from jax_mta.optimizers.loss_scaling import LossScaleState, loss_scale, with_loss_scaling
from jax_mta.optimizers.multi_steps import MultiSteps
from jax_mta.optimizers.rmsprop import rmsprop
from jax_mta.optimizers.sgd import lars, sgd
from jax_mta.optimizers.shardings import with_shardings
from jax_mta.optimizers.skipping import apply_if_finite
from jax_mta.runtime.backends import LaunchCounts, export_checks, launch_counts
from jax_mta.runtime.reporting import PerformanceWarning

__version__ = "0.1.0"

__all__ = [
    "Explanation",
    "LaunchCounts",
    "LossScaleState",
    "MultiSteps",
    "PackedState",
    "PerformanceWarning",
    "PrecisionState",
    "Route",
    "adagrad",
    "adam",
    "adamw",
    "amsgrad",
    "apply_if_finite",
    "apply_updates",
    "clip_by_global_norm",
    "explain",
    "export_checks",
    "foreach",
    "fuse",
    "global_norm",
    "lamb",
    "lars",
    "launch_counts",
    "lion",
    "loss_scale",
    "nadam",
    "nadamw",
    "pack_state",
    "rmsprop",
    "scale_by_adam",
    "sgd",
    "tree_map",
    "unpack_state",
    "with_loss_scaling",
    "with_shardings",
]
