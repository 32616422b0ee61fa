"""The row norms' two stages in plain torch: the specification, and the path for CPU and float64.

They are differentiable, so they also serve second derivatives and torch.func. Each returns a list
of just the results that were asked for, all contiguous. A row is the last `dims` dimensions, and
its `statistics` are its mean, if `centred`, and its inverse deviation.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._common.operators import Call, Kernel
from .._common.precision import widened

# The numbers of c10::ScalarType, for `gradient_dtypes`. There -1 means that none is wanted.
DTYPES = {5: torch.float16, 6: torch.float32, 7: torch.float64, 15: torch.bfloat16}


def forward(call: Call) -> list[Tensor]:
    """[output, second output, sum, statistics]"""
    total, dims = widened(call.input), call.dims
    if call.residual is not None:
        total = total.add(widened(call.residual), alpha=call.alpha)
    if call.input_bias is not None:
        total = total + call.input_bias
    total = total.to(call.sum_dtype)

    x, means = widened(total), []
    if call.centred:  # the deviations correct a first estimate, which keeps a large mean's digits
        shift = _row_mean(x, dims)
        x = x - shift
        correction = _row_mean(x, dims)
        x, means = x - correction, [shift + correction]
    scale = (_row_mean(x.square(), dims) + call.eps).rsqrt()
    normalised = x * scale
    if call.rounding is not None:
        normalised = widened(normalised.to(call.rounding))

    def affine(weight: Tensor | None, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        output: Tensor = normalised * _gain(weight, call.zero_centered)
        return (output if bias is None else output + bias).to(dtype).contiguous()

    results = [affine(call.weight, call.bias, call.output_dtype)]
    if call.second_dtype is not None:
        results.append(affine(call.second_weight, call.second_bias, call.second_dtype))
    if call.keep_sum:
        results.append(total.clone(memory_format=torch.contiguous_format))
    if call.keep_statistics:
        results.append(torch.cat([*means, scale], dim=-1).flatten(-dims).contiguous())
    return results


def backward(call: Call) -> list[Tensor]:
    """The gradients of [input, residual, input bias, weight, bias, second weight, second bias].

    `source` is what was normalised, or the output if `from_output`. Unless `dual`, the second
    output has the first's parameters. Only a second derivative sends a `grad_statistics`.
    """
    source, dims = widened(call.source), call.dims
    width = math.prod(source.shape[-dims:])

    def per_row(columns: Tensor, index: int) -> Tensor:
        return columns.select(-1, index)[(..., *[None] * dims)]

    scale, gain = per_row(call.statistics, -1), _gain(call.weight, call.zero_centered)
    if call.from_output:
        normalised = _recover(source, gain, call.bias, bound=width**0.5)
    else:
        normalised = (source - (per_row(call.statistics, 0) if call.centred else 0)) * scale

    grad = widened(call.grad_output)
    second = None if call.grad_second is None else widened(call.grad_second)
    if second is not None and not call.dual:
        grad = grad + second
    weighted = grad * gain
    if second is not None and call.dual:
        weighted = weighted + second * _gain(call.second_weight, call.zero_centered)

    total = weighted - normalised * _row_mean(weighted * normalised, dims)
    total = (total - _row_mean(weighted, dims) if call.centred else total) * scale
    if call.grad_sum is not None:
        total = total + call.grad_sum
    if call.grad_statistics is not None:
        total = total - per_row(call.grad_statistics, -1) * scale.square() * normalised / width
        if call.centred:
            total = total + per_row(call.grad_statistics, 0) / width

    def column_sum(terms: Any) -> Tensor:
        summed: Tensor = terms.unsqueeze(0).sum(list(range(terms.dim() - dims + 1)))
        return summed

    gradients: list[Callable[[], Tensor]] = [
        lambda: total,
        lambda: total * call.alpha,
        lambda: column_sum(total),
        lambda: column_sum(grad * normalised),
        lambda: column_sum(grad),
        lambda: column_sum(normalised.mul(second)),  # type: ignore[arg-type]
        lambda: column_sum(second),
    ]
    wanted = zip(gradients, call.gradient_dtypes, strict=True)
    return [make().to(DTYPES[dtype]).contiguous() for make, dtype in wanted if dtype >= 0]


def _recover(output: Tensor, gain: Tensor | float, bias: Tensor | None, bound: float) -> Tensor:
    """The normalised values behind an output: 0 where a zero weight has lost them."""
    scaled = output if bias is None else output - bias
    if isinstance(gain, Tensor):
        lost = gain.abs() < torch.finfo(gain.dtype).tiny
        scaled = torch.where(lost, 0, scaled / torch.where(lost, 1, gain))
    return scaled.clamp(-bound, bound)  # no normalised value is larger


def _gain(weight: Tensor | None, zero_centered: bool) -> Tensor | float:
    if weight is None:
        return 1.0
    return widened(weight) + 1 if zero_centered else widened(weight)


def _row_mean(x: Tensor, dims: int) -> Tensor:
    return x.mean(list(range(-dims, 0)), keepdim=True)


STAGES: dict[str, Kernel] = {
    "row_norm_forward": forward,
    "row_norm_backward": backward,
}
