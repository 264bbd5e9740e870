"""Writes the reference from the docstrings, as Markdown that reads well without MkDocs."""

import argparse
import inspect
import pathlib
import re
import textwrap
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import Any

import griffe

import jax_mta
from jax_mta import foreach

HEAD = """\
<!-- `make reference` writes this page from the docstrings. -->

# Functions and classes

This is the whole public API: [functions](#functions), [classes](#classes) and
[list operations](#list-operations). [Options and errors](api.md) has what the optimizers share,
such as the symbols in their formulas and the slots of their states. The examples assume `jax`,
`jax.numpy as jnp`, `optax` and the names of `jax_mta`.
"""

LIST_OPERATIONS = """\
## List operations

These are in the module `jax_mta.foreach`. [Its page](foreach.md) has an example, and the rules for
donation and dtypes.
"""


def shared_options() -> set[str]:
    page = (pathlib.Path(__file__).parents[1] / "docs/api.md").read_text()
    table = page.partition("\n## Options\n")[2].partition("\n## ")[0]
    return set(re.findall(r"`(\w+)`", " ".join(re.findall(r"^\|([^|]*)", table, re.MULTILINE))))


def exports(module: ModuleType) -> dict[str, Any]:
    names = sorted(module.__all__, key=str.lower)
    return {name: export for name in names if callable(export := getattr(module, name))}


def is_warning(export: Any) -> bool:
    return inspect.isclass(export) and issubclass(export, Warning)


def signature(name: str, export: Any) -> str:
    if is_warning(export):
        return name
    parameters = inspect.signature(export).parameters.values()
    bare = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
    return re.sub(r"<class 'jax.numpy.(\w+)'>", r"jnp.\1", f"{name}{bare}")


def sections(export: Any) -> list[griffe.DocstringSection]:
    text = inspect.getdoc(export) or ""
    # For griffe, a name ends at the first space, and several of ours may share a line.
    text = re.sub(r"^    [\w*, ]+:", lambda names: names[0].replace(", ", ","), text, flags=re.M)
    options = {"returns_multiple_items": False, "returns_named_value": False, "warnings": False}
    return griffe.Docstring(text).parse("google", **options)


def rows_of(described: Iterable[Any]) -> list[tuple[list[str], str]]:
    return [(each.name.replace("*", "").split(","), each.description) for each in described]


def bullets(title: str, rows: Iterable[tuple[Iterable[str], str]]) -> str:
    lines = (f"- `{'`, `'.join(names)}`: {' '.join(text.split())}" for names, text in rows)
    return f"{title}:\n\n" + "\n".join(lines)


def undescribed(name: str, export: Any, rows: list[tuple[list[str], str]]) -> list[str]:
    """Returns the common options that `rows` leave out. Any other mismatch is an error."""
    real, named = inspect.signature(export).parameters, {x for names, _ in rows for x in names}
    properties = {x for x, value in vars(export).items() if isinstance(value, property)}
    rest = [each for each in real if each not in named]
    if wrong := named - set(real) - properties | set(rest) - shared_options():
        raise SystemExit(f"The docstring of {name} and its signature differ in {sorted(wrong)}.")
    return rest


def entry(name: str, export: Any) -> Iterator[str]:
    yield f"### {name.removeprefix('jax_mta.')}"
    yield f"```text\n{textwrap.fill(signature(name, export), 96, subsequent_indent='    ')}\n```"
    is_function = not inspect.isclass(export)
    if is_function and inspect.signature(export).parameters and "Args:\n" not in export.__doc__:
        raise SystemExit(f"The docstring of {name} lists no arguments.")
    for section in sections(export):
        match kind := section.kind.value:
            case "parameters" | "attributes":
                rows = rows_of(section.value)
                yield bullets("Arguments" if kind == "parameters" else "Attributes", rows)
                if undescribed(name, export, rows):
                    yield "The rest are [common options](api.md#options)."
            case "returns":
                yield "Result: " + section.value[0].description
            case "raises":
                rows = [([str(each.annotation)], each.description) for each in section.value]
                yield bullets("Raises", rows)
            case _:
                for each in section.value.split("\n\n"):
                    yield f"```pycon\n{each}\n```" if each.startswith(">>>") else each


def elementwise_table(functions: dict[str, Any]) -> Iterator[str]:
    """These differ only in their first line, so they share one entry."""
    calls_by_summary, names_by_text, results = {}, {}, {}
    for name, function in functions.items():
        summary, arguments, result, *_ = sections(function)
        calls = calls_by_summary.setdefault(summary.value.replace(f".{name}(x)", ".<name>(x)"), [])
        calls.append(f"`{signature(f'foreach.{name}', function)}`")
        results[result.value[0].description] = None
        for names, text in rows_of(arguments.value):
            names_by_text.setdefault(text, {}).update(dict.fromkeys(names))
    yield "### Elementwise functions"
    yield bullets("Arguments", ((names, text) for text, names in names_by_text.items()))
    yield from (f"Result: {result}" for result in results)
    rows = (f"| {', '.join(calls)} | {summary} |" for summary, calls in calls_by_summary.items())
    yield "\n".join(["| Function | Computes |", "|---|---|", *rows])


def page() -> Iterator[str]:
    yield HEAD
    for title, is_class in ("Functions", False), ("Classes", True):
        yield f"## {title}"
        for name, export in exports(jax_mta).items():
            if inspect.isclass(export) == is_class:
                yield from entry(f"jax_mta.{name}", export)
    yield LIST_OPERATIONS
    operations = exports(foreach)
    elementwise = {name: f for name, f in operations.items() if f.__module__ == foreach.__name__}
    yield from elementwise_table(elementwise)
    for name, function in operations.items():
        if name not in elementwise:
            yield from entry(f"foreach.{name}", function)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("page", type=pathlib.Path)
    parser.parse_args().page.write_text("\n\n".join(part.rstrip() for part in page()) + "\n")


if __name__ == "__main__":
    main()
