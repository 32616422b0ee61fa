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
    """activation(((input - mean) / sqrt(var + eps) * weight + bias) * (1 + scale) + shift)

    The mean and variance are those of each sample's `num_groups` groups of channels. `scale` and
    `shift` have shape (N, C). The other options are those of `syncnorm.GroupNorm`.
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
    """activation((input - mean) / sqrt(var + eps) * weight + bias)

    With `use_input_stats`, the mean and variance are those of each sample's channel, and any
    running statistics move towards their average. Without, they are the running statistics.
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
