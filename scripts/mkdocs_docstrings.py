"""A Griffe extension for what mkdocstrings would misread in our source, which it never imports."""

import ast
import inspect
import re

import griffe


def _adapted(docstring: str) -> str:
    # Several arguments may share a line, and for Griffe a name ends at the first plain space.
    text = re.sub(
        r"^    [\w*, ]+:",
        lambda names: names[0].replace(", ", ",\N{NO-BREAK SPACE}"),
        docstring,
        flags=re.MULTILINE,
    )
    # Markdown would take an example's prompts for quotations.
    return re.sub(r"^>>> .*(\n.+)*", r"```pycon\n\g<0>\n```", text, flags=re.MULTILINE)


class Docstrings(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: object) -> None:
        if obj.docstring:
            obj.docstring.value = _adapted(obj.docstring.value)

    def on_function_instance(self, *, func: griffe.Function, **_: object) -> None:
        """The body of a built-in optimizer returns a recipe, and its caller never sees that."""
        if any(each.callable_path.endswith(".built_in") for each in func.decorators):
            func.returns = "GradientTransformationExtraArgs"

    def on_module_members(
        self, *, node: ast.Module, mod: griffe.Module, agent: griffe.Visitor, **_: object
    ) -> None:
        """Reads `name.__doc__ = "..."`, which is how a partial such as `nadam` gets its text."""
        for statement in node.body:
            match statement:
                case ast.Assign([ast.Attribute(ast.Name(name), "__doc__")], ast.Constant(text)):
                    mod[name].docstring = griffe.Docstring(
                        _adapted(inspect.cleandoc(text)),
                        parent=mod[name],
                        parser=agent.docstring_parser,
                        parser_options=agent.docstring_options,
                    )
