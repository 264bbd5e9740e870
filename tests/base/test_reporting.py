"""The log, and the check that most other tests rely on to know that kernels ran."""

import logging

import jax.numpy as jnp
import pytest
from support import by_kernel, first_step

import jax_mta


def step_with_a_kernel_and_a_reference():
    tree = [jnp.ones(3), jnp.ones(3, jnp.complex64)]
    return first_step(jax_mta.sgd(0.1), tree, tree)


def test_each_route_is_logged_with_its_op(caplog):
    with caplog.at_level(logging.INFO, "jax_mta"):
        step_with_a_kernel_and_a_reference()
    assert len(caplog.messages) == 2 and all("sgd" in message for message in caplog.messages)
    assert "complex64" in caplog.text


def test_by_kernel_notices_a_reference_and_a_missing_kernel():
    with pytest.raises(AssertionError, match="took the reference"):
        by_kernel(step_with_a_kernel_and_a_reference)
    with pytest.raises(AssertionError, match="no kernel ran"):
        by_kernel(lambda: None)
