"""Checks that the HIP module and JAX's plugin use one HIP runtime.

Each ROCm release has a library of its own name, so a process may load two. XLA's streams would
then mean nothing to ours, and every launch would fail.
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


def _runtime_of(library: pathlib.Path | str) -> str | None:
    """None unless the library is loaded, and linked to a HIP runtime."""
    with contextlib.suppress(OSError, AttributeError):
        return file_of(ctypes.CDLL(str(library), os.RTLD_NOLOAD).hipLaunchKernel)
    return None


@functools.cache
def mismatch(module_file: str) -> str | None:
    """The problem, if the runtimes differ. JAX must have found an AMD GPU, and so its plugin."""
    plugins = importlib.util.find_spec("jax_plugins")
    folders = map(pathlib.Path, (plugins.submodule_search_locations if plugins else None) or ())
    ours = _runtime_of(module_file)
    for plugin in (file for folder in folders for file in folder.glob("xla_rocm*/*.so")):
        theirs = _runtime_of(plugin)
        if ours and theirs and ours != theirs:
            return (
                f"the hip module uses the HIP runtime {ours}, but JAX's plugin uses {theirs}. "
                "Reinstall jax_mta with ROCM_PATH set to the plugin's ROCm"
            )
    return None
