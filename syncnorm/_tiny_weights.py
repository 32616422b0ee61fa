"""The warning for weights that a backward pass from the output can't invert."""

import warnings

import torch
from torch import Tensor

_TINY_WEIGHT = 1e-4
_TOLERATED_ERROR = 0.05  # in the normalised value that is recovered


def warn_of_tiny_weights(
    layer_name: str, gain: Tensor, bias: Tensor | None, output_dtype: torch.dtype
) -> bool:
    """Returns whether it warned. Waits for the device."""
    tiny = gain.abs() < _TINY_WEIGHT
    if bias is not None:
        rounding = bias.detach().float().abs() * torch.finfo(output_dtype).eps / 2
        tiny |= rounding > gain.abs() * _TOLERATED_ERROR
    if count := int(tiny.sum()):
        warnings.warn(
            f"{layer_name}: {count} of {gain.numel()} weights are zero or tiny, so a backward pass "
            f"from the output gets their columns' gradients wrong. Use memory_efficient=False for "
            f"this layer.",
            stacklevel=2,
        )
    return count > 0
