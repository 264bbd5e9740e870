"""What a job on many GPUs needs, as far as a machine with none can show it."""

import importlib.util
import json
import re
import subprocess
from unittest.mock import Mock

import jax
import jax.numpy as jnp
import optax
import pytest
from auto_steps import CASES
from building import skip
from processes import in_processes
from support import ROOT, make_step, run_python

import jax_mta
from jax_mta._launch import targets
from jax_mta._native import compilers
from jax_mta._native.backends import BACKENDS


def module_of(platform):
    return BACKENDS[platform].module or skip(BACKENDS[platform].load_problem)


def library(path, source, *options):
    path.parent.mkdir(parents=True, exist_ok=True)
    command = ["c++", "-shared", "-fPIC", "-o", path, "-x", "c++", "-", "-x", "none", *options]
    subprocess.run(command, input=source, text=True, check=True)
    return path


@pytest.mark.parametrize("platform", ["cuda", "rocm"])
def test_every_op_loads_its_kernels_before_the_program_runs(platform):
    stages = module_of(platform).registrations().values()
    assert {tuple(each) for each in stages} == {("execute", "initialize")}


def test_every_kernel_of_a_module_is_loaded_at_once(tmp_path):
    module_of("rocm")
    source = (ROOT / "tests/native/hip_stand_in.cc").read_text()
    preloaded = str(library(tmp_path / "stand_in.so", source))
    done = run_python("-c", "import _jax_mta.hip as m; m.device_problem(0)", LD_PRELOAD=preloaded)
    kernels = dict(re.findall(r"has (\S+) (\S+)", done.stdout))
    loaded = set(re.findall(r"loads (\S+)", done.stdout))
    assert len(kernels) > 30, done.stderr
    assert [name for kernel, name in kernels.items() if kernel not in loaded] == []


HIP_CODE = """
import hashlib, jax, jax_mta
squares = jax.jit(lambda x: jax_mta.tree_map(lambda x: x * x, x))
text = squares.trace(jax.numpy.ones(3)).lower(lowering_platforms=("rocm",)).as_text()
print("jax_mta_generated" in text, hashlib.sha256(text.encode()).hexdigest())
"""


def test_hip_code_is_the_same_in_every_process():
    module_of("rocm")
    settings = {"JAX_MTA_CACHE_DIR": "", "JAX_MTA_GPU_TARGET": "gfx90a"}
    first, second = (run_python("-c", HIP_CODE, **settings) for _ in range(2))
    assert first.stdout.startswith("True") and first.stdout == second.stdout, first.stderr


def lowering_for(platform, local=None, topology=None, is_exported=False):
    backend = Mock(platform=platform, local_devices=lambda: [Mock()] * bool(local))
    backend.native.device_target = lambda ordinal: (local, 13000)
    target = Mock(backend=backend)
    context = target.ctx.module_context
    context.lowering_parameters.for_export = is_exported
    if topology:
        context.backend.local_devices = list
        context.backend.devices = lambda: [Mock(compute_capability=topology)]
    return target


@pytest.mark.parametrize(
    ("platform", "machine", "named", "chosen"),
    [
        ("cuda", {"topology": "9.0"}, "sm_80", "sm_90"),
        ("cuda", {"topology": "10.0", "local": "sm_80"}, "", "sm_100"),
        ("rocm", {"topology": "gfx942"}, "", "gfx942"),
        ("cuda", {}, " sm_90\r", "sm_90"),
        ("rocm", {}, "gfx942:xnack-", "gfx942:xnack-"),
        ("cuda", {"local": "sm_80"}, "sm_90", "sm_80"),
        ("cuda", {"local": "sm_80", "is_exported": True}, "sm_90", "sm_90"),
        ("cuda", {"local": "sm_90", "is_exported": True}, "", "compute_80"),
        ("cuda", {}, "", "compute_80"),
        ("rocm", {}, "sm_90", "gfx90a"),
    ],
)
def test_the_gpu_that_code_is_generated_for(platform, machine, named, chosen, monkeypatch, caplog):
    monkeypatch.setenv("JAX_MTA_GPU_TARGET", named)
    targets._warn_of_a_guess.cache_clear()
    for name in "cuda_compiler", "hip_compiler":
        monkeypatch.setattr(compilers, name, lambda target, *driver: target)
    assert targets.compiler_for(targets.Machine.of(lowering_for(platform, **machine))) == chosen
    is_a_guess = not machine and chosen not in named
    assert ("JAX_MTA_GPU_TARGET" in caplog.text) == is_a_guess


def test_a_target_that_is_no_gpus_name(monkeypatch):
    monkeypatch.setenv("JAX_MTA_GPU_TARGET", "H100")
    with pytest.raises(ValueError, match="like sm_90, compute_80 or gfx942, not 'H100'"):
        targets.compiler_for(lowering_for("cuda"))


@pytest.mark.parametrize(
    ("tx", "on_device", "from_host"),
    [
        (jax_mta.adam(0.1), [5], [3]),
        (jax_mta.fuse(optax.adam(0.1)), [5], [3]),
        (jax_mta.adam(0.1, moments="int8"), [5], [1, 1, 3]),
    ],
    ids=["built-in", "fused", "int8"],
)
def test_large_leaves_from_host_memory_are_not_held_by_one_call(tx, on_device, from_host):
    module_of("cuda")

    def step(params, state, grads):
        return make_step(tx)(params, jax.device_put(state, jax.memory.Space.Device), grads)

    def leaves_by_call(space):
        params = [jnp.ones(size) for size in (2**20, 2**20, 9, 9, 9)]
        traced = jax.jit(step).trace(params, jax.device_put(tx.init(params), space), params)
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
        return sorted(map(int, re.findall(r"slots = dense<.*?> : tensor<(\d+)x", text)))

    assert leaves_by_call(jax.memory.Space.Device) == on_device
    assert leaves_by_call(jax.memory.Space.Host) == from_host


@pytest.mark.long
def test_xlas_gpu_compiler_for_8_h100s(tmp_path):
    if not any(map(importlib.util.find_spec, ("jax_cuda13_plugin", "jax_cuda12_plugin"))):
        pytest.skip("JAX's CUDA plugin is not installed")
    layouts, path = ["data-parallel", "fsdp", "offloaded"], tmp_path / "figures.json"
    options = "--layers=1", "--json", path
    done = run_python("-m", "benchmarks.topology", *layouts, *options, XLA_FLAGS="")
    assert done.returncode == 0, done.stderr
    report = json.loads(path.read_text())
    for layout in layouts:
        theirs = report[layout].pop("optax")
        assert theirs["leaves_left_to_xla"] == 16
        for ours in report[layout].values():
            large = 6 * (layout == "offloaded")
            assert ours["calls"] and ours["leaves_left_to_xla"] == large
            assert all(n <= theirs["collectives"][x] for x, n in ours["collectives"].items())
            assert ours["copies"] <= theirs["copies"]
            assert ours["temporary_bytes"] <= 1.02 * theirs["temporary_bytes"]


@pytest.mark.long
def test_muon_for_8_h100s(tmp_path):
    if not any(map(importlib.util.find_spec, ("jax_cuda13_plugin", "jax_cuda12_plugin"))):
        pytest.skip("JAX's CUDA plugin is not installed")
    options = "--muon", "--layers=8", "--json", tmp_path / "figures.json"
    done = run_python("-m", "benchmarks.topology", "fsdp", *options, XLA_FLAGS="")
    assert done.returncode == 0 and "Warning" not in done.stderr, done.stderr
    report = json.loads((tmp_path / "figures.json").read_text())
    ours = report["fsdp"]["jax_mta"]
    assert 8 * ours["flops"] == report["one-device"]["jax_mta"]["flops"]
    assert ours["collectives"] == {"all-reduce": 1, "all-to-all": 6} and not ours["copies"]


def in_two_processes(program, first=None, **both):
    both |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    return in_processes(program, [both | (first or {}), both], timeout=900)


@pytest.mark.long
@pytest.mark.distributed
def test_every_layout_in_two_processes():
    program = """
from auto_steps import CASES, assert_trains_as_optax
for case in CASES:
    assert_trains_as_optax(case, ["swap", "decorator"])
    print("passed", case)
"""
    for done in in_two_processes(program):
        assert re.findall("passed (.*)", done.stdout) == list(CASES), done.stderr


BOTH_KINDS = """
import dataclasses, os, optax, jax_mta
from jax_mta._native.backends import BACKENDS
from processes import in_processes
from support import first_step
if os.environ.get("LACKS_OPS"):
    BACKENDS["cpu"] = dataclasses.replace(BACKENDS["cpu"], ops=frozenset())
for tx in jax_mta.sgd(0.5), jax_mta.fuse(optax.sgd(0.5)):
    try:
        new = first_step(tx, jax.numpy.ones(2), jax.numpy.ones(2))[0].tolist()
        print("result:", new, jax_mta.launch_counts().launches_4k)
    except RuntimeError as error:
        print("result:", error)
"""


@pytest.mark.long
@pytest.mark.distributed
def test_a_host_that_lacks_a_module_does_not_fall_back_alone():
    lacking, other = in_two_processes(BOTH_KINDS, {"LACKS_OPS": "1"})
    message = "process 0 cannot run its kernel, .*built without generated.*JAX_MTA_KERNELS=none\\."
    assert re.search(message, lacking.stdout), lacking.stderr
    assert "result: [0.5, 0.5] 2" in other.stdout
    for done in in_two_processes(BOTH_KINDS, {"LACKS_OPS": "1"}, JAX_MTA_KERNELS="none"):
        assert re.findall("result: (.*)", done.stdout) == ["[0.5, 0.5] 0"] * 2
        assert "Warning" not in done.stderr


@pytest.mark.long
@pytest.mark.distributed
@pytest.mark.parametrize("lacking", [0, 1, 2], ids=lambda count: f"{count} without a compiler")
def test_all_hosts_generate_kernels_or_none_does(lacking):
    program = """
import optax, jax_mta
from processes import in_processes
from support import first_step, our_calls
mesh = jax.make_mesh((jax.device_count(),), ("x",))
tx = optax.chain(optax.clip_by_global_norm(99.0), jax_mta.sgd(0.5))
with jax.set_mesh(mesh):
    ones = jax.numpy.ones((2, mesh.size), out_sharding=jax.P(None, "x"))
    step = jax.jit(lambda x: first_step(tx, x, x)[0].min())
    print("result:", float(step(ones)), "generated" in our_calls(step.lower(ones).as_text()))
"""
    lack = {"CXX": "/no/c++"}
    for done in in_two_processes(program, lack if lacking else {}, **lack if lacking > 1 else {}):
        assert f"result: 0.5 {not lacking}" in done.stdout, done.stderr


def test_a_bad_choice_of_kernels():
    done = run_python("-c", "import jax_mta", JAX_MTA_KERNELS="off")
    assert "JAX_MTA_KERNELS must be all, built-in or none, not 'off'" in done.stderr


def test_explain_says_that_kernels_are_switched_off(monkeypatch):
    monkeypatch.setattr("jax_mta._native.hosts._KERNELS", "none")
    tx, params = jax_mta.fuse(optax.sgd(0.5)), jnp.ones(4)
    (route,) = jax_mta.explain(make_step(tx), params, tx.init(params), params).routes
    assert route.reason == "JAX_MTA_KERNELS is none"
