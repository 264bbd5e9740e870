"""Checks that the HIP module was built for the HIP runtime that JAX uses.

A library's name does not tell. ROCm 7 and ROCm 10 both call theirs libamdhip64.so.7, and the loader
gives the one that it loaded first to everything that asks for that name.
"""

import contextlib
import ctypes
import functools
import importlib.util
import os
import pathlib


def file_of(function: object) -> str:
    """The library that a function of ctypes is in."""
    found = (ctypes.c_char_p * 4)()  # A Dl_info, which starts with the library's path.
    ctypes.CDLL("libdl.so.2").dladdr(function, found)
    return os.path.realpath(os.fsdecode(found[0] or b""))


def package_folders(name: str) -> list[pathlib.Path]:
    """Where a package is installed, without importing it."""
    spec = importlib.util.find_spec(name)
    return [*map(pathlib.Path, (spec.submodule_search_locations if spec else None) or ())]


def _release(version: int) -> str:
    """The major and minor parts of a HIP_VERSION. Its last five digits only number the build."""
    return f"{version // 10_000_000}.{version // 100_000 % 100}"


def _runtime_of(library: str) -> tuple[str, str] | None:
    """The release and the file of a library's HIP runtime. None if the library is not loaded."""
    version = ctypes.c_int()
    with contextlib.suppress(OSError, AttributeError):
        get_version = ctypes.CDLL(library, os.RTLD_NOLOAD).hipRuntimeGetVersion
        if get_version(ctypes.byref(version)) == 0:
            return _release(version.value), file_of(get_version)
    return None


@functools.cache
def mismatch(module_file: str) -> str | None:
    """The problem, if the versions differ. JAX must have found an AMD GPU, and so its plugin."""
    folders = package_folders("jax_plugins")
    plugins = [str(file) for folder in folders for file in folder.glob("xla_rocm*/*.so")]
    built_for = _release(ctypes.CDLL(module_file).jax_mta_hip_version())  # See cmake/hip.cmake.
    # Runtimes of two names can be loaded side by side, so the plugin's may not be the module's.
    for release, file in filter(None, map(_runtime_of, [*plugins, module_file])):
        if release != built_for:
            return (
                f"the hip module was built for HIP {built_for}, but JAX uses HIP {release} "
                f"({file}). Reinstall jax_mta with ROCM_PATH set to that ROCm"
            )
    return None
