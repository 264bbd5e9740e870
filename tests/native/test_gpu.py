"""What only a GPU can show: command buffers, and a leaf past 2**31 elements."""

import jax
import jax.numpy as jnp
import optax
import pytest
from support import (
    CAPTURED,
    UNCAPTURED,
    assert_same_bits,
    by_kernel,
    distance,
    every_op,
    launches_since,
    make_step,
    our_calls,
    random_tree,
)

import jax_mta
from jax_mta import foreach
from jax_mta._native.backends import BACKENDS

pytestmark = pytest.mark.gpu

# More leaves than a 4KB table holds, for the norm too.
SHAPES = [(2, 1 + 700 * (i % 5)) for i in range(180)]
STEPS = 12


def train(function, make_state, options, device=None):
    params, grads = (jax.device_put(random_tree(seed, SHAPES), device) for seed in (0, 1))
    state = jax.device_put(make_state(params), device)
    # A new function, as a command buffer that exists cannot change its number of launches.
    step = jax.jit(lambda *args: function(*args), donate_argnums=(0, 1), compiler_options=options)
    step = step.lower(params, state, grads).compile()
    # XLA runs a program once the ordinary way before it captures it.
    params, state = jax.block_until_ready(step(params, state, grads))
    before = jax_mta.launch_counts()
    for _ in range(STEPS):
        params, state = step(params, state, grads)
    return jax.block_until_ready((params, state)), launches_since(before), step


def same_in_every_mode(step, make_state, kernel_args):
    if not BACKENDS["cuda"].local_devices():
        pytest.skip("only CUDA has two table sizes")
    native, results = BACKENDS["cuda"].native, []
    for mode in ("auto", "no-capture", "4k"):
        kernel_args(mode)
        for capturing in (False, True):
            result, counts, compiled = train(
                step, make_state, CAPTURED if capturing else UNCAPTURED
            )
            results.append(result)

            assert (counts.captures > 0) == capturing
            if mode == "4k" or (mode == "no-capture" and capturing):
                assert counts.launches_4k > 0 and counts.launches_32k == 0
            elif native.arg_size(0, capturing)[0] > 4096:
                assert counts.launches_32k > 0 and counts.launches_4k == 0
            # A replay does not reach the handlers.
            assert counts.captures < STEPS * len(our_calls(compiled.as_text()))
            assert_same_bits(results[-1], results[0])
    return results[0]


@every_op
def test_every_mode_gives_the_same_bits_captured_or_not(make, kernel_args):
    tx, stock = jax_mta.apply_if_finite(make(jax_mta), 1), make(optax)
    params, state = same_in_every_mode(make_step(tx), tx.init, kernel_args)
    # So the replayed steps saw the count and the learning rate advance.
    expected = train(make_step(stock), stock.init, None, jax.devices("cpu")[0])[0]
    assert distance(params, expected[0]) < 1e-5 and distance(state[-1], expected[1]) < 1e-5


@pytest.mark.parametrize("options", [{"stochastic_rounding": True}, {"moments": "int8"}], ids=str)
def test_packed_and_rounded_state_has_the_cpus_bits_in_every_mode(options, kernel_args):
    # Its scalars are exact, so nothing depends on the platform.
    dtype = jnp.bfloat16 if "stochastic_rounding" in options else None
    tx = jax_mta.sgd(0.01, 0.9, accumulator_dtype=dtype, packed=True, **options)
    ours = same_in_every_mode(make_step(tx), tx.init, kernel_args)
    assert_same_bits(ours, train(make_step(tx), tx.init, None, jax.devices("cpu")[0])[0])


def test_list_operations_give_the_same_bits_in_every_mode(kernel_args):
    def step(tree, totals, other):
        tree = foreach.sin(foreach.lerp(tree, other, 0.25))
        return tree, foreach.add(foreach.norm(tree, 1), foreach.max(tree))

    def stock(tree, totals, other):
        tree = [jnp.sin(x + 0.25 * (y - x)) for x, y in zip(tree, other, strict=True)]
        return tree, [abs(x).sum() + x.max() for x in tree]

    def zeros(tree):
        return [jnp.zeros(()) for _ in tree]

    ours = same_in_every_mode(step, zeros, kernel_args)
    assert distance(ours, train(stock, zeros, None, jax.devices("cpu")[0])[0]) < 1e-5


@pytest.mark.parametrize("mode", ["auto", "4k"])
def test_a_leafs_norm_has_the_same_bits_in_any_company(mode, kernel_args):
    # Beside a long leaf its partial sums get a wider block, and beside many another table.
    kernel_args(mode)
    leaf, long, short = random_tree(0, [(300_000,), (9_000_000,), (5,)])
    companies = [], [long], [short] * 300
    norms = by_kernel(lambda: [jax.jit(foreach.norm)([*others, leaf]) for others in companies])
    assert_same_bits([each[-1] for each in norms], [norms[0][0]] * 3)
    assert distance(norms[-1], [jnp.linalg.norm(x) for x in [*companies[-1], leaf]]) < 1e-6


SIZE = 2**31 + 1


@jax.jit
def huge(first, middle, last):
    parts = (1, first), (SIZE - 2, middle), (1, last)
    return jnp.concatenate([jnp.full(*part, jnp.bfloat16) for part in parts])


@jax.jit
def probes(leaf):
    return jnp.concatenate([jax.lax.slice(leaf, (i,), (i + 1,)) for i in (0, SIZE - 2, SIZE - 1)])


# One test, so that parallel workers do not need this memory several times over.
def test_leaf_of_more_than_2_to_the_31_elements():
    if jax.devices()[0].memory_stats()["bytes_limit"] < 16 * SIZE:
        pytest.skip("needs 35 GB of GPU memory")
    grad = huge(2.0**15, 1.0, 2.0**15)
    # The middle and the two ends each give half of the sum of squares.
    assert by_kernel(lambda: jax_mta.global_norm(grad)) == 2.0**16
    assert by_kernel(lambda: foreach.norm(grad, 1)) == 2.0**31
    assert by_kernel(lambda: foreach.max(huge(-3.0, -2.0, -1.0))) == -1
    assert by_kernel(lambda: probes(foreach.log2(grad))).tolist() == [15, 0, 15]
    assert by_kernel(lambda: probes(foreach.mul(grad, 2))).tolist() == [2**16, 2, 2**16]

    # Each takes a parameter of 1 to these values at the ends and in the middle.
    for tx, ends, middle in [
        (jax_mta.adam(0.5), 0.5, 0.5),
        (jax_mta.amsgrad(0.5), 0.5, 0.5),
        (jax_mta.adagrad(0.5, 0.0), 0.5, 0.5),
        (jax_mta.rmsprop(0.25, 0.75), 0.5, 0.5),
        (jax_mta.lion(0.5, weight_decay=0), 0.5, 0.5),
        (jax_mta.lamb(0.5), 0.5, 0.5),
        (jax_mta.lars(1.0, trust_coefficient=0.5**0.5), -(2**14), 0.5),
        (jax_mta.sgd(1.0), -(2**15), 0),
        (jax_mta.sgd(2.0**-16, 0.5, master_weights=True, moments="int8"), 0.5, 1),
        (jax_mta.fuse(optax.chain(optax.normalize_by_update_norm(), optax.scale(-1))), 0.5, 1),
    ]:
        step, param = jax.jit(make_step(tx), donate_argnums=(0, 1)), huge(1.0, 1.0, 1.0)
        param = by_kernel(lambda: step(param, tx.init(param), grad))[0]  # noqa: B023
        assert probes(param).tolist() == [ends, middle, ends]
        param = None
