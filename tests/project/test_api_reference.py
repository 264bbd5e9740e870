"""Checks the API reference. The expected names and signatures come from the code."""

import ast
import inspect
import re

import pytest
from support import ROOT, run_python

import jax_mta

FUNCTIONS = (ROOT / "docs/functions.md").read_text()

# The reference writes an entry with its module, as in `jax_mta.adam(...)` or `foreach.add(...)`.
each_module = pytest.mark.parametrize(
    "module", [jax_mta, jax_mta.foreach], ids=lambda module: module.__name__
)


def entries(module):
    """Each name that is written after the module's, with its parameters or an empty string."""
    prefix = module.__name__.rpartition(".")[2]
    return re.findall(
        rf"(?:^|`){prefix}\.(\w+)(\((?:[^()]|\([^()]*\))*\))?", FUNCTIONS, re.MULTILINE
    )


def normalized(parameters):
    return ast.unparse(ast.parse(f"def f{parameters}: ...").body[0].args)


def real_parameters(function):
    parameters = inspect.signature(function).parameters.values()
    bare = [parameter.replace(annotation=parameter.empty) for parameter in parameters]
    return normalized(re.sub(r"<class 'jax.numpy.(\w+)'>", r"jnp.\1", str(inspect.Signature(bare))))


@each_module
def test_reference_names_the_exports_and_nothing_else(module):
    assert {name for name, _ in entries(module)} == set(module.__all__)


@each_module
def test_reference_has_the_real_signatures(module):
    exports = {name: getattr(module, name) for name in module.__all__}
    real = {
        (name, real_parameters(export))
        for name, export in exports.items()
        if callable(export) and not name.endswith("Warning")
    }
    assert {(name, normalized(text)) for name, text in entries(module) if text} == real


def test_the_page_of_functions_is_what_the_docstrings_give(tmp_path):
    pytest.importorskip("griffe")
    done = run_python(ROOT / "scripts/reference.py", tmp_path / "page.md")
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "page.md").read_text() == FUNCTIONS, "run `make reference`"


def test_reference_lists_the_environment_variables():
    patterns = "jax_mta/**/*.py", "ffi/**/*.h", "ffi/**/*.cc", "ffi/**/*.cu"
    code = "\n".join(path.read_text() for pattern in patterns for path in ROOT.glob(pattern))
    reads = re.findall(r'\b(?:environ|getenv)\b(?:(?:\.get\(|\(|\[)\s*"(\w+)")?', code)
    assert all(reads), "the environment is read in a way that this test cannot follow"

    page = (ROOT / "docs/api.md").read_text()
    section = page.partition("\n## Environment variables\n")[2].partition("\n## ")[0]
    first_cells = " ".join(re.findall(r"^\|([^|]*)", section, re.MULTILINE))
    assert set(re.findall(r"`(\w+)`", first_cells)) == set(reads)
