"""Write docs/api.md from the public names' signatures and docstrings.

A docstring is Markdown, followed by any of the sections Args, Attributes, Returns, Raises and
Example, in Google's style. Its first line is its summary, and an indented block is a formula.
"""

import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import syncnorm
import syncnorm.lightning

PAGE = Path(__file__).resolve().parents[1] / "docs/api.md"
INTRODUCTION = """\
<!-- `make docs` writes this page. To change it, edit the docstrings. -->

# API reference

This page explains every public function and layer. Python's `help` shows the same text, as in
`help(syncnorm.convert)`. The examples assume `import syncnorm, torch` and `from torch import nn`.
`syncnorm.__version__` is the installed version, as a string.

In a shape, `N` or `B` counts the samples, `C` the channels and `T` the tokens. LayerNorm and
RMSNorm normalise each *row* of their input, such as a token's `D` features. A *column* is one place
in a row."""

# By full name, with each module's functions before its classes.
PUBLIC = {
    f"{module.__name__}.{name}": member
    for module in (syncnorm, syncnorm.functional, syncnorm.lightning)
    for name in sorted(module.__all__, key=lambda name: inspect.isclass(vars(module)[name]))
    if callable(member := vars(module)[name])
}
ANCHORS = {member.__name__: name.lower().replace(".", "") for name, member in PUBLIC.items()}
SECTION = re.compile(r"^(Args|Attributes|Returns|Raises|Example):\n", re.MULTILINE)
ENTRY = re.compile(r"^(\S+): ", re.MULTILINE)


def methods_of(cls: type) -> dict[str, Any]:
    """The public ones that have a docstring of ours. Those of torch differ between its versions."""
    return {
        name: method
        for name, method in inspect.getmembers(cls, inspect.isfunction)
        if not name.startswith("_") and method.__module__.startswith("syncnorm") and method.__doc__
    }


def parameters_of(member: Any) -> list[inspect.Parameter]:
    """Without annotations, which print differently in each version of Python."""
    parameters = inspect.signature(member).parameters.values()
    return [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]


def fenced_signature(name: str, member: Any) -> str:
    """The fence has no language, since the tests run each Python block as an example."""
    call = f"{name}{inspect.Signature(parameters_of(member))}".replace("'", '"')
    return f"```\n{textwrap.fill(call, 100, subsequent_indent='    ')}\n```"


def linked(text: str, own_name: str) -> str:
    """Public names link to their entries, and the manual's pages to their files."""
    others = "|".join(name for name in ANCHORS if name not in own_name.split("."))
    text = re.sub(f"`({others})`", lambda name: f"[{name[0]}](#{ANCHORS[name[1]]})", text)
    return re.sub(r"docs/([\w-]+\.md)", r"[\1](\1)", text)


def table(head: list[str], rows: list[list[str]]) -> str:
    lines = (f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *rows))
    return "\n".join(lines)


def section(title: str, text: str, name: str, member: Any) -> str:
    if title == "Example":
        return f"```python\n{text}\n```"
    text = linked(text, name)
    if title == "Returns":
        return f"**Returns:** {text}"
    _, *parts = ENTRY.split(text)
    entries = {key: " ".join(value.split()) for key, value in pairs(parts)}
    if title != "Args":
        head = ["attribute", "meaning"] if title == "Attributes" else ["raises", "when"]
        return table(head, [[f"`{key}`", value] for key, value in entries.items()])
    defaults = {
        each.name: f"`{each.default!r}`".replace("'", '"')
        for each in parameters_of(member)
        if each.default is not each.empty
    }
    rows = [[f"`{key}`", defaults.get(key, ""), value] for key, value in entries.items()]
    return table(["argument", "default", "meaning"], rows)


def pairs(items: list[str]) -> Iterator[tuple[str, str]]:
    return zip(items[::2], items[1::2], strict=True)


def entry(heading: str, name: str, member: Any) -> Iterator[str]:
    description, *parts = SECTION.split(inspect.cleandoc(member.__doc__))
    yield f"{heading} `{name}`"
    yield fenced_signature(member.__name__, member)
    yield linked(description.strip(), name)
    for title, text in pairs(parts):
        yield section(title, textwrap.dedent(text).strip(), name, member)


def page() -> str:
    contents = [
        [f"[`{name}`](#{ANCHORS[member.__name__]})", member.__doc__.splitlines()[0]]
        for name, member in PUBLIC.items()
    ]
    blocks = [INTRODUCTION, table(["name", "summary"], contents)]
    for name, member in PUBLIC.items():
        blocks += entry("##", name, member)
        for method_name, method in methods_of(member).items():
            blocks += entry("###", f"{member.__name__}.{method_name}", method)
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
