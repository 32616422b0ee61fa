"""What the row norms' stages return, without the values: for meta tensors and torch.compile."""

import math

import torch
from torch import Tensor

from .._common.exporters import refuse_onnx_export
from .._common.operators import Call, Kernel
from .reference import DTYPES


def _forward(call: Call) -> list[Tensor]:
    refuse_onnx_export()
    input = call.input
    dtypes = [call.output_dtype, call.second_dtype, call.sum_dtype if call.keep_sum else None]
    results = [input.new_empty(input.shape, dtype=dtype) for dtype in dtypes if dtype is not None]
    if call.keep_statistics:
        dtype = torch.promote_types(input.dtype, torch.float32)
        shape = [*input.shape[: -call.dims]]
        if call.group_size is not None:
            shape.append(math.prod(input.shape[-call.dims :]) // call.group_size)
        results.append(input.new_empty((*shape, 1 + call.centred), dtype=dtype))
    return results


def _backward(call: Call) -> list[Tensor]:
    grad = call.grad_output
    shapes = [grad.shape] * 2 + [grad.shape[-call.dims :]] * 5
    later = call.input_scale, call.scale, call.shift, call.gate
    shapes += [() if each is None else each.shape for each in later]
    wanted = zip(shapes, call.gradient_dtypes, strict=False)
    return [grad.new_empty(shape, dtype=DTYPES[code]) for shape, code in wanted if code >= 0]


SHAPES: dict[str, Kernel] = {
    "row_norm_forward": _forward,
    "row_norm_backward": _backward,
    "row_norm_write": lambda call: None,
}
