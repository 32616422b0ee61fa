"""What group norm's stages return, without the values: for meta tensors and torch.compile."""

import torch
from torch import Tensor

from .._common.exporters import refuse_onnx_export
from .._common.operators import Call, Kernel
from .reference import wanted_operands


def _array(call: Call, dtype: torch.dtype) -> Tensor:
    input: Tensor = call.input
    plane = range(2, input.dim())
    order = (0, *plane, 1) if call.channels_last else (0, 1, *plane)
    return torch.empty_permuted(input.shape, order, dtype=dtype, device=input.device)


def _forward(call: Call) -> tuple[Tensor, Tensor]:
    refuse_onnx_export()
    input, wide = call.input, torch.promote_types(call.input.dtype, torch.float32)
    moments = input.new_empty(3, input.size(0), call.groups, dtype=wide)
    return _array(call, call.output_dtype), moments


def _backward(call: Call) -> tuple[Tensor | None, ...]:
    input, *others = wanted_operands(call)
    return (
        None if input is None else _array(call, input.dtype),
        *(None if each is None else each.new_empty(each.shape) for each in others),
    )


SHAPES: dict[str, Kernel] = {"group_norm_forward": _forward, "group_norm_backward": _backward}
