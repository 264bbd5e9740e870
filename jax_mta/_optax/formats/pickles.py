"""Lets pickled checkpoints find our state classes."""

import sys
import types

from jax_mta._optax.formats.packed import PackedState
from jax_mta._optax.formats.precision import PrecisionState
from jax_mta._optax.wrappers.loss_scaling import LossScaleState

# The modules that stored pickles name, and the packages above them.
_MODULES: dict[str, list[type]] = {
    "formats": [],
    "formats.packed": [PackedState],
    "formats.precision": [PrecisionState],
    "optimizers": [],
    "optimizers.loss_scaling": [LossScaleState],
}


def install() -> None:
    for name, classes in _MODULES.items():
        module = sys.modules[f"jax_mta.{name}"] = types.ModuleType(f"jax_mta.{name}")
        for each in classes:
            setattr(module, each.__name__, each)
            each.__module__ = "jax_mta"  # New pickles get the name that will never move.
