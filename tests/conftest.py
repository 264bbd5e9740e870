import gc
import os
import tempfile

import hypothesis
import jax
import numpy as np
import pytest
import sampling

from jax_mta._base import reporting
from jax_mta._native import hosts
from jax_mta._native.backends import set_kernel_args

pytest.register_assert_rewrite(
    "auto_steps", "meshes", "muon_steps", "soap_steps", "support", "whole_steps"
)

# Tracing makes millions of small objects, which the collector would otherwise walk again and again.
gc.set_threshold(100_000, 20, 100)
# Workers and subprocesses share one GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# One cache of generated kernels for the whole run, apart from the user's.
if "JAX_MTA_CACHE_DIR" not in os.environ:
    _cache = tempfile.TemporaryDirectory()
    os.environ["JAX_MTA_CACHE_DIR"] = _cache.name
# The suite's time goes into compiling Optax's steps, which then run once.
_flags = ["--xla_backend_optimization_level=0"]
if jax.__version_info__ < (0, 11):  # Its older emitters compile in a third of the time.
    _flags.append("--xla_cpu_use_fusion_emitters=false")
jax.config.update("jax_num_cpu_devices", 8)
# With this variable, XLA optimizes and multiplies as it does for users.
if not os.environ.get("JAX_MTA_TEST_XLA_DEFAULTS"):
    os.environ["XLA_FLAGS"] = " ".join([*_flags, os.environ.get("XLA_FLAGS", "")])
    # On a GPU the default has ten bits, so a last bit of a parameter could move a gradient by 1e-4.
    jax.config.update("jax_default_matmul_precision", "highest")

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=15,
    database=None,
    phases=[hypothesis.Phase.generate],  # Shrinking would compile hundreds of steps.
)
hypothesis.settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects.
def pytest_collection_modifyitems(items):
    sampling.mark_the_rest_as_long(items)
    # The longest first, so that no worker is left alone with one at the end.
    items.sort(key=lambda item: not item.get_closest_marker("optax"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("JAX sees no GPU on this machine")


@pytest.fixture(autouse=True)
def forget_warnings():
    reporting._warned.clear()


@pytest.fixture
def kernel_args():
    """Sets what JAX_MTA_KERNEL_ARGS would, for this test."""
    yield set_kernel_args
    set_kernel_args()


@pytest.fixture
def built_in_only(monkeypatch):
    """Sets what JAX_MTA_KERNELS=built-in would, which is as if there were no compiler."""
    monkeypatch.setattr(hosts, "_KERNELS", "built-in")


@pytest.fixture(params=["8 CPUs", pytest.param("1 GPU", marks=pytest.mark.gpu)])
def devices(request):
    return np.reshape(jax.devices("cpu"), (4, 2)) if "CPU" in request.param else [jax.devices()[:1]]
