"""Writes the page of functions from the docstrings, as Markdown that reads well without MkDocs."""

import argparse
import inspect
import pathlib
import re
import textwrap
from collections.abc import Callable, Iterator

import griffe

import jax_mta

HEAD = """\
<!-- `make reference` writes this page from the docstrings. -->

# Functions

The [API reference](api.md) has what these share: the symbols in the formulas, the slots of a state,
and the common options and errors. The examples assume `jax`, `jax.numpy as jnp`, `optax` and the
names of `jax_mta`.
"""


def shared_options() -> set[str]:
    page = (pathlib.Path(__file__).parents[1] / "docs/api.md").read_text()
    table = page.partition("\n## Options\n")[2].partition("\n## ")[0]
    return set(re.findall(r"`(\w+)`", " ".join(re.findall(r"^\|([^|]*)", table, re.MULTILINE))))


def signature(name: str, function: Callable[..., object]) -> str:
    parameters = inspect.signature(function).parameters.values()
    bare = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
    text = re.sub(r"<class 'jax.numpy.(\w+)'>", r"jnp.\1", f"jax_mta.{name}{bare}")
    return "```text\n" + textwrap.fill(text, 96, subsequent_indent="    ") + "\n```"


def bullet(names: list[str], text: str) -> str:
    return "- " + ", ".join(f"`{name}`" for name in names) + ": " + " ".join(text.split())


def arguments(name: str, described: list[griffe.DocstringParameter]) -> str:
    rows = [(each.name.replace("*", "").split(","), each.description) for each in described]
    real, named = inspect.signature(getattr(jax_mta, name)).parameters, set()
    for names, _ in rows:
        named.update(names)
    rest = [each for each in real if each not in named]
    if wrong := named - set(real) | set(rest) - shared_options():
        raise SystemExit(f"The docstring of {name} and its signature differ in {sorted(wrong)}.")
    rows += [(rest, "[Common options](api.md#options).")] if rest else []
    return "Arguments:\n\n" + "\n".join(bullet(*row) for row in rows)


def paragraphs(name: str, function: Callable[..., object]) -> Iterator[str]:
    yield f"## {name}"
    yield signature(name, function)
    text = inspect.getdoc(function) or ""
    if inspect.signature(function).parameters and "\nArgs:\n" not in text:
        raise SystemExit(f"The docstring of {name} lists no arguments.")
    # For griffe, a name ends at the first space, and several of ours may share a line.
    text = re.sub(r"^    [\w*, ]+:", lambda names: names[0].replace(", ", ","), text, flags=re.M)
    options = {"returns_multiple_items": False, "returns_named_value": False, "warnings": False}
    for section in griffe.Docstring(text).parse("google", **options):
        match section.kind.value:
            case "parameters":
                yield arguments(name, section.value)
            case "returns":
                yield "Result: " + section.value[0].description
            case "raises":
                rows = (bullet([str(each.annotation)], each.description) for each in section.value)
                yield "Raises:\n\n" + "\n".join(rows)
            case _:
                for each in section.value.split("\n\n"):
                    yield f"```pycon\n{each}\n```" if each.startswith(">>>") else each


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("page", type=pathlib.Path)
    page, parts = parser.parse_args().page, [HEAD.rstrip()]
    for name in sorted(jax_mta.__all__, key=str.lower):
        export = getattr(jax_mta, name)
        # The other classes only hold results, and the API reference has their fields.
        if callable(export) and (not inspect.isclass(export) or export is jax_mta.MultiSteps):
            parts += paragraphs(name, export)
    page.write_text("\n\n".join(parts) + "\n")


if __name__ == "__main__":
    main()
