"""The README's figures and its plot come from the performance page's tables."""

import re

import pytest

import model_plot
import svg
from headlines import HEADLINES, REGION, with_headlines
from page import tables_in, with_table
from tests.support.jobs import ROOT

README = (ROOT / "README.md").read_text()
PAGE = (ROOT / "docs/performance.md").read_text()

FIGURE = r"\b\d+(?:\.\d+)? ?(?:%|(?:x|times|[µm]?s|[kKMG]i?B)\b)"
REDRAW = "run: python benchmarks/publish.py --redraw"


def page_with(region, *table):
    return with_table(PAGE, region, list(table), "\n`a.py` on NVIDIA X1, torch 1.2, CUDA 3.4.\n")


def test_the_headlines_are_those_of_the_performance_page():
    assert with_headlines(README, PAGE) == README, REDRAW


def test_the_page_has_every_figure_that_the_headlines_ask_for():
    """A renamed row or column would otherwise drop out of the README without a word."""
    _, *rows = tables_in(README)[REGION]
    figures = [len(re.findall(FIGURE, result)) for _, result, _ in rows]
    assert figures == [len(headline.rivals) for headline in HEADLINES]


def test_no_figure_stands_outside_the_headlines():
    assert re.findall(FIGURE, with_table(README, REGION, [["nothing"]])) == []


@pytest.mark.parametrize(
    ("region", "table", "results"),
    [
        (
            "row_norm_kernels/RMSNorm",
            [
                ["shape", "syncnorm", "torch", "torch.compile"],
                ["(8, 8)", "1.0 (1.00) / 1.0 (1.00)", "9.0 (9.00) / 9.0 (9.00)", ""],
                ["geometric mean", "**1.100 / 2.000**", "**7.000 / 5.000**", "**1.300 / 1.500**"],
            ],
            ["2.50x as fast as eager torch; 0.75x as fast as `torch.compile`"],
        ),
        (
            "row_norm_kernels/RMSNorm",
            [["shape", "syncnorm", "torch"], ["geometric mean", "**1 / 2**", "**7 / 5**"]],
            ["2.50x as fast as eager torch"],
        ),
        (
            "resnet50_step/leaky_relu",
            [
                ["input", "nn.BatchNorm2d", "memory_efficient collective"],
                ["(256, 3, 224, 224)", "9.0 ms, 1,200.0 MiB", "1.0 ms, 800.0 MiB"],
            ],
            ["`nn.BatchNorm2d` needs 1.50x as much"],
        ),
        ("model_steps/graphed", [["model", "torch_sync"], ["another", "1.0 / 1.0"]], []),
    ],
    ids=["a gain and a loss", "a missing column", "memory", "a missing row"],
)
def test_a_headline_divides_the_rivals_figure_by_ours(region, table, results):
    rows = tables_in(with_headlines(README, page_with(region, *table)))[REGION]
    assert [result for _, result, gpu in rows if gpu == "X1"] == results


def test_the_plot_is_that_of_the_performance_page():
    plot = (ROOT / "docs" / model_plot.FILE).read_text()
    assert svg.fingerprint(model_plot.shown(PAGE)) in plot, REDRAW


def test_the_plot_has_every_model_eager_and_compiled():
    for family in model_plot.shown(PAGE):
        eager, compiled, _ = family.speed_ups
        assert list(eager) == list(compiled) == family.models


def test_the_plot_divides_each_baselines_wall_clock_time_by_ours():
    times = {"torch": 3, "torch_sync": 8, "collective": 4, "peer": 1}
    times |= {"torch_compiled": 2.5, "collective_compiled": 2}
    row = ["net", *(f"{time} / 1.00 / 1,000" for time in times.values())]
    page = page_with("model_steps/batch_norm", ["model", *times], row)
    assert model_plot.shown(page)[0].speed_ups == [{"net": 0.75}, {"net": 1.25}, {"net": 2}]
    plot = model_plot.draw(page)
    assert all(words in plot for words in (">0.75x<", "one rank", "X1 (batch norm)"))
