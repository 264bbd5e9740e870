"""The docs' examples run, and their links resolve."""

import re

import jax
import pytest
from support import FILE_BLOCK, PAGES, ROOT, run_python

from benchmarks import report


def blocks_in(page):
    return re.findall(r"```python\n(.*?)```", FILE_BLOCK.sub("", page.read_text()), re.DOTALL)


def python_in(page):
    """A page that links to the tour's first step builds on its block."""
    is_sequel = "(tour.md#1-a-plain-step)" in page.read_text()
    start = blocks_in(ROOT / "docs/tour.md")[:1] if is_sequel else []
    return "\n".join(start + blocks_in(page))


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
        assert "<!-- table: " in text
        assert report.rewritten(text) == text, "run `python -m benchmarks.report`"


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
