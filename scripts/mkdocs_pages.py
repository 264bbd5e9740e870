"""An MkDocs hook that puts the root's pages into the site, so that their links are checked too."""

import pathlib

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = pathlib.Path(__file__).parents[1]


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for name in "README.md", "CONTRIBUTING.md":
        files.append(File.generated(config, name, abs_src_path=str(ROOT / name)))
    return files


def on_page_markdown(markdown: str, **_: object) -> str:
    """In the site, all pages are in one folder."""
    return markdown.replace("](docs/", "](").replace("](../", "](")
