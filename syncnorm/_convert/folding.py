"""Laying out the report's rows so that they fit a screen: layers that are alike share a row."""

import itertools
import re
import textwrap
from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple

_HEIGHT, _WIDTH = 39, 120  # the report adds a line of totals
_NAME_WIDTH, _CLASS_WIDTH = 34, 28
_ROWS_FOR_A_REASON = 6
_RUN_OUR_CODE = ("converted", "fused", "native")
_VARIOUS = "various: see the report on a part of the model"


class Row(NamedTuple):
    layer: str
    cls: str
    status: str
    why: str


# Rows that say the same are folded if their names agree in one of these: the first that fits.
_LIKENESSES: tuple[Callable[[Row], object], ...] = (
    lambda row: (row.cls, re.sub(r"\d+(?=.*\.)|(?<![^._])\d+$", "*", row.layer)),
    lambda row: (row.cls, re.sub(r"\d+", "*", row.layer)),
    lambda row: (row.cls, re.sub(r"\d+", "*", row.layer.rpartition(".")[2])),
    lambda row: row.cls,
)


def table(rows: list[Row]) -> list[str]:
    """Its lines. The rarest reasons give way to fit, but never that of a layer that was left."""
    reasons = Counter((row.status, row.why) for row in rows if row.status in _RUN_OUR_CODE)
    lines = _fitted(rows)
    for count in reversed(range(min(len(reasons), _HEIGHT))):
        if len(lines) <= _HEIGHT:
            break
        rare = reasons.keys() - dict(reasons.most_common(count))
        lines = _fitted(
            [r._replace(why=_VARIOUS) if (r.status, r.why) in rare else r for r in rows]
        )
    return lines


def _fitted(rows: list[Row]) -> list[str]:
    places = {row: place for place, row in enumerate(rows)}
    alike = _grouped(rows, lambda row: (row.status, row.why))
    for most in range(_ROWS_FOR_A_REASON, -1, -1):
        groups = [group for each in alike for group in _at_most(most, each)]
        groups.sort(key=lambda group: places[group[0]])
        lines = _lines([Row("layer", "class", "status", "why"), *map(_folded, groups)])
        if len(lines) <= _HEIGHT:
            break
    return lines


def _at_most(most: int, rows: list[Row]) -> list[list[Row]]:
    """Classes share a row only as a last resort."""
    for likeness in _LIKENESSES:
        groups = _grouped(rows, likeness)
        if len(groups) <= most and len(groups) == len({_label(each) for each in groups}):
            break
    return groups if most else [rows]


def _grouped(rows: Iterable[Row], key: Callable[[Row], object]) -> list[list[Row]]:
    groups: dict[object, list[Row]] = {}
    for row in rows:
        groups.setdefault(key(row), []).append(row)
    return list(groups.values())


def _folded(rows: list[Row]) -> Row:
    layer, cls = _label(rows)
    return rows[0]._replace(layer=f"{layer} ({len(rows)})" if rows[1:] else layer, cls=cls)


def _label(rows: list[Row]) -> tuple[str, str]:
    names = [row.layer for row in rows]
    layer = _shortened(_pattern(names))
    if not layer.strip("*."):  # it would say nothing
        listed = (", ".join([*names[:count], "..."][: len(names)]) for count in (3, 2, 1))
        layer = next((each for each in listed if len(each) <= _NAME_WIDTH), layer)
    cls = ", ".join(dict.fromkeys(row.cls for row in rows))
    return layer, cls if len(cls) <= _CLASS_WIDTH else f"{cls[: _CLASS_WIDTH - 3]}..."


def _pattern(names: list[str]) -> str:
    """With shell wildcards, as `include` and `exclude` take them. It matches all the names."""
    split = [re.findall(r"\d+|\.|[^\d.]+", name) for name in names]
    if len({re.sub(r"\d+", "0", name) for name in names}) == 1:
        return "".join(each[0] if len(set(each)) == 1 else "*" for each in zip(*split, strict=True))
    start = _common_start(split)
    end = _common_start([each[len(start) :][::-1] for each in split])[::-1]
    return "".join([*start, "*", *end])


def _common_start(lists: list[list[str]]) -> list[str]:
    columns = zip(*lists, strict=False)
    return [each[0] for each in itertools.takewhile(lambda each: len(set(each)) == 1, columns)]


def _shortened(pattern: str) -> str:
    """A wildcard takes the place of its middle, in whole parts of the name where it can."""
    if len(pattern) <= _NAME_WIDTH:
        return pattern
    start = re.sub(r"(?<=\.)[^.]*$", "", pattern[: _NAME_WIDTH // 3])
    end = re.sub(r"^[^.]*(?=\.)", "", pattern[len(start) + 1 - _NAME_WIDTH :])
    return re.sub(r"\*(\.?\*)+", "*", f"{start}*{end}")


def _lines(rows: list[Row]) -> list[str]:
    *widths, _ = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = []
    for row in rows:
        start = "".join(cell.ljust(width + 2) for cell, width in zip(row, widths, strict=False))
        indent = " " * len(start)
        lines += textwrap.wrap(row.why, _WIDTH, initial_indent=start, subsequent_indent=indent)
    return lines
