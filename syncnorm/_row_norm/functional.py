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
    """Apply LayerNorm to each row, with an optional scale and shift.

        normalised = (input - mean) / sqrt(var + eps) * weight + bias
        output = normalised * (1 + scale) + shift

    A row is the input's last dimensions, and each row is normalised by itself. The positional
    arguments are those of `torch.nn.functional.layer_norm`. See docs/row-norms.md for layouts,
    autocast, DTensor and `torch.compile`.

    Args:
        input: The tensor to normalise, in float32, float16, bfloat16 or float64. If it is float64,
            every other tensor must be too.
        normalized_shape: The shape of a row, which must equal the input's last dimensions. An int
            `D` stands for `(D,)`.
        weight: The factor for each column, or None for 1. It has a row's shape, and its dtype is
            the input's, the output's or float32.
        bias: The offset for each column, or None for 0. Its shape and dtype follow the rules for
            `weight`.
        eps: A number that is added to the variance, so that nothing is divided by zero.
        scale: Multiplies the result by `1 + scale`. It is a float tensor that broadcasts to the
            input's shape, as `(B, 1, D)` does to `(B, T, D)`. Its dtype doesn't change the
            output's.
        shift: Is added last. It follows the rules for `scale`, and either may be given alone.
        out: For inference, a tensor of the input's shape to write the output into. Its dtype sets
            the output's. It may be `input` itself.
        out_dtype: The output's dtype. None gives what torch's norm gives: the input's dtype, or
            float32 where autocast runs that norm in float32. "autocast" gives autocast's dtype
            while autocast is on, and is otherwise like None.
        memory_efficient: Whether backward keeps the output instead of the input, which saves memory
            if the next layer keeps the output anyway. The gradients are then less precise, and
            wrong where a weight is zero. The output must not be changed in place. The option has no
            effect on a call with `scale` or `shift`.
        zero_centered_weight: Whether to multiply by `1 + weight` instead of `weight`, as Gemma
            does.

    Returns:
        A contiguous tensor of the input's shape, or `out` if that is given.

    Raises:
        RuntimeError: A tensor's shape, dtype or device doesn't fit the input's, or the call has
            `out` and needs gradients.
        ValueError: `eps` is negative, or `out_dtype` is unknown.

    Example:
        tokens, scale = torch.randn(2, 16, 64), torch.randn(2, 1, 64)
        output = syncnorm.functional.layer_norm(tokens, 64, scale=scale)
        torch.testing.assert_close(output, nn.functional.layer_norm(tokens, [64]) * (1 + scale))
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
    """Apply RMSNorm to each row, with an optional scale and shift.

        normalised = input / sqrt(mean(input^2) + eps) * weight + bias
        output = normalised * (1 + scale) + shift

    A row is the input's last dimensions, and each row is normalised by itself. The positional
    arguments are those of `torch.nn.functional.rms_norm`. See docs/row-norms.md for layouts,
    autocast, DTensor and `torch.compile`.

    Args:
        input: The tensor to normalise, in float32, float16, bfloat16 or float64. If it is float64,
            every other tensor must be too.
        normalized_shape: The shape of a row, which must equal the input's last dimensions. An int
            `D` stands for `(D,)`.
        weight: The factor for each column, or None for 1. It has a row's shape, and its dtype is
            the input's, the output's or float32.
        eps: A number that is added to the mean square, so that nothing is divided by zero. None
            means float32's epsilon (about 1.2e-7), or float64's for a float64 input.
        bias: The offset for each column, or None for 0. Its shape and dtype follow the rules for
            `weight`.
        group_size: Splits each row into runs of this many columns, and normalises each run by its
            own mean square. It must divide the row's width. The weight still spans the whole row.
            None means one run.
        scale: Multiplies the result by `1 + scale`. It is a float tensor that broadcasts to the
            input's shape, as `(B, 1, D)` does to `(B, T, D)`. Its dtype doesn't change the
            output's.
        shift: Is added last. It follows the rules for `scale`, and either may be given alone.
        out: For inference, a tensor of the input's shape to write the output into. Its dtype sets
            the output's. It may be `input` itself.
        out_dtype: The output's dtype. None gives what torch's norm gives: the input's dtype, or
            float32 where autocast runs that norm in float32. "autocast" gives autocast's dtype
            while autocast is on, and is otherwise like None.
        memory_efficient: Whether backward keeps the output instead of the input, which saves memory
            if the next layer keeps the output anyway. The gradients are then less precise, and
            wrong where a weight is zero. The output must not be changed in place. The option has no
            effect on a call with `scale` or `shift`.
        zero_centered_weight: Whether to multiply by `1 + weight` instead of `weight`, as Gemma
            does.
        round_before_weight: Whether to round the normalised value before the weight multiplies it,
            as Llama and T5 do. It is rounded to the input's dtype if that has 16 bits, and
            otherwise to the output's.

    Returns:
        A contiguous tensor of the input's shape, or `out` if that is given.

    Raises:
        RuntimeError: A tensor's shape, dtype or device doesn't fit the input's, or the call has
            `out` and needs gradients.
        ValueError: `eps` is negative, `out_dtype` is unknown, or `group_size` doesn't divide a
            row's width.

    Example:
        queries, weight = torch.randn(2, 16, 4 * 32), torch.ones(4 * 32)
        output = syncnorm.functional.rms_norm(queries, 4 * 32, weight, group_size=32)
        each_head = nn.functional.rms_norm(queries.view(2, 16, 4, 32), [32])
        torch.testing.assert_close(output, each_head.flatten(2))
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
    """Apply RMSNorm and a SiLU gate in one kernel.

        output = rms_norm(input) * silu(gate)    # by default
        output = rms_norm(input * silu(gate))    # with gate_first

    Here `rms_norm` includes the weight and the bias. A row has the shape of `weight` or `bias`.
    Without either, it is the last dimension. See docs/row-norms.md for layouts, autocast, DTensor
    and `torch.compile`.

    Args:
        input: The tensor to normalise, in float32, float16, bfloat16 or float64. If it is float64,
            every other tensor must be too.
        gate: A float tensor of the input's shape. Its dtype doesn't change the output's.
        weight: The factor for each column, or None for 1. It has a row's shape, and its dtype is
            the input's, the output's or float32.
        eps: A number that is added to the mean square, so that nothing is divided by zero. None
            means float32's epsilon (about 1.2e-7), or float64's for a float64 input.
        gate_first: Whether to apply the gate before the norm, as Mamba2 does. By default it comes
            last, as in Qwen3-Next.
        group_size: Splits each row into runs of this many columns, and normalises each run by its
            own mean square. It must divide the row's width. The weight still spans the whole row.
            None means one run.
        bias: The offset for each column, or None for 0. Its shape and dtype follow the rules for
            `weight`.
        out_dtype: The output's dtype. None gives what torch's norm gives: the input's dtype, or
            float32 where autocast runs that norm in float32. "autocast" gives autocast's dtype
            while autocast is on, and is otherwise like None.
        zero_centered_weight: Whether to multiply by `1 + weight` instead of `weight`, as Gemma
            does.
        round_before_weight: Whether to round the normalised value before the weight multiplies it,
            as Llama and T5 do. It is rounded to the input's dtype if that has 16 bits, and
            otherwise to the output's.

    Returns:
        A contiguous tensor of the input's shape.

    Raises:
        RuntimeError: A tensor's shape, dtype or device doesn't fit the input's.
        TypeError: `gate` is None.
        ValueError: `eps` is negative, `out_dtype` is unknown, or `group_size` doesn't divide a
            row's width.

    Example:
        hidden, gate = torch.randn(2, 16, 128).chunk(2, dim=-1)
        output = syncnorm.functional.gated_rms_norm(hidden, gate)
        expected = nn.functional.rms_norm(hidden, [64]) * nn.functional.silu(gate)
        torch.testing.assert_close(output, expected)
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
    """Add the input to a residual stream and apply LayerNorm to the sum, in one kernel.

        sum = input_scale * (input + input_bias) + alpha * residual
        normalised = (sum - mean) / sqrt(var + eps) * weight + bias
        output = normalised * (1 + scale) + shift
        next_residual = output if post_norm else sum

    Each row is normalised by itself. A row has the shape of `weight` or `bias`. Without either, it
    is the last dimension. See docs/row-norms.md for layouts, autocast, DTensor and `torch.compile`.

    Args:
        input: The tensor to add to the residual, such as an attention layer's output, in float32,
            float16, bfloat16 or float64. If it is float64, every other tensor must be too.
        residual: The residual stream, which is a float tensor of the input's shape. None counts as
            zero.
        weight: The factor for each column, or None for 1. It has a row's shape, and its dtype is
            the input's, the output's or float32.
        bias: The offset for each column, or None for 0. Its shape and dtype follow the rules for
            `weight`.
        eps: A number that is added to the variance, so that nothing is divided by zero.
        input_scale: A float tensor that multiplies the input before the add, and broadcasts to its
            shape. For a `(B, T, D)` input, a shape of `(D,)` gives LayerScale, `(B, 1, 1)` gives
            drop-path and `(B, 1, D)` gives a gate.
        scale: Multiplies the result by `1 + scale`. It is a float tensor that broadcasts to the
            input's shape, as `(B, 1, D)` does to `(B, T, D)`. Its dtype doesn't change the
            output's.
        shift: Is added last. It follows the rules for `scale`, and either may be given alone.
        input_bias: Is added to the input first, as the bias of the linear layer before it would be.
            It has a row's shape, and its dtype is the input's, the output's or float32.
        alpha: The factor for the residual. It is a number, and can't be a tensor.
        post_norm: Whether the next residual is the output, as in BERT, instead of the sum. The two
            results then share memory if their dtypes are equal.
        residual_dtype: The dtype of the next residual, which the sum is also rounded to before it
            is normalised. None means the dtype of `input + residual`; with `post_norm`, the next
            residual then has the output's dtype if that is wider.
        out: For inference, a tensor of the input's shape to write the output into. Its dtype sets
            the output's. It may be `input` itself.
        residual_out: For inference, a tensor of the input's shape to write the next residual into.
            It may be `residual` itself. Its dtype serves as `residual_dtype`.
        out_dtype: The output's dtype. None gives what torch's norm gives: the input's dtype, or
            float32 where autocast runs that norm in float32. "autocast" gives autocast's dtype
            while autocast is on, and is otherwise like None.
        memory_efficient: Whether backward keeps the output instead of the sum, which saves memory
            if the next layer keeps the output anyway. The gradients are then less precise, and
            wrong where a weight is zero. The output must not be changed in place. The option has no
            effect on a call with `input_scale`, `scale` or `shift`.
        zero_centered_weight: Whether to multiply by `1 + weight` instead of `weight`, as Gemma
            does.

    Returns:
        The pair `(output, next_residual)`, both of the input's shape. They are `out` and
        `residual_out` where those are given, and are otherwise contiguous.

    Raises:
        RuntimeError: A tensor's shape, dtype or device doesn't fit the input's, or the call has
            `out` or `residual_out` and needs gradients.
        TypeError: `alpha` is a tensor.
        ValueError: `eps` is negative, or `out_dtype` is unknown.

    Example:
        update, stream = torch.randn(2, 16, 64), torch.randn(2, 16, 64)
        output, next_stream = syncnorm.functional.add_layer_norm(update, stream)
        torch.testing.assert_close(next_stream, update + stream)
        torch.testing.assert_close(output, nn.functional.layer_norm(update + stream, [64]))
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
    """Add the input to a residual stream and apply RMSNorm to the sum, in one kernel.

        sum = input_scale * (input + input_bias) + alpha * residual
        normalised = sum / sqrt(mean(sum^2) + eps) * weight
        output = normalised * (1 + scale) + shift
        next_residual = output if post_norm else sum

    Each row is normalised by itself. A row has the shape of `weight`. Without one, it is the last
    dimension. See docs/row-norms.md for layouts, autocast, DTensor and `torch.compile`.

    Args:
        input: The tensor to add to the residual, such as an attention layer's output, in float32,
            float16, bfloat16 or float64. If it is float64, every other tensor must be too.
        residual: The residual stream, which is a float tensor of the input's shape. None counts as
            zero.
        weight: The factor for each column, or None for 1. It has a row's shape, and its dtype is
            the input's, the output's or float32.
        eps: A number that is added to the mean square, so that nothing is divided by zero. None
            means float32's epsilon (about 1.2e-7), or float64's for a float64 input.
        input_scale: A float tensor that multiplies the input before the add, and broadcasts to its
            shape. For a `(B, T, D)` input, a shape of `(D,)` gives LayerScale, `(B, 1, 1)` gives
            drop-path and `(B, 1, D)` gives a gate.
        scale: Multiplies the result by `1 + scale`. It is a float tensor that broadcasts to the
            input's shape, as `(B, 1, D)` does to `(B, T, D)`. Its dtype doesn't change the
            output's.
        shift: Is added last. It follows the rules for `scale`, and either may be given alone.
        input_bias: Is added to the input first, as the bias of the linear layer before it would be.
            It has a row's shape, and its dtype is the input's, the output's or float32.
        alpha: The factor for the residual. It is a number, and can't be a tensor.
        post_norm: Whether the next residual is the output, as in BERT, instead of the sum. The two
            results then share memory if their dtypes are equal.
        residual_dtype: The dtype of the next residual, which the sum is also rounded to before it
            is normalised. None means the dtype of `input + residual`; with `post_norm`, the next
            residual then has the output's dtype if that is wider.
        out: For inference, a tensor of the input's shape to write the output into. Its dtype sets
            the output's. It may be `input` itself.
        residual_out: For inference, a tensor of the input's shape to write the next residual into.
            It may be `residual` itself. Its dtype serves as `residual_dtype`.
        out_dtype: The output's dtype. None gives what torch's norm gives: the input's dtype, or
            float32 where autocast runs that norm in float32. "autocast" gives autocast's dtype
            while autocast is on, and is otherwise like None.
        memory_efficient: Whether backward keeps the output instead of the sum, which saves memory
            if the next layer keeps the output anyway. The gradients are then less precise, and
            wrong where a weight is zero. The output must not be changed in place. The option has no
            effect on a call with `input_scale`, `scale` or `shift`.
        zero_centered_weight: Whether to multiply by `1 + weight` instead of `weight`, as Gemma
            does.
        round_before_weight: Whether to round the normalised value before the weight multiplies it,
            as Llama and T5 do. It is rounded to the input's dtype if that has 16 bits, and
            otherwise to the output's.

    Returns:
        The pair `(output, next_residual)`, both of the input's shape. They are `out` and
        `residual_out` where those are given, and are otherwise contiguous.

    Raises:
        RuntimeError: A tensor's shape, dtype or device doesn't fit the input's, or the call has
            `out` or `residual_out` and needs gradients.
        TypeError: `alpha` is a tensor.
        ValueError: `eps` is negative, or `out_dtype` is unknown.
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
    """Run `add_layer_norm` in place, for inference.

        sum = input + input_bias + alpha * residual
        input[...] = (sum - mean) / sqrt(var + eps) * weight + bias
        residual[...] = input if post_norm else sum

    Each row is normalised by itself. A row has the shape of `weight` or `bias`. Without either, it
    is the last dimension. See docs/row-norms.md for the rules on writing in place.

    Args:
        input: The tensor to add to the residual, in float32, float16, bfloat16 or float64. It is
            overwritten with the output. If it is float64, every other tensor must be too.
        residual: The residual stream, which is a float tensor of the input's shape. It is
            overwritten with the next residual. The sum is rounded to its dtype before it is
            normalised.
        weight: The factor for each column, or None for 1. It has a row's shape, and its dtype is
            the input's or float32.
        bias: The offset for each column, or None for 0. Its shape and dtype follow the rules for
            `weight`.
        eps: A number that is added to the variance, so that nothing is divided by zero.
        input_bias: Is added to the input first, as the bias of the linear layer before it would be.
            It has a row's shape, and its dtype is the input's or float32.
        alpha: The factor for the residual. It is a number, and can't be a tensor.
        post_norm: Whether `residual` receives the output too, instead of the sum.
        residual_dtype: None, or the dtype that `residual` has. It changes nothing.
        out_dtype: None, "autocast", or the dtype that `input` has. It changes nothing.
        memory_efficient: Has no effect, since there is no backward.
        zero_centered_weight: Whether to multiply by `1 + weight` instead of `weight`, as Gemma
            does.

    Returns:
        The pair `(input, residual)`, which now hold the results.

    Raises:
        RuntimeError: A tensor's shape, dtype or device doesn't fit the input's; `input` and
            `residual` overlap, or one of them requires a gradient; or another tensor requires one
            while gradients are on.
        TypeError: `residual` is None, or `alpha` is a tensor.
        ValueError: `eps` is negative, or `out_dtype` is unknown.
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
    """Run `add_rms_norm` in place, for inference.

        sum = input + input_bias + alpha * residual
        input[...] = sum / sqrt(mean(sum^2) + eps) * weight
        residual[...] = input if post_norm else sum

    Each row is normalised by itself. A row has the shape of `weight`. Without one, it is the last
    dimension. See docs/row-norms.md for the rules on writing in place.

    Args:
        input: The tensor to add to the residual, in float32, float16, bfloat16 or float64. It is
            overwritten with the output. If it is float64, every other tensor must be too.
        residual: The residual stream, which is a float tensor of the input's shape. It is
            overwritten with the next residual. The sum is rounded to its dtype before it is
            normalised.
        weight: The factor for each column, or None for 1. It has a row's shape, and its dtype is
            the input's or float32.
        eps: A number that is added to the mean square, so that nothing is divided by zero. None
            means float32's epsilon (about 1.2e-7), or float64's for a float64 input.
        input_bias: Is added to the input first, as the bias of the linear layer before it would be.
            It has a row's shape, and its dtype is the input's or float32.
        alpha: The factor for the residual. It is a number, and can't be a tensor.
        post_norm: Whether `residual` receives the output too, instead of the sum.
        residual_dtype: None, or the dtype that `residual` has. It changes nothing.
        out_dtype: None, "autocast", or the dtype that `input` has. It changes nothing.
        memory_efficient: Has no effect, since there is no backward.
        zero_centered_weight: Whether to multiply by `1 + weight` instead of `weight`, as Gemma
            does.
        round_before_weight: Whether to round the normalised value to the input's dtype before the
            weight multiplies it, as Llama does.

    Returns:
        The pair `(input, residual)`, which now hold the results.

    Raises:
        RuntimeError: A tensor's shape, dtype or device doesn't fit the input's; `input` and
            `residual` overlap, or one of them requires a gradient; or another tensor requires one
            while gradients are on.
        TypeError: `residual` is None, or `alpha` is a tensor.
        ValueError: `eps` is negative, or `out_dtype` is unknown.

    Example:
        hidden, stream, weight = torch.ones(2, 64), torch.ones(2, 64), nn.Parameter(torch.ones(64))
        with torch.no_grad():
            syncnorm.functional.add_rms_norm_(hidden, stream, weight)
        torch.testing.assert_close(stream, torch.full((2, 64), 2.0))
    """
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
    """Apply two LayerNorms with different parameters to one input, which is read only once.

        normalised = (input - mean) / sqrt(var + eps)
        output1 = normalised * weight1 + bias1
        output2 = normalised * weight2 + bias2

    Each row is normalised by itself. A row has the shape of the weights and biases. Without any, it
    is the last dimension. See docs/row-norms.md for layouts, autocast, DTensor and `torch.compile`.

    Args:
        input: The tensor to normalise, in float32, float16, bfloat16 or float64. If it is float64,
            every other tensor must be too.
        weight1: The first output's factor for each column, or None for 1. It has a row's shape, and
            its dtype is the input's, the output's or float32.
        bias1: The first output's offset for each column, or None for 0. Its shape and dtype follow
            the rules for `weight1`.
        weight2: The same as `weight1`, for the second output.
        bias2: The same as `bias1`, for the second output.
        eps: A number that is added to the variance, so that nothing is divided by zero.
        out_dtype: The dtype of both outputs. None gives what torch's norm gives: the input's dtype,
            or float32 where autocast runs that norm in float32. "autocast" gives autocast's dtype
            while autocast is on, and is otherwise like None.
        zero_centered_weight: Whether to multiply by `1 + weight1` and `1 + weight2` instead of the
            weights.

    Returns:
        The pair `(output1, output2)`. Both are contiguous and have the input's shape.

    Raises:
        RuntimeError: A tensor's shape, dtype or device doesn't fit the input's.
        ValueError: `eps` is negative, or `out_dtype` is unknown.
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
