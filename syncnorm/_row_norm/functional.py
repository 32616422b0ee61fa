"""LayerNorm and RMSNorm as functions. docs/row-norms.md describes the keyword options."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .op import operator

Pair = tuple[Tensor, Tensor]

_SIZE = (int, torch.SymInt)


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
    shape = (normalized_shape,) if isinstance(normalized_shape, _SIZE) else normalized_shape
    arguments = (input, shape, weight, bias, eps, True, out_dtype, zero_centered_weight, False)
    if out is not None:
        return _norm_into(out, *arguments)
    output: Tensor = operator("row_norm")(*arguments, memory_efficient)
    return output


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
    shape = (normalized_shape,) if isinstance(normalized_shape, _SIZE) else normalized_shape
    roundings = (out_dtype, zero_centered_weight, round_before_weight)
    if out is not None:
        return _norm_into(out, input, shape, weight, None, eps, False, *roundings)
    output: Tensor = operator("row_norm")(
        input, shape, weight, None, eps, False, *roundings, memory_efficient
    )
    return output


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

    Returns (output, s), or (output, output) with `post_norm`. A row has the shape of the weight
    or the bias, and without those is the last dimension.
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

    Returns (output, s), or (output, output) with `post_norm`. A row has the shape of the weight
    or the bias, and without those is the last dimension.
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
    residual_dtype: torch.dtype | None = None,
    out_dtype: torch.dtype | None = None,
    memory_efficient: bool = False,
    zero_centered_weight: bool = False,
) -> Pair:
    """`add_layer_norm` for inference: `input` becomes the output, `residual` the next residual."""
    norm = (input, _required(residual), input_bias, None, weight, bias, eps, True)
    options = (alpha, post_norm, residual_dtype, out_dtype, zero_centered_weight, False)
    return add_norm(norm, options, memory_efficient, input, residual)


def add_rms_norm_(
    input: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    input_bias: Tensor | None = None,
    alpha: float = 1.0,
    post_norm: bool = False,
    residual_dtype: torch.dtype | None = None,
    out_dtype: torch.dtype | None = None,
    memory_efficient: bool = False,
    zero_centered_weight: bool = False,
    round_before_weight: bool = False,
) -> Pair:
    """`add_rms_norm` for inference: `input` becomes the output, `residual` the next residual."""
    norm = (input, _required(residual), input_bias, None, weight, None, eps, False)
    options = (
        alpha,
        post_norm,
        residual_dtype,
        out_dtype,
        zero_centered_weight,
        round_before_weight,
    )
    return add_norm(norm, options, memory_efficient, input, residual)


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
    first, second = operator("dual_layer_norm")(
        input, weight1, bias1, weight2, bias2, eps, out_dtype, zero_centered_weight
    )
    return first, second


def _required(residual: Tensor | None) -> Tensor:
    if residual is None:
        raise TypeError("residual is None, but the in-place forms write the next residual into it")
    return residual


def _norm_into(out: Tensor, input: Tensor, *arguments: object) -> Tensor:
    norm, no_add, roundings = arguments[:5], (False, 1.0, False, None), arguments[5:]
    operator("row_norm_into")(input, None, None, *norm, *no_add, *roundings, out, None)
    return out


def add_norm(
    norm: tuple[object, ...],
    options: tuple[object, ...],
    memory_efficient: bool,
    out: Tensor | None = None,
    residual_out: Tensor | None = None,
) -> Pair:
    """`norm` and `options` are runs of the operators' arguments: see csrc/ops/library.cpp."""
    if isinstance(options[0], Tensor):  # torch.ops would take its value, and drop its gradient
        raise TypeError("alpha must be a number, not a tensor")
    if out is None and residual_out is None:
        results = operator("add_row_norm")(*norm, *options, memory_efficient)
        return results[0], results[1]
    new = operator("row_norm_into")(*norm, True, *options, out, residual_out)
    return new[0] if out is None else out, new[0] if residual_out is None else residual_out
