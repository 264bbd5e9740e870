"""Device time and wall time of a repeated step."""

import collections
import math
import pathlib
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

WARM_UP_STEPS = 3


class Activity(NamedTuple):
    """A kernel or a copy on the device, in microseconds."""

    name: str
    start: float
    end: float


def wall_us(step: Callable[[], Any], steps: int) -> float:
    """The median time of a step, which has to wait for its own result."""
    times = []
    for _ in range(WARM_UP_STEPS + steps):
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return 1e6 * statistics.median(times[WARM_UP_STEPS:])


def queued_us(dispatch: Callable[[], Any], steps: int = 100) -> float:
    """The mean time of a step in a loop that waits only at its end, as training does."""
    start = time.perf_counter()
    for _ in range(steps - 1):
        dispatch()
    jax.block_until_ready(dispatch())
    return 1e6 * (time.perf_counter() - start) / steps


def summarize(activities: Sequence[Activity], steps: int) -> dict[str, Any]:
    """Device time is the time in which at least one kernel or copy runs."""
    if not activities:
        raise RuntimeError("the profiler saw nothing on the device")
    busy, covered_until = 0.0, -math.inf
    by_name: dict[str, float] = collections.defaultdict(float)
    for name, start, end in sorted(activities, key=lambda activity: activity.start):
        busy += max(0.0, end - max(start, covered_until))
        covered_until = max(covered_until, end)
        by_name[name[:100]] += (end - start) / steps
    return {
        "device_us": busy / steps,
        "kernels": round(len(activities) / steps),
        "longest_us": dict(sorted(by_name.items(), key=lambda item: -item[1])[:12]),
    }


def measure(step: Callable[[], Any], steps: int = 20, cycle: int = 1) -> dict[str, Any]:
    """Where the work repeats after `cycle` steps, the figures are means over whole cycles."""
    if steps % cycle:
        raise ValueError(f"{steps} steps are not whole cycles of {cycle}")
    # A median of single steps would leave out the rare, long one.
    figures = {"wall_us": wall_us(lambda: [step() for _ in range(cycle)], steps // cycle) / cycle}
    if jax.default_backend() == "cpu":
        return figures
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = options.host_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            for _ in range(steps):
                step()
        (path,) = pathlib.Path(folder).rglob("*.xplane.pb")
        profile = jax.profiler.ProfileData.from_file(str(path))
    return figures | summarize(
        [
            Activity(event.name, event.start_ns / 1e3, (event.start_ns + event.duration_ns) / 1e3)
            for plane in profile.planes
            if plane.name.startswith("/device:")
            for line in plane.lines
            if line.name.startswith("Stream")
            for event in line.events
        ],
        steps,
    )


def time_of(figures: dict[str, Any]) -> float:
    """The figure that rows are compared by."""
    return figures.get("device_us", figures["wall_us"])


def copy_meter() -> Callable[[], float]:
    """Measures the bytes read and written in a microsecond, by a copy larger than any cache."""
    # On the host, XLA gives each copy one thread.
    parts, size = (64, 1 << 20) if jax.default_backend() == "cpu" else (1, 1 << 29)
    sources = [jax.random.uniform(jax.random.key(seed), (size,)) for seed in range(parts)]
    targets = list(map(jnp.zeros_like, sources))
    copy = jax.jit(lambda _, xs: list(map(jnp.copy, xs)), donate_argnums=0, keep_unused=True)

    def step() -> None:
        targets[:] = jax.block_until_ready(copy(targets, sources))

    return lambda: 2 * parts * sources[0].nbytes / time_of(measure(step))


def product_rate(side: int = 8192) -> float:
    """The operations in a microsecond of a large matrix product in f16, on random data."""
    x, product = jax.random.normal(jax.random.key(0), (side, side), jnp.float16), jax.jit(jnp.dot)
    return 2 * side**3 / time_of(measure(lambda: product(x, x).block_until_ready()))
