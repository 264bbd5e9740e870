"""HIP's kernels and launch code, run on 64-lane wavefronts by emulation.py."""

import platform
import shutil
import subprocess

import pytest
from building import require
from emulation import Build
from support import ALL_OPS, ROOT, run_python

pytestmark = [
    pytest.mark.long,
    pytest.mark.build,
    pytest.mark.skipif(platform.machine() != "x86_64", reason="the emulator is for x86-64"),
]

# Between them they have generated kernels with sums, runs and bits, the totals, tiles,
# Muon's views, and the QR.
PYTHON_TESTS = [
    "tests/optax_api/test_numerical_faults.py::test_a_norm_whose_square_overflows",
    "tests/optax_api/test_numerical_faults.py::test_a_bitcast_keeps_every_bit_of_a_half_type",
    "tests/optax_api/formats/test_stored_state.py::test_a_saved_state_opens_and_training_goes_on",
    "tests/orthogonal/test_stacks.py::test_logged_norms_under_the_decorator",
    "tests/fuse/test_axes.py::test_every_form_of_tile",
    "tests/orthogonal/test_stacks.py::test_among_other_transformations",
    "tests/soap/test_qr.py::test_q_is_orthogonal_and_leaves_a_triangle",
    "tests/soap/test_qr.py::test_q_is_lapacks",
]


def run_engine_test(build):
    return subprocess.run([build.engine_test(), "--few-rows"], capture_output=True, text=True)


def test_every_op_and_generated_ones(tmp_path):
    require("hipcc")
    build = Build(tmp_path)
    done = run_engine_test(build)
    assert done.returncode == 0 and "checks passed" in done.stdout, done.stderr

    environment = build.install() | {"JAX_PLATFORMS": "cpu"}
    assert "gfx90a" in run_python("-m", "jax_mta", **environment).stdout
    done = run_python("-m", "pytest", "-q", "-p", "emulation", *PYTHON_TESTS, **environment)
    assert done.returncode == 0 and "skipped" not in done.stdout, (
        done.stdout[-5000:] + done.stderr[-2000:]
    )


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("  __builtin_amdgcn_s_barrier();\n", ""),
        # On NVIDIA's warps, this would change nothing.
        (
            "__shfl_down(value, distance, kShuffleWidth)",
            "__shfl(value, threadIdx.x % 32 + distance)",
        ),
    ],
    ids=["no barrier", "lanes of a narrow wavefront"],
)
def test_a_planted_fault_fails(right, wrong, tmp_path):
    require("hipcc")
    source = tmp_path / "source"
    for folder in "cmake", "ffi", "tests/native":
        shutil.copytree(ROOT / folder, source / folder)
    shutil.copy(ROOT / "CMakeLists.txt", source)
    vendor = source / "ffi/gpu/vendor.h"
    assert right in vendor.read_text()
    vendor.write_text(vendor.read_text().replace(right, wrong))
    others = ",".join(set(ALL_OPS) - {"sum_abs", "generated"})
    done = run_engine_test(
        Build(tmp_path / "build", f"-DJAX_MTA_DISABLE_OPS={others}", source=source)
    )
    assert done.returncode != 0 and "tolerance" in done.stderr, done.stderr
