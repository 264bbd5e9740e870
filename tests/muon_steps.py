"""Helpers for the tests of Muon."""

import re

import jax
import numpy as np
import optax
import pytest
from optax.contrib import MuonDimensionNumbers as Numbers
from support import IS_OLD_OPTAX, make_step, random_tree

import jax_mta

# Two matrices of each shape share a stack. The bias is AdamW's.
SHAPES = {"a": (12, 40), "b": (12, 40), "c": (40, 12), "d": (16, 16), "e": (16, 16), "bias": (40,)}
STACKED_SHAPES = {
    "layers": (3, 8, 20),
    "experts": (2, 3, 20, 8),
    "heads": (8, 4, 6),
    "merged heads": (4, 6, 8),
    "conv": (3, 3, 4, 10),
    "turned": (8, 20),
    "embedding": (30, 8),
}
STACKED_NUMBERS = {
    "layers": Numbers(1, 2),
    "experts": Numbers(-2, -1),
    "heads": Numbers(0, 2),
    "merged heads": Numbers(2, (1, 0)),
    "conv": Numbers((0, 1, 2), 3),
    "turned": Numbers(1, 0),
    "embedding": None,
}


def home_of_muon(library):
    if library is optax and IS_OLD_OPTAX:
        pytest.skip("it compares with the Muon of Optax 0.2.8 or newer")
    return jax_mta if library is jax_mta else optax.contrib


def muon(library, *arguments, **options):
    return home_of_muon(library).muon(*arguments, **options)


def clip_muon(library, **options):
    return optax.chain(library.clip_by_global_norm(1.0), muon(library, 0.5, **options))


def history(tx, shapes=SHAPES, steps=3, dtype=np.float32, step=None):
    """The parameters and the state after some steps. The updates outweigh the first parameters."""
    params, step = random_tree(0, shapes, dtype), jax.jit(step or make_step(tx))
    params = optax.tree.scale(0.01, params)
    state = tx.init(params)
    for seed in range(1, 1 + steps):
        params, state = step(params, state, random_tree(seed, shapes, dtype))
    return params, state


def products(compiled):
    """The result's shape and the length of the sums, for each of a program's matrix products."""
    text, found = compiled.as_text(), []
    shapes = dict(re.findall(r"%(\S+) = \w+\[([\d,]+)]", text))
    pattern = r"= \w+\[([\d,]+)]\S* dot\(%([^,]+),.*lhs_contracting_dims={(\d)}"
    for result, left, axis in re.findall(pattern, text):
        found.append(([*map(int, result.split(","))], int(shapes[left].split(",")[int(axis)])))
    return found


def flops(compiled):
    return sum(2 * np.prod(shape) * length for shape, length in products(compiled))


# XLA takes the last pass of a leaf whose matrices are not numbered by its first axes.
MOVED_AXES = "fuse it with transpose"
