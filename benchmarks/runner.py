"""Compiles and measures the rows."""

import fcntl
import functools
import importlib.util
import itertools
import multiprocessing
import operator
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import serialize_executable

from benchmarks import timing
from benchmarks.cases import Case
from jax_mta._native.backends import BACKENDS, set_kernel_args

Row = tuple[Case, str]
Figures = dict[str, Any]

# Smaller arrays come from the host, as each new shape would cost a compilation on the device.
_HOST_ELEMENTS = 1 << 22
_LOCK = os.path.join(tempfile.gettempdir(), f"jax_mta-benchmarks-{os.getuid()}.lock")


def _pool(workers: int, tasks_each: int | None = None) -> ProcessPoolExecutor:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])  # Importing starts no back end and traces nothing.
    return ProcessPoolExecutor(workers, context, max_tasks_per_child=tasks_each)


def _timed(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    start = time.perf_counter()
    return function(*arguments), time.perf_counter() - start


def _compile(row: Row) -> tuple[Any, Figures]:
    case, contender = row
    jnp.zeros(1).block_until_ready()
    step, arguments = case.step(contender), case.arguments(contender)
    lowered, lowering_s = _timed(step.lower, *arguments)
    # On a GPU, XLA times kernels for each product, and chooses badly while others use the device.
    is_tuned = jax.default_backend() != "cpu" and "dot_general" in lowered.as_text()
    with open(_LOCK, "a+") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX if is_tuned else fcntl.LOCK_SH)
        compiled, compiling_s = _timed(lowered.compile)
    figures = {
        "compile_s": lowering_s + compiling_s,
        "temporary_mb": compiled.memory_analysis().temp_size_in_bytes / 1e6,
    }
    if case.holds_an_optimizer:
        elements = sum(leaf.size for leaf in jax.tree.leaves(arguments[0]))
        held = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(arguments))
        figures["bytes_per_parameter"] = held / elements
    return compiled, figures


@functools.cache
def _host_noise(mean: float, spread: float, dtype: Any) -> Any:
    noise = np.random.default_rng(0).standard_normal(2 * _HOST_ELEMENTS, np.float32)
    return (mean + spread * noise).astype(dtype)


def _arguments(case: Case, contender: str) -> list[Any]:
    generator = np.random.default_rng(0)

    def random(like: Any) -> Any:
        if case.model and like.dtype == jnp.int32:
            return generator.integers(case.model.vocabulary, size=like.shape, dtype=np.int32)
        if like.size < _HOST_ELEMENTS:
            noise = _host_noise(case.data_mean, case.data_spread, like.dtype)
            return noise[generator.integers(_HOST_ELEMENTS) :][: like.size].reshape(like.shape)
        key = jax.random.key(generator.integers(1 << 30))
        noise = jax.random.normal(key, (like.size,), like.dtype).reshape(like.shape)
        return case.data_mean + case.data_spread * noise

    def zeros(like: Any) -> Any:
        return (np if like.size < _HOST_ELEMENTS else jnp).zeros(like.shape, like.dtype)

    params, state, data = case.arguments(contender)
    params, data = jax.tree.map(random, (params, data))
    if case.starts_from_zeros:
        state = jax.tree.map(zeros, state)
    else:
        with jax.default_device(jax.devices("cpu")[0]):
            state = case.init(contender, jax.device_get(params))
    return list(jax.device_put((params, state, data), jax.devices()[0], may_alias=False))


def _handler_ns() -> int:
    return sum(backend.module.handler_ns() for backend in BACKENDS.values() if backend.module)


def _measurer(row: Row, compiled: Any) -> Callable[[], Figures]:
    case, contender = row
    arguments = _arguments(case, contender)
    logs = []

    def dispatch() -> Any:
        params, state, logged = compiled(*arguments)
        arguments[:2] = params, state
        logs.append(logged)
        return next(iter(params.values())) if isinstance(params, dict) else params

    def handler_us() -> float:
        before = _handler_ns()
        jax.block_until_ready(dispatch())
        return (_handler_ns() - before) / 1e3

    def measure() -> Figures:
        set_kernel_args("4k" if contender == "jax_mta-4k" else None)
        figures = timing.measure(
            lambda: jax.block_until_ready(dispatch()), case.timed_steps, case.cycle
        )
        if not case.command_buffers:
            figures["handler_us"] = statistics.median(handler_us() for _ in range(case.timed_steps))
        if case.model:
            figures["queued_us"] = timing.queued_us(dispatch)
            # The loss comes first in what a step logs.
            figures["losses"] = [float(jax.tree.leaves(logged)[0]) for logged in logs[:20]]
        return figures

    return measure


def _in_turns(measurers: Sequence[Callable[[], Figures]], rounds: int) -> Iterator[Figures]:
    """Where the bandwidth drifts, only what is measured side by side can be compared."""
    copy = timing.copy_meter()
    bandwidths, *by_row = zip(
        *([copy(), *(measure() for measure in measurers)] for _ in range(rounds)), strict=True
    )
    for taken in by_row:
        median = sorted(taken, key=timing.time_of)[rounds // 2]
        yield median | {"copy_gb_per_s": statistics.median(bandwidths) / 1e3}


def _torch_measurer(case: Case, on_gpu: bool) -> Callable[[], Figures]:
    from benchmarks import torch_peer

    return torch_peer.measurer(case, on_gpu)


def _measure_torch(cases: Sequence[Case], on_gpu: bool) -> list[Figures]:
    return [_torch_measurer(case, on_gpu)() for case in cases]


def _compile_and_measure(row: Row) -> Figures:
    compiled, figures = _compile(row)
    return _measurer(row, compiled)() | figures


class _Compiled(NamedTuple):
    row: Row
    executable: Any  # Serialized. PyTorch's rows have none.
    figures: Figures


def _compile_and_serialize(row: Row) -> _Compiled:
    if row[1] == "torch":
        return _Compiled(row, None, {})
    compiled, figures = _compile(row)
    return _Compiled(row, serialize_executable.serialize(compiled), figures)


def _measure_case(compiled: Sequence[_Compiled], rounds: int) -> Iterator[Figures]:
    # Muon's kernel loads only after this import, which a process that has not lowered it lacks.
    if jax.default_backend() == "gpu" and any("muon" in each.row[0].name for each in compiled):
        importlib.import_module("jax.experimental.pallas.mosaic_gpu")
    jax.jit(jnp.linalg.qr).lower(
        np.eye(2)
    )  # Likewise, JAX finds LAPACK only when it lowers a call.
    measurers = (
        _measurer(each.row, serialize_executable.deserialize_and_load(*each.executable))
        if each.executable
        else _torch_measurer(each.row[0], on_gpu=False)
        for each in compiled
    )
    measured = _in_turns(list(measurers), rounds) if rounds > 1 else map(operator.call, measurers)
    for each, times in zip(compiled, measured, strict=True):
        yield times | each.figures


def _measure(rows: Sequence[Row], jobs: int, rounds: int) -> Iterator[Figures]:
    """Each row compiles in a new process, so that none finds another's traces in a cache."""
    with _pool(jobs, tasks_each=1) as pool:
        if jobs == rounds == 1:
            for row in rows:
                yield pool.submit(_compile_and_measure, row).result()
            return
        # All of them first, so that nothing else runs while one is measured.
        slowest_first = sorted(enumerate(rows), key=lambda pair: -pair[1][0].compile_effort)
        futures = {index: pool.submit(_compile_and_serialize, row) for index, row in slowest_first}
        compiled = [futures[index].result() for index in range(len(rows))]
    for _, of_case in itertools.groupby(compiled, lambda each: each.row[0].name):
        yield from _measure_case(list(of_case), rounds)


def run(rows: Sequence[Row], jobs: int, rounds: int) -> Iterator[tuple[Row, Figures]]:
    if not importlib.util.find_spec("torch"):
        rows = [row for row in rows if row[1] != "torch"]
    # Two profilers cannot share a process. A CPU needs none, so there PyTorch can take its turns.
    on_gpu = jax.default_backend() != "cpu"
    is_apart = [contender == "torch" and (on_gpu or rounds == 1) for _, contender in rows]
    apart: list[Figures] = []
    if cases := [case for case, _ in itertools.compress(rows, is_apart)]:
        with _pool(1) as pool:
            apart = pool.submit(_measure_torch, cases, on_gpu).result()

    others = _measure(
        [row for row, own in zip(rows, is_apart, strict=True) if not own], jobs, rounds
    )
    for row, own in zip(rows, is_apart, strict=True):
        yield row, apart.pop(0) if own else next(others)
