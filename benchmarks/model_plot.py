"""The plot of whole models' speed-ups, drawn from the performance page's tables."""

from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure

import svg
from page import gpu_of, ratios, tables_in

FILE = "models.svg"

# A family's name, its region of the page, and the variant that is its converted model.
FAMILIES = [
    ("batch norm", "model_steps/batch_norm", "collective"),
    ("group norm", "model_steps/group_norms", "autocast"),
    ("LayerNorm, RMSNorm", "model_steps/other_norms", "autocast"),
]
# A panel's title, its baseline, and the ending of the converted variant's name.
PANELS = [
    ("Eager,\nagainst unconverted", "torch", ""),
    ("Compiled,\nagainst compiled unconverted", "torch_compiled", "_compiled"),
    ("Eager,\nagainst nn.SyncBatchNorm", "torch_sync", ""),
]

_FASTER, _SLOWER = "#0072b2", "#d55e00"
_NOTE = """\
Left of the line is slower.

Unconverted batch norms don't
synchronise. Converted ones make
every all-reduce call."""


class Family(NamedTuple):
    name: str
    gpu: str
    models: list[str]
    speed_ups: list[dict[str, float]]  # for each panel, by model


def shown(page: str) -> list[Family]:
    tables = tables_in(page)
    return [
        Family(
            name,
            gpu_of(page, region),
            [row[0] for row in tables[region][1:]],
            [ratios(tables[region], baseline, ours + ending) for _, baseline, ending in PANELS],
        )
        for name, region, ours in FAMILIES
    ]


def draw(page: str) -> str:
    return svg.render(_new_figure, shown(page))


def _new_figure(families: list[Family]) -> Figure:
    sizes = [len(family.models) for family in families]
    figure = Figure(figsize=(9, 0.19 * sum(sizes) + 1.05), layout="constrained")
    grid = figure.subplots(
        len(families), len(PANELS), sharex=True, sharey="row", height_ratios=sizes
    )
    for row, family in zip(grid, families, strict=True):
        for axes, speed_ups in zip(row, family.speed_ups, strict=True):
            _draw_bars(axes, family.models, speed_ups)
        row[0].set_ylabel(family.name.replace(", ", ",\n"), rotation=0, ha="right", va="center")
    figure.align_ylabels()
    for axes, (title, _, _) in zip(grid[0], PANELS, strict=True):
        axes.set_title(title, loc="left", fontsize="medium")

    # One scale for all panels, with room for the bars' labels.
    values = [1, *(each for f in families for panel in f.speed_ups for each in panel.values())]
    grid[0, 0].set_xlim(min(values) / 1.45, max(values) * 1.45)
    grid[-1, -1].text(0, 0.5, _NOTE, transform=grid[-1, -1].transAxes, va="center", color="0.3")
    figure.suptitle(f"Speed-up of a training step after convert: one rank, {_gpus(families)}")
    return figure


def _draw_bars(axes: Axes, models: list[str], speed_ups: dict[str, float]) -> None:
    """The scale is logarithmic, so that twice as slow is as long a bar as twice as fast."""
    values = [round(each, 2) for each in speed_ups.values()]
    bars = axes.barh(
        [models.index(model) for model in speed_ups],
        [value - 1 for value in values],
        left=1,
        height=0.7,
        color=[_SLOWER if value < 1 else _FASTER for value in values],
    )
    labels = axes.bar_label(bars, [f"{value:.2f}x" for value in values], padding=3)
    for label, value in zip(labels, values, strict=True):
        label.set_color(_SLOWER if value < 1 else "black")
    axes.set_xscale("log")
    axes.set_yticks(range(len(models)), models)
    axes.set_ylim(len(models) - 0.5, -0.5)
    axes.xaxis.set_visible(False)
    axes.tick_params(left=False)
    axes.spines[:].set_visible(False)
    if speed_ups:
        axes.set_facecolor("0.96")
        axes.axvline(1, color="black", linewidth=1)


def _gpus(families: list[Family]) -> str:
    names: dict[str, list[str]] = {}
    for family in families:
        names.setdefault(family.gpu, []).append(family.name)
    if len(names) == 1:
        return f"on {families[0].gpu}"
    return "on\n" + " and ".join(f"{gpu} ({', '.join(each)})" for gpu, each in names.items())
