"""What CMake generates, and the real commands that it runs."""

import pathlib
import platform
import re
import shutil
import subprocess

import jax
import pytest
from building import PATH, build, cmake, compile_commands, configure, require
from support import ALL_OPS, ROOT, run_python

from jax_mta._ir.rule import RULES

pytestmark = pytest.mark.build

BUILT_OPS = [op for op in ALL_OPS if op != "generated"]  # That one is compiled at run time.
PAIRS = {(op, backend) for op in BUILT_OPS for backend in ("cpu", "cuda", "hip")}
COMPILERS = {"cuda": "nvcc", "hip": "hipcc"}

ONE_STEP = """
import jax, jax.numpy as jnp, jax_mta
for tx in jax_mta.sgd(0.5), jax_mta.adam(0.5):
    before = jax_mta.launch_counts().launches_4k
    update, _ = tx.update(jnp.ones(2), tx.init(jnp.ones(2)))
    print(round(float(update[0]), 3), jax_mta.launch_counts().launches_4k - before)
"""


def only(*ops):
    """Keeps a test's build short."""
    return "-DJAX_MTA_DISABLE_OPS=" + ",".join(op for op in BUILT_OPS if op not in ops)


def install(folder):
    build(folder, "all")
    cmake("--install", folder, "--prefix", folder / "site")
    return {"PYTHONPATH": str(folder / "site")}


def flags(command, prefix):
    return [word for word in command if word.startswith(prefix)]


@pytest.mark.long
def test_one_distinct_unit_per_supported_pair(tmp_path):
    switches = {name: "on" if shutil.which(tool) else "off" for name, tool in COMPILERS.items()}
    built = {pair for pair in PAIRS if switches.get(pair[1]) != "off"}
    without = {(op, backend) for op, backend in built if op != "sgd"} - {("adam", "hip")}
    # In one folder, so that a unit left over from the first round would show.
    for disabled, expected in [("", built), ("sgd,adam:hip", without)]:
        printed = configure(tmp_path, f"-DJAX_MTA_DISABLE_OPS={disabled}", **switches)
        units = list(tmp_path.glob("generated/*/*.c[cu]"))
        assert {(unit.stem, unit.parent.name) for unit in units} == expected
        texts = [unit.read_text() for unit in units]
        assert len(set(texts)) == len(texts) and all("kernels_of" in text for text in texts)
        for name, switch in switches.items():
            assert (f"back end {name}: not built" in printed) == (switch == "off")


@pytest.mark.long
def test_an_op_that_is_switched_off_takes_the_reference_and_says_so(tmp_path):
    configure(tmp_path, only("adam"))
    environment = install(tmp_path) | {"JAX_PLATFORMS": "cpu"}
    done = run_python("-c", ONE_STEP, **environment)
    assert done.stdout == "-0.5 0\n-0.5 1\n", done.stderr
    assert "PerformanceWarning" in done.stderr and "built without sgd" in done.stderr
    report = run_python("-m", "jax_mta", **environment).stdout
    assert re.search("ops: adam, generated; through the reference: .* sgd,", report)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86-64 has several kernels")
def test_the_cpus_arithmetic_is_on_each_kernels_own_vectors(tmp_path):
    require("objdump")
    configure(tmp_path, only("adam"))
    build(tmp_path, "cpu_kSmallArgBytes")
    (unit,) = tmp_path.rglob("adam.cc.o")
    functions = subprocess.check_output(["objdump", "-dC", unit], text=True).split("\n\n")
    for name, register in {"avx512": "%zmm", "avx2": "%ymm"}.items():
        kernels = [code for code in functions if re.search(rf"::{name}\(.*>:\n", code)]
        assert len(kernels) == 2
        assert all(re.search(f"vsqrtp[sd] .*{register}", code) for code in kernels)


@pytest.mark.long
@pytest.mark.skipif(platform.machine() != "x86_64", reason="it reads x86-64 instructions")
def test_every_rule_is_vectorized_on_the_cpu(tmp_path):
    require("objdump")
    configure(tmp_path, only(*RULES))
    build(tmp_path, "cpu_kSmallArgBytes")
    for name in RULES:
        (unit,) = tmp_path.rglob(f"{name}.cc.o")
        code = subprocess.check_output(["objdump", "-d", unit], text=True)
        assert "vmulps" in code and not re.search(r"\bv?(mul|div|sqrt)s[sd] ", code), name


def test_bad_settings_are_errors(tmp_path):
    assert "auto, on or off, not 'yes'" in configure(tmp_path, cuda="yes", check=False)
    assert "adan is not in" in configure(tmp_path / "op", "-DJAX_MTA_DISABLE_OPS=adan", check=False)


@pytest.mark.parametrize(("name", "cure"), [("cuda", "jax[cuda13]"), ("hip", "ROCM_PATH")])
def test_with_no_compiler(name, cure, tmp_path):
    blind = [
        f"-DCMAKE_FIND_ROOT_PATH={tmp_path}",
        "-DCMAKE_FIND_ROOT_PATH_MODE_PROGRAM=ONLY",
        f"-DCMAKE_CXX_COMPILER={shutil.which('c++')}",
        f"-DCMAKE_MAKE_PROGRAM={shutil.which('ninja', path=PATH)}",
    ]
    printed = configure(tmp_path, *blind, **{name: "auto"})
    assert f"back end {name}: not built" in printed and cure in printed
    printed = configure(tmp_path / "on", *blind, check=False, **{name: "on"})
    assert f"JAX_MTA_{name.upper()}=on, but" in printed and cure in printed


def test_an_nvcc_that_does_not_work_is_passed_over(tmp_path):
    require("nvcc")
    printed = configure(tmp_path, cuda="auto", CUDAHOSTCXX="/bin/false")
    assert "does not work here" in printed and "back end cuda: not built" in printed


@pytest.mark.long
def test_a_broken_rocm_stops_only_a_build_that_asks_for_it(tmp_path):
    require("hipcc")
    assert "back end hip: clang" in configure(tmp_path / "whole", hip="auto")
    broken = {"HIPFLAGS": f"--rocm-device-lib-path={tmp_path}"}
    printed = configure(tmp_path / "auto", hip="auto", **broken)
    assert "does not work here" in printed and "back end hip: not built" in printed
    configure(tmp_path / "on", hip="on", check=False, **broken)


@pytest.mark.skipif(bool(shutil.which("nvidia-smi")), reason="this machine has a GPU")
@pytest.mark.parametrize(("goal", "expected"), [("demo", "off"), ("test", "")])
def test_make_demo_builds_no_kernels_for_a_gpu_that_is_not_there(goal, expected, tmp_path):
    require("make")
    # The first thing that make runs is Python, to make the environment.
    options = f"VENV={tmp_path}", "PYTHON=echo CUDA=$$JAX_MTA_CUDA. && false"
    done = subprocess.run(
        ["make", goal, *options], cwd=ROOT, env={"PATH": PATH}, capture_output=True, text=True
    )
    assert f"\nCUDA={expected}.\n" in done.stdout


def cuda_codes(folder, target):
    (codes,) = {
        tuple(re.findall(r"code=\[(.*?)]", " ".join(command)))
        for command in compile_commands(folder, target)
    }
    return set(",".join(codes).split(","))


@pytest.mark.long
def test_default_cuda_architectures(tmp_path):
    require("nvcc")
    for _ in range(2):  # The second run must not take anything from the first for a choice.
        configure(tmp_path, cuda="on")
    known = subprocess.check_output(["nvcc", "--list-gpu-code"], text=True).split()
    native = [f"sm_{n}" for n in (80, 90, 100, 110, 120) if f"sm_{n}" in known]
    for target in ("cuda_launcher", "cuda_kSmallArgBytes", "cuda_kLargeArgBytes"):
        assert cuda_codes(tmp_path, target) == {*native, "compute_80"}


@pytest.mark.parametrize(
    ("options", "environment"),
    [(["-DCMAKE_CUDA_ARCHITECTURES=86-real"], {}), ([], {"CUDAARCHS": "86-real"})],
    ids=["option", "environment"],
)
@pytest.mark.long
def test_a_users_cuda_architectures_and_flags_win(options, environment, tmp_path):
    require("nvcc")
    configure(tmp_path, *options, cuda="on", CUDAFLAGS="--fmad=true", **environment)
    for target in ("cuda_launcher", "cuda_kSmallArgBytes", "cuda_kLargeArgBytes"):
        assert cuda_codes(tmp_path, target) == {"sm_86"}
        assert all(
            flags(c, "--fmad")[-1] == "--fmad=true" for c in compile_commands(tmp_path, target)
        )


@pytest.mark.long
def test_default_hip_build_has_4kb_tables_and_128_bit_accesses(tmp_path):
    require("hipcc")
    configure(tmp_path, hip="on")
    assert not compile_commands(tmp_path, "hip_kLargeArgBytes")
    commands = compile_commands(tmp_path, "hip_kSmallArgBytes")
    assert len(commands) == len(BUILT_OPS)
    for command in commands:
        assert "-fno-gpu-rdc" in command and "--offload-arch=gfx90a" in command
        command[command.index("-o") + 1] = "-"
        command = [word for word in command if word not in flags(command, "--offload-arch")[1:]]
        assembly = subprocess.check_output([*command, "-S", "--cuda-device-only"], text=True)
        assert "global_load_dwordx4 v" in assembly and "flat_load_dwordx4" not in assembly
        assert "global_store_dwordx4 v" in assembly or "reduce_kernel" in assembly
        # hipcc accepts an oversized argument silently, and may copy it to each thread's stack.
        assert max(map(int, re.findall(r"\.kernarg_segment_size: +(\d+)", assembly))) <= 4096
        stacks = re.findall(r"\.name: +(\S+)\s+\.private_segment_fixed_size: +(\d+)", assembly)
        assert len(stacks) >= 2
        for kernel, size in stacks:
            # Some f64 kernels spill a little. Their mangled names have a d before the table's size.
            assert int(size) < (2048 if "dLm" in kernel else 1), kernel


def test_an_architecture_in_the_hip_flags_replaces_ours(tmp_path):
    require("hipcc")
    configure(tmp_path, hip="on", HIPFLAGS="--offload-arch=gfx908")
    (command,) = compile_commands(tmp_path, "hip_launcher")
    assert flags(command, "--offload-arch") == ["--offload-arch=gfx908"]


@pytest.mark.long
def test_a_users_hip_flags_and_architectures_win_and_an_rdc_build_links(tmp_path):
    require("hipcc")
    # gfx1030 has 32-wide wavefronts, where the default has 64.
    options = ["-DCMAKE_HIP_ARCHITECTURES=gfx1030", only("adam", "sum_squares")]
    configure(tmp_path, *options, hip="on", HIPFLAGS="-fgpu-rdc")
    printed = build(tmp_path, "hip_module")
    link = re.search(r": && (\S*clang\S* (?:(?!&&).)* -o hip\.\S*so)", printed)[1].split()
    compiles = [
        c for t in ("launcher", "kSmallArgBytes") for c in compile_commands(tmp_path, f"hip_{t}")
    ]
    for command in [link, *compiles]:
        assert "-fgpu-rdc" in command and "-fno-gpu-rdc" not in command
        assert flags(command, "--offload-arch") == ["--offload-arch=gfx1030"]
    done = run_python("-c", "import hip; print(*hip.registrations())", cwd=tmp_path)
    assert done.stdout == "adam generated sum_squares\n", done.stderr


@pytest.fixture
def rocm_wheel(tmp_path):
    """Debian's ROCm, laid out as in jax[rocm]'s wheels, in the environment at `tmp_path`."""
    require("hipcc")
    libraries = pathlib.Path("/usr/lib/x86_64-linux-gnu")
    if not (libraries / "libamdhip64.so.5").exists():
        pytest.skip("the stand-in for the wheel is made of Debian 12's packages")
    wheel = tmp_path / "lib/python3/site-packages/_rocm_sdk_core"
    for name, script in {
        "bin/hipconfig": 'exec /usr/bin/hipconfig "$@"',
        # The linker must not fall back on the system's libamdhip64.so, which the wheel lacks.
        "lib/llvm/bin/clang++": f'exec /usr/bin/clang++-15 -L{tmp_path} "$@"',
    }.items():
        (wheel / name).parent.mkdir(parents=True)
        (wheel / name).write_text(f"#!/bin/sh\n{script}\n")
        (wheel / name).chmod(0o755)
    (tmp_path / "libamdhip64.so").write_text("INPUT(missing)")
    shutil.copytree("/usr/include/hip", wheel / "include/hip")
    (wheel / "lib/llvm/amdgcn").symlink_to(libraries / "amdgcn")
    shutil.copy(libraries / "libamdhip64.so.5", wheel / "lib")
    return wheel


MODULE_ALONE = """
import ctypes, _jax_mta.hip as hip
print(*{line.split()[-1] for line in open("/proc/self/maps") if "libamdhip64" in line})
print(ctypes.CDLL(hip.__file__).jax_mta_hip_version() // 100_000)
"""


@pytest.mark.long
def test_a_module_builds_from_rocms_wheels_and_loads_the_plugins_runtime(rocm_wheel, tmp_path):
    folder, site = tmp_path / "build", str(rocm_wheel.parent)
    configure(folder, only("sgd"), hip="auto", VIRTUAL_ENV=str(tmp_path), ROCM_PATH="")
    (command,) = compile_commands(folder, "hip_launcher")
    assert command[0] == f"{rocm_wheel}/lib/llvm/bin/clang++"
    build(folder, "all")
    cmake("--install", folder, "--prefix", site)
    done = run_python("-c", MODULE_ALONE, PYTHONPATH=site)
    assert done.stdout == f"{rocm_wheel}/lib/libamdhip64.so.5\n502\n", done.stderr
    first = shutil.copy(rocm_wheel / "lib/libamdhip64.so.5", tmp_path)
    done = run_python("-c", MODULE_ALONE, PYTHONPATH=site, LD_LIBRARY_PATH=str(tmp_path))
    assert done.stdout == f"{first}\n502\n", done.stderr


def test_rocm_path_wins_over_the_wheels(rocm_wheel, tmp_path):
    configure(tmp_path / "build", hip="on", VIRTUAL_ENV=str(tmp_path), ROCM_PATH="/usr")
    (command,) = compile_commands(tmp_path / "build", "hip_launcher")
    assert "--rocm-path=/usr" in command and str(rocm_wheel) not in " ".join(command)


@pytest.mark.gpu
def test_a_module_for_another_gpu_warns_and_takes_the_reference(tmp_path):
    require("nvcc")
    other = "90-real" if jax.devices()[0].compute_capability.startswith("8") else "80-real"
    configure(tmp_path, only("adam", "sgd"), cuda="on", CUDAARCHS=other)
    done = run_python("-c", ONE_STEP, **install(tmp_path))
    assert done.stdout == "-0.5 0\n-0.5 0\n", done.stderr
    assert done.stderr.count("PerformanceWarning") == 1 and "ARCHITECTURES" in done.stderr
