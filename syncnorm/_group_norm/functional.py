"""GroupNorm and InstanceNorm as functions. docs/group-norm.md describes the keyword options."""

from torch import Tensor

from .._common.activations import Activation, kind_and_slope
from .._common.precision import OutDType, split_out_dtype
from .op import operator


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    activation: Activation = None,
    out_dtype: OutDType = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
) -> Tensor:
    """Apply GroupNorm, with an optional scale, shift and activation.

        normalised = (input - mean) / sqrt(var + eps) * weight + bias
        output = activation(normalised * (1 + scale) + shift)

    The mean and variance are those of one group of channels in one sample, so ranks exchange
    nothing. The positional arguments are those of `torch.nn.functional.group_norm`. See
    docs/group-norm.md for layouts, autocast and `torch.compile`.

    Args:
        input: The batch, of shape `(N, C, ...)`, in float32, float16, bfloat16 or float64. If it is
            float64, every other tensor must be too.
        num_groups: How many groups of consecutive channels there are. It must divide `C`.
        weight: The factor for each channel, or None for 1. It is a float tensor of shape `(C,)`.
        bias: The offset for each channel, or None for 0. It is a float tensor of shape `(C,)`.
        eps: A number that is added to the variance, so that nothing is divided by zero.
        activation: The activation to apply last, in the same kernel: None, "relu", "leaky_relu"
            (with slope 0.01), "silu", "relu6", "hardswish" or "gelu". The matching `torch.nn`
            module works too, and can give other options, as `nn.LeakyReLU(0.2)` and
            `nn.GELU("tanh")` do.
        out_dtype: The output's dtype. None gives what torch's norm gives: the input's dtype, or
            float32 where autocast runs that norm in float32. "autocast" gives autocast's dtype
            while autocast is on, and is otherwise like None.
        scale: Multiplies the normalised value by `1 + scale`. It is a float tensor of shape
            `(N, C)`, or `(1, C)` for all samples alike. Dimensions of size 1 may follow.
        shift: Is added before the activation. It follows the rules for `scale`, and either may be
            given alone.

    Returns:
        A tensor of the input's shape. A channels-last input gives a channels-last output.

    Raises:
        RuntimeError: `num_groups` doesn't divide `C`, or a tensor's shape, dtype or device doesn't
            fit the input's.
        ValueError: `activation` or `out_dtype` is unknown, or the batch is one sample with one
            value in each group.
    """
    kind, slope = kind_and_slope(activation)
    dtype, to_autocast = split_out_dtype(out_dtype)
    output: Tensor = operator("group_norm")(
        input,
        groups=num_groups,
        weight=weight,
        bias=bias,
        eps=eps,
        activation=kind,
        slope=slope,
        out_dtype=dtype,
        to_autocast=to_autocast,
        scale=scale,
        shift=shift,
    )
    return output


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    activation: Activation = None,
    out_dtype: OutDType = None,
) -> Tensor:
    """Apply InstanceNorm, with an optional activation.

        output = activation((input - mean) / sqrt(var + eps) * weight + bias)

    The mean and variance are those of one channel in one sample, so ranks exchange nothing. The
    positional arguments are those of `torch.nn.functional.instance_norm`. See docs/group-norm.md
    for layouts, autocast and `torch.compile`.

    Args:
        input: The batch, of shape `(N, C, ...)`, in float32, float16, bfloat16 or float64. If it is
            float64, the weight and the bias must be too.
        running_mean: The running mean, which is a float tensor of shape `(C,)`. With
            `use_input_stats`, it is updated in place, and may be None if `running_var` is too.
        running_var: The running unbiased variance. It follows the rules for `running_mean`.
        weight: The factor for each channel, or None for 1. It is a float tensor of shape `(C,)`.
        bias: The offset for each channel, or None for 0. It is a float tensor of shape `(C,)`.
        use_input_stats: Whether to use the input's own mean and variance. Otherwise the call uses
            the running statistics.
        momentum: How far the call moves the running statistics towards the average of the samples'
            own: `running = (1 - momentum) * running + momentum * average`.
        eps: A number that is added to the variance, so that nothing is divided by zero.
        activation: The activation to apply last, in the same kernel: None, "relu", "leaky_relu"
            (with slope 0.01), "silu", "relu6", "hardswish" or "gelu". The matching `torch.nn`
            module works too, and can give other options, as `nn.LeakyReLU(0.2)` and
            `nn.GELU("tanh")` do.
        out_dtype: The output's dtype. None gives what torch's norm gives: the input's dtype, or
            float32 where autocast runs that norm in float32. "autocast" gives autocast's dtype
            while autocast is on, and is otherwise like None.

    Returns:
        A tensor of the input's shape. A channels-last input gives a channels-last output.

    Raises:
        RuntimeError: A tensor's shape, dtype or device doesn't fit the input's, or
            `use_input_stats` is False and there are no running statistics.
        ValueError: `activation` or `out_dtype` is unknown, or `use_input_stats` is True and a
            sample has only one value in each channel.
    """
    kind, slope = kind_and_slope(activation)
    dtype, to_autocast = split_out_dtype(out_dtype)
    output: Tensor = operator("instance_norm")(
        input,
        running_mean=running_mean,
        running_var=running_var,
        use_input_stats=use_input_stats,
        momentum=momentum,
        weight=weight,
        bias=bias,
        eps=eps,
        activation=kind,
        slope=slope,
        out_dtype=dtype,
        to_autocast=to_autocast,
    )
    return output
