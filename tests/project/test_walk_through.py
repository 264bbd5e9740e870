"""The docs' "Adding an optimizer", followed in a copy of the project."""

import shutil

import pytest
from building import build, cmake, configure
from support import ALL_OPS, FILE_BLOCK, ROOT, run_python

CHECK = """
import doctest, optax, jax_mta
from jax_mta._optax.optimizers import yogi
from support import assert_close, by_kernel, random_tree, train_steps

ours = by_kernel(lambda: train_steps(jax_mta.yogi(0.1), random_tree(0)))
assert_close(ours, train_steps(optax.yogi(0.1), random_tree(0)))
assert doctest.testmod(yogi) == (0, 3)
"""


@pytest.mark.long
@pytest.mark.build
def test_the_walk_through_adds_an_optimizer(tmp_path):
    for folder in "cmake", "ffi", "jax_mta":
        shutil.copytree(ROOT / folder, tmp_path / folder)
    shutil.copy(ROOT / "CMakeLists.txt", tmp_path)
    for name, code in FILE_BLOCK.findall((ROOT / "docs/architecture.md").read_text()):
        with (tmp_path / name).open("a") as file:
            file.write(code)
    done = run_python("-m", "jax_mta._headers", cwd=tmp_path)
    assert done.returncode == 0, done.stderr

    others = ",".join(set(ALL_OPS) - {"generated"})
    configure(tmp_path / "build", source=tmp_path, JAX_MTA_DISABLE_OPS=others)
    build(tmp_path / "build", "all")
    cmake("--install", tmp_path / "build", "--prefix", tmp_path)
    done = run_python("-c", CHECK, cwd=tmp_path, PYTHONPATH=str(ROOT / "tests"))
    assert done.returncode == 0 and "PerformanceWarning" not in done.stderr, done.stderr
