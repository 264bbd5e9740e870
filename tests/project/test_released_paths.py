"""Programs that were written for release 0.1.0 still find the modules that its docs named."""

import importlib
import runpy

import optax
import pytest
from support import ROOT, SCHEDULE, assert_close, by_kernel, random_tree, train_steps

import jax_mta

NAMED_IN_THE_DOCS = {
    "compilation": "",
    "foreach": "mapping",
    "formats": "options",
    "fusion": "calls generated graph intrinsics partition program reading schedule source storage "
    "tracing transformation values variants",
    "optimizers": "common stepping stock",
    "runtime": "arguments deferred dtypes elementwise elementwise_lowering kernel_call norm "
    "optax_clip policy primitive reduction reporting sharding step trees trust_ratio",
}
RECORDED_BY_PICKLE = {
    "Explanation": "explanation",
    "LaunchCounts": "runtime.backends",
    "LossScaleState": "optimizers.loss_scaling",
    "PackedState": "formats.packed",
    "PerformanceWarning": "runtime.reporting",
    "PrecisionState": "formats.precision",
    "Route": "explanation",
}


@pytest.mark.parametrize("package", NAMED_IN_THE_DOCS)
def test_modules_that_the_docs_named_import(package):
    parent = importlib.import_module(f"jax_mta.{package}")
    for name in NAMED_IN_THE_DOCS[package].split():
        assert importlib.import_module(f"jax_mta.{package}.{name}") is getattr(parent, name)


@pytest.mark.parametrize(("name", "path"), RECORDED_BY_PICKLE.items())
def test_classes_are_where_pickles_look_for_them(name, path):
    assert getattr(importlib.import_module(f"jax_mta.{path}"), name) is getattr(jax_mta, name)


@pytest.mark.parametrize("rate", [0.1, SCHEDULE], ids=["constant", "schedule"])
def test_an_optimizer_that_followed_the_released_docs_still_trains(rate):
    adamax = runpy.run_path(ROOT / "tests/project/released_adamax.py")["adamax"]
    ours = by_kernel(lambda: train_steps(adamax(rate), random_tree(0)))
    assert_close(ours, train_steps(optax.adamax(rate), random_tree(0)))
