"""The README's table of headline figures, worked out from the performance page's tables."""

from typing import NamedTuple

from page import gpu_of, ratios, tables_in, with_table

REGION = "headlines"


class Headline(NamedTuple):
    subject: str
    region: str  # of the performance page
    row: str
    ours: str  # a column
    rivals: dict[str, str]  # by column, the words for its figure over ours
    position: int = 0  # among a cell's figures


def _kernels(subject: str, region: str) -> Headline:
    rivals = {
        "torch": "{} as fast as eager torch",
        "torch.compile": "{} as fast as `torch.compile`",
    }
    return Headline(subject, region, "geometric mean", "syncnorm", rivals, position=1)


def _graphed(subject: str, region: str, row: str) -> Headline:
    rivals = {
        "torch_sync": "{} as fast as eager `nn.SyncBatchNorm`",
        "torch_sync_graphed": "{} as fast as `nn.SyncBatchNorm` in CUDA graphs",
    }
    return Headline(subject, region, row, "collective_graphed", rivals)


HEADLINES = [
    _graphed(
        "ResNet-50 step with DDP at batch 32, [in CUDA graphs](docs/cuda-graphs.md)",
        "model_steps/graphed",
        "resnet50_b32_ddp",
    ),
    _graphed(
        "The same, with [two options of DDP](docs/cuda-graphs.md#with-ddp) set for every model",
        "model_steps/graphed_lean",
        "resnet50_b32_lean_ddp",
    ),
    Headline(
        "ResNet-50's peak memory, with leaky ReLU and `memory_efficient`",
        "resnet50_step/leaky_relu",
        "(256, 3, 224, 224)",
        "memory_efficient collective",
        {"nn.BatchNorm2d": "`nn.BatchNorm2d` needs {} as much"},
        position=1,
    ),
    Headline(
        "Batch norm kernels",
        "batch_norm_kernels/resnet",
        "geometric mean",
        "syncnorm collective",
        {
            "nn.SyncBatchNorm": "{} as fast as `nn.SyncBatchNorm`",
            "compiled nn.BatchNorm2d": "{} as fast as compiled `nn.BatchNorm2d`",
        },
    ),
    _kernels("GroupNorm kernels, with SiLU", "group_norm_kernels/silu"),
    _kernels("RMSNorm kernels", "row_norm_kernels/RMSNorm"),
    _kernels("LayerNorm kernels", "row_norm_kernels/LayerNorm"),
]


def with_headlines(readme: str, page: str) -> str:
    """A figure that the page lacks, as after `--no-compile`, is left out."""
    tables = tables_in(page)
    table = [["what", "result", "GPU"]]
    for subject, region, row, ours, rivals, position in HEADLINES:
        header, *rows = tables[region]
        chosen = [header, *(each for each in rows if each[0] == row)]
        results = [
            words.format(f"{ratio:.2f}x")
            for rival, words in rivals.items()
            for ratio in ratios(chosen, rival, ours, position).values()
        ]
        if results:
            table.append([subject, "; ".join(results), gpu_of(page, region)])
    return with_table(readme, REGION, table)
