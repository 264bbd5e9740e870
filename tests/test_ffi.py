"""The handlers, called directly."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_same_bits, launches_since

import jax_mta
from jax_mta.runtime.backends import BACKENDS

native = BACKENDS["cpu"].native


def like(size, dtype=np.float32):
    return jax.ShapeDtypeStruct((size,), dtype)


def ones(size, dtype=np.float32):
    return np.ones(size, dtype)


def call(op, results, operands, **attributes):
    arrays = {name: np.asarray(values, np.int32) for name, values in attributes.items()}
    target = jax.ffi.ffi_call(f"jax_mta_{op}", results)
    return jax.block_until_ready(jax.jit(lambda *xs: target(*xs, **arrays))(*operands))


def table_bytes(mode):
    """The table size that this mode gives a call of many leaves here."""
    platform = next(name for name in ("cuda", "rocm", "cpu") if BACKENDS[name].local_devices())
    return BACKENDS[platform].native.arg_size(0, False)[0] if mode == "auto" else 4096


def expected_launches(leaves, pointers, mode):
    small, large = (native.table_capacity(pointers, large) for large in (False, True))
    if leaves <= small or table_bytes(mode) == 4096:
        return -(-leaves // small), 0
    return 0, -(-leaves // large)


@pytest.mark.parametrize("op", ["adam", "sgd"])
@pytest.mark.parametrize("large", [False, True], ids=["4KB", "32KB"])
@pytest.mark.parametrize("extra", [-1, 0, 1])
def test_step_with_a_table_just_under_full_and_over(op, large, extra, kernel_args):
    # With these scalars, each op moves every parameter by exactly -1.
    scalars, moments = {"adam": ([1, -1, 0, 1, 0, 1, 0, 0, 1, 0, 1, 0], 2), "sgd": ([1, -1, 0], 0)}[
        op
    ]
    pointers = 3 + moments
    leaves = native.table_capacity(pointers, large) + extra
    params = [np.full(1 + i % 9, i, np.float32) for i in range(leaves)]
    operands = [np.float32(scalars)]
    for param in params:
        operands += [ones(param.size), param, *[ones(param.size)] * moments]
    slots = 0b1101 | (0b01010000 if moments else 0)

    for mode in ("auto", "4k"):
        kernel_args(mode)
        before = jax_mta.launch_counts()
        results = call(
            op,
            [like(param.size) for param in params],
            operands,
            slots=[slots] * leaves,
            flags=[0] * leaves,
            update_dtypes=[0] * leaves,
        )
        assert launches_since(before)[:2] == expected_launches(leaves, pointers, mode)
        assert_same_bits(list(results), [param - 1 for param in params])


@pytest.mark.parametrize("large", [False, True], ids=["4KB", "32KB"])
@pytest.mark.parametrize("extra", [-1, 0, 1])
def test_norm_with_a_table_just_under_full_and_over(large, extra, kernel_args):
    generator = np.random.default_rng(0)
    count = native.table_capacity(1, large) + extra
    leaves = [generator.uniform(1, 2, 1 + i % 9).astype(np.float32) for i in range(count)]
    totals = []
    for mode in ("auto", "4k"):
        kernel_args(mode)
        before = jax_mta.launch_counts()
        totals.append(call("sum_squares", [like(1), like(count)], leaves)[0])
        assert launches_since(before)[:2] == expected_launches(count, 1, mode)
    assert_same_bits(*totals)
    assert totals[0][0] == pytest.approx(np.sum(np.concatenate(leaves) ** 2.0), rel=1e-6)


GOOD = {
    "op": "sgd",
    "results": [like(4)],
    "operands": [ones(3), ones(4), ones(4)],
    "slots": [0b1101],
    "flags": [0],
    "update_dtypes": [0],
}
NORM = {"op": "sum_squares", "results": [like(1), like(1)], "operands": [ones(4)]}
BAD_CALLS = [
    (GOOD | {"operands": [ones(3), ones(4)]}, "too few operands"),
    (GOOD | {"operands": []}, "too few operands"),
    (GOOD | {"operands": [ones(3), *[ones(4)] * 3]}, "too many operands"),
    (GOOD | {"slots": [0b1111]}, "too few results"),
    (GOOD | {"results": [like(4)] * 2}, "too many results"),
    (GOOD | {"operands": [ones(3), ones(4), ones(5)]}, "leaf 0 has arrays of different sizes"),
    (GOOD | {"results": [like(3)]}, "leaf 0 has arrays of different sizes"),
    (GOOD | {"operands": [ones(2), ones(4), ones(4)]}, "scalars must have 3 elements"),
    (GOOD | {"operands": [ones(3, np.float16), ones(4), ones(4)]}, "scalars must have dtype"),
    (GOOD | {"operands": [ones(3), ones(4, np.int32), ones(4)]}, "operand 1 has a dtype"),
    (GOOD | {"results": [like(4, np.complex64)]}, "result 0 has a dtype"),
    (GOOD | {"operands": [ones(3), ones(4, np.float64), ones(4)]}, "computes in f32"),
    (GOOD | {"update_dtypes": [3]}, "computes in f32"),
    (GOOD | {"update_dtypes": [-1]}, "unknown update dtype"),
    (GOOD | {"slots": [0b0111], "update_dtypes": [1]}, "not the one declared"),
    (GOOD | {"slots": [0b1100]}, "lacks a required input"),
    (GOOD | {"slots": [0b1001]}, "output without its input"),
    (GOOD | {"slots": [-1]}, "does not have"),
    (GOOD | {"flags": [1 << 20]}, "flags out of range"),
    (GOOD | {"flags": [0, 0]}, "one entry per leaf"),
    ({name: value for name, value in GOOD.items() if name != "flags"}, "attribute flags"),
    (GOOD | {"op": "adam", "operands": [ones(12), ones(4), ones(4)]}, "lacks a required input"),
    (NORM | {"results": [like(1)]}, "too few results"),
    (NORM | {"results": [like(1)] * 3}, "too many results"),
    (NORM | {"results": [like(2), like(1)]}, "total must have 1"),
    (NORM | {"operands": [ones(native.REDUCTION_CHUNK + 1)]}, "workspace must have 2"),
    (NORM | {"results": [like(1, np.float64), like(1)]}, "total's dtype"),
    (NORM | {"results": [like(1, jnp.bfloat16), like(1)]}, "f32 or f64"),
    (NORM | {"operands": [ones(4, np.int8)]}, "operand 0 has a dtype"),
]


@pytest.mark.parametrize(("arguments", "message"), BAD_CALLS, ids=[m for _, m in BAD_CALLS])
def test_bad_call_is_an_error(arguments, message):
    with (
        jax.enable_x64(),
        pytest.raises(Exception, match=f"jax_mta_{arguments['op']}: .*{message}"),
    ):
        call(**arguments)


def test_the_calls_that_those_vary_are_good():
    assert call(**GOOD)[0].tolist() == [2] * 4
    assert call(**NORM)[0].tolist() == [4]
