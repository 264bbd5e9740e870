"""The run-time compilers, and the cache of what they make."""

import concurrent.futures
import os
import platform
import re
import stat
import subprocess
from unittest.mock import Mock

import jax
import jax.numpy as jnp
import optax
import pytest
from building import skip
from support import OPS, assert_close, by_kernel, first_step, make_step, random_tree, run_python

import jax_mta
from jax_mta._ir.operations import OPERATIONS
from jax_mta._launch import targets
from jax_mta._native import building, cache, compilers


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_MTA_CACHE_DIR", str(tmp_path / "kernels"))
    monkeypatch.setattr(cache, "_in_memory", {})
    return tmp_path / "kernels"


@pytest.fixture
def functors(monkeypatch):
    """The generated sources of whatever is lowered, which then cannot run."""
    found = []

    def record(compiler, functor, large):
        found.append(functor)
        return {"digest": "", "target": "", "code": b""}

    monkeypatch.setattr(building, "build", record)
    return found


def lower(tx, params):
    return jax.jit(make_step(tx)).lower(params, tx.init(params), params)


def all_operations(x, n):
    floats = (op for op in OPERATIONS.values() if op.floats and "{2}" not in op.floats)
    integers = (op for op in OPERATIONS.values() if op.integers and "{2}" not in op.integers)
    results = [op.evaluate(*[x] * (1 + ("{1}" in op.floats))) for op in floats]
    results += [op.evaluate(*[n] * (1 + ("{1}" in op.integers))) for op in integers]
    return sum(result.astype(x.dtype) for result in results).astype(n.dtype)


@pytest.mark.parametrize(
    ("make", "large", "marker"),
    [
        (lambda: compilers.cuda_compiler("sm_90", None), True, b"\x7fELF"),
        (lambda: compilers.cuda_compiler("sm_999", None), False, b".target sm_1"),
        (lambda: compilers.hip_compiler("gfx90a"), False, b"gfx90a"),
    ],
    ids=["NVRTC", "NVRTC for a later GPU", "hipRTC"],
)
def test_generated_code_compiles_for_gpus(make, large, marker, functors, monkeypatch):
    try:
        compiler = make()
    except compilers.CompilerError as error:
        skip(str(error))
    lower(jax_mta.fuse(optax.chain(optax.centralize(), optax.sgd(0.1))), [jnp.ones((3, 4))] * 2)
    lower(jax_mta.fuse(optax.lamb(0.1)), [jnp.ones(4), jnp.ones(4, jnp.bfloat16)])
    precise = jax_mta.adam(0.1, master_weights=True, moments="int8", packed=True)
    lower(precise, [jnp.ones(4096, jnp.bfloat16)])
    operands = jnp.ones(4, jnp.float16), jnp.ones(4, jnp.int8)
    jax.jit(lambda *xs: jax_mta.tree_map(all_operations, *xs)).lower(*operands)
    monkeypatch.undo()
    assert len(functors) >= 3
    for functor in *functors[:2], *functors[-2:]:
        code = building.build(compiler, functor, large=large)["code"]
        assert marker in code and b"jax_mta_generated_4k" in code
        assert (b"jax_mta_generated_32k" in code) == large


class FakeNvrtc(compilers._Rtc):
    def __init__(self, number, architectures):
        self.number, self.version, self.architectures = number, f"nvrtc {number}", architectures

    def call(self, name, result):
        if name == "GetNumSupportedArchs":
            result._obj.value = len(self.architectures)
        else:
            result[:] = self.architectures


@pytest.mark.parametrize(
    ("installed", "target", "driver", "outcome"),
    [
        ((13, 12), "sm_90", 13000, "13050 --gpu-architecture=sm_90"),
        ((13, 12), "sm_90", 12040, "12090 --gpu-architecture=sm_90"),
        ((13, 12), "sm_70", 13000, "12090 --gpu-architecture=sm_70"),
        ((13, 12), "compute_80", 13000, "12090 --gpu-architecture=compute_80"),
        ((13,), "compute_80", 13050, "13050 --gpu-architecture=compute_80"),
        ((13,), "compute_80", 13000, "does not load the PTX .* Install NVRTC 13.0"),
        ((13,), "sm_70", 13000, "has dropped sm_70"),
        ((13,), "sm_90", 12040, "no NVRTC that the driver supports"),
    ],
)
def test_nvrtc_suits_the_gpu_and_the_driver(installed, target, driver, outcome, monkeypatch):
    versions = {13: FakeNvrtc(13050, [75, 80, 90]), 12: FakeNvrtc(12090, [70, 80, 90])}
    monkeypatch.setattr(compilers, "_nvrtc", {major: versions[major] for major in installed}.get)
    try:
        said = compilers.cuda_compiler.__wrapped__(target, driver).identity
    except compilers.CompilerError as error:
        said = str(error)
    assert re.search(outcome, said)


def test_hiprtc_comes_from_rocm_path_or_else_the_wheels(tmp_path, monkeypatch):
    # In wheels, the two releases have one file name and report one version.
    for status, root in enumerate(["_rocm_sdk_core", "named"], 1):
        (tmp_path / root / "lib").mkdir(parents=True)
        source = "int hiprtcVersion() { return 0; }"
        source += f"int hiprtcCreateProgram() {{ return {status}; }}"
        command = ["c++", "-shared", "-o", tmp_path / root / "lib/libhiprtc.so.7", "-x", "c", "-"]
        subprocess.run(command, input=source, text=True, check=True)
    monkeypatch.syspath_prepend(tmp_path)
    identities = set()
    for rocm_path, status in ("", 1), (tmp_path / "gone", 1), (tmp_path / "named", 2):
        monkeypatch.setenv("ROCM_PATH", str(rocm_path))
        compiler = compilers.hip_compiler.__wrapped__("gfx90a")
        with pytest.raises(compilers.CompilerError, match=f"status {status}"):
            compiler.compile("")
        identities.add(compiler.identity)
    assert len(identities) == 2


def test_amd_gpus_of_two_kinds_get_no_generated_kernel():
    devices = [Mock(local_hardware_id=name) for name in ("gfx942", "gfx1100")]
    backend = Mock(platform="rocm", local_devices=lambda: devices)
    backend.native.device_target = lambda name: (name, 6000)
    target = Mock(backend=backend)
    with pytest.raises(compilers.CompilerError, match="gfx1100 and gfx942"):
        targets.compiler_for(target)


def test_the_hosts_loops_for_8_bit_moments_are_on_vectors(functors, monkeypatch, tmp_path):
    compiler = compilers.host_compiler("avx2") if platform.machine() == "x86_64" else None
    if not compiler or "Free Software Foundation" not in compiler.identity:
        pytest.skip("this reads the report of GCC on x86-64")
    lower(jax_mta.adam(0.1, master_weights=True, moments="int8"), [jnp.ones(4096, jnp.bfloat16)])
    monkeypatch.undo()
    command = os.environ.get("CXX", "c++")
    monkeypatch.setenv("CXX", f"{command} -fopt-info-vec={tmp_path / 'report'}")
    building.build(compilers.host_compiler("avx2"), functors[0], large=False)
    lines = (building._prelude(compiler.skeleton) + functors[0]).splitlines()
    start = lines.index("using Math = float;")
    loops = [n for n, line in enumerate(lines, 1) if n > start and "for (" in line]
    report = (tmp_path / "report").read_text()
    assert len(loops) == 2 and all(re.search(f":{n}:.*loop vectorized", report) for n in loops)


def test_keys_hyperparameters_and_sizes_stay_out_of_the_source(functors):
    def rule(rate):
        def hostile_name(g, p):
            return rate * g

        return jax_mta.fuse(optax.stateless_with_tree_map(jax.jit(hostile_name)))

    lower(rule(0.1), {'"); hostile(); //': jnp.ones(3)})
    lower(rule(0.7), {"w": jnp.ones((4, 9))})
    assert functors[0] == functors[1] and "hostile" not in functors[0]


def test_an_entry_is_built_once_by_many_threads_and_is_private(folder):
    builds = []

    def fetch(_):
        return cache.cached("key", lambda: builds.append(1) or b"code")

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert set(pool.map(fetch, range(32))) == {b"code"}
    cache._in_memory.clear()
    assert fetch(0) == b"code" and builds == [1]
    assert os.listdir(folder) == ["key"]
    assert [stat.S_IMODE(p.stat().st_mode) for p in (folder, folder / "key")] == [0o700, 0o600]


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-1], lambda b: b[:-1] + b"X"])
def test_a_damaged_entry_is_rebuilt(folder, damage):
    cache.cached("key", lambda: b"code")
    whole = (folder / "key").read_bytes()
    (folder / "key").write_bytes(damage(whole))
    cache._in_memory.clear()
    assert cache.cached("key", lambda: b"code") == b"code"
    assert (folder / "key").read_bytes() == whole


def test_the_entries_that_were_used_longest_ago_make_room(folder, monkeypatch):
    monkeypatch.setattr(cache, "MAX_FOLDER_BYTES", 3500)
    folder.mkdir(mode=0o700)
    a, b, c, d, damaged = (letter * 64 for letter in "abcde")
    for age, name in enumerate([c, b, a, "notes", damaged]):
        if name in (a, b, c):
            cache.cached(name, lambda: bytes(1000))
        else:
            (folder / name).write_text("other text")
        os.utime(folder / name, (1000 - age, 1000 - age))
    cache._in_memory.clear()
    assert cache.cached(a, None) == bytes(1000)
    cache.cached(d, lambda: bytes(1000))
    assert set(os.listdir(folder)) == {a, c, d, "notes"}


def test_a_folder_that_others_can_write_is_not_used(folder):
    cache.cached("key", lambda: b"theirs")
    cache._in_memory.clear()
    folder.chmod(0o777)
    with pytest.warns(jax_mta.PerformanceWarning, match="other users can write"):
        assert cache.cached("key", lambda: b"ours") == b"ours"


def test_a_folder_that_cannot_be_made_costs_only_the_cache(folder):
    folder.write_text("")
    with pytest.warns(jax_mta.PerformanceWarning, match="not kept in"):
        assert cache.cached("key", lambda: b"code") == b"code"


CUT_SHORT = 'c++ "$@" && for x; do case $x in *.so) truncate -s 5000 "$x";; esac; done'


@pytest.mark.parametrize(
    ("compiler", "message"),
    [
        ("/no/such/c++", "does not start"),
        ("c++ -Dmta=1", "has failed"),
        ("c++ '-O2", "CXX is not a command: No closing quotation"),
        (r"""sh -c 'printf "caf\351" >&2; exit 1'""", "has failed: caf"),
        ("c++ -E", "output is of no use"),
        ("c++ -Djax_mta_generated_4k=other", "output is of no use"),
        ("c++ -Dmta=1 -I/caf\udce9", "has failed"),
        (f"sh -c '{CUT_SHORT}' sh", "cut short"),
        ("true", "output is not readable"),
    ],
)
def test_without_a_compiler_it_warns_once_and_runs_the_original(compiler, message, monkeypatch):
    monkeypatch.setenv("CXX", compiler)
    trees = jax.device_put((random_tree(0), random_tree(1)), jax.devices("cpu")[0])
    tx = OPS["adam"](optax)
    with pytest.warns(jax_mta.PerformanceWarning, match=message) as caught:
        ours, _ = (first_step(jax_mta.fuse(tx), *trees) for _ in range(2))
    assert len(caught) == 1
    assert_close(ours, first_step(tx, *trees))


STEP = """
import sys, jax, jax.numpy as jnp, optax, jax_mta
from jax import monitoring

jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
tx, params = jax_mta.fuse(optax.sgd(0.25)), [jnp.ones(5)]
monitoring.register_event_listener(lambda event, **_: print(event))
step = jax.jit(lambda p: optax.apply_updates(p, tx.update(p, tx.init(p), p)[0]))
print(step(params)[0].tolist(), sum(jax_mta.launch_counts()[:2]))
"""


def test_processes_share_the_folder_and_a_cached_program_runs_without_it(folder, tmp_path):
    def run(programs, **environment):
        done = run_python("-c", STEP, tmp_path / programs, **environment)
        assert f"{[0.75] * 5} 1" in done.stdout, done.stderr
        return done.stdout

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        assert all("cache_hits" not in output for output in pool.map(run, "ab"))
    assert len(os.listdir(folder)) == 1
    assert "cache_hits" in run("a", JAX_MTA_CACHE_DIR="")


def test_threads_lower_and_run_at_once(folder):
    def step(scale):
        return jax.jit(lambda x: jax_mta.tree_map(lambda x: x * x - scale, x))(jnp.full(3, 3.0))

    def run():
        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            return list(pool.map(step, [2.0, 3.0, 4.0, 5.0]))

    assert [float(result[0]) for result in by_kernel(run)] == [7, 6, 5, 4]
    assert len(os.listdir(folder)) == 1


LIMITED = """
import resource, sys, warnings, jax.numpy as jnp, jax_mta
if sys.argv[1:]:
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
with warnings.catch_warnings(record=True) as found:
    result, _ = jax_mta.tree_map(lambda x: 2 * x + 1, [jnp.ones(9)] * 2)
print(result[0], *(x.message for x in found))
"""


def test_cached_code_that_a_limit_keeps_from_loading_takes_the_usual_fallback(tmp_path):
    settings = {"JAX_MTA_CACHE_DIR": str(tmp_path / "cache"), "JAX_PLATFORMS": "cpu"}
    warm, limited = (run_python("-c", LIMITED, *more, **settings) for more in ([], ["limited"]))
    assert warm.stdout == "3.0\n" and re.match("3.0 .*File too large", limited.stdout), limited
