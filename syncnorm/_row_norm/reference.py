"""The row norms' two stages in plain torch: the specification, and the path for CPU and float64.

They are differentiable, so they also serve second derivatives and torch.func. Each returns a list
of just the results that were asked for, all contiguous. A row is the last `dims` dimensions, and
its `statistics` are its mean, if `centred`, and its inverse deviation.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._common.precision import widened

# The numbers of c10::ScalarType, for `gradient_dtypes`. Any other means that none is wanted.
_DTYPES = {5: torch.float16, 6: torch.float32, 7: torch.float64, 15: torch.bfloat16}


def forward(
    input: Tensor,
    residual: Tensor | None,
    input_bias: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    second_weight: Tensor | None,
    second_bias: Tensor | None,
    dims: int,
    centred: bool,
    eps: float,
    alpha: float,
    zero_centered: bool,
    rounding: torch.dtype | None,
    sum_dtype: torch.dtype,
    output_dtype: torch.dtype,
    second_dtype: torch.dtype | None,
    keep_sum: bool,
    keep_statistics: bool,
) -> list[Tensor]:
    """[output, second output, sum, statistics]"""
    total = widened(input)
    if residual is not None:
        total = total.add(widened(residual), alpha=alpha)
    if input_bias is not None:
        total = total + input_bias
    total = total.to(sum_dtype)

    x, means = widened(total), []
    if centred:  # the deviations correct a first estimate, which keeps a large mean's digits
        shift = _row_mean(x, dims)
        x = x - shift
        correction = _row_mean(x, dims)
        x, means = x - correction, [shift + correction]
    scale = (_row_mean(x.square(), dims) + eps).rsqrt()
    normalised = x * scale
    if rounding is not None:
        normalised = widened(normalised.to(rounding))

    def affine(weight: Tensor | None, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        output = normalised * _gain(weight, zero_centered)
        return (output if bias is None else output + bias).to(dtype).contiguous()

    results = [affine(weight, bias, output_dtype)]
    if second_dtype is not None:
        results.append(affine(second_weight, second_bias, second_dtype))
    if keep_sum:
        results.append(total.clone(memory_format=torch.contiguous_format))
    if keep_statistics:
        results.append(torch.cat([*means, scale], dim=-1).flatten(-dims).contiguous())
    return results


def backward(
    grad_output: Tensor,
    grad_second: Tensor | None,
    grad_sum: Tensor | None,
    grad_statistics: Tensor | None,
    source: Tensor,
    statistics: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    second_weight: Tensor | None,
    dims: int,
    centred: bool,
    alpha: float,
    zero_centered: bool,
    from_output: bool,
    dual: bool,
    gradient_dtypes: Sequence[int],
) -> list[Tensor]:
    """The gradients of [input, residual, input bias, weight, bias, second weight, second bias].

    `source` is what was normalised, or the output if `from_output`. Unless `dual`, the second
    output has the first's parameters. Only a second derivative sends a `grad_statistics`.
    """
    width = math.prod(source.shape[-dims:])

    def per_row(columns: Tensor, index: int) -> Tensor:
        return columns.select(-1, index)[(..., *[None] * dims)]

    scale, gain = per_row(statistics, -1), _gain(weight, zero_centered)
    if from_output:
        normalised = _recover(widened(source), gain, bias, bound=width**0.5)
    else:
        normalised = (widened(source) - (per_row(statistics, 0) if centred else 0)) * scale

    grad = widened(grad_output)
    second = None if grad_second is None else widened(grad_second)
    if second is not None and not dual:
        grad = grad + second
    weighted = grad * gain
    if second is not None and dual:
        weighted = weighted + second * _gain(second_weight, zero_centered)

    total = weighted - normalised * _row_mean(weighted * normalised, dims)
    total = (total - _row_mean(weighted, dims) if centred else total) * scale
    if grad_sum is not None:
        total = total + grad_sum
    if grad_statistics is not None:
        total = total - per_row(grad_statistics, -1) * scale.square() * normalised / width
        if centred:
            total = total + per_row(grad_statistics, 0) / width

    def column_sum(terms: Any) -> Tensor:
        summed: Tensor = terms.unsqueeze(0).sum(list(range(terms.dim() - dims + 1)))
        return summed

    gradients: list[Callable[[], Tensor]] = [
        lambda: total,
        lambda: total * alpha,
        lambda: column_sum(total),
        lambda: column_sum(grad * normalised),
        lambda: column_sum(grad),
        lambda: column_sum(normalised.mul(second)),  # type: ignore[arg-type]
        lambda: column_sum(second),
    ]
    wanted = zip(gradients, gradient_dtypes, strict=True)
    return [make().to(_DTYPES[dtype]).contiguous() for make, dtype in wanted if dtype in _DTYPES]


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


def _forward_shapes(input: Tensor, *arguments: Any) -> list[Tensor]:
    dims, centred, *_, sum_dtype, output_dtype, second_dtype, keep_sum, keep_statistics = arguments[
        6:
    ]
    dtypes = [output_dtype, second_dtype, sum_dtype if keep_sum else None]
    results = [input.new_empty(input.shape, dtype=dtype) for dtype in dtypes if dtype is not None]
    if keep_statistics:
        dtype = torch.promote_types(input.dtype, torch.float32)
        results.append(input.new_empty((*input.shape[:-dims], 1 + centred), dtype=dtype))
    return results


def _backward_shapes(grad_output: Tensor, *arguments: Any) -> list[Tensor]:
    dims, *_, gradient_dtypes = arguments[8:]
    shapes = [grad_output.shape] * 2 + [grad_output.shape[-dims:]] * 5
    return [
        grad_output.new_empty(shape, dtype=_DTYPES[dtype])
        for shape, dtype in zip(shapes, gradient_dtypes, strict=True)
        if dtype in _DTYPES
    ]


STAGES: dict[str, Callable[..., Any]] = {"row_norm_forward": forward, "row_norm_backward": backward}

# What tracing needs of each stage.
SHAPES: dict[str, Callable[..., Any]] = {
    "row_norm_forward": _forward_shapes,
    "row_norm_backward": _backward_shapes,
    "row_norm_write": lambda *_: None,
}
