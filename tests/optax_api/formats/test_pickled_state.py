"""State that was pickled before the modules moved loads, and training goes on with the same bits.

Each pickle in checkpoints/ holds NumPy arrays: the parameters and the state after two steps. The
code that wrote it took two more steps, whose result has the digest below. Neither ever changes.
"""

import hashlib
import pickle

import jax
import numpy as np
import pytest
from support import ROOT, by_kernel, train_steps

import jax_mta


def adamw(**options):
    # The powers of these decays are exact, so the bits do not depend on the machine's `pow`.
    return jax_mta.adamw(2**-4, 0.5, 0.75, **options)


PICKLES = {
    "packed": (jax_mta.PackedState, adamw(packed=True), "c624bd88e97e632b"),
    "precision": (
        jax_mta.PrecisionState,
        adamw(master_weights=True, moments="int8", stochastic_rounding=True),
        "d2e15e16090384df",
    ),
    "loss_scale": (
        jax_mta.LossScaleState,
        jax_mta.with_loss_scaling(adamw(), 4.0, growth_interval=3),
        "7c9842ec959b97aa",
    ),
}


def digest(tree):
    data = b"".join(np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(tree))
    return hashlib.sha256(data).hexdigest()[:16]


@pytest.mark.parametrize("name", PICKLES)
def test_a_pickled_state_resumes_with_the_same_bits(name):
    state_type, tx, expected = PICKLES[name]
    params, state = pickle.loads((ROOT / f"tests/checkpoints/{name}.pickle").read_bytes())
    assert type(state) is state_type
    with jax.default_device(jax.devices("cpu")[0]):
        assert digest(by_kernel(lambda: train_steps(tx, params, 2, state))) == expected
