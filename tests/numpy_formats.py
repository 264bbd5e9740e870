"""docs/formats.md in NumPy, with nothing from jax_mta."""

import jax.numpy as jnp
import numpy as np


def mix(x):
    x = np.asarray(x, np.uint64).reshape(-1) % 2**32
    x = (x ^ x >> 16) * 0x85EBCA6B % 2**32
    x = (x ^ x >> 13) * 0xC2B2AE35 % 2**32
    return x ^ x >> 16


def draw(number, bits, seed, step, leaf, size):
    key = mix(mix(seed + 0x9E3779B9) + step) + mix(leaf) + number // 2 * 0x9E3779B9
    word = mix(np.arange(size, dtype=np.uint64) + key)
    return word % 2**bits if number % 2 else word >> (32 - bits)


def value_of(moment, scales):
    if scales is None:
        return np.float32(moment)
    codes, scales = np.int64(moment).ravel(), np.repeat(np.int64(scales), 32)[: moment.size]
    size = np.ldexp(1 + abs(codes) % 8 / 8, abs(codes) // 8 + scales - 127)
    return np.float32(np.sign(codes) * size).reshape(moment.shape)


def master_of(param, rest):
    if rest is None or param.dtype != jnp.bfloat16:
        return np.float32(param if rest is None else rest)
    steps = np.int32(rest) * (256 if rest.dtype == np.int8 else 1)
    return (np.float32(param).view(np.int32) + steps).view(np.float32)
