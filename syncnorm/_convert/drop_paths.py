"""Drop-path layers, told by what their code computes, and the factors that they draw."""

from typing import Any

import torch
from torch import Tensor

from .recognise.drop_path_trial import DropPathReading
from .recognise.trial_readings import current_reading_of, reading_of


def is_drop_path(layer: object) -> bool:
    """Whether a fused call should be made for it. That call asks `scales_samples` each time."""
    return reading_of(layer, DropPathReading) is not None


def scales_samples(layer: object, like: Tensor) -> bool:
    """Whether a stateless layer is now drop-path, for a tensor with as many dimensions."""
    reading = current_reading_of(layer, DropPathReading)
    return reading is not None and like.ndim in reading.dimensions and not torch.jit.is_tracing()


def draw_factors(layer: Any, like: Tensor, dtype: torch.dtype) -> Tensor | None:
    """Runs it in place of its call on a tensor of that shape, device and `dtype`. It draws alike.

    The factors have the shape (N, 1, ..., 1), and the dtype that its output would have. None if it
    is the identity.
    """
    shape = (like.shape[0], *(1,) * (like.ndim - 1))
    # In eval it only checks its options, which needs no new tensor.
    input = like.new_ones(shape, dtype=dtype) if layer.training else like
    output: Tensor = layer.forward(input)
    return None if output is input else output
