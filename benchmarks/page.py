"""The marked regions of the performance page, which are the only store of the figures."""

import re
from collections.abc import Iterator

from runs import PublishError, Run, Table, as_line, cells_of

_START, _END = "<!-- table: ", "<!-- end of table -->"
_REGION = re.compile(rf"{_START}(?P<name>\S+) -->\n(?P<body>(?:(?!<!--).)*){_END}", re.DOTALL)


def tables_in(page: str) -> dict[str, Table]:
    """By their region's name: the script's, and after a slash the table's own, if it has one."""
    tables = {}
    for name, body in _REGION.findall(page):
        rows = [cells_of(line) for line in body.splitlines() if line.startswith("|")]
        tables[name] = rows[:1] + rows[2:]
    if not len(tables) == page.count(_START) == page.count(_END):
        raise PublishError("a region of the page lacks a marker, or two have one name")
    return tables


def scripts_in(page: str) -> list[str]:
    return list(dict.fromkeys(map(_script_of, tables_in(page))))


def with_run(page: str, run: Run) -> str:
    """The regions that the run didn't print stay as they are, each with its own caption."""
    regions = {name for name in tables_in(page) if _script_of(name) == run.script}
    printed = run.tables.keys()
    if empty := [name for name, table in run.tables.items() if len(table) < 2]:
        raise PublishError(f"{', '.join(empty)} has no rows")
    if not printed or not printed <= regions:
        raise PublishError(
            f"{run.script} printed {sorted(printed)}, but the page has regions {sorted(regions)}"
        )

    def refill(region: re.Match[str]) -> str:
        if region["name"] not in printed:
            return region[0]
        header, *rows = run.tables[region["name"]]
        lines = "\n".join(map(as_line, [header, ["---"] * len(header), *rows]))
        return f"{_START}{region['name']} -->\n{lines}\n\n{run.caption}.\n{_END}"

    return _REGION.sub(refill, page)


def losses(before: str, after: str) -> Iterator[str]:
    """A run without an optional peer drops its column, and one of fewer models drops rows."""
    new = tables_in(after)
    for name, old in tables_in(before).items():
        for kind, labels in _labels_of(old).items():
            if lost := [each for each in labels if each not in _labels_of(new[name])[kind]]:
                yield f"{name} has lost these {kind}: {', '.join(dict.fromkeys(lost))}"


def _labels_of(table: Table) -> dict[str, list[str]]:
    return {"columns": table[0] if table else [], "rows": [row[0] for row in table[1:]]}


def _script_of(region: str) -> str:
    return region.partition("/")[0]
