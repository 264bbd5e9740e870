"""Helpers for the tests in `libraries/`, which run the recipes just as the manual prints them."""

import importlib.util
import os
import re

import pytest
from support import ROOT

PAGE = ROOT / "docs/libraries.md"


def marks_for(package):
    """CI names the packages that it has installed, as a skip would hide something there."""
    is_required = package in os.environ.get("JAX_MTA_TEST_LIBRARIES", "").split()
    is_missing = not is_required and not importlib.util.find_spec(package)
    skip = pytest.mark.skipif(is_missing, reason=f"{package} is not installed")
    return [pytest.mark.long, pytest.mark.libraries, skip]


def recipe(heading):
    return re.search(rf"^## {heading}.*?```\w+\n(.*?)```", PAGE.read_text(), re.S | re.M)[1]


def follow(code, **names):
    """Runs the code with these names, and returns all that it has then."""
    exec(code, names)
    return names


def assert_all_in_kernels(explanation):
    assert explanation.calls and not explanation.xla_bytes, explanation
    assert all(route.kernel or "one element" in route.reason for route in explanation.routes)
