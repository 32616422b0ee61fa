"""Networks of mmcv's ConvModule, for the fusion survey.

OpenMMLab's own models are in other packages, so these are small stand-ins with their usual blocks.
"""

import itertools
from typing import Any

from mmcv.cnn import ConvModule, DepthwiseSeparableConvModule
from torch import Tensor, nn

WIDTHS = 16, 32, 64, 128, 256


def _layers(activation: str) -> dict[str, Any]:
    return {"norm_cfg": {"type": "BN"}, "act_cfg": {"type": activation}}


class Residual(nn.Module):
    def __init__(self, *layers: nn.Module) -> None:
        super().__init__()
        self.conv = nn.Sequential(*layers)

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = x + self.conv(x)
        return output


def darknet(activation: str) -> nn.Module:
    """A YOLO backbone: each activation comes before the add."""
    options = _layers(activation)
    layers = [ConvModule(3, WIDTHS[0], 3, padding=1, **options)]
    for narrow, wide in itertools.pairwise(WIDTHS):
        layers.append(ConvModule(narrow, wide, 3, stride=2, padding=1, **options))
        for _ in range(2):
            squeeze = ConvModule(wide, narrow, 1, **options)
            layers.append(Residual(squeeze, ConvModule(narrow, wide, 3, padding=1, **options)))
    return nn.Sequential(*layers)


def mobilenet(activation: str) -> nn.Module:
    """Inverted residuals: the last norm of each has an add, and no activation."""
    options = _layers(activation)

    def block(channels: int, out_channels: int, stride: int) -> list[nn.Module]:
        hidden = 4 * channels
        return [
            ConvModule(channels, hidden, 1, **options),
            ConvModule(hidden, hidden, 3, stride=stride, padding=1, groups=hidden, **options),
            ConvModule(hidden, out_channels, 1, **options | {"act_cfg": None}),
        ]

    layers = [ConvModule(3, WIDTHS[0], 3, padding=1, **options)]
    for narrow, wide in itertools.pairwise(WIDTHS):
        layers += [*block(narrow, wide, 2), *(Residual(*block(wide, wide, 1)) for _ in range(2))]
    return nn.Sequential(*layers)


def segmenter(activation: str) -> nn.Module:
    """A plain encoder, and a head of separable convolutions."""
    options = _layers(activation)
    layers = []
    for narrow, wide in itertools.pairwise((3, *WIDTHS)):
        layers.append(ConvModule(narrow, wide, 3, stride=2, padding=1, **options))
        layers.append(ConvModule(wide, wide, 3, padding=1, **options))
    for wide, narrow in itertools.pairwise(reversed(WIDTHS)):
        layers.append(nn.Upsample(scale_factor=2))
        layers.append(DepthwiseSeparableConvModule(wide, narrow, 3, padding=1, **options))
    return nn.Sequential(*layers)
