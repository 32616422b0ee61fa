"""The performance page's plots, drawn from its tables: each case's time over the floor's."""

import hashlib
import io
import itertools
import json
import math
import re

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from runs import PublishError, Table

# Each file's panels: a title, and the region that it shows.
PLOTS = {
    "batch-norm.svg": {"Batch norm, on a group of one": "batch_norm_kernels/resnet"},
    "row-norms.svg": {norm: f"row_norm_kernels/{norm}" for norm in ("RMSNorm", "LayerNorm")},
}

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
# Text as text keeps the files small, and a fixed salt keeps a redrawn one the same.
_SETTINGS = {"svg.fonttype": "none", "svg.hashsalt": "syncnorm", "font.size": 9}


def multiples(table: Table) -> tuple[list[str], dict[str, list[float]]]:
    """The cases' labels, and each contender's multiples of the floor. Summary rows are left out."""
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


def fingerprint(file: str, tables: dict[str, Table]) -> str:
    """Kept in the file, so that a test can tell a stale plot under any version of matplotlib."""
    shown = [multiples(tables[region]) for region in PLOTS[file].values()]
    return hashlib.sha256(json.dumps(shown).encode()).hexdigest()[:16]


def draw(file: str, tables: dict[str, Table]) -> str:
    panels = {title: multiples(tables[region]) for title, region in PLOTS[file].items()}
    cases = sum(len(labels) for labels, _ in panels.values())
    with matplotlib.rc_context(_SETTINGS):  # type: ignore[arg-type]
        figure = Figure(figsize=(8, 0.22 * cases + 0.45 * len(panels) + 0.4), layout="constrained")
        column = figure.subplots(len(panels), sharex=True, squeeze=False)[:, 0]
        for axes, (title, (labels, series)) in zip(column, panels.items(), strict=True):
            _draw_panel(axes, title, labels, series)
        column[-1].set_xlabel("kernel time, forward plus backward, as a multiple of the floor")
        svg = io.StringIO()
        metadata = {"Date": None, "Creator": None, "Identifier": fingerprint(file, tables)}
        figure.savefig(svg, format="svg", metadata=metadata)
    return re.sub(r" +\n", "\n", svg.getvalue())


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
