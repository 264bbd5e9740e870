"""Keeps the module paths of earlier releases importable, as pickles and programs name them."""

import importlib
import sys
import types
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from typing import NamedTuple

import optax
from jax.typing import ArrayLike

from jax_mta._base.dtypes import ResultType, promoted
from jax_mta._ir.rule import Rule

# For each released package, the packages that now hold its modules of these names. A module that
# has been split is listed wherever a part of it is, as `released name:present name`.
_MOVED = {
    "": {"_explain": "explanation"},
    "compilation": {"_native": "building cache compilers"},
    "foreach": {"": "arithmetic:foreach unary:foreach", "_foreach": "mapping reductions table"},
    "formats": {"_optax.formats": "leaf options packed precision quantized rounding stamps"},
    "fusion": {
        "_ir": "intrinsics operations source",
        "_launch": "positions",
        "_fuse": "graph interface jaxprs mapping program reading storage tracing values",
        "_fuse.plan": "partition variants",
        "_fuse.kernels": "calls generated schedule",
        "_optax": "transformation:fused_update",
    },
    "optimizers": {
        "_optax": "common:adapters stock",
        "_optax.builtin": "common:recipe stepping:tree_step",
        "_optax.optimizers": "adagrad adam amsgrad lamb lion rmsprop sgd",
        "_optax.wrappers": "apply clipping fuse loss_scaling shardings skipping",
    },
    "runtime": {
        "_base": "arguments dtypes eligibility reporting sharding trees windows",
        "_native": "backends",
        "_launch": "custom_call elementwise elementwise_lowering kernel_call optax_clip policy "
        "primitive producers reduction traffic",
        "_optax": "deferred freezing norm scaling",
        "_optax.builtin": "step:leaf_step trust_ratio",
        "_explain": "hlo",
    },
}


class _StepSize(NamedTuple):
    value: ArrayLike
    scheduled: bool = False

    def scale_type(self, direction: ResultType) -> ResultType:
        return ResultType(direction.dtype) if self.scheduled else promoted(direction, self.value)


def _step_size(rate: optax.ScalarOrSchedule, state: optax.OptState) -> tuple[_StepSize, tuple]:
    if not callable(rate):
        return _StepSize(1 if rate is None else -1 * rate), state
    next_state = state._replace(count=optax.safe_increment(state.count))
    return _StepSize(-1 * rate(state.count), scheduled=True), next_state


# The released guide to adding an optimizer used these, and the package no longer does.
_REPLACED = {"optimizers.common.step_size": _step_size, "runtime.step.StepOp": Rule}


def _path(*parts: str) -> str:
    return ".".join(filter(None, ("jax_mta", *parts)))


def _module(path: str) -> types.ModuleType:
    if path not in sys.modules:
        parent, _, name = path.rpartition(".")
        sys.modules[path] = module_from_spec(ModuleSpec(path, loader=None))
        setattr(_module(parent), name, sys.modules[path])
    return sys.modules[path]


def install() -> None:
    for released, packages in _MOVED.items():
        for package, entries in packages.items():
            for entry in entries.split():
                old, _, new = entry.partition(":")
                present = vars(importlib.import_module(_path(package, new or old)))
                names = {name: value for name, value in present.items() if name[:2] != "__"}
                vars(_module(_path(released, old))).update(names)
    for path, value in _REPLACED.items():
        module, _, name = path.rpartition(".")
        setattr(_module(_path(module)), name, value)
