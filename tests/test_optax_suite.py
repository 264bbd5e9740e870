"""The tests in Optax's wheel, with our functions patched in. optax_patch.py does that."""

import pathlib
import re

import optax
import pytest
from support import ROOT, run_python

import jax_mta

pytestmark = pytest.mark.optax

OPTAX = pathlib.Path(optax.__file__).parent
NAMES = [name for name in jax_mta.__all__ if hasattr(optax, name) and name != "apply_updates"]
# The files that name any of them.
FILES = [
    path.relative_to(OPTAX)
    for path in sorted(OPTAX.rglob("*_test.py"))
    if re.search(rf"\.({'|'.join(NAMES)})\b|'adam'", path.read_text())
]


@pytest.mark.parametrize("folder", sorted({path.parent for path in FILES}), ids=str)
def test_optaxs_own_tests_pass(folder, tmp_path):
    files = [OPTAX / path for path in FILES if path.parent == folder]
    options = ["-q", "-p", "optax_patch", "-p", "no:cacheprovider", "--rootdir", OPTAX]
    environment = {"PYTHONPATH": str(ROOT / "tests"), "JAX_PLATFORMS": "cpu"}
    done = run_python("-m", "pytest", *options, *files, cwd=tmp_path, **environment)
    assert done.returncode == 0, done.stdout[-9000:]
    assert re.search(r"jax_mta: .*launches_4k=[1-9]", done.stdout)
