"""Chooses the processor to generate code for, and so the compiler."""

import functools
import os
import re
from typing import Any, NamedTuple, Self

from jax_mta._base import reporting
from jax_mta._launch.custom_call import Target
from jax_mta._launch.partitioning import partitioner
from jax_mta._native import compilers, hosts
from jax_mta._native.backends import Backend
from jax_mta._native.compilers import Compiler, CompilerError

# For a program that may run on another machine.
_PORTABLE = {"cpu": "baseline", "cuda": "compute_80", "rocm": "gfx90a"}
_GPU_NAMES = {"cuda": r"(sm|compute)_\d+", "rocm": r"gfx[0-9a-f]+(:\w+[+-])*"}


class Machine(NamedTuple):
    """What a program is lowered for."""

    backend: Backend
    client: Any  # JAX's, or None if the program is not for any devices in particular.
    is_exported: bool

    @classmethod
    def of(cls, target: Target) -> Self:
        context = target.ctx.module_context
        return cls(target.backend, context.backend, context.lowering_parameters.for_export)


def compiler_problem(machine: Machine, *, is_on_several_devices: bool) -> str | None:
    """Why no code can be generated. All processes get one answer, as they need one program."""
    try:
        compiler_for(machine)
        own = None
    except CompilerError as error:
        own = str(error)
    if not is_on_several_devices or not hosts.are_several() or reporting.record():
        return own
    shared = partitioner.first_problem_of_all_processes(own)
    if own and not shared:
        hosts.fall_back("", own, is_generated=True)
    return shared


def compiler_for(machine: Machine) -> Compiler:
    """Raises CompilerError if there is none."""
    platform, (name, driver) = machine.backend.platform, _processor(machine)
    if platform == "cuda":
        return compilers.cuda_compiler(name, driver)
    return (compilers.host_compiler if platform == "cpu" else compilers.hip_compiler)(name)


def needs_large_kernel(machine: Machine, leaves: int, pointers: int) -> bool:
    """Whether to compile for 32KB tables too. It takes twice as long, and fails on old drivers."""
    backend = machine.backend
    if backend.platform != "cuda" or not _runs_here(machine):
        return False
    return backend.tables(leaves, pointers)[1] > 4096


def cuda_gpus(machine: Machine) -> set[str]:
    """The names of the GPUs that the program is compiled for. It needs no module of ours."""
    if name := _topologys_gpu(machine):
        return {name}
    devices = machine.backend.local_devices()
    return {"sm_" + each.compute_capability.replace(".", "") for each in devices}


def amd_gpus(machine: Machine) -> set[str]:
    """As `cuda_gpus`. It is empty if they are unknown."""
    if _runs_here(machine):
        return {each.compute_capability for each in machine.backend.local_devices()}
    return {*filter(None, [_topologys_gpu(machine) or _named_gpu("rocm")])}


def _runs_here(machine: Machine) -> bool:
    return (
        bool(machine.backend.local_devices())
        and not machine.is_exported
        and not _topologys_gpu(machine)
    )


def _processor(machine: Machine) -> tuple[str, int | None]:
    """Its name, and the version of its driver if that is known."""
    backend, platform = machine.backend, machine.backend.platform
    runs_here = _runs_here(machine)
    if not runs_here and (name := _topologys_gpu(machine) or _named_gpu(platform)):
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


def _topologys_gpu(machine: Machine) -> str | None:
    """The GPU's name when compiling for a topology, whose client only describes its devices."""
    client = machine.client
    if machine.backend.platform == "cpu" or client is None or client.local_devices():
        return None
    capability = getattr(client.devices()[0], "compute_capability", "")
    name = capability if capability.startswith("gfx") else "sm_" + capability.replace(".", "")
    return name if re.fullmatch(_GPU_NAMES[machine.backend.platform], name) else None


def _named_gpu(platform: str) -> str | None:
    name = os.environ.get("JAX_MTA_GPU_TARGET", "").strip()
    if platform == "cpu" or not name:
        return None
    if not any(re.fullmatch(pattern, name) for pattern in _GPU_NAMES.values()):
        raise ValueError(
            f"JAX_MTA_GPU_TARGET must be like sm_90, compute_80 or gfx942, not {name!r}"
        )
    return name if re.fullmatch(_GPU_NAMES[platform], name) else None
