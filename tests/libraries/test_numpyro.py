"""Variational inference with the manual's recipe, and with Optax's Adam in its place."""

import jax
import numpy as np
import pytest
from library_runs import assert_all_in_kernels, follow, marks_for, recipe
from support import assert_close, by_kernel

import jax_mta

pytestmark = marks_for("numpyro")

X = np.float32(np.random.default_rng(0).normal(size=(40, 6)))


def make_svi(code):
    import numpyro
    from numpyro.distributions import HalfNormal, Normal
    from numpyro.infer.autoguide import AutoNormal

    def model():
        weights = numpyro.sample("weights", Normal().expand([6]).to_event())
        noise = numpyro.sample("noise", HalfNormal())
        numpyro.sample("y", Normal(X @ weights, noise).to_event(), obs=X.sum(1))

    return follow(code, model=model, guide=AutoNormal(model))["svi"]


@pytest.mark.parametrize("is_stable", [False, True], ids=["update", "stable_update"])
def test_svi(is_stable):
    def run(svi):
        return svi.run(jax.random.key(0), 20, progress_bar=False, stable_update=is_stable)

    ours = make_svi(recipe("NumPyro"))
    result = by_kernel(lambda: run(ours))
    expected = run(make_svi(recipe("NumPyro").replace("jax_mta.adam", "optax.adam")))
    assert_close((result.params, result.losses), (expected.params, expected.losses), 1e-5)
    step = jax.jit(ours.stable_update if is_stable else ours.update, donate_argnums=0)
    assert_all_in_kernels(jax_mta.explain(step, result.state))
