"""Fused multi-tensor optimizers for JAX, as drop-in Optax transformations."""

from jax_mta import foreach
from jax_mta._base.reporting import MatrixStack, PerformanceWarning, PrecisionWarning, StatePart
from jax_mta._explain.explanation import Explanation, Route, explain
from jax_mta._fuse.mapping import tree_map
from jax_mta._fuse.steps import hook as _hook
from jax_mta._native.backends import LaunchCounts, export_checks, launch_counts
from jax_mta._optax.formats import pickles as _pickles
from jax_mta._optax.formats.conversion import compress_state, decompress_state
from jax_mta._optax.formats.migration import restore_version_1
from jax_mta._optax.formats.packed import PackedState, pack_state, unpack_state
from jax_mta._optax.formats.precision import PrecisionState
from jax_mta._optax.matrices.mapping import map_matrices
from jax_mta._optax.muon.stateless import orthogonalize
from jax_mta._optax.optimizers.adabelief import adabelief
from jax_mta._optax.optimizers.adagrad import adagrad
from jax_mta._optax.optimizers.adam import adam, adamw, nadam, nadamw, scale_by_adam
from jax_mta._optax.optimizers.adamax import adamax
from jax_mta._optax.optimizers.amsgrad import amsgrad
from jax_mta._optax.optimizers.lamb import lamb
from jax_mta._optax.optimizers.lion import lion
from jax_mta._optax.optimizers.muon import muon, scale_by_muon
from jax_mta._optax.optimizers.radam import radam
from jax_mta._optax.optimizers.rmsprop import rmsprop
from jax_mta._optax.optimizers.sgd import lars, sgd
from jax_mta._optax.optimizers.soap import scale_by_soap, soap
from jax_mta._optax.wrappers.apply import apply_updates
from jax_mta._optax.wrappers.clipping import clip_by_global_norm, global_norm
from jax_mta._optax.wrappers.fuse import fuse
from jax_mta._optax.wrappers.loss_scaling import LossScaleState, loss_scale, with_loss_scaling
from jax_mta._optax.wrappers.multi_steps import MultiSteps
from jax_mta._optax.wrappers.shardings import with_shardings
from jax_mta._optax.wrappers.skipping import apply_if_finite

__version__ = "0.2.0"

__all__ = [
    "Explanation",
    "LaunchCounts",
    "LossScaleState",
    "MatrixStack",
    "MultiSteps",
    "PackedState",
    "PerformanceWarning",
    "PrecisionState",
    "PrecisionWarning",
    "Route",
    "StatePart",
    "adabelief",
    "adagrad",
    "adam",
    "adamax",
    "adamw",
    "amsgrad",
    "apply_if_finite",
    "apply_updates",
    "clip_by_global_norm",
    "compress_state",
    "decompress_state",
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
    "map_matrices",
    "muon",
    "nadam",
    "nadamw",
    "orthogonalize",
    "pack_state",
    "radam",
    "restore_version_1",
    "rmsprop",
    "scale_by_adam",
    "scale_by_muon",
    "scale_by_soap",
    "sgd",
    "soap",
    "tree_map",
    "unpack_state",
    "with_loss_scaling",
    "with_shardings",
]

_pickles.install()
_hook.install()
