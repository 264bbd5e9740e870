"""The codecs, in kernels and in jax.numpy, against NumPy written from docs/formats.md."""

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st
from numpy_formats import draw, mix, value_of
from support import assert_same_bits, by_kernel, make_step

import jax_mta
from jax_mta._optax.formats import quantized, rounding


def by_both(function, *arrays):
    ours = by_kernel(lambda: jax.jit(lambda *xs: jax_mta.tree_map(function, *xs))(*arrays))
    assert_same_bits(ours, jax.jit(function)(*arrays))
    return jax.device_get(ours)


def test_a_master_is_exact_for_every_finite_value_and_nan_stays_nan():
    lows = np.array([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], np.uint32)
    bits = (np.arange(2**16, dtype=np.uint32)[:, None] << 16 | lows).ravel()
    values, is_nan = bits.view(np.float32), np.isnan(bits.view(np.float32))

    def there_and_back(x):
        param, rest = rounding.split_master(x, np.dtype(np.int16), rounding.NoNoise())
        back = rounding.join_master(param, rest)
        # Platforms differ in the bits of a NaN.
        return (
            jnp.where(x != x, 0, param),
            jnp.where(x != x, 0, back),
            (param != param) & (back != back),
        )

    param, back, says_nan = by_both(there_and_back, values)
    np.testing.assert_array_equal(back.view(np.uint32)[~is_nan], bits[~is_nan])
    assert (says_nan == is_nan).all()
    is_tie = bits & 0xFFFF == 0x8000
    with np.errstate(invalid="ignore"):
        nearest = np.where(is_tie, bits + 1, bits).view(np.float32).astype(jnp.bfloat16)
    assert_same_bits(param[~is_nan], nearest[~is_nan])


def test_nearest_f16_is_the_cast():
    halves = np.arange(0x7C01, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (halves[:-1] + np.minimum(halves[1:], 2**16)) / 2
    values = np.concatenate([halves, ties, *(np.nextafter(ties, np.float32(x)) for x in (0, 1e9))])
    values = np.concatenate([values, -values, np.float32([1e30, 1e-30])])
    ours = by_both(rounding.nearest_f16, values)
    with np.errstate(over="ignore"):
        expected = values.astype(np.float16)
        assert_same_bits(ours.astype(np.float16), expected)
    np.testing.assert_array_equal(ours[np.isfinite(expected)], expected[np.isfinite(expected)])


def test_a_parameter_that_was_set_to_zero_has_a_master_near_zero():
    rests = np.array([-32768, -1, 1, -1], np.int16)
    params = np.array([0.0, 0.0, 0.0, -0.0], jnp.bfloat16)
    assert (abs(by_both(rounding.join_master, params, rests)) < 1e-38).all()


def test_stochastic_rounding_is_unbiased_and_keeps_what_is_exact():
    special = [0.0, -0.0, 1.5, np.inf, -np.inf]
    nans = np.array([0x7FFFFFFF, 0x7F800001, 0xFFFFFFFF], np.uint32).view(np.float32)
    plain = np.repeat(np.float32([1 + 2**-10, -3 - 3 * 2**-8]), 2**16)

    def function(x):
        rounded = rounding.round_stochastically(x, rounding.Noise(jnp.uint32(7), x))
        return jnp.where(rounded != rounded, 42, rounded)

    result = np.float64(by_both(function, np.concatenate([np.float32(special), nans, plain])))
    assert result[:8].tolist() == [*special, 42, 42, 42]
    for rounded, low, high, share in zip(
        result[8:].reshape(2, -1), (1, -3), (1 + 2**-7, -3 - 2**-6), (1 / 8, 3 / 4), strict=True
    ):
        assert set(rounded) == {low, high}
        assert np.mean(rounded == high) == pytest.approx(share, abs=0.006)
        assert abs(np.corrcoef(rounded[1:], rounded[:-1])[0, 1]) < 0.015


def test_the_noise_is_that_of_seed_step_leaf_and_element():
    # With these settings, the f32 math is exact.
    tx = jax_mta.sgd(2.0**-9, 0.5, stochastic_rounding=True, seed=5)
    params = [jnp.ones(shape, jnp.bfloat16) for shape in [(3, 5), (2, 2100)]]
    state = tx.init(params)._replace(step=jnp.uint32(9))
    trace = state.inner_state[0]._replace(trace=[p * 2**-8 for p in params])
    state = state._replace(inner_state=(trace, *state.inner_state[1:]))
    new, state = by_kernel(lambda: jax.jit(make_step(tx))(params, state, params))

    for leaf, param in enumerate(params):
        exact = 1 + 2.0**-9, 1 - 2.0**-9 * (1 + 2.0**-9)
        for number, ours in enumerate([state.inner_state[0].trace[leaf], new[leaf]]):
            bits = np.float32(exact[number]).view(np.uint32) + draw(
                number, 16, 5, 9, leaf, param.size
            )
            assert_same_bits(ours.ravel(), (bits >> 16).astype(np.uint16).view(jnp.bfloat16))


@hypothesis.settings(max_examples=8)
@hypothesis.given(st.integers(2, 5000), st.sampled_from([np.int8, np.uint8]), st.integers(0, 99))
@hypothesis.example(2049, np.int8, 0)
@hypothesis.example(31, np.uint8, 0)
def test_a_code_is_a_neighbour_of_its_value_or_below_the_blocks_range(size, dtype, seed):
    generator = np.random.default_rng(seed)
    exponents = np.repeat(generator.integers(-80, 80, size), 32)[:size]
    values = np.ldexp(generator.normal(size=size), exponents + generator.integers(-20, 20, size))
    values[generator.random(size) < 0.05], values[64:96] = 0, 0
    values = np.float32(values if dtype == np.int8 else abs(values))

    def function(x):
        moment = quantized.encode(x, dtype, rounding.Noise(jnp.uint32(seed), x))
        return (*moment, quantized.decode(moment))

    codes, scales, decoded = by_both(function, values)
    np.testing.assert_array_equal(decoded, value_of(codes, scales[::32]))
    largest = np.repeat(np.maximum.reduceat(abs(values), np.arange(0, size, 32)), 32)[:size]
    floor = np.float64(largest) * 2.0 ** (-13 if dtype == np.int8 else -29)
    assert (abs(decoded - values) <= np.maximum(abs(values) / 8, floor)).all()
    assert not codes[64:96].any() and not scales[64:96].any() and not decoded[values == 0].any()
    assert dtype == np.int8 or (decoded[values > 0] > 0).all()


def test_codes_are_unbiased_and_keep_nan_and_infinity():
    def function(x):
        noise = rounding.Noise(jnp.uint32(1), x)
        both = (quantized.decode(quantized.encode(x, t, noise)) for t in (np.int8, np.uint8))
        return [jnp.where(y != y, -1, y) for y in both]

    values = np.full(2**16, 1.01, np.float32)
    values[0], values[32] = np.nan, np.inf
    first, second = by_both(function, values)
    for decoded in (first, second):
        assert (decoded[0], decoded[32]) == (-1, np.inf) and np.isfinite(decoded[1:32]).all()
        assert decoded[64:].mean(dtype=np.float64) == pytest.approx(1.01, abs=5e-4)
    assert abs(np.corrcoef(first[64:], second[64:])[0, 1]) < 0.015


def test_sums_of_a_positional_kernel_leave_out_what_is_past_the_end():
    def function(x):
        return (rounding.Noise(jnp.uint32(0), x).draw(3) + x.astype(np.uint32)).astype("f4").sum()

    assert by_both(function, jnp.ones(2051)) == (1 + (mix(np.arange(2051)) >> 29)).sum()
