"""The docs' examples run, and their links resolve."""

import re

import pytest
from support import FILE_BLOCK, PAGES, run_python


def python_in(page):
    text = FILE_BLOCK.sub("", page.read_text())
    return "\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL))


@pytest.mark.parametrize("page", [*filter(python_in, PAGES)], ids=lambda page: page.name)
def test_python_in_the_docs_runs(page):
    done = run_python("-c", python_in(page))
    assert done.returncode == 0 and "PerformanceWarning" not in done.stderr, done.stderr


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
