"""The handlers, called directly."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import ALL_OPS, OP_BY_MOMENTS, OPS, assert_same_bits, launches_since, make_step

import jax_mta
from jax_mta._native.backends import BACKENDS

native = BACKENDS["cpu"].native


def like(size, dtype=np.float32):
    return jax.ShapeDtypeStruct((size,), dtype)


def ones(size, dtype=np.float32):
    return np.ones(size, dtype)


def call(op, results, operands, **attributes):
    attributes = {
        name: np.asarray(values, np.int32) if isinstance(values, list) else np.int64(values)
        for name, values in attributes.items()
    }
    target = jax.ffi.ffi_call(f"jax_mta_{op}", results)
    return jax.block_until_ready(jax.jit(lambda *xs: target(*xs, **attributes))(*operands))


def table_bytes(mode):
    """The table size that this mode gives a call of many leaves here."""
    platform = next(name for name in ("cuda", "rocm", "cpu") if BACKENDS[name].local_devices())
    return BACKENDS[platform].native.arg_size(0, False)[0] if mode == "auto" else 4096


def expected_launches(leaves, pointers, mode):
    small, large = (native.table_capacity(pointers, large) for large in (False, True))
    if leaves <= small or table_bytes(mode) == 4096:
        return -(-leaves // small), 0
    return 0, -(-leaves // large)


STEP, ADAM = [1, 0, 0, np.inf], [-1, 0, 1, 0, 1, 0, 0, 1, 0, 1, 0]
# For the list operations: scalars, flags, and how much they take off the leaves below.
LIST_OPS = {
    "arithmetic": ([1, 0, 1], 3 | 32, 1),  # Subtracts the first scalar.
    "functions": ([0, 0, 0], 11, 0.5),  # Floor.
}
# For the ops with sums: scalars, arrays, and the first sum of a leaf of positive values.
SUMS = {
    "adam_norms": ([*STEP, -1, -1, *ADAM], 4, np.size),
    "sgd_norms": ([*STEP, -1, 1, 0, 1], 2, lambda leaf: np.sum(leaf**2)),
    "muon_norms": ([*STEP, -1, 0, 1, 1, 1], 3, lambda leaf: np.sum(4 * leaf**2)),
    "accumulate_norms": ([1, 0, 1, -1], 2, lambda leaf: np.sum(4 * leaf**2)),
    "sum_squares": (None, 1, lambda leaf: np.sum(leaf**2)),
    "sum_abs": (None, 1, np.sum),
    "max": (None, 1, np.max),
}
# For the ops whose own array is their first: scalars, the inputs after it, and a leaf's result.
ACCUMULATORS = {
    "accumulate": ([2, 0, 1, -1], 1, lambda leaf: leaf + 2),
    "pack": ([2, 3, 0], 1, lambda leaf: 2 * leaf + 3),
    "clear": ([0], 0, np.zeros_like),
}


def test_every_op_is_in_a_table():
    steps = {*OPS, "muon"} & set(ALL_OPS)
    assert {*steps, *LIST_OPS, *SUMS, *ACCUMULATORS, "generated"} == set(ALL_OPS)


def in_both_modes(kernel_args, leaves, pointers, op, results, operands, **attributes):
    """The results, which must have the same bits with either table size."""
    per_leaf = {name: [value] * leaves for name, value in attributes.items() if name != "grouping"}
    attributes = (
        {"result_dtypes": [0] * leaves, "scalar_sets": [0] * leaves} | attributes | per_leaf
    )
    found = []
    for mode in ("auto", "4k"):
        kernel_args(mode)
        before = jax_mta.launch_counts()
        found.append(call(op, results, operands, rows=1, **attributes))
        assert launches_since(before)[:2] == expected_launches(leaves, pointers, mode)
    assert_same_bits(*found)
    return list(found[0])


def around_a_full_table(pointers):
    return [
        native.table_capacity(pointers, large) + n for large in (False, True) for n in (-1, 0, 1)
    ]


@pytest.mark.parametrize("op", LIST_OPS)
def test_list_operations_with_a_table_just_under_full_and_over(op, kernel_args):
    scalars, flags, taken_off = LIST_OPS[op]
    for count in around_a_full_table(2):
        expected = [np.full(1 + i % 9, i, np.float32) for i in range(count)]
        operands = [np.float32(scalars), *(leaf + taken_off for leaf in expected)]
        call = op, [like(leaf.size) for leaf in expected], operands
        actual = in_both_modes(kernel_args, count, 2, *call, slots=0b11, flags=flags)
        assert_same_bits(actual, expected)


def scalars_and_arrays(op):
    """How many of each the op takes, read from the program that its optimizer lowers to."""
    tx, param = OPS[op](jax_mta), like(4)
    text = jax.jit(make_step(tx)).lower(param, jax.eval_shape(tx.init, param), param).as_text()
    scalars, arrays = re.search(rf"@jax_mta_{op}\(.* : \(tensor<1x(\d+)xf32>(.*) ->", text).groups()
    return int(scalars), arrays.count("tensor<4xf32>")


@pytest.mark.sampled(1)
@pytest.mark.parametrize("op", OP_BY_MOMENTS.values())
def test_steps_with_a_table_just_under_full_and_over_agree_with_one_leaf(op, kernel_args):
    generator, (scalars, arrays) = np.random.default_rng(0), scalars_and_arrays(op)
    scalars = np.float32([*STEP, *generator.uniform(0.1, 0.9, scalars - len(STEP))])
    slots = sum(1 << 2 * array for array in range(arrays)) | 2 << 2  # It writes the parameter.

    def step(leaves):
        operands = [scalars, *(array for leaf in leaves for array in leaf)]
        call = op, [like(leaf.shape[1]) for leaf in leaves], operands
        found = in_both_modes(kernel_args, len(leaves), arrays + 1, *call, slots=slots, flags=0)
        return np.concatenate(found)

    counts = around_a_full_table(arrays + 1)
    # Small, so that a second moment stays above the square of a first.
    shapes = [(arrays, 1 + i % 9) for i in range(max(counts))]
    leaves = [np.float32(generator.uniform(0.01, 0.02, shape)) for shape in shapes]
    whole = np.concatenate(leaves, axis=1)
    expected = step([whole])
    assert np.isfinite(expected).all() and np.mean(expected != whole[1]) > 0.99
    for count in counts:
        size = sum(leaf.shape[1] for leaf in leaves[:count])
        assert_same_bits(step(leaves[:count]), expected[:size])


@pytest.mark.sampled(1)
@pytest.mark.parametrize("op", ACCUMULATORS)
def test_accumulators_with_a_table_just_under_full_and_over(op, kernel_args):
    scalars, others, result = ACCUMULATORS[op]
    slots = 0b111 if others else 0b11
    for count in around_a_full_table(others + 2):
        leaves = [np.full(1 + i % 9, i, np.float32) for i in range(count)]
        operands = [x for leaf in leaves for x in (leaf, *[ones(leaf.size)] * others)]
        call = op, [like(leaf.size) for leaf in leaves], [np.float32(scalars), *operands]
        actual = in_both_modes(kernel_args, count, others + 2, *call, slots=slots, flags=0)
        assert_same_bits(actual, list(map(result, leaves)))


@pytest.mark.sampled(2)
@pytest.mark.parametrize("op", SUMS)
def test_sums_with_a_table_just_under_full_and_over(op, kernel_args):
    scalars, arrays, first_sum = SUMS[op]
    sums = {"sum_abs": 1, "max": 1, "sum_squares": 2, "accumulate_norms": 2}.get(op, 4)
    generator = np.random.default_rng(0)
    for count in around_a_full_table(arrays):
        leaves = [generator.uniform(1, 2, 1 + i % 9).astype(np.float32) for i in range(count)]
        operands = [np.float32(scalars)] * bool(scalars) + [
            x for x in leaves for _ in range(arrays)
        ]
        attributes = {"slots": sum(1 << 2 * a for a in range(arrays)), "flags": 0, "grouping": 1}
        results = [like(count * sums)] * 2
        _, totals = in_both_modes(kernel_args, count, arrays, op, results, operands, **attributes)
        np.testing.assert_allclose(totals[::sums], list(map(first_sum, leaves)), rtol=1e-6)


SCALARS = np.float32([*STEP, -1, 1, 0, 1])
GOOD = {
    "op": "sgd",
    "results": [like(4)],
    "operands": [SCALARS, ones(4), ones(4)],
    "rows": 1,
    "slots": [0b1101],
    "flags": [0],
    "result_dtypes": [0],
    "scalar_sets": [0],
}
NORM = {
    "op": "sum_squares",
    "results": [like(2), like(2)],
    "operands": [ones(4)],
    "rows": 1,
    "grouping": 0,
    "flags": [0],
}
BAD_CALLS = [
    (GOOD | {"operands": [SCALARS, ones(4)]}, "too few operands"),
    (GOOD | {"operands": []}, "too few operands"),
    (GOOD | {"operands": [SCALARS, *[ones(4)] * 3]}, "too many operands"),
    (GOOD | {"slots": [0b1111]}, "too few results"),
    (GOOD | {"results": [like(4)] * 2}, "too many results"),
    (GOOD | {"operands": [SCALARS, ones(4), ones(5)]}, "leaf 0 has arrays of different sizes"),
    (GOOD | {"results": [like(3)]}, "leaf 0 has arrays of different sizes"),
    (GOOD | {"operands": [ones(2), ones(4), ones(4)]}, "scalars must have 8 elements"),
    (GOOD | {"operands": [ones(8, np.float16), ones(4), ones(4)]}, "scalars must have dtype"),
    (GOOD | {"operands": [SCALARS, ones(4, np.int32), ones(4)]}, "operand 1 has a dtype"),
    (GOOD | {"results": [like(4, np.complex64)]}, "result 0 has a dtype"),
    (GOOD | {"operands": [SCALARS, ones(4, np.float64), ones(4)]}, "computes in f32"),
    (GOOD | {"result_dtypes": [3]}, "computes in f32"),
    (GOOD | {"result_dtypes": [-1]}, "unknown result dtype"),
    (GOOD | {"slots": [0b0111], "result_dtypes": [1]}, "not the one declared"),
    (GOOD | {"slots": [0b1001]}, "output without its input"),
    (GOOD | {"slots": [-1]}, "does not have"),
    (GOOD | {"flags": [1 << 20]}, "flags out of range"),
    (GOOD | {"flags": [0, 0]}, "one entry per leaf"),
    (GOOD | {"scalar_sets": [1]}, "set of scalars that is not there"),
    (GOOD | {"scalar_sets": [-1]}, "set of scalars that is not there"),
    (GOOD | {"rows": 0}, "rows must be an int64 from 1"),
    (GOOD | {"rows": 2}, "scalars must have 16 elements"),
    (GOOD | {"rows": 3, "operands": [ones(24), ones(4), ones(4)]}, "does not divide into 3 rows"),
    ({name: value for name, value in GOOD.items() if name != "flags"}, "attribute flags"),
    (GOOD | {"op": "adam", "operands": [ones(17), ones(4), ones(4)]}, "lacks a required input"),
    (
        GOOD | {"op": "arithmetic", "operands": [ones(3), ones(4), ones(4)]},
        "an output that the op does not have",
    ),
    (GOOD | {"views": [1, 0, 1]}, "four entries"),
    (GOOD | {"views": [3, 0, 1, 1]}, "names an operand that is not there"),
    (GOOD | {"views": [1, 1, 3, 2]}, "has no parts 1 to 3 of 2"),
    (GOOD | {"views": [1, -1, 0, 1]}, "has no parts -1 to 0 of 1"),
    (GOOD | {"views": [1, 0, 0, 0]}, "has no parts 0 to 0 of 0"),
    (GOOD | {"views": [1, 0, 1, 3]}, "has no parts 0 to 1 of 3"),
    (GOOD | {"stacked": 1, "slots": [0b0101]}, "one result for each leaf"),
    (NORM | {"results": [like(2)]}, "too few results"),
    (NORM | {"results": [like(2)] * 3}, "too many results"),
    (NORM | {"results": [like(2), like(1)]}, "total must have 2"),
    (NORM | {"grouping": 2}, "total must have 1"),
    (NORM | {"grouping": 3}, "too many results"),
    (NORM | {"grouping": 4}, "grouping must be an int64 from 0 to 3"),
    (NORM | {"operands": [ones(native.REDUCTION_CHUNK + 1)]}, "workspace must have 4"),
    (NORM | {"results": [like(2, jnp.bfloat16), like(2)]}, "f32 or f64"),
    (NORM | {"operands": [ones(4, np.int8)]}, "operand 0 has a dtype"),
    (
        GOOD
        | {"op": "sgd_norms", "slots": [0b101], "results": [like(4, np.float64), like(4)]}
        | {"grouping": 1},
        "scalars' dtype",
    ),
]


@pytest.mark.parametrize(("arguments", "message"), BAD_CALLS, ids=[m for _, m in BAD_CALLS])
def test_bad_call_is_an_error(arguments, message):
    with (
        jax.enable_x64(),
        pytest.raises(Exception, match=f"jax_mta_{arguments['op']}: .*{message}"),
    ):
        call(**arguments)


def test_leaves_can_be_parts_of_an_operand_and_of_one_result():
    rows, leaves = np.arange(15, dtype=np.float32), {"flags": [0, 0], "result_dtypes": [0, 0]}
    leaves |= {"slots": [0b11] * 2, "scalar_sets": [0, 1], "views": [1, 2, 3, 3, 2, 0, 1, 3]}
    operands = [np.float32([1, 0, 0, -1, 0, 0]), rows, rows]
    (stack,) = call("pack", [like(10)], operands, rows=1, stacked=1, **leaves)
    assert stack.tolist() == [*rows[10:], *-rows[:5]]


def test_the_calls_that_those_vary_are_good():
    assert call(**GOOD)[0].tolist() == [2] * 4
    assert call(**NORM)[1].tolist() == [4, 0]


@pytest.mark.parametrize(
    ("window", "message"),
    [
        ([0, 2, 0, 1, 7], "does not lie within its buffer"),
        ([0, 2, 0, -1, 7], "does not lie within its buffer"),
        ([0, 2, 0, 8, 8], "does not lie within its buffer"),
        ([0, 3, 0, 0, 7], "does not lie within its buffer"),  # The buffer is not written.
        ([1, 2, 0, 0, 7], "is not there"),
        ([0, 4, 0, 0, 7], "is not there"),
        ([0, 2, 1, 0, 7], "is not there"),
        ([0, 2, 0, 0, 6], "an access that it cannot have"),  # The call has no tiles.
        ([0, 2, 0, 0], "five entries"),
    ],
)
def test_a_bad_window_is_refused(window, message):
    op = {"arrays": 2, "scalars": 1, "terms": 0, "fold": 0, "positional": 1, "rows": 1}
    leaf = {"flags": [0], "slots": [3], "scalar_sets": [0], "buffers": [0], "windows": window}
    on_cpu = jax.default_device(jax.devices("cpu")[0])  # A GPU would first load the missing code.
    with on_cpu, pytest.raises(jax.errors.JaxRuntimeError, match=message):
        call("generated", [like(8)], [ones(1), ones(8), ones(8)], **op, **leaf)


@pytest.mark.parametrize(
    ("tiles", "sums", "message"),
    [
        ([2, 4, 1, 12], [], "a power of two"),
        ([2, 4, 0, 8], [], "positive sides"),
        ([3, 4, 1, 8], [], "does not divide into its matrices"),
        ([2, 4, 1], [], "one entry per leaf"),
        ([2, 4, 1, 8], [0, 2, 6], "is not there"),
        ([2, 4, 1, 8], [0, 1, 7], "is not there"),
        ([2, 4, 1, 8], [0, 1, 5], "partial sums must have 8 elements"),
    ],
)
def test_bad_tiles_are_refused(tiles, sums, message):
    op = {"arrays": 2, "scalars": 1, "terms": 0, "fold": 0, "positional": 1, "rows": 1}
    leaf = {"flags": [0], "slots": [1], "scalar_sets": [0], "tiles": tiles, "axis_sums": sums}
    on_cpu = jax.default_device(jax.devices("cpu")[0])
    with on_cpu, pytest.raises(jax.errors.JaxRuntimeError, match=message):
        call("generated", [like(4)], [ones(1), ones(8)], **op, **leaf)
