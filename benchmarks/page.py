"""The marked regions of the performance page, which are the only store of the figures."""

import re
from collections.abc import Iterator

from runs import PublishError, Run, Table, as_line, cells_of

_START, _END = "<!-- table: ", "<!-- end of table -->"
_REGION = re.compile(rf"{_START}(?P<name>\S+) -->\n(?P<body>(?:(?!<!--).)*){_END}", re.DOTALL)
_GPU = re.compile(r"^`.*` on (?:NVIDIA )?(.+?), torch ", re.MULTILINE)
_FIGURE = re.compile(r"\d[\d,]*(?:\.\d+)?")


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
    for name, table in run.tables.items():
        page = with_table(page, name, table, f"\n{run.caption}.\n")
    return page


def with_table(page: str, name: str, table: Table, caption: str = "") -> str:
    header, *rows = table
    lines = "\n".join(map(as_line, [header, ["---"] * len(header), *rows]))
    start, end = _region(page, name).span("body")
    return f"{page[:start]}{lines}\n{caption}{page[end:]}"


def gpu_of(page: str, name: str) -> str:
    if match := _GPU.search(_region(page, name)["body"]):
        return match[1]
    raise PublishError(f"the caption of {name} names no GPU")


def ratios(table: Table, column: str, over: str, position: int = 0) -> dict[str, float]:
    """One column's figure over another's, for each row that has both.

    `position` says which of a cell's figures is meant.
    """
    header, *rows = table
    found = {}
    for row in rows:
        cells = dict(zip(header, row, strict=True))
        pair = [_FIGURE.findall(cells.get(each, "")) for each in (column, over)]
        if all(position < len(figures) for figures in pair):
            above, below = (float(figures[position].replace(",", "")) for figures in pair)
            found[row[0]] = above / below
    return found


def losses(before: str, after: str) -> Iterator[str]:
    """A run without an optional peer drops its column, and one of fewer models drops rows."""
    new = tables_in(after)
    for name, old in tables_in(before).items():
        for kind, labels in _labels_of(old).items():
            if lost := [each for each in labels if each not in _labels_of(new[name])[kind]]:
                yield f"{name} has lost these {kind}: {', '.join(dict.fromkeys(lost))}"


def _region(page: str, name: str) -> re.Match[str]:
    for region in _REGION.finditer(page):
        if region["name"] == name:
            return region
    raise PublishError(f"no region is marked as {name}")


def _labels_of(table: Table) -> dict[str, list[str]]:
    return {"columns": table[0] if table else [], "rows": [row[0] for row in table[1:]]}


def _script_of(region: str) -> str:
    return region.partition("/")[0]
