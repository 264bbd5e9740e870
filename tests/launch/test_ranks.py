"""Real jobs of two and four ranks on one GPU, each with NCCL over loopback.

They show values and hangs, and not speed. The same jobs run on the CPU, with Gloo. Each test is one
job with all cases of `rank_steps`, so `pytest -n 6 -m gpu` on this file runs them side by side.
"""

import concurrent.futures
import os
import pickle

import jax
import numpy as np
import pytest
from processes import in_processes
from rank_steps import CASES, on_one_device
from support import assert_close, assert_same_bits

TIMEOUT = int(os.environ.get("JAX_MTA_TEST_RANK_TIMEOUT", 400))
JOBS = [
    (4, "fsdp", "Auto"),
    (4, "zero-1", "Auto"),
    (4, "data-parallel", "Auto"),
    (2, "fsdp", "Explicit"),
    pytest.param(2, "zero-1", "Auto", marks=pytest.mark.distributed),  # CI has time for one.
    (2, "data-parallel", "Explicit"),
]


def settings_of(rank, platform, cache):
    shared = {
        "JAX_COMPILATION_CACHE_DIR": str(cache),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "JAX_DEFAULT_MATMUL_PRECISION": "highest",
    }
    if platform == "cpu":
        return shared | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"}
    return shared | {
        "NCCL_HOSTID": f"rank-{rank}",  # NCCL refuses two ranks of one host on the same GPU.
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_IB_DISABLE": "1",
        "NCCL_NET": "Socket",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }


def run_job(folder, platform, ranks, layout, axis_type):
    """Returns the processes, which have left their reports in `folder`."""
    folder.mkdir()
    program = f"import rank_steps; rank_steps.main({str(folder)!r}, {layout!r}, {axis_type!r})"
    settings = [settings_of(rank, platform, folder.parent / "cache") for rank in range(ranks)]
    processes = in_processes(program, settings, TIMEOUT)
    print(f"{folder.name} start:", processes[0].stdout)
    return processes


def reports_of(folder, name, ranks):
    reports = [pickle.loads((folder / f"{name}-{rank}").read_bytes()) for rank in range(ranks)]
    for report in reports:
        assert "error" not in report, report["error"]
    return reports


def assembled(reports, like):
    """The whole arrays. Ranks that hold the same part of one must hold the same bits."""
    leaves, structure = jax.tree.flatten(like)
    leaves = [np.zeros_like(leaf) for leaf in leaves]
    shards = [pair for report in reports for pair in zip(leaves, report["shards"], strict=True)]
    for leaf, (index, data) in shards:
        leaf[index] = data
    for leaf, (index, data) in shards:
        assert_same_bits(data, leaf[index])
    return structure.unflatten(leaves)


def assert_all_ended_well(processes):
    errors = [f"rank {i}: {x.stderr[-4000:]}" for i, x in enumerate(processes) if x.returncode]
    assert not errors, "\n".join(errors)


@pytest.mark.long
@pytest.mark.parametrize(("ranks", "layout", "axis_type"), JOBS)
@pytest.mark.parametrize("platform", [pytest.param("gpu", marks=pytest.mark.gpu), "cpu"])
def test_ranks_train_as_one_device_and_start_again_from_the_cache(
    platform, ranks, layout, axis_type, tmp_path, subtests
):
    job, first, second = (platform, ranks, layout, axis_type), tmp_path / "1st", tmp_path / "2nd"
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        running = pool.submit(run_job, first, *job)
        with jax.default_device(jax.devices(platform)[0]):
            expected = {name: on_one_device(case) for name, case in CASES.items()}

    for name, case in CASES.items():
        with subtests.test(name):
            reports = reports_of(first, name, ranks)
            assert all(x["calls"] and x["platform"] == platform for x in reports)
            compared = slice(2 if case.compares_state else 1)
            actual = assembled(reports, expected[name])
            assert_close(actual[compared], expected[name][compared], case.tolerance)
    assert_all_ended_well(running.result())

    processes = run_job(second, *job)
    # Only the first rank writes to the cache, and only on GPUs does JAX give all ranks one key.
    readers = ranks if platform == "gpu" else 1
    for name in CASES:
        with subtests.test(f"{name}, from the cache"):
            before, after = (reports_of(folder, name, ranks) for folder in (first, second))
            assert [report["is_from_cache"] for report in after[:readers]] == [True] * readers
            assert_same_bits(assembled(after, expected[name]), assembled(before, expected[name]))
    assert_all_ended_well(processes)
