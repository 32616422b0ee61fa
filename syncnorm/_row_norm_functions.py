"""LayerNorm and RMSNorm as functions. docs/row-norms.md describes the keyword options."""

from collections.abc import Sequence

import torch
from torch import Tensor

from . import _native

Pair = tuple[Tensor, Tensor]


def layer_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    memory_efficient: bool = False,
    zero_centered_weight: bool = False,
) -> Tensor:
    """(input - mean) / sqrt(var + eps) * weight + bias, over the last dimensions"""
    options = (out_dtype, zero_centered_weight, False)
    return _norm(input, normalized_shape, (weight, bias, eps, True), options, memory_efficient, out)


def rms_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    memory_efficient: bool = False,
    zero_centered_weight: bool = False,
    round_before_weight: bool = False,
) -> Tensor:
    """input / sqrt(mean(input^2) + eps) * weight, over the last dimensions"""
    options = (out_dtype, zero_centered_weight, round_before_weight)
    return _norm(
        input, normalized_shape, (weight, None, eps, False), options, memory_efficient, out
    )


def add_layer_norm(
    input: Tensor,
    residual: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    input_bias: Tensor | None = None,
    alpha: float = 1.0,
    post_norm: bool = False,
    residual_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    residual_out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    memory_efficient: bool = False,
    zero_centered_weight: bool = False,
) -> Pair:
    """s = input + input_bias + alpha * residual;  output = layer_norm(s)

    Returns (output, s), or (output, output) with `post_norm`. A row has the parameters' shape, or
    without any is the last dimension.
    """
    norm = (input, residual, input_bias, None, weight, bias, eps, True)
    options = (alpha, post_norm, residual_dtype, out_dtype, zero_centered_weight, False)
    return add_norm(norm, options, memory_efficient, out, residual_out)


def add_rms_norm(
    input: Tensor,
    residual: Tensor | None,
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    input_bias: Tensor | None = None,
    alpha: float = 1.0,
    post_norm: bool = False,
    residual_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    residual_out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    memory_efficient: bool = False,
    zero_centered_weight: bool = False,
    round_before_weight: bool = False,
) -> Pair:
    """s = input + input_bias + alpha * residual;  output = rms_norm(s)

    Returns (output, s), or (output, output) with `post_norm`. A row has the parameters' shape, or
    without any is the last dimension.
    """
    norm = (input, residual, input_bias, None, weight, None, eps, False)
    roundings = (zero_centered_weight, round_before_weight)
    options = (alpha, post_norm, residual_dtype, out_dtype, *roundings)
    return add_norm(norm, options, memory_efficient, out, residual_out)


def add_layer_norm_(
    input: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    input_bias: Tensor | None = None,
    alpha: float = 1.0,
    post_norm: bool = False,
    zero_centered_weight: bool = False,
) -> Pair:
    """`add_layer_norm` for inference: `input` becomes the output, `residual` the next residual."""
    norm = (input, _required(residual), input_bias, None, weight, bias, eps, True)
    options = (alpha, post_norm, None, None, zero_centered_weight, False)
    return add_norm(norm, options, False, input, residual)


def add_rms_norm_(
    input: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    input_bias: Tensor | None = None,
    alpha: float = 1.0,
    post_norm: bool = False,
    zero_centered_weight: bool = False,
    round_before_weight: bool = False,
) -> Pair:
    """`add_rms_norm` for inference: `input` becomes the output, `residual` the next residual."""
    norm = (input, _required(residual), input_bias, None, weight, None, eps, False)
    options = (alpha, post_norm, None, None, zero_centered_weight, round_before_weight)
    return add_norm(norm, options, False, input, residual)


def dual_layer_norm(
    input: Tensor,
    weight1: Tensor | None,
    bias1: Tensor | None,
    weight2: Tensor | None,
    bias2: Tensor | None,
    eps: float = 1e-5,
    *,
    out_dtype: torch.dtype | None = None,
    zero_centered_weight: bool = False,
) -> Pair:
    """n = (input - mean) / sqrt(var + eps);  returns (n * weight1 + bias1, n * weight2 + bias2)"""
    _native.load()
    first, second = torch.ops.syncnorm.dual_layer_norm.default(
        input, weight1, bias1, weight2, bias2, eps, out_dtype, zero_centered_weight
    )
    return first, second


def _required(residual: Tensor | None) -> Tensor:
    if residual is None:
        raise TypeError("residual is None, but the in-place forms write the next residual into it")
    return residual


# In these two, `norm` and `options` are runs of the operators' arguments: see csrc/ops/library.cpp.


def _norm(
    input: Tensor,
    shape: int | Sequence[int],
    norm: tuple[object, ...],
    options: tuple[object, ...],
    memory_efficient: bool,
    out: Tensor | None,
) -> Tensor:
    _native.load()
    operators = torch.ops.syncnorm
    norm = ((shape,) if isinstance(shape, (int, torch.SymInt)) else shape, *norm)
    if out is None:
        output: Tensor = operators.row_norm.default(input, *norm, *options, memory_efficient)
        return output
    no_add = (False, 1.0, False, None)
    operators.row_norm_into.default(input, None, None, *norm, *no_add, *options, out, None)
    return out


def add_norm(
    norm: tuple[object, ...],
    options: tuple[object, ...],
    memory_efficient: bool,
    out: Tensor | None = None,
    residual_out: Tensor | None = None,
) -> Pair:
    _native.load()
    operators = torch.ops.syncnorm
    if out is None and residual_out is None:
        results = operators.add_row_norm.default(*norm, *options, memory_efficient)
        return results[0], results[1]
    new = operators.row_norm_into.default(*norm, True, *options, out, residual_out)
    return new[0] if out is None else out, new[0] if residual_out is None else residual_out
