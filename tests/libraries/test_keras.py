"""Keras's own optimizers in `fit`, with the manual's recipe and without it."""

import os

import jax
import numpy as np
import pytest
from library_runs import assert_all_in_kernels, follow, marks_for, recipe
from support import assert_close, by_kernel

import jax_mta

pytestmark = marks_for("keras")

X, Y = np.float32(np.random.default_rng(0).normal(size=(2, 32, 12)))
# The optimizer's class, its options, and those of `compile`.
SETUPS = {
    "adamw": ("AdamW", {"weight_decay": 0.1, "global_clipnorm": 1.0}, {}),
    "average": ("Adam", {"use_ema": True, "clipnorm": 0.5}, {"steps_per_execution": 2}),
    "accumulation": ("SGD", {"momentum": 0.9, "gradient_accumulation_steps": 2}, {}),
}


def make_model(name, options, compile_options):
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    keras.utils.set_random_seed(0)
    dense, norm = keras.layers.Dense, keras.layers.BatchNormalization
    model = keras.Sequential([keras.Input((12,)), dense(20, "tanh"), norm(), dense(12)])
    model.compile(getattr(keras.optimizers, name)(0.01, **options), "mse", **compile_options)
    return model


def fit(model):
    model.fit(X, Y, batch_size=8, shuffle=False, verbose=0)
    groups = model.trainable_variables, model.non_trainable_variables, model.optimizer.variables
    return tuple([each.value for each in group] for group in (*groups, model.metrics_variables))


@pytest.mark.parametrize("setup", SETUPS.values(), ids=SETUPS)
def test_fit(setup):
    model = follow(recipe("Keras"), model=make_model(*setup))["model"]
    state = by_kernel(lambda: fit(model))
    assert_close(state, fit(make_model(*setup)), 1e-4)
    step = jax.jit(model.train_step, donate_argnums=0)
    assert_all_in_kernels(jax_mta.explain(step, state, (X[:8], Y[:8])))
