"""The API reference against the code, and the links between the pages."""

import ast
import inspect
import re

import pytest
from support import PAGES, ROOT

import jax_mta

REFERENCE = (ROOT / "docs/api.md").read_text()

# The reference writes an entry with its module, as in `jax_mta.adam(...)` or `foreach.add(...)`.
each_module = pytest.mark.parametrize(
    "module", [jax_mta, jax_mta.foreach], ids=lambda module: module.__name__
)


def entries(module):
    """Each name that is written after the module's, with its parameters or an empty string."""
    prefix = module.__name__.rpartition(".")[2]
    return re.findall(rf"(?:^|`){prefix}\.(\w+)(\([^)]*\))?", REFERENCE, re.MULTILINE)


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
        if callable(export) and export is not jax_mta.PerformanceWarning
    }
    assert {(name, normalized(text)) for name, text in entries(module) if text} == real


def test_reference_lists_the_environment_variables():
    patterns = "jax_mta/**/*.py", "ffi/**/*.h", "ffi/**/*.cc", "ffi/**/*.cu"
    code = "\n".join(path.read_text() for pattern in patterns for path in ROOT.glob(pattern))
    reads = re.findall(r'\b(?:environ|getenv)\b(?:(?:\.get\(|\(|\[)\s*"(\w+)")?', code)
    assert all(reads), "the environment is read in a way that this test cannot follow"

    section = REFERENCE.partition("\n## Environment variables\n")[2].partition("\n## ")[0]
    first_cells = " ".join(re.findall(r"^\|([^|]*)", section, re.MULTILINE))
    assert set(re.findall(r"`(\w+)`", first_cells)) == set(reads)


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    """As GitHub makes them from the headings, where a repeated one gets a number."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    slugs = [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]
    return {f"{slug}-{n}" if n else slug for slug in slugs for n in range(slugs.count(slug))}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    def resolves(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors(target))

    links = re.findall(r"\]\((?!\w+:)([^)\s]+)", re.sub(r"`[^`]*`", "", prose(page)))
    assert [link for link in links if not resolves(link)] == []
