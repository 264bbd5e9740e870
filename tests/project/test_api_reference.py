"""Checks what mkdocstrings makes the API's page from: its list of names, and the docstrings."""

import inspect
import re

import pytest
from support import ROOT

import jax_mta
from jax_mta import foreach

PAGE = (ROOT / "docs/api.md").read_text()
CALLABLES = {
    f"{module.__name__}.{name}": export
    for module in (jax_mta, foreach)
    for name in module.__all__
    if callable(export := getattr(module, name)) and not name.endswith("Warning")
}


def names_in_table(heading):
    section = PAGE.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    first_cells = " ".join(re.findall(r"^\|([^|]*)", section, re.MULTILINE))
    return set(re.findall(r"`(\w+)`", first_cells))


def test_the_page_has_every_public_name_once():
    assert sorted(re.findall(r"^::: jax_mta\.(\w+)$", PAGE, re.MULTILINE)) == sorted(
        jax_mta.__all__
    )


def test_list_operations_without_an_entry_are_named_in_the_modules_docstring():
    """mkdocstrings does not run the code, so it cannot see the functions that a factory makes."""
    made = re.findall(r"^(\w+) = _unary", inspect.getsource(foreach), re.MULTILINE)
    assert made and set(made) <= set(re.findall(r"`(\w+)`", foreach.__doc__))


@pytest.mark.parametrize("name", CALLABLES)
def test_a_docstring_describes_the_real_arguments(name):
    export = CALLABLES[name]
    lists = re.findall(
        r"^(?:Args|Attributes):\n((?: .*\n?)+)", inspect.getdoc(export), re.MULTILINE
    )
    lines = re.findall(r"^    ([\w*, ]+):", "".join(lists), re.MULTILINE)
    described, real = set(re.findall(r"\w+", " ".join(lines))), inspect.signature(export).parameters
    properties = {key for key, value in vars(export).items() if isinstance(value, property)}
    assert described <= {*real, *properties}
    assert set(real) <= described | names_in_table("Common options")


def test_the_page_lists_the_environment_variables():
    patterns = "jax_mta/**/*.py", "ffi/**/*.h", "ffi/**/*.cc", "ffi/**/*.cu"
    code = "\n".join(path.read_text() for pattern in patterns for path in ROOT.glob(pattern))
    reads = re.findall(r'\b(?:environ|getenv)\b(?:(?:\.get\(|\(|\[)\s*"(\w+)")?', code)
    assert all(reads), "the environment is read in a way that this test cannot follow"
    assert names_in_table("Environment variables") == set(reads)
