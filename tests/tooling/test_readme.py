"""Each of the README's figures is a rounding of one cell of the performance page."""

import re
from typing import NamedTuple

import pytest

from page import tables_in
from runs import cells_of
from tests.support.jobs import ROOT

README = (ROOT / "README.md").read_text()
TABLES = tables_in((ROOT / "docs/performance.md").read_text())

# Digits that are no part of a name, as those of H100 and ResNet-50 are.
NUMBER = r"(?<![\w.,-])\d+(?:,\d{3})*(?:\.\d+)?"
UNIT = r" ?(?:%|(?:x|times|[µm]?s|[kKMG]i?B)\b)"


class Source(NamedTuple):
    table: str  # the name of its region in the performance page
    row: str
    column: str
    position: int = 0  # among the cell's numbers

    def value(self):
        header, *rows = TABLES[self.table]
        (row,) = (row for row in rows if row[0] == self.row)
        return float(numbers_in(row[header.index(self.column)])[self.position])


def step_times(batch, *columns):
    return [Source("model_steps/batch_norm", f"resnet50_b{batch}", each) for each in columns]


def ddp_step_times(*columns):
    return [Source("model_steps/graphed", "resnet50_b32_ddp", each) for each in columns]


def peak_memory(column):
    return [Source("resnet50_step/leaky_relu", "(256, 3, 224, 224)", column, position=1)]


def batch_norm_means(*columns):
    return [Source("batch_norm_kernels/resnet", "geometric mean", each) for each in columns]


def unet_step_times(*columns):
    return [Source("model_steps/group_norms", "unet_b32", each) for each in columns]


def dit_step_times(*columns):
    return [Source("model_steps/other_norms", "dit_b16", each) for each in columns]


def kernel_means(table, *columns):
    """Of forward plus backward, which follows forward alone in each cell."""
    return [Source(table, "geometric mean", each, position=1) for each in columns]


# By the README's row and column, the sources of that cell's figures, from left to right.
SOURCES = {
    "ResNet-50 step at batch 128, fused": {
        "syncnorm": step_times(128, "collective", "peer"),
        "torch": step_times(128, "torch_sync", "torch"),
    },
    "the same at batch 32, where the host sets the pace": {
        "syncnorm": step_times(32, "collective", "peer"),
        "torch": step_times(32, "torch_sync", "torch"),
    },
    "at batch 32 with DDP and an optimiser": {
        "syncnorm": ddp_step_times("collective", "collective_graphed"),
        "torch": ddp_step_times("torch_sync", "torch_sync_graphed"),
    },
    'a diffusion UNet step, fused, with `out_dtype="autocast"`': {
        "syncnorm": unet_step_times("autocast", "autocast_compiled"),
        "torch": unet_step_times("torch", "torch_compiled"),
    },
    "a diffusion transformer's step, likewise, on an H200": {
        "syncnorm": dit_step_times("autocast", "autocast_compiled"),
        "torch": dit_step_times("torch", "torch_compiled"),
    },
    "peak memory at batch 256, with leaky ReLU and `memory_efficient`": {
        "syncnorm": peak_memory("memory_efficient collective"),
        "torch": peak_memory("nn.BatchNorm2d"),
    },
    "batch norm kernels": {
        "syncnorm": batch_norm_means("syncnorm collective", "syncnorm peer"),
        "torch": batch_norm_means("nn.SyncBatchNorm", "compiled nn.BatchNorm2d"),
    },
    "GroupNorm with SiLU, kernels": {
        "syncnorm": kernel_means("group_norm_kernels/silu", "syncnorm"),
        "torch": kernel_means("group_norm_kernels/silu", "torch", "torch.compile"),
    },
    "RMSNorm kernels, on an H200": {
        "syncnorm": kernel_means("row_norm_kernels/RMSNorm", "syncnorm"),
        "torch": kernel_means("row_norm_kernels/RMSNorm", "torch", "torch.compile"),
    },
    "LayerNorm kernels, on an H200": {
        "syncnorm": kernel_means("row_norm_kernels/LayerNorm", "syncnorm"),
        "torch": kernel_means("row_norm_kernels/LayerNorm", "torch", "torch.compile"),
    },
}


def numbers_in(text):
    return [number.replace(",", "") for number in re.findall(NUMBER, text)]


def check_figures(readme):
    section = readme.split("\n## Speed\n")[1].split("\n## ")[0]
    lines = [line for line in section.splitlines() if line.startswith("|")]
    prose = [line for line in section.splitlines() if line not in lines]
    untied = numbers_in("\n".join(prose)) + re.findall(NUMBER + UNIT, readme.replace(section, ""))
    assert untied == [], "a figure outside the table has no source"

    (_, *columns), _, *rows = map(cells_of, lines)
    assert sorted(row[0] for row in rows) == sorted(SOURCES), "each row needs its sources"
    for row, *cells in rows:
        for column, cell in zip(columns, cells, strict=True):
            figures, sources = numbers_in(cell), SOURCES[row].get(column, [])
            assert len(figures) == len(sources), f"{row}, {column}: each figure needs one source"
            for figure, source in zip(figures, sources, strict=True):
                digits = len(figure.partition(".")[2])
                assert figure == f"{source.value():.{digits}f}", f"{row}, {column}: see {source}"


def test_the_readmes_figures_are_roundings_of_the_performance_pages():
    check_figures(README)


@pytest.mark.parametrize(
    ("pattern", "replacement", "complaint"),
    [
        pytest.param(r"eager (\S+); compiled (\S+)", r"eager \2; compiled \1", "see", id="swap"),
        pytest.param(r"x floor \|", "x floor; 2 fused |", "needs one source", id="new figure"),
        pytest.param(r"(?=\| RMSNorm)", "| new | 1.5 | 2 |\n", "needs its sources", id="new row"),
        pytest.param(r"(?=\n## Limits)", "It wins 16 of 16.\n", "no source", id="in the prose"),
        pytest.param(r"(?=\n## Speed)", "It is 2.4x as fast.\n", "no source", id="elsewhere"),
    ],
)
def test_a_wrong_or_untied_figure_fails(pattern, replacement, complaint):
    with pytest.raises(AssertionError, match=complaint):
        check_figures(re.sub(pattern, replacement, README, count=1))
