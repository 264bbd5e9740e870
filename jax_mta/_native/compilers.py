"""The three run-time compilers: the host's C++ compiler, NVRTC and hipRTC."""

import contextlib
import ctypes
import functools
import hashlib
import os
import pathlib
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from jax_mta._native.hip_runtime import file_of, package_folders


class CompilerError(Exception):
    """There is no compiler, or it has failed. The message says what to do."""


class Compiler(NamedTuple):
    identity: str  # Its version and options: all that decides the code, besides the source.
    target: str
    skeleton: str  # The header with the kernel around a functor.
    compile: Callable[[str], bytes]

    @property
    def is_for_the_host(self) -> bool:
        return self.skeleton.startswith("cpu/")


# As in cmake/cpu.cmake, so that generated code rounds as the built-in ops do.
_HOST_FLAGS = (
    *("-std=c++17", "-O3", "-shared", "-fPIC", "-s", "-fvisibility=hidden", "-fno-exceptions"),
    *("-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math", "-Wl,--as-needed"),
)
_TIMEOUT_SECONDS = 600  # A kernel takes about one.
_VECTOR_FLAGS = {
    "avx512": ("-mavx512f", "-mavx512bw", "-mavx512vl"),
    "avx2": ("-mavx2",),
    "baseline": (),
}


def _run(command: Sequence[str], source: str = "") -> str:
    try:
        done = subprocess.run(
            command, input=source, capture_output=True, errors="replace", timeout=_TIMEOUT_SECONDS
        )
    except subprocess.TimeoutExpired as error:
        problem = f"has not finished in {error.timeout} s"
        raise CompilerError(f"the C++ compiler {command[0]} {problem}") from error
    except OSError as error:
        problem = f"the C++ compiler {command[0]} does not start ({error.strerror})"
        raise CompilerError(f"{problem}. Install g++, or set CXX to another") from error
    if done.returncode:
        raise CompilerError(f"the C++ compiler {command[0]} has failed: {done.stderr[:1000]}")
    return done.stdout


def host_compiler(target: str) -> Compiler:
    found = next(filter(shutil.which, ("c++", "g++", "clang++")), "c++")
    return _host_compiler(os.environ.get("CXX", "").strip() or found, target)


@functools.cache
def _host_compiler(name: str, target: str) -> Compiler:
    try:
        program = shlex.split(name)
    except ValueError as error:
        raise CompilerError(f"CXX is not a command: {error}") from error
    command = [*program, *_HOST_FLAGS, *_VECTOR_FLAGS[target]]

    def compile_source(source: str) -> bytes:
        try:
            with tempfile.TemporaryDirectory() as folder:
                library = pathlib.Path(folder, "op.so")
                _run([*command, "-o", str(library), "-x", "c++", "-"], source)
                return library.read_bytes()
        except OSError as error:
            problem = f"output is not readable ({error.strerror})"
            raise CompilerError(f"the C++ compiler's {problem}") from error

    about = [_run([*program, flag]) for flag in ("--version", "-dumpmachine")]
    return Compiler(" ".join(about + command), target, "cpu/skeleton.h", compile_source)


class _Rtc:
    """NVRTC and hipRTC have one interface, under two prefixes."""

    def __init__(self, library: ctypes.CDLL, prefix: str, release: str = "") -> None:
        self._library, self._prefix = library, prefix
        major, minor = ctypes.c_int(), ctypes.c_int()
        self.call("Version", ctypes.byref(major), ctypes.byref(minor))
        self.number = 1000 * major.value + 10 * minor.value  # As a CUDA driver gives its own.
        self.version = f"{prefix} {major.value}.{minor.value} {release}".strip()

    def call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._library, self._prefix + name)(*arguments):
            raise CompilerError(f"{self._prefix}{name} has failed with status {status}")

    def _fetch(self, program: ctypes.c_void_p, what: str) -> bytes:
        size = ctypes.c_size_t()
        self.call(f"Get{what}Size", program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        self.call(f"Get{what}", program, buffer)
        return buffer.raw

    def compiler(self, target: str, options: Sequence[str], product: str) -> Compiler:
        def compile_source(source: str) -> bytes:
            program = ctypes.c_void_p()
            self.call("CreateProgram", ctypes.byref(program), source.encode(), b"op", 0, None, None)
            try:
                array = (ctypes.c_char_p * len(options))(*map(str.encode, options))
                self.call("CompileProgram", program, len(options), array)
                return self._fetch(program, product)
            except CompilerError as error:
                log = self._fetch(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
                raise CompilerError(f"{error}: {log[-1000:]}") from error
            finally:
                self.call("DestroyProgram", ctypes.byref(program))

        identity = " ".join([self.version, *options])
        return Compiler(identity, target, "gpu/skeleton.cuh", compile_source)


def _first_library(candidates: Sequence[str | pathlib.Path]) -> ctypes.CDLL | None:
    for candidate in candidates:
        with contextlib.suppress(OSError):
            return ctypes.CDLL(str(candidate))
    return None


def _nvrtc_folders() -> Iterator[pathlib.Path]:
    for folder in package_folders("nvidia"):
        yield from (pathlib.Path(folder, wheel, "lib") for wheel in ("cu13", "cuda_nvrtc"))
    for root in (os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"):
        if root:
            yield pathlib.Path(root, "lib64")


@functools.cache
def _nvrtc(major: int) -> _Rtc | None:
    name = f"libnvrtc.so.{major}"
    paths = [folder / name for folder in _nvrtc_folders() if (folder / name).exists()]
    for path in paths[:1]:  # NVRTC asks for these by name, and may not find them in a wheel.
        _first_library(sorted(path.parent.glob(f"libnvrtc-builtins.so.{major}.*")))
    library = _first_library([*paths, name])
    return _Rtc(library, "nvrtc") if library else None


def _nearest_target(nvrtc: _Rtc, target: str) -> str | None:
    """`target` if NVRTC knows it, or else the PTX of an earlier GPU, which a later one can run."""
    count = ctypes.c_int()
    nvrtc.call("GetNumSupportedArchs", ctypes.byref(count))
    known = (ctypes.c_int * count.value)()
    nvrtc.call("GetSupportedArchs", known)
    wanted = int(re.sub(r"\D", "", target))
    earlier = [number for number in known if number < wanted]
    return target if wanted in known else f"compute_{max(earlier)}" if earlier else None


@functools.cache
def cuda_compiler(target: str, driver: int | None) -> Compiler:
    """`target` is as in sm_90, or as in compute_80 for PTX, which the driver finishes."""
    problem = (
        'there is no NVRTC that the driver supports. Run pip install "jax[cuda13]", or '
        '"jax[cuda12]" before driver 580, or set CUDA_HOME'
    )
    # A driver loads machine code from its own major version, and PTX only up to its minor one.
    majors = (major for major in (13, 12) if driver is None or major <= driver // 1000)
    for nvrtc in filter(None, map(_nvrtc, majors)):
        nearest = _nearest_target(nvrtc, target)
        if nearest is None:
            problem = f"{nvrtc.version} has dropped {target}. Install nvidia-cuda-nvrtc-cu12"
        elif nearest.startswith("compute_") and driver and nvrtc.number > driver:
            version = f"{driver // 1000}.{driver % 1000 // 10}"
            problem = (
                f"this driver does not load the PTX of {nvrtc.version}, which an export or a mix "
                f"of GPUs needs. Install NVRTC {version}, or a newer driver"
            )
        else:
            options = [f"--gpu-architecture={nearest}", "--std=c++17", "--fmad=false"]
            product = "CUBIN" if nearest.startswith("sm_") else "PTX"
            return nvrtc.compiler(nearest, [*options, "-default-device"], product)
    raise CompilerError(problem)


@functools.cache
def hip_compiler(target: str) -> Compiler:
    # Before ROCm 5.3, hipRTC was a part of the runtime.
    names = [f"libhiprtc.so{suffix}" for suffix in (".7", ".6", ".5", "")] + ["libamdhip64.so.5"]
    roots = [os.environ.get("ROCM_PATH"), *package_folders("_rocm_sdk_core"), "/opt/rocm"]
    paths = [pathlib.Path(root, "lib", name) for root in roots if root for name in names]
    library = _first_library([*paths, *names])
    if not hasattr(library, "hiprtcVersion") or library is None:
        raise CompilerError("there is no hipRTC. Install jax[rocm], or set ROCM_PATH to your ROCm")
    options = [f"--gpu-architecture={target}", "-std=c++17", "-O3", "-ffp-contract=off"]
    # Clang would put a hash of a temporary file's name in the code, so that each process had
    # another program: a miss in JAX's persistent cache, and hosts that wait for each other.
    options.append("-fuse-cuid=none")
    # hipRTC gives one version in every release, and in wheels its file has one name too.
    release = hashlib.sha256(pathlib.Path(file_of(library.hiprtcVersion)).read_bytes()).hexdigest()
    return _Rtc(library, "hiprtc", release).compiler(target, options, "Code")
