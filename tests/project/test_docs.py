"""The docs' examples run, and their figures are the measured ones. `make docs` checks links."""

import re

import jax
import pytest
from support import FILE_BLOCK, PAGES, ROOT, run_python

from benchmarks import report, timing_tables


def blocks_in(page):
    return re.findall(r"```python\n(.*?)```", FILE_BLOCK.sub("", page.read_text()), re.DOTALL)


def python_in(page):
    """A page that links to the tour's first step builds on its block."""
    is_sequel = "(tour.md#1-a-plain-step)" in page.read_text()
    start = blocks_in(ROOT / "docs/tour.md")[:1] if is_sequel else []
    return "\n".join(start + blocks_in(page))


@pytest.mark.sampled(3)
@pytest.mark.docs
@pytest.mark.parametrize("page", [*filter(blocks_in, PAGES)], ids=lambda page: page.name)
def test_python_in_the_docs_runs(page):
    settings = dict(re.findall(r"`(JAX_NUM_CPU_DEVICES)=(\d+)`", page.read_text()))
    done = run_python("-c", python_in(page), **settings)
    assert done.returncode == 0 and "PerformanceWarning" not in done.stderr, done.stderr
    if jax.default_backend() == "cpu":  # Where the pages' tables from `explain` were printed.
        for table in re.findall(r"```text\n(function  .*?)```", page.read_text(), re.DOTALL):
            assert table in done.stdout


def test_the_tables_of_figures_are_those_of_the_raw_results():
    for page in report.PAGES:
        text = page.read_text()
        assert "<!-- report: " in text
        assert report.rewritten(text) == text, "run `python -m benchmarks.report`"


def test_a_table_leaves_out_what_the_run_lacks():
    times = {"adamw/resnet50 optax": 30, "adamw/resnet50 jax_mta": 20, "sgd/resnet50 optax": 10}
    rows = [
        {"case": name.split()[0], "contender": name.split()[1], "wall_us": time}
        for name, time in times.items()
    ]
    lines = timing_tables.measured({"rows": rows}, timing_tables.ON_A_CPU)
    assert list(timing_tables.brief(lines))[1:] == [["AdamW", "30", "20", "1.50"]]


def words_in(page):
    """Headings and tables count. Code blocks, comments and the targets of links do not."""
    others = r"^```.*?^```|^:::.*?$|<!--.*?-->|(?<=\])\(.*?\)"
    prose = re.sub(others, "", page.read_text(), flags=re.DOTALL | re.MULTILINE)
    return sum(bool(re.search(r"\w", word)) for word in prose.split())


def test_the_manual_is_short_enough_to_finish():
    assert sum(words_in(page) for page in PAGES if page.name != "CONTRIBUTING.md") <= 14_000
