"""The source stays easy to find one's way in. The order of the layers is `make lint`'s to check."""

import os

import pytest
from support import ROOT

MAX_FILES_IN_A_FOLDER = 16


@pytest.mark.parametrize("top", ["jax_mta", "ffi", "tests"])
def test_no_folder_is_crowded(top):
    counts = {
        folder: sum(not name.startswith(".") for name in files)
        for folder, _, files in os.walk(ROOT / top)
        if "__pycache__" not in folder
    }
    assert counts
    assert {folder: n for folder, n in counts.items() if n > MAX_FILES_IN_A_FOLDER} == {}
