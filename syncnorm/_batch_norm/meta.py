"""What batch norm's operators return, without the values: for meta tensors and torch.compile."""

import torch
from torch import Tensor

from .._common.operators import Call, Kernel
from .reference import gates_residual, message_length


def _message(call: Call) -> Tensor:
    input: Tensor = call.input
    return input.new_empty(message_length(input.size(1)), dtype=torch.float64)


def _output(call: Call) -> tuple[Tensor, Tensor]:
    input, wide = call.input, torch.promote_types(call.input.dtype, torch.float32)
    return torch.empty_like(input), input.new_empty(2, input.size(1), dtype=wide)


def _parameter_gradients(call: Call) -> tuple[Tensor | None, ...]:
    parameters = call.weight, call.bias
    return (
        _message(call),
        *(None if each is None else each.new_empty(each.shape) for each in parameters),
        torch.empty_like(call.input) if gates_residual(call) else None,
    )


def _backward(call: Call) -> tuple[Tensor | None, ...]:
    return torch.empty_like(call.input), *_parameter_gradients(call)[1:]


SHAPES: dict[str, Kernel] = {
    "batch_norm_statistics": _message,
    "batch_norm_joint_statistics": _message,
    "batch_norm_output": _output,
    "batch_norm_parameter_gradients": _parameter_gradients,
    "batch_norm_joint_gradients": _parameter_gradients,
    "batch_norm_data_gradient": lambda call: torch.empty_like(call.input),
    "batch_norm_forward": _output,
    "batch_norm_backward": _backward,
    "batch_norm_exchange": lambda call: None,
}
