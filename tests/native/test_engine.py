"""Builds and runs the C++ tests in tests/native."""

import subprocess

import pytest
from building import build, configure

from jax_mta._native.backends import BACKENDS

pytestmark = pytest.mark.build


def run(folder, program):
    build(folder, program)
    done = subprocess.run([folder / program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "checks passed" in done.stdout


# One build with the flags of a release. In the other, the kernels without AVX get their turn.
SANITIZED = "-O1 -fsanitize=address,undefined -fno-sanitize-recover=all -DMTA_BASELINE_ONLY"


@pytest.mark.long
@pytest.mark.parametrize("flags", ["-O3", SANITIZED], ids=["as released", "under sanitizers"])
def test_on_the_host(flags, tmp_path):
    configure(tmp_path, "-DJAX_MTA_NATIVE_TESTS=ON", f"-DCMAKE_CXX_FLAGS_RELEASE={flags}")
    for program in "core_test", "cpu_engine_test":
        run(tmp_path, program)
        assert (b"__asan_report" in (tmp_path / program).read_bytes()) == (flags == SANITIZED)


@pytest.mark.gpu
def test_on_the_gpu(tmp_path):
    name = "cuda" if BACKENDS["cuda"].local_devices() else "hip"
    architectures = BACKENDS["cuda" if name == "cuda" else "rocm"].native.BUILD.split(" for ")[1]
    option = f"-DCMAKE_{name.upper()}_ARCHITECTURES={architectures.replace(' ', ';')}"
    configure(tmp_path, "-DJAX_MTA_NATIVE_TESTS=ON", option, **{name: "on"})
    run(tmp_path, f"{name}_engine_test")
