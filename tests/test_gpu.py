"""What only a GPU can show: command buffers, and a leaf past 2**31 elements."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import (
    assert_close,
    assert_same_bits,
    by_kernel,
    every_op,
    launches_since,
    make_step,
    random_tree,
)

import jax_mta
from jax_mta.runtime.backends import BACKENDS

pytestmark = pytest.mark.gpu

CAPTURED = {
    "xla_gpu_enable_command_buffer": "FUSION,CUSTOM_CALL",
    "xla_gpu_graph_min_graph_size": 1,
}
UNCAPTURED = {"xla_gpu_enable_command_buffer": ""}
# More leaves than a 4KB table holds, for the norm too.
SHAPES = [(2, 1 + 700 * (i % 5)) for i in range(180)]
STEPS = 12


def train(tx, options, device=None):
    params, grads = (jax.device_put(random_tree(seed, SHAPES), device) for seed in (0, 1))
    step = jax.jit(make_step(tx), donate_argnums=(0, 1), compiler_options=options)
    state = jax.device_put(tx.init(params), device)
    # XLA runs a program once the ordinary way before it captures it.
    params, state = jax.block_until_ready(step(params, state, grads))
    before = jax_mta.launch_counts()
    for _ in range(STEPS):
        params, state = step(params, state, grads)
    return jax.block_until_ready((params, state)), launches_since(before)


@every_op
def test_every_mode_gives_the_same_bits_captured_or_not(make, kernel_args):
    if not BACKENDS["cuda"].local_devices():
        pytest.skip("only CUDA has two table sizes")
    native, results = BACKENDS["cuda"].native, []
    for mode in ("auto", "no-capture", "4k"):
        kernel_args(mode)
        for capturing in (False, True):
            result, counts = train(make(jax_mta), CAPTURED if capturing else UNCAPTURED)
            results.append(result)

            assert (counts.captures > 0) == capturing
            if mode == "4k" or (mode == "no-capture" and capturing):
                assert counts.launches_4k > 0 and counts.launches_32k == 0
            elif native.arg_size(0, capturing)[0] > 4096:
                assert counts.launches_32k > 0 and counts.launches_4k == 0
            # Two calls a step. A replay does not reach the handlers.
            assert counts.captures < 2 * STEPS
            assert_same_bits(results[-1], results[0])

    # So the replayed steps saw the count and the learning rate advance.
    assert_close(results[0], train(make(optax), None, jax.devices("cpu")[0])[0], 1e-5)


def test_leaf_of_more_than_2_to_the_31_elements():
    size = 2**31 + 1
    if jax.devices()[0].memory_stats()["bytes_limit"] < 16 * size:
        pytest.skip("needs 35 GB of GPU memory")

    def leaf(first, middle, last):
        ends = [jnp.full(1, value, jnp.bfloat16) for value in (first, last)]
        return jnp.concatenate([ends[0], jnp.full(size - 2, middle, jnp.bfloat16), ends[1]])

    leaf = jax.jit(leaf)
    grad = leaf(2.0**15, 1.0, 2.0**15)
    # The middle and the two ends each give half of the sum of squares.
    assert by_kernel(lambda: jax_mta.global_norm(grad)) == 2.0**16

    for tx, expected in [
        (jax_mta.adam(0.5), [0.5] * 3),
        (jax_mta.sgd(1.0), [-(2**15), 0, -(2**15)]),
    ]:
        step = jax.jit(make_step(tx), donate_argnums=(0, 1))
        param = leaf(1.0, 1.0, 1.0)
        param = by_kernel(lambda: step(param, tx.init(param), grad))[0]  # noqa: B023
        ends = jax.jit(
            lambda x: [jax.lax.slice(x, (i,), (i + 1,)) for i in (0, size - 2, size - 1)]
        )
        np.testing.assert_array_equal(np.float32(ends(param)).ravel(), expected)
        param = None
