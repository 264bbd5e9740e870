"""Builds the HIP back end so that its kernels run on this machine's CPU.

Clang compiles and optimizes each kernel for gfx90a as usual, but stops at LLVM's IR. That is then
compiled for the host, with AMD's intrinsics as calls into runtime.cc, which is HIP's runtime too.
The launch code is the real one.
"""

import concurrent.futures
import json
import os
import re
import shutil
import subprocess
import tempfile

from building import build, configure
from support import ROOT


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def for_the_host(ir):
    """On the host, all address spaces are one, and a kernel is a function of a pointer."""
    amd_only = (
        r"^(target|attributes|@llvm\.(compiler\.)?used) .*\n",
        r" #\d+",
        r",? addrspace\(\d+\)",
        r"amdgpu_kernel ",
        r' byref\((%"[^"]*"|[^)]*)\)',
        r' syncscope\("[^"]*"\)',
    )
    ir = re.sub("|".join(amd_only), "", ir, flags=re.MULTILINE).replace("addrspacecast", "bitcast")
    return re.sub(r"@llvm\.(amdgcn[\w.]*)", lambda call: "@" + call[1].replace(".", "_"), ir)


def kernels_object(command, target):
    """`command` compiles a source for HIP, and names no output."""
    ir = run(*command, "--cuda-device-only", "-S", "-emit-llvm", "-o", "-")
    llc = os.path.realpath(command[0]).rpartition("/")[0] + "/llc"
    host = "-mtriple=x86_64-linux-gnu", "-mattr=+f16c,+fma", "-relocation-model=pic"
    run(llc, "-O1", *host, "-filetype=obj", "-o", target, input=for_the_host(ir))
    return target


class Build:
    """`site` has a package `_jax_mta` whose module for the CPU is the emulated HIP back end."""

    def __init__(self, folder, *options, source=ROOT):
        self.folder, self.site = folder, folder / "site"
        self.runtime, self.kernels = folder / "libruntime.so", folder / "libkernels.so"
        options += ("-DJAX_MTA_NATIVE_TESTS=ON", "-DCMAKE_HIP_ARCHITECTURES=gfx90a")
        configure(folder, *options, hip="on", source=source)
        self._entries = json.loads((folder / "compile_commands.json").read_text())
        units = self._commands("hip_kSmallArgBytes")
        self.hip_command = units[0][: units[0].index("-c")]

        cxx = "c++", "-std=c++17", "-O2", "-shared", "-fPIC", "-D__HIP_PLATFORM_AMD__"
        where = f'-DKERNELS_LIBRARY="{self.kernels}"'
        run(*cxx, "-fcf-protection=none", where, ROOT / "tests/hip/runtime.cc", "-o", self.runtime)
        units += self._commands("hip_launcher")
        with_kernels = [command for command in units if "hip" in command]
        link_kernels(self.kernels, self.runtime, self._each(kernels_object, with_kernels, "device"))
        self._host = self._each(self._host_object, units, "host")
        build(folder, "core")
        self._host += [folder / "libcore.a", self.runtime]

    def _commands(self, target):
        found = (x["command"].split() for x in self._entries if f"/{target}.dir/" in x["output"])
        return [words[: words.index("-o")] + words[words.index("-o") + 2 :] for words in found]

    def _each(self, compile_one, commands, name):
        targets = [self.folder / f"{name}{number}.o" for number in range(len(commands))]
        with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
            return list(pool.map(compile_one, commands, targets))

    def _host_object(self, command, target):
        # With relocatable device code, the host's part does not embed the device's.
        run(*command, *["--cuda-host-only", "-fgpu-rdc"] * ("hip" in command), "-o", target)
        return target

    def engine_test(self):
        objects = self._each(self._host_object, self._commands("hip_engine_test"), "test")
        run("c++", *objects, *self._host, "-o", self.folder / "engine_test")
        return self.folder / "engine_test"

    def install(self):
        """XLA's CPU has no streams, so the handlers are compiled as for the CPU's own module."""
        package = self.site / "_jax_mta"
        build(
            self.folder, "nanobind-static" + "-abi3" * any(self._commands("nanobind-static-abi3"))
        )
        objects = self._each(self._host_object, self._commands("cpu_module"), "module")
        shutil.copytree(ROOT / "ffi", package / "include")
        (package / "__init__.py").touch()
        nanobind = self.folder.glob("libnanobind*.a")
        run("c++", "-shared", *objects, *self._host, *nanobind, "-o", package / "cpu.so")
        return {
            "PYTHONPATH": os.pathsep.join(
                map(str, (self.site, ROOT / "tests/hip", ROOT / "tests"))
            ),
            "EMULATED_HIP": json.dumps([self.hip_command, str(self.runtime)]),
        }


def link_kernels(library, runtime, objects):
    run("c++", "-shared", "-Wl,--no-undefined", *objects, runtime, "-o", library)


def pytest_configure():
    """As a plugin for pytest, this file makes `fuse` generate its kernels for the emulator."""
    from jax_mta._launch import targets
    from jax_mta._native.compilers import Compiler

    command, runtime = json.loads(os.environ["EMULATED_HIP"])
    folder = tempfile.mkdtemp(dir=os.path.dirname(runtime))

    def compile_source(source):
        descriptor, path = tempfile.mkstemp(".hip", dir=folder)
        with open(descriptor, "w") as file:
            # hipRTC declares these by itself.
            file.write(
                "#include <hip/hip_runtime.h>\n" + source.replace("unsigned long long;", "size_t;")
            )
        link_kernels(f"{path}.so", runtime, [kernels_object([*command, path], f"{path}.o")])
        return f"{path}.so".encode()

    compiler = Compiler(folder, "gfx90a", "gpu/skeleton.cuh", compile_source)
    targets.compiler_for = lambda target: compiler
