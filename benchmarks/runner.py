"""Compiles and measures the rows."""

import importlib.util
import multiprocessing
import os
import time
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import serialize_executable

import jax_mta
from benchmarks import timing
from benchmarks.cases import Case
from jax_mta.runtime.backends import BACKENDS

Row = tuple[Case, str]
Figures = dict[str, Any]

# Smaller arrays come from the host, as each new shape would cost a compilation on the device.
_HOST_ELEMENTS = 1 << 22


def _pool(workers: int, tasks_each: int | None = None) -> ProcessPoolExecutor:
    context = multiprocessing.get_context("spawn")
    return ProcessPoolExecutor(workers, context, max_tasks_per_child=tasks_each)


def compile_row(row: Row) -> tuple[Any, Figures]:
    """Runs in a process of its own, so that no row finds another's traces in a cache."""
    case, contender = row
    warnings.filterwarnings("ignore", ".*without params", jax_mta.PerformanceWarning)
    jnp.zeros(1).block_until_ready()
    step, arguments = case.step(contender), case.arguments(contender)
    start = time.perf_counter()
    compiled = step.lower(*arguments).compile()
    figures = {
        "compile_s": time.perf_counter() - start,
        "temporary_mb": compiled.memory_analysis().temp_size_in_bytes / 1e6,
    }
    return serialize_executable.serialize(compiled), figures


def _arguments(case: Case, contender: str) -> list[Any]:
    generator = np.random.default_rng(0)

    def random(like: Any) -> Any:
        if case.model and like.dtype == jnp.int32:
            return generator.integers(case.model.vocabulary, size=like.shape, dtype=np.int32)
        if like.size < _HOST_ELEMENTS:
            return (0.02 * generator.standard_normal(like.shape, np.float32)).astype(like.dtype)
        key = jax.random.key(generator.integers(1 << 30))
        return 0.02 * jax.random.normal(key, (like.size,), like.dtype).reshape(like.shape)

    def zeros(like: Any) -> Any:
        return (np if like.size < _HOST_ELEMENTS else jnp).zeros(like.shape, like.dtype)

    params, state, data = case.arguments(contender)
    trees = jax.tree.map(random, params), jax.tree.map(zeros, state), jax.tree.map(random, data)
    return list(jax.device_put(trees, may_alias=False))


def _set_kernel_args(mode: str) -> None:
    for backend in BACKENDS.values():
        if backend.module:
            backend.module.set_kernel_args(mode)


def measure_row(row: Row, executable: Any) -> Figures:
    case, contender = row
    compiled = serialize_executable.deserialize_and_load(*executable)
    arguments = _arguments(case, contender)
    losses = []

    def step() -> None:
        params, state, loss = compiled(*arguments)
        jax.block_until_ready(next(iter(params.values())))
        arguments[:2] = params, state
        losses.append(loss)

    usual_mode = os.environ.get("JAX_MTA_KERNEL_ARGS", "auto")
    _set_kernel_args("4k" if contender == "jax_mta-4k" else usual_mode)
    figures = timing.measure(step)
    return figures | ({"losses": [float(loss) for loss in losses[:20]]} if case.model else {})


def _measure_torch(cases: Sequence[Case], on_gpu: bool) -> list[Figures]:
    from benchmarks import torch_peer

    return [torch_peer.measure(case, on_gpu) for case in cases]


def run(rows: Sequence[Row], jobs: int) -> Iterator[tuple[Row, Figures]]:
    """Compiles every row first, so that nothing else runs while one is measured."""
    jax_rows = [row for row in rows if row[1] != "torch"]
    # The slowest to compile go first.
    queue = sorted(jax_rows, key=lambda row: (-len(row[0].shapes) // 1000, not row[0].model))
    with _pool(jobs, tasks_each=1) as pool:
        names = [(case.name, contender) for case, contender in queue]
        compiled = dict(zip(names, pool.map(compile_row, queue), strict=True))

    torch_cases = [case for case, contender in rows if contender == "torch"]
    by_torch = {}
    if torch_cases and importlib.util.find_spec("torch"):
        with _pool(1) as pool:  # Two profilers cannot share a process.
            results = pool.submit(_measure_torch, torch_cases, jax.default_backend() != "cpu")
            by_torch = dict(zip((c.name for c in torch_cases), results.result(), strict=True))

    for row in rows:
        case, contender = row
        if contender != "torch":
            executable, figures = compiled.pop((case.name, contender))
            yield row, measure_row(row, executable) | figures
        elif case.name in by_torch:
            yield row, by_torch[case.name]
