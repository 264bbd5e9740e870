"""Loads the extension modules and registers their handlers, without starting any JAX back end."""

import dataclasses
import importlib
import os
from types import ModuleType
from typing import NamedTuple

import jax
import jaxlib
from packaging.version import Version

from jax_mta._native import hip_runtime

TARGET_PREFIX = "jax_mta_"
SPLIT_PREFIX = "jax_mta_split_"  # For a call that XLA has yet to split.
GENERATED = "generated"  # The op that runs what a run-time compiler has made.
# Work on stacks of matrices. It has no handler, and is only split.
ORTHOGONALIZE, MAP_MATRICES = "orthogonalize", "map_matrices"
PACK = "pack"  # The op of ffi/ops/pack.h.
QR = "qr"  # The handler of ffi/gpu/qr.cuh, which is no op: it takes a stack, and has no table.
_SMALL_TABLE = 4096
_KERNEL_ARGS = os.environ.get("JAX_MTA_KERNEL_ARGS", "auto")


@dataclasses.dataclass(frozen=True)
class Backend:
    """One platform's extension module, or the reason that there is none."""

    platform: str
    module_name: str
    module: ModuleType | None = None
    ops: frozenset[str] = frozenset()
    load_problem: str | None = None

    @property
    def native(self) -> ModuleType:
        assert self.module is not None, self.load_problem
        return self.module

    def local_devices(self) -> list[jax.Device]:
        try:
            return jax.local_devices(backend=self.platform)
        except RuntimeError:  # No such device here, as when lowering for another machine.
            return []

    def device_problem(self, device: jax.Device) -> str | None:
        if self.module is None:
            return self.load_problem
        if self.platform == "rocm" and (problem := hip_runtime.mismatch(self.module.__file__)):
            return problem
        cause = self.module.device_problem(device.local_hardware_id)
        if not cause:
            return None
        description = self.module.device_description(device.local_hardware_id) or "not readable"
        return (
            f"the {self.module_name} module ({self.module.BUILD}) cannot run on "
            f"{device.device_kind} ({description}): {cause}. Reinstall jax_mta with a toolkit that "
            f"the driver supports and CMAKE_ARGS=-DCMAKE_{self.module_name.upper()}_ARCHITECTURES="
            "<this GPU's>"
        )

    def tables(self, leaves: int, pointers: int) -> tuple[int, int]:
        """How many tables a call takes outside of capture, and their size in bytes."""
        if leaves <= self.native.table_capacity(pointers, large=False):
            return 1, _SMALL_TABLE
        size, _ = self.native.arg_size(self.local_devices()[0].local_hardware_id, capturing=False)
        return -(-leaves // self.native.table_capacity(pointers, large=size > _SMALL_TABLE)), size

    def problem(self, op: str) -> str | None:
        """Why `op` cannot take this back end's kernel, with the cure; None if it can."""
        if self.module is None:
            return self.load_problem
        if op not in OPS:
            return f"{op} is newer than the build. Run `make rules`"
        if op not in self.ops:
            return (
                f"the {self.module_name} module was built without {op}. "
                "Reinstall jax_mta without JAX_MTA_DISABLE_OPS"
            )
        return next(filter(None, map(self.device_problem, self.local_devices())), None)


def _check_jaxlib(module: ModuleType) -> None:
    # Registering a handler that is newer than jaxlib would stop JAX's whole back end from starting.
    if Version(jaxlib.__version__).release < Version(module.JAXLIB_VERSION).release:
        raise ImportError(
            f"This build of jax_mta needs jaxlib {module.JAXLIB_VERSION} or newer, but "
            f'{jaxlib.__version__} is installed. Run: pip install "jax>={module.JAXLIB_VERSION}"'
        )


def _load(platform: str, module_name: str, xla_platform: str) -> Backend:
    try:
        module = importlib.import_module(f"_jax_mta.{module_name}")
    except ImportError as error:
        if platform == "cpu":
            raise ImportError(
                f"jax_mta's CPU module did not load ({error}). Run `pip install .` in its source."
            ) from error
        if isinstance(error, ModuleNotFoundError):
            cause = f"the {module_name} module was not built"
        else:
            cause = f"the {module_name} module did not load ({error})"
        cure = f"Reinstall jax_mta on this machine with JAX_MTA_{module_name.upper()}=on"
        return Backend(platform, module_name, load_problem=f"{cause}. {cure}")

    _check_jaxlib(module)
    module.set_kernel_args(_KERNEL_ARGS)
    handlers = module.registrations()
    for op, handler in (handlers | {QR: module.qr_registration()}).items():
        jax.ffi.register_ffi_target(TARGET_PREFIX + op, handler, platform=xla_platform)
    return Backend(platform, module_name, module, frozenset(handlers))


BACKENDS = {
    "cpu": _load("cpu", "cpu", "cpu"),
    "cuda": _load("cuda", "cuda", "CUDA"),
    "rocm": _load("rocm", "hip", "ROCM"),
}
OPS: list[str] = BACKENDS["cpu"].native.ALL_OPS.split()


def set_kernel_args(mode: str | None = None) -> None:
    """Overrides JAX_MTA_KERNEL_ARGS, for the tests and the benchmark. None goes back to it."""
    for backend in BACKENDS.values():
        if backend.module:
            backend.module.set_kernel_args(mode or _KERNEL_ARGS)


def export_checks() -> list[jax.export.DisabledSafetyCheck]:
    """Returns the `disabled_checks` that let `jax.export.export` accept our kernels.

    The process that runs the exported program has to import the same build of jax_mta. Call
    `jax.export.export` by that name, or import `export` after jax_mta. An export for several
    platforms at once has no kernels, and needs neither the checks nor the import.

    Kernels are compiled for the baseline CPU, or for the GPU that `JAX_MTA_GPU_TARGET` names.
    Without a name, that is PTX for sm_80, or for AMD the local GPU or else gfx90a.

    >>> import jax_mta
    >>> norm, x = jax.jit(jax_mta.global_norm), jax.numpy.array([3.0, 4.0])
    >>> exported = jax.export.export(norm, disabled_checks=export_checks())(x)
    >>> print(exported.call(x))
    5.0
    """
    targets = (prefix + op for prefix in (TARGET_PREFIX, SPLIT_PREFIX) for op in OPS)
    check = jax.export.DisabledSafetyCheck.custom_call
    return [*map(check, targets), check(SPLIT_PREFIX + ORTHOGONALIZE), check(TARGET_PREFIX + QR)]


class LaunchCounts(NamedTuple):
    """What `launch_counts` returns, as a named tuple.

    Attributes:
        launches_4k, launches_32k: Kernel launches, by the size of their table of leaves.
        captures: Calls that ran while their stream was being captured in a CUDA graph.
    """

    launches_4k: int
    launches_32k: int
    captures: int


def launch_counts() -> LaunchCounts:
    """Returns the counts since the process started, over all back ends.

    JAX runs asynchronously, so wait for a result before reading them. A replayed command buffer
    does not pass through jax_mta, and counts nothing. Nor does the small kernel that adds up a
    norm's partial sums.

    >>> import jax_mta
    >>> before = launch_counts()
    >>> norm = jax_mta.global_norm(jax.numpy.ones(2)).block_until_ready()
    >>> launch_counts().launches_4k > before.launches_4k
    True
    """
    counts = [backend.module.counters() for backend in BACKENDS.values() if backend.module]
    return LaunchCounts(*map(sum, zip(*counts, strict=True)))
