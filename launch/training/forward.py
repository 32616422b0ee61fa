"""Running the model on a batch, in the config's precision and memory format."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from training.architectures import heads
from training.config import Config
from training.digits import Examples

AUXILIARY_WEIGHT = 0.3  # GoogLeNet's


def autocast(config: Config, device: torch.device) -> torch.autocast:
    dtype = torch.float16 if config.precision == "float16" else torch.bfloat16
    return torch.autocast(device.type, dtype, enabled=config.precision != "float32")


def to_device(batch: Examples, config: Config, device: torch.device) -> Examples:
    images, labels = (tensor.to(device, non_blocking=True) for tensor in batch)
    if config.channels_last:
        images = images.contiguous(memory_format=torch.channels_last)
    return Examples(images, labels)


def losses(
    model: Callable[[Tensor], Any], batch: Examples, config: Config, device: torch.device
) -> tuple[Tensor, Tensor]:
    """The loss to minimise, and the main head's part of it, which compares with validation's."""
    images, labels = to_device(batch, config, device)
    with autocast(config, device):
        main, *others = (nn.functional.cross_entropy(each, labels) for each in heads(model(images)))
    return sum((AUXILIARY_WEIGHT * loss for loss in others), start=main), main.detach()
