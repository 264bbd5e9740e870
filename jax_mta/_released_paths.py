"""Keeps the module paths of earlier releases importable, as pickles and programs name them."""

import importlib
import sys
import types

# For each released package, the packages that now hold its modules of these names. A module that
# has been split is listed wherever a part of it is, as `released name:present name`.
_MOVED = {
    "": {"_explain": "explanation"},
    "compilation": {"_native": "building cache compilers"},
    "foreach": {"_foreach": "arithmetic mapping reductions table unary"},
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
        "_optax": "common:adapters stepping stock",
        "_optax.optimizers": "adagrad adam amsgrad common lamb lion rmsprop sgd",
        "_optax.wrappers": "apply clipping fuse loss_scaling shardings skipping",
    },
    "runtime": {
        "_base": "arguments dtypes eligibility reporting sharding trees windows",
        "_native": "backends",
        "_launch": "custom_call elementwise elementwise_lowering kernel_call optax_clip policy "
        "primitive producers reduction traffic",
        "_optax": "deferred freezing norm scaling step trust_ratio",
        "_explain": "hlo",
    },
}


def _module(path: str) -> types.ModuleType:
    if path not in sys.modules:
        parent, _, name = path.rpartition(".")
        sys.modules[path] = types.ModuleType(path)
        setattr(_module(parent), name, sys.modules[path])
    return sys.modules[path]


def install() -> None:
    for released, homes in _MOVED.items():
        for package, entries in homes.items():
            for entry in entries.split():
                old, _, new = entry.partition(":")
                present = vars(importlib.import_module(f"jax_mta.{package}.{new or old}"))
                path = ".".join(filter(None, ("jax_mta", released, old)))
                vars(_module(path)).update({k: v for k, v in present.items() if k[:2] != "__"})
