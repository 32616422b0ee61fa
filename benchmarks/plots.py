"""The plots of kernel times, drawn from the performance page's tables: each over the floor's."""

import itertools
import math
import re

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

import svg
from runs import PublishError, Table

# Each file's panels: a title, and the region that it shows.
PLOTS = {
    "batch-norm.svg": {"Batch norm, on a group of one": "batch_norm_kernels/resnet"},
    "row-norms.svg": {norm: f"row_norm_kernels/{norm}" for norm in ("RMSNorm", "LayerNorm")},
}

# The cases' labels, and each contender's multiples of the floor.
Panel = tuple[list[str], dict[str, list[float]]]

_MULTIPLE = re.compile(r"[\d.]+ \(([\d.]+)\)$")  # a cell's last is forward plus backward
_OUR_STYLES = [("o", "#0072b2"), ("d", "#56b4e9")]
_PEER_STYLES = [
    ("s", "#d55e00"),
    ("^", "#009e73"),
    ("v", "#cc79a7"),
    ("p", "#e69f00"),
    ("h", "#666666"),
]
_TICKS = [1, 1.5, 2, 3, 5, 10, 20, 50, 100]


def multiples(table: Table) -> Panel:
    """Summary rows are left out."""
    rows = [row for row in table[1:] if any(map(_MULTIPLE.search, row))]
    if not rows:
        raise PublishError("a plotted table has no cell with a multiple of the floor")
    floor = [column.startswith("floor") for column in table[0]].index(True)
    series = {
        column: [_multiple_in(row[index]) for row in rows]
        for index, column in enumerate(table[0])
        if index > floor
    }
    return [" ".join(row[:floor]) for row in rows], series


def _multiple_in(cell: str) -> float:
    """A peer's cell is empty for a case that it can't run, and NaN is not drawn."""
    if match := _MULTIPLE.search(cell):
        return float(match[1])
    if cell:
        raise PublishError(f"a plotted cell has no multiple of the floor: {cell!r}")
    return math.nan


def shown(file: str, tables: dict[str, Table]) -> dict[str, Panel]:
    return {title: multiples(tables[region]) for title, region in PLOTS[file].items()}


def draw(file: str, tables: dict[str, Table]) -> str:
    return svg.render(_new_figure, shown(file, tables))


def _new_figure(panels: dict[str, Panel]) -> Figure:
    cases = sum(len(labels) for labels, _ in panels.values())
    figure = Figure(figsize=(8, 0.22 * cases + 0.45 * len(panels) + 0.4), layout="constrained")
    column = figure.subplots(len(panels), sharex=True, squeeze=False)[:, 0]
    for axes, (title, (labels, series)) in zip(column, panels.items(), strict=True):
        _draw_panel(axes, title, labels, series)
    column[-1].set_xlabel("kernel time, forward plus backward, as a multiple of the floor")
    return figure


def _draw_panel(axes: Axes, title: str, labels: list[str], series: dict[str, list[float]]) -> None:
    axes.axvline(1, color="black", linewidth=1, label="floor")
    our_styles, peer_styles = itertools.cycle(_OUR_STYLES), itertools.cycle(_PEER_STYLES)
    for name, values in series.items():
        is_ours = name.startswith("syncnorm")
        marker, colour = next(our_styles if is_ours else peer_styles)
        fill = "full" if is_ours else "none"  # so that a peer close by hides nothing
        axes.plot(values, labels, marker, color=colour, fillstyle=fill, markersize=5, label=name)
    axes.set_xscale("log")
    largest = max(each for values in series.values() for each in values if not math.isnan(each))
    ticks = [tick for tick in _TICKS if tick <= max(largest, axes.get_xlim()[1])]
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_ylim(len(labels) - 0.5, -0.5)
    axes.grid(color="0.9")
    axes.set_title(title, loc="left")
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
