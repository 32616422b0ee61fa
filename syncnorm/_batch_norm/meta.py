"""What batch norm's operators return, without the values: for meta tensors and torch.compile."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._common.activations import NONE
from .reference import message_length


def _message(input: Tensor, *_: Any, **__: Any) -> Tensor:
    return input.new_empty(message_length(input.size(1)), dtype=torch.float64)


def _output(input: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    wide = torch.promote_types(input.dtype, torch.float32)
    return torch.empty_like(input), input.new_empty(2, input.size(1), dtype=wide)


def _parameter_gradients(
    grad_output: Tensor,
    input: Tensor,
    residual: Tensor | None,
    output: Tensor | None,
    moments: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    activation: int,
    *_: Any,
    **__: Any,
) -> tuple[Tensor | None, ...]:
    gates_residual = activation != NONE and (residual is not None or output is not None)
    return (
        _message(input),
        *(None if each is None else each.new_empty(each.shape) for each in (weight, bias)),
        torch.empty_like(input) if gates_residual else None,
    )


SHAPES: dict[str, Callable[..., Any]] = {
    "batch_norm_statistics": _message,
    "batch_norm_joint_statistics": _message,
    "batch_norm_output": _output,
    "batch_norm_parameter_gradients": _parameter_gradients,
    "batch_norm_joint_gradients": _parameter_gradients,
    "batch_norm_data_gradient": lambda grad_output, input, *_: torch.empty_like(input),
    "batch_norm_exchange": lambda *_: None,
}
