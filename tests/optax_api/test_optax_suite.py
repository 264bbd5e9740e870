"""The tests in Optax's wheel, with our functions patched in. optax_patch.py does that."""

import pathlib
import re

import optax
import pytest
from support import ROOT, run_python

import jax_mta

pytestmark = [pytest.mark.optax, pytest.mark.long]

OPTAX = pathlib.Path(optax.__file__).parent
NAMES = [name for name in jax_mta.__all__ if hasattr(optax, name) and name != "apply_updates"]
# All of these pass. They would add minutes, and barely touch our code.
EXCLUDED = {
    "_src/linesearch_test.py": "SGD only gives the line search its direction",
    "contrib/_common_test.py": "it tests the optimizers of optax.contrib",
    "contrib/_galore_test.py": "it tests GaLore",
    "losses/_regression_test.py": "it tests losses",
}
# The other files that name any of our functions.
FILES = [
    path.relative_to(OPTAX)
    for path in sorted(OPTAX.rglob("*_test.py"))
    if re.search(rf"\.({'|'.join(NAMES)})\b|'adam'|_muon\.muon", path.read_text())
    and str(path.relative_to(OPTAX)) not in EXCLUDED
]


@pytest.mark.parametrize("folder", sorted({path.parent for path in FILES}), ids=str)
def test_optaxs_own_tests_pass(folder, tmp_path):
    files = [OPTAX / path for path in FILES if path.parent == folder]
    (tmp_path / "pytest.ini").touch()  # Or pytest would find our settings above a .venv.
    options = ["-q", "-p", "optax_patch", "-p", "no:cacheprovider", "-c", "pytest.ini"]
    environment = {"PYTHONPATH": str(ROOT / "tests"), "JAX_PLATFORMS": "cpu"}
    done = run_python("-m", "pytest", *options, *files, cwd=tmp_path, **environment)
    assert done.returncode == 0, done.stdout[-9000:]
    assert re.search(r"jax_mta: .*launches_4k=[1-9]", done.stdout)
