"""Chooses the processor to generate code for, and so the compiler."""

import functools
import os
import re

from jax_mta._base import reporting
from jax_mta._launch.custom_call import Target
from jax_mta._native import compilers
from jax_mta._native.compilers import Compiler, CompilerError

# For a program that may run on another machine.
_PORTABLE = {"cpu": "baseline", "cuda": "compute_80", "rocm": "gfx90a"}
_GPU_NAMES = {"cuda": r"(sm|compute)_\d+", "rocm": r"gfx[0-9a-f]+(:\w+[+-])*"}


def compiler_for(target: Target) -> Compiler:
    """Raises CompilerError if there is none."""
    platform, (name, driver) = target.backend.platform, _processor(target)
    if platform == "cuda":
        return compilers.cuda_compiler(name, driver)
    return (compilers.host_compiler if platform == "cpu" else compilers.hip_compiler)(name)


def needs_large_kernel(target: Target, leaves: int, pointers: int) -> bool:
    """Whether to compile for 32KB tables too. It takes twice as long, and fails on old drivers."""
    backend = target.backend
    if backend.platform != "cuda" or not _runs_here(target):
        return False
    return backend.tables(leaves, pointers)[1] > 4096


def cuda_gpus(target: Target) -> set[str]:
    """The names of the GPUs that the program is compiled for. It needs no module of ours."""
    if name := _topologys_gpu(target):
        return {name}
    devices = target.backend.local_devices()
    return {"sm_" + each.compute_capability.replace(".", "") for each in devices}


def _runs_here(target: Target) -> bool:
    is_exported = target.ctx.module_context.lowering_parameters.for_export
    return bool(target.backend.local_devices()) and not is_exported and not _topologys_gpu(target)


def _processor(target: Target) -> tuple[str, int | None]:
    """Its name, and the version of its driver if that is known."""
    backend, platform = target.backend, target.backend.platform
    runs_here = _runs_here(target)
    if not runs_here and (name := _topologys_gpu(target) or _named_gpu(platform)):
        return name, None
    facts = {backend.native.device_target(d.local_hardware_id) for d in backend.local_devices()}
    if not facts:
        if platform != "cpu":
            _warn_of_a_guess(_PORTABLE[platform])
        return _PORTABLE[platform], None
    name, driver = min(facts)
    if platform != "rocm" and not runs_here:
        return _PORTABLE[platform], driver
    if platform == "cuda" and len(facts) > 1:
        return f"compute_{min(int(each.removeprefix('sm_')) for each, _ in facts)}", driver
    if len(facts) > 1:  # AMD's GPUs have no common form of code.
        names = " and ".join(sorted(each for each, _ in facts))
        raise CompilerError(f"no one kernel runs on {names}. Choose with HIP_VISIBLE_DEVICES")
    return name, driver


@functools.cache
def _warn_of_a_guess(name: str) -> None:
    reporting.logger.warning(
        "jax_mta: there is no GPU here, so kernels are generated for %s, which may not load where "
        "they run. Name that GPU with JAX_MTA_GPU_TARGET.",
        name,
    )


def _topologys_gpu(target: Target) -> str | None:
    """The GPU's name when compiling for a topology, whose client only describes its devices."""
    client = target.ctx.module_context.backend
    if target.backend.platform == "cpu" or client is None or client.local_devices():
        return None
    capability = getattr(client.devices()[0], "compute_capability", "")
    name = capability if capability.startswith("gfx") else "sm_" + capability.replace(".", "")
    return name if re.fullmatch(_GPU_NAMES[target.backend.platform], name) else None


def _named_gpu(platform: str) -> str | None:
    name = os.environ.get("JAX_MTA_GPU_TARGET", "").strip()
    if platform == "cpu" or not name:
        return None
    if not any(re.fullmatch(pattern, name) for pattern in _GPU_NAMES.values()):
        raise ValueError(
            f"JAX_MTA_GPU_TARGET must be like sm_90, compute_80 or gfx942, not {name!r}"
        )
    return name if re.fullmatch(_GPU_NAMES[platform], name) else None
