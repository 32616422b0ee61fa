"""LayerNorm and RMSNorm as functions. docs/row-norms.md describes the keyword options."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._common.precision import OutDType, split_out_dtype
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
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    out: Tensor | None = None,
    out_dtype: OutDType = None,
    memory_efficient: bool = False,
    zero_centered_weight: bool = False,
) -> Tensor:
    """(input - mean) / sqrt(var + eps) * weight + bias, over the last dimensions"""
    dtype, to_autocast = split_out_dtype(out_dtype)
    shape = (normalized_shape,) if isinstance(normalized_shape, _SIZE) else normalized_shape
    norm = operator("row_norm") if out is None else partial(operator("row_norm_into"), out=out)
    output: Tensor = norm(
        input,
        normalized_shape=shape,
        weight=weight,
        bias=bias,
        eps=eps,
        centred=True,
        scale=scale,
        shift=shift,
        out_dtype=dtype,
        to_autocast=to_autocast,
        memory_efficient=memory_efficient,
        zero_centered_weight=zero_centered_weight,
    )
    return output if out is None else out


def rms_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    bias: Tensor | None = None,
    group_size: int | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    out: Tensor | None = None,
    out_dtype: OutDType = None,
    memory_efficient: bool = False,
    zero_centered_weight: bool = False,
    round_before_weight: bool = False,
) -> Tensor:
    """input / sqrt(mean(input^2) + eps) * weight, over the last dimensions"""
    dtype, to_autocast = split_out_dtype(out_dtype)
    shape = (normalized_shape,) if isinstance(normalized_shape, _SIZE) else normalized_shape
    norm = operator("row_norm") if out is None else partial(operator("row_norm_into"), out=out)
    output: Tensor = norm(
        input,
        normalized_shape=shape,
        weight=weight,
        bias=bias,
        eps=eps,
        centred=False,
        group_size=group_size,
        scale=scale,
        shift=shift,
        out_dtype=dtype,
        to_autocast=to_autocast,
        memory_efficient=memory_efficient,
        zero_centered_weight=zero_centered_weight,
        round_before_weight=round_before_weight,
    )
    return output if out is None else out


def gated_rms_norm(
    input: Tensor,
    gate: Tensor,
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    gate_first: bool = False,
    group_size: int | None = None,
    bias: Tensor | None = None,
    out_dtype: OutDType = None,
    zero_centered_weight: bool = False,
    round_before_weight: bool = False,
) -> Tensor:
    """rms_norm(input) * silu(gate), or rms_norm(input * silu(gate)) with `gate_first`"""
    dtype, to_autocast = split_out_dtype(out_dtype)
    output: Tensor = operator("gated_row_norm")(
        input,
        gate=required_gate(gate),
        weight=weight,
        bias=bias,
        eps=eps,
        gate_first=gate_first,
        group_size=group_size,
        out_dtype=dtype,
        to_autocast=to_autocast,
        zero_centered_weight=zero_centered_weight,
        round_before_weight=round_before_weight,
    )
    return output


def add_layer_norm(
    input: Tensor,
    residual: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    input_scale: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    input_bias: Tensor | None = None,
    alpha: float = 1.0,
    post_norm: bool = False,
    residual_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    residual_out: Tensor | None = None,
    out_dtype: OutDType = None,
    memory_efficient: bool = False,
    zero_centered_weight: bool = False,
) -> Pair:
    """s = input_scale * (input + input_bias) + alpha * residual;  output = layer_norm(s)

    Returns (output, s), or (output, output) with `post_norm`. A row has the shape of the weight
    or the bias, and without those is the last dimension.
    """
    dtype, to_autocast = split_out_dtype(out_dtype)
    return _add_norm(out, residual_out)(
        input,
        residual=residual,
        weight=weight,
        bias=bias,
        eps=eps,
        centred=True,
        input_bias=input_bias,
        alpha=as_number(alpha),
        post_norm=post_norm,
        residual_dtype=residual_dtype,
        input_scale=input_scale,
        scale=scale,
        shift=shift,
        out_dtype=dtype,
        to_autocast=to_autocast,
        memory_efficient=memory_efficient,
        zero_centered_weight=zero_centered_weight,
    )


def add_rms_norm(
    input: Tensor,
    residual: Tensor | None,
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    input_scale: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    input_bias: Tensor | None = None,
    alpha: float = 1.0,
    post_norm: bool = False,
    residual_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    residual_out: Tensor | None = None,
    out_dtype: OutDType = None,
    memory_efficient: bool = False,
    zero_centered_weight: bool = False,
    round_before_weight: bool = False,
) -> Pair:
    """s = input_scale * (input + input_bias) + alpha * residual;  output = rms_norm(s)

    Returns (output, s), or (output, output) with `post_norm`. A row has the shape of the weight
    or the bias, and without those is the last dimension.
    """
    dtype, to_autocast = split_out_dtype(out_dtype)
    return _add_norm(out, residual_out)(
        input,
        residual=residual,
        weight=weight,
        eps=eps,
        centred=False,
        input_bias=input_bias,
        alpha=as_number(alpha),
        post_norm=post_norm,
        residual_dtype=residual_dtype,
        input_scale=input_scale,
        scale=scale,
        shift=shift,
        out_dtype=dtype,
        to_autocast=to_autocast,
        memory_efficient=memory_efficient,
        zero_centered_weight=zero_centered_weight,
        round_before_weight=round_before_weight,
    )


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
    out_dtype: OutDType = None,
    memory_efficient: bool = False,
    zero_centered_weight: bool = False,
) -> Pair:
    """`add_layer_norm` for inference: `input` becomes the output, `residual` the next residual."""
    dtype, to_autocast = split_out_dtype(out_dtype)
    operator("row_norm_into")(
        input,
        residual=residual,
        weight=weight,
        bias=bias,
        eps=eps,
        centred=True,
        input_bias=input_bias,
        alpha=as_number(alpha),
        post_norm=post_norm,
        residual_dtype=residual_dtype,
        out_dtype=dtype,
        to_autocast=to_autocast,
        zero_centered_weight=zero_centered_weight,
        add=True,
        out=input,
        residual_out=_required(residual),
    )
    return input, residual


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
    out_dtype: OutDType = None,
    memory_efficient: bool = False,
    zero_centered_weight: bool = False,
    round_before_weight: bool = False,
) -> Pair:
    """`add_rms_norm` for inference: `input` becomes the output, `residual` the next residual."""
    dtype, to_autocast = split_out_dtype(out_dtype)
    operator("row_norm_into")(
        input,
        residual=residual,
        weight=weight,
        eps=eps,
        centred=False,
        input_bias=input_bias,
        alpha=as_number(alpha),
        post_norm=post_norm,
        residual_dtype=residual_dtype,
        out_dtype=dtype,
        to_autocast=to_autocast,
        zero_centered_weight=zero_centered_weight,
        round_before_weight=round_before_weight,
        add=True,
        out=input,
        residual_out=_required(residual),
    )
    return input, residual


def dual_layer_norm(
    input: Tensor,
    weight1: Tensor | None,
    bias1: Tensor | None,
    weight2: Tensor | None,
    bias2: Tensor | None,
    eps: float = 1e-5,
    *,
    out_dtype: OutDType = None,
    zero_centered_weight: bool = False,
) -> Pair:
    """n = (input - mean) / sqrt(var + eps);  returns (n * weight1 + bias1, n * weight2 + bias2)"""
    dtype, to_autocast = split_out_dtype(out_dtype)
    first, second = operator("dual_layer_norm")(
        input,
        weight1=weight1,
        bias1=bias1,
        weight2=weight2,
        bias2=bias2,
        eps=eps,
        out_dtype=dtype,
        to_autocast=to_autocast,
        zero_centered_weight=zero_centered_weight,
    )
    return first, second


def _required(residual: Tensor | None) -> Tensor:
    if residual is None:
        raise TypeError("residual is None, but the in-place forms write the next residual into it")
    return residual


def required_gate(gate: Tensor | None) -> Tensor:
    if gate is None:
        raise TypeError("gate is None; a norm without a gate is rms_norm")
    return gate


def as_number(alpha: float) -> float:
    if isinstance(alpha, Tensor):  # torch.ops would take its value, and drop its gradient
        raise TypeError("alpha must be a number, not a tensor")
    return alpha


def _add_norm(out: Tensor | None, residual_out: Tensor | None) -> Callable[..., Pair]:
    """The function to call, since a frame that passed the keywords on would take a microsecond."""
    if out is None and residual_out is None:
        return operator("add_row_norm")

    def into(input: Tensor, **arguments: Any) -> Pair:
        write = operator("row_norm_into")
        new = write(input, add=True, out=out, residual_out=residual_out, **arguments)
        return new[0] if out is None else out, new[0] if residual_out is None else residual_out

    return into
