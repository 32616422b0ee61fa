"""LayerNorm and RMSNorm as functions. docs/row-norms.md describes them in full."""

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
    """((input - mean) / sqrt(var + eps) * weight + bias) * (1 + scale) + shift

    The other row norms' arguments of these names have the same meanings.

    Args:
        input: each of its rows is normalised by itself.
        normalized_shape: the shape of a row, which is the input's last dimensions.
        weight, bias: have a row's shape, and the input's dtype, the output's or float32.
        eps: is added to the variance.
        scale, shift: broadcast to the input's shape, as (B, 1, D) does to (B, T, D). They may have
            any strides, and their dtypes don't change the output's.
        out: a buffer for the output, for inference. It sets the output's dtype.
        out_dtype: the output's dtype; by default, what torch's norm gives. "autocast" is autocast's
            dtype while that is on, and otherwise the default.
        memory_efficient: run backward from the output, so that the input isn't kept. It has no
            effect with `scale`, `shift` or `input_scale`.
        zero_centered_weight: multiply by 1 + weight.
    """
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
    """(input / sqrt(mean(input^2) + eps) * weight + bias) * (1 + scale) + shift

    The arguments are `layer_norm`'s, and:

    Args:
        eps: None is float32's epsilon, or float64's for a float64 input.
        group_size: take the mean over each run of that many columns. It must divide a row's width.
            The weight and the bias still span the row.
        round_before_weight: round the normalised value before the weight multiplies it: to the
            input's dtype if that has 16 bits, as Llama does, and else to the output's, as T5 does.
    """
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
    """rms_norm(input) * silu(gate), or rms_norm(input * silu(gate)) with `gate_first`

    A row has the shape of the weight or the bias, and without those is the last dimension. The
    arguments are `rms_norm`'s, and:

    Args:
        gate: has the input's shape. It may have any strides, and its dtype doesn't change the
            output's.
        gate_first: apply the gate before the norm, as Mamba2 does, and not after the weight and the
            bias, as Qwen3-Next does.
    """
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

    Returns (output, next_residual). A row has the shape of the weight or the bias, and without
    those is the last dimension. The arguments are `layer_norm`'s, and:

    Args:
        residual: has the input's shape. None counts as zero.
        input_scale: broadcasts to the input's shape, as `scale` does. (D,) is LayerScale,
            (B, 1, 1) is drop-path and (B, 1, D) is a gate.
        input_bias: has a row's shape, as the bias of the linear layer before does.
        alpha: the residual's factor, which is a number.
        post_norm: the next residual is the output, and not s.
        residual_dtype: the dtype of s, which is rounded once and then normalised, and of the next
            residual. By default it is that of input + residual.
        residual_out: a buffer for the next residual, as `out` is for the output.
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

    Returns (output, next_residual). `eps` and `round_before_weight` are `rms_norm`'s, and the
    other arguments are `add_layer_norm`'s.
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
    """`add_layer_norm` for inference: `input` becomes the output, `residual` the next residual.

    Returns those two. The arguments are that function's. `out_dtype` and `residual_dtype` can't
    change a dtype here, and `memory_efficient` has no effect.
    """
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
    """`add_rms_norm` in place, as `add_layer_norm_` is `add_layer_norm` in place."""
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
    """n = (input - mean) / sqrt(var + eps);  returns (n * weight1 + bias1, n * weight2 + bias2)

    The input is read once. A row has the shape of any weight or bias, and without those is the
    last dimension. The arguments are `layer_norm`'s, and the options apply to both outputs.
    """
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
