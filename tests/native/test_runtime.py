"""Importing, reporting, and what happens when a module is missing or cannot run."""

import dataclasses
import doctest
import importlib
import importlib.resources
import pathlib
import re
import subprocess
import types
import warnings

import jax
import pytest
from building import skip
from support import (
    ROOT,
    assert_close,
    clip_adamw,
    first_step,
    make_step,
    oracle_step,
    our_calls,
    random_tree,
    run_python,
)

import jax_mta
from jax_mta._native.backends import BACKENDS, Backend

PACKAGE = pathlib.Path(jax_mta.__file__).parent


def lower_for(platform):
    tx, params = clip_adamw(jax_mta), random_tree(0)
    traced = jax.jit(make_step(tx)).trace(params, tx.init(params), params)
    return traced.lower(lowering_platforms=(platform,)).as_text()


def library(path, source, *options):
    path.parent.mkdir(parents=True, exist_ok=True)
    command = ["c++", "-shared", "-fPIC", "-o", path, "-x", "c", "-", "-x", "none", *options]
    subprocess.run(command, input=source, text=True, check=True)
    return path


def test_import_starts_no_back_end():
    # This setting can be changed only before a back end starts.
    code = "import jax, jax_mta; jax.config.update('jax_num_cpu_devices', 3); "
    code += "print(jax.devices('cpu'))"
    done = run_python("-c", code)
    assert done.stdout.count("id=") == 3, done.stderr


@pytest.mark.parametrize(
    ("mode", "expected"),
    [("auto", "32KB, because the host"), ("4k", "4KB, because JAX_MTA_KERNEL_ARGS=4k")],
)
def test_report(mode, expected):
    done = run_python("-m", "jax_mta", JAX_MTA_KERNEL_ARGS=mode)
    assert done.returncode == 0, done.stderr
    for part in (
        f"jax_mta {jax_mta.__version__}",
        jax.__version__,
        "cuda:",
        "hip:",
        "cpu:0",
        expected,
    ):
        assert part in done.stdout


def test_unknown_kernel_args_is_an_error():
    done = run_python("-c", "import jax_mta", JAX_MTA_KERNEL_ARGS="32k")
    assert (
        "ValueError: JAX_MTA_KERNEL_ARGS must be auto, 4k or no-capture, not '32k'" in done.stderr
    )


def test_old_jaxlib_is_an_error_and_jax_still_starts():
    code = """
import jax, jaxlib
jaxlib.__version__ = "0.9.2"
jax.ffi.register_ffi_target = None
try:
    import jax_mta
except ImportError as error:
    print(error)
print(jax.numpy.arange(3).sum())
"""
    done = run_python("-c", code)
    assert re.fullmatch(
        r".*needs jaxlib .* but 0.9.2 is installed.*pip install.*\n3\n", done.stdout
    )


@pytest.mark.parametrize("platform", ["cuda", "rocm"])
def test_lowers_for_a_gpu_that_is_not_here(platform):
    if BACKENDS[platform].module is None:
        skip(BACKENDS[platform].load_problem)
    assert BACKENDS[platform].ops == BACKENDS["cpu"].ops
    assert our_calls(lower_for(platform)) == ["sum_squares", "adam"]


def test_handlers_register_under_xlas_platform_names():
    code = """
import jax
jax.ffi.register_ffi_target = lambda name, handler, platform: print(name, platform)
import jax_mta
"""
    names = {"cpu": "cpu", "cuda": "CUDA", "rocm": "ROCM"}
    built = {names[platform]: x.ops for platform, x in BACKENDS.items() if x.module}
    expected = {f"jax_mta_{op} {name}" for name, ops in built.items() for op in (*ops, "qr")}
    assert set(run_python("-c", code).stdout.splitlines()) == expected


def test_missing_gpu_module_warns_once_and_lowers_the_reference(monkeypatch):
    missing = Backend("cuda", "cuda", load_problem="the cause. The cure")
    monkeypatch.setitem(BACKENDS, "cuda", missing)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert our_calls(lower_for("cuda") + lower_for("cuda")) == []
    assert [w.category for w in caught] == [jax_mta.PerformanceWarning]
    assert "the cause. The cure" in str(caught[0].message)


def test_module_that_cannot_run_here_warns_and_gives_the_right_result(monkeypatch):
    unfit = types.SimpleNamespace(
        BUILD="for sm_1", device_description=str, device_problem=lambda _: "no kernel image"
    )
    for platform, backend in BACKENDS.items():
        monkeypatch.setitem(BACKENDS, platform, dataclasses.replace(backend, module=unfit))
    trees = random_tree(0), random_tree(1)
    with pytest.warns(jax_mta.PerformanceWarning, match="for sm_1.*no kernel image.*Reinstall"):
        assert_close(first_step(clip_adamw(jax_mta), *trees), oracle_step(clip_adamw, *trees))


LOAD_BOTH = """
import ctypes, sys
from unittest.mock import Mock
from jax_mta._native.backends import Backend
for library in sys.argv[2:]:
    ctypes.CDLL(library)
module = Mock(__file__=sys.argv[1], device_problem=lambda ordinal: "")
print(Backend("rocm", "hip", module).device_problem(Mock()))
"""


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("order", "name", "version", "expected"),
    [
        ("plugin module", "libamdhip64.so.7", 7_14_00002, "None"),
        ("plugin module", "libamdhip64.so.7", 7_16_00001, "HIP 7.14, but JAX uses HIP 7.16"),
        ("module plugin", "libamdhip64.so.8", 8_00_00001, "HIP 7.14, but JAX uses HIP 8.0"),
        ("runtime module", "libamdhip64.so.7", 7_02_00001, "HIP 7.14, but JAX uses HIP 7.2"),
    ],
    ids=["another build", "one name", "two names", "a plugin that is not in jax_plugins"],
)
def test_the_hip_module_needs_the_release_it_was_built_for(
    order, name, version, expected, tmp_path
):
    def runtime(path, version):
        source = f"int hipRuntimeGetVersion(int* version) {{ *version = {version}; return 0; }}"
        return library(path, source, f"-Wl,-soname,{path.name}")

    def user(path, source, runtime):
        return library(path, source, "-Wl,--no-as-needed", runtime, f"-Wl,-rpath,{runtime.parent}")

    ours = runtime(tmp_path / "ours/libamdhip64.so.7", 7_14_00001)
    theirs = runtime(tmp_path / "theirs" / name, version)
    module = user(tmp_path / "hip.so", "int jax_mta_hip_version() { return 71400001; }", ours)
    plugin = user(tmp_path / "jax_plugins/xla_rocm10/xla_rocm_plugin.so", "", theirs)
    files = {"module": module, "plugin": plugin, "runtime": theirs}
    done = run_python(
        "-c", LOAD_BOTH, module, *map(files.get, order.split()), PYTHONPATH=str(tmp_path)
    )
    assert expected in done.stdout, done.stderr
    assert (f"({theirs}). Reinstall jax_mta with ROCM_PATH" in done.stdout) == (expected != "None")


def test_type_information_is_shipped():
    assert (importlib.resources.files("jax_mta") / "py.typed").is_file()
    for backend in BACKENDS.values():
        if backend.module:
            stub = (
                importlib.resources.files("_jax_mta") / f"{backend.module_name}.pyi"
            ).read_text()
            assert all(name in stub for name in dir(backend.module) if name[0] != "_")


def test_version_is_the_projects():
    assert f'version = "{jax_mta.__version__}"' in (ROOT / "pyproject.toml").read_text()


WITH_EXAMPLES = [
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)
    for path in sorted(PACKAGE.rglob("*.py"))
    if ">>>" in path.read_text()
]


@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_docstring_examples(name):
    failed, attempted = doctest.testmod(importlib.import_module(name))
    assert attempted and not failed
