"""Long runs and many threads. Each has a process of its own, which this file is the program of."""

import collections
import concurrent.futures
import itertools
import os
import pathlib
import sys
import threading

import jax
import pytest
from support import (
    CAPTURED,
    OPS,
    ROOT,
    UNCAPTURED,
    assert_same_bits,
    by_kernel,
    fused,
    launches_since,
    make_step,
    random_tree,
    run_python,
)

import jax_mta

pytestmark = pytest.mark.long

STEPS, WARM_UP = 20_000, 2_000


def memory():
    """The bytes of the process, and those that XLA has handed out on a GPU."""
    pages = int(pathlib.Path("/proc/self/statm").read_text().split()[1])
    on_device = jax.devices()[0].memory_stats() or {}
    return pages * os.sysconf("SC_PAGE_SIZE"), on_device.get("bytes_in_use", 0)


def soak():
    on_gpu = jax.default_backend() == "gpu"
    # There, more leaves than a 4KB table holds with separate outputs.
    shapes = [(2, 5 + 300 * (i % 3)) for i in range(60 if on_gpu else 6)]
    optimizers = OPS["adam"](jax_mta), fused(OPS["lamb"])(jax_mta)
    gradients = [random_tree(seed, shapes) for seed in range(1, 8)]

    def both(params, states, grads):
        pairs = [make_step(tx)(params[i], states[i], grads) for i, tx in enumerate(optimizers)]
        return tuple(zip(*pairs, strict=True))

    def train(step, kept):
        params = tuple(random_tree(0, shapes) for _ in optimizers)
        states = tuple(tx.init(params[0]) for tx in optimizers)
        # Results that stay alive for a while push the next ones to other addresses.
        alive, addresses, sizes = collections.deque(maxlen=kept), set(), []
        for index, grads in zip(range(1, STEPS + 1), itertools.cycle(gradients)):
            params, states = step(params, states, grads)
            alive.append((params, states))
            if index < 200:
                addresses.add(params[0][0].unsafe_buffer_pointer())
            if index in (WARM_UP, STEPS):
                jax.block_until_ready((params, states))
                sizes.append(memory())
        return (params, states), addresses, sizes

    before = jax_mta.launch_counts()
    moving = jax.jit(both, compiler_options=CAPTURED)
    result, addresses, (early, late) = by_kernel(lambda: train(moving, kept=23))
    print("addresses", len(addresses), "bytes", early, late, launches_since(before))
    assert len(addresses) > 23 and (launches_since(before).captures > 0) == on_gpu
    # Less than 64 bytes a step.
    assert late[0] - early[0] < 1 << 20 and late[1] <= early[1]
    in_place = jax.jit(both, donate_argnums=(0, 1), compiler_options=UNCAPTURED)
    assert_same_bits(result, train(in_place, kept=0)[0])
    assert jax_mta.foreach.all_finite(result[0])


def threads():
    makers = [OPS[name] for name in ("adam", "sgd", "lion", "lamb", "rmsprop")]
    # Two threads ask for the same generated kernel at once.
    makers += [fused(OPS["adam"]), fused(OPS["adam"])]
    makers += [lambda lib: lib.adamw(0.01, moments="int8", packed=True)]

    def train(index, start=lambda: None):
        start()
        # The large leaf is cut into tasks for the threads that all of them share.
        shapes = [(300 + index, 1000), (70,), (3, 5)]
        tx, params = makers[index](jax_mta), random_tree(index, shapes)
        step, state = jax.jit(make_step(tx), donate_argnums=(0, 1)), tx.init(params)
        grads = random_tree(8 + index, shapes)
        for count in range(60):
            params, state = step(params, state, grads)
            if count == 0:
                start()  # Compiling takes some threads far longer than all of their steps.
        return jax.block_until_ready((params, state))

    start = itertools.repeat(threading.Barrier(len(makers), timeout=300).wait)
    with concurrent.futures.ThreadPoolExecutor(len(makers)) as pool:
        together = by_kernel(lambda: list(pool.map(train, range(len(makers)), start)))
    assert_same_bits(together, [train(index) for index in range(len(makers))])


@pytest.mark.parametrize("program", ["soak", "threads"])
def test_in_a_new_process(program, tmp_path):
    path = os.pathsep.join(map(str, [ROOT / "tests", ROOT]))
    done = run_python(__file__, program, JAX_MTA_CACHE_DIR=str(tmp_path), PYTHONPATH=path)
    assert done.returncode == 0 and done.stdout.endswith("passed\n"), done.stdout + done.stderr


if __name__ == "__main__":
    {"soak": soak, "threads": threads}[sys.argv[1]]()
    print("passed")
