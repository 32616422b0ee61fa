"""Batch norm's four stages in plain torch: the specification, and the path for CPU and float64.

csrc/ops/batch_norm.cpp calls them in this order, and sums each message over the ranks:

    statistics -> exchange -> output        parameter_gradients -> exchange -> data_gradient

A message is 2C + 4 float64 values: two sums for each channel, the count of values a channel, and
three for the layer's tag (see _layer_tags.py).
`moments` is (2, C): the means and the inverse standard deviations that the output used.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._common.activations import NONE, TABLE, activate
from .._common.precision import widened
from .._exchange.layer_tags import TAG_VALUES, check_tags, with_tag

# A smaller weight has lost its channel's values, which are then taken to be the mean.
_LEAST_INVERTIBLE_WEIGHT = 1e-8


def statistics(input: Tensor, tag: int) -> Tensor:
    """[sum(x), sum(x^2), count] over this rank's input."""
    x = widened(input)
    count = _values_per_channel(x)
    # Sums about the mean keep their digits; float64 then has the room to drop the shift.
    shift = (_channel_sums(x.detach()) / max(count, 1)).to(x.dtype)
    centred = x - _spread(shift, x)
    rest, squares = _channel_sums(centred), _channel_sums(centred.square())
    total = count * shift.double() + rest
    return _message(total, squares + shift.double() * (total + rest), count, tag)


def output(
    input: Tensor,
    residual: Tensor | None,
    message: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    batches_tracked: Tensor | None,
    momentum: float | None,
    eps: float,
    activation: int,
    slope: float,
    tag: int,
    tracks_repeats: bool,
) -> tuple[Tensor, Tensor]:
    """activation((x - mean) * invstd * weight + bias + residual), and the moments.

    With a message, its statistics are used and the running ones updated; without, those are used.
    """
    if message is None:
        assert running_mean is not None
        assert running_var is not None
        mean, variance = running_mean.double(), running_var.double()
    else:
        mean, variance, count = mean_and_variance(message)
        # A forward that runs inside a backward is a checkpoint's, and has been tracked already.
        if tracks_repeats or not in_backward():
            buffers = running_mean, running_var, batches_tracked
            _track(mean, variance, count, _is_trackable(message, count), *buffers, momentum)
    x = widened(input)
    moments = moments_of(mean, variance, eps).to(x.dtype)
    z = _before_activation(x, residual, moments, weight, bias)
    return _like(input, activate(z, activation, slope)), moments


def parameter_gradients(
    grad_output: Tensor,
    input: Tensor,
    residual: Tensor | None,
    output: Tensor | None,
    moments: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    activation: int,
    slope: float,
    tag: int,
    from_output: bool = False,
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    """[sum(dz), sum(dz * (x - mean)), count], and this rank's weight and bias gradients.

    dz is the gradient before the activation. Where a residual was added, x alone doesn't give it:
    the residual is passed, or an output that has z's sign, and dz is the fourth result.
    If `from_output`, here and below, `input` is the layer's output, and any residual is passed.
    """
    x, grad = widened(input), widened(grad_output)
    grad_residual = None
    if activation != NONE:
        z = x if from_output else output
        if z is None:
            z = _before_activation(x, residual, moments, weight, bias)
        grad = TABLE[activation].backward(grad, z, slope)
        if residual is not None or output is not None:
            grad_residual = _like(input, grad)
    mean, invstd = moments
    if from_output:
        centred = _recover(TABLE[activation].inverse(x, slope), residual, invstd, weight, bias)
    else:
        centred = x - _spread(mean, x)
    total, products = _channel_sums(grad), _channel_sums(grad * centred)
    return (
        _message(total, products, _values_per_channel(x), tag),
        None if weight is None else (products * invstd).to(weight.dtype),
        None if bias is None else total.to(bias.dtype),
        grad_residual,
    )


def data_gradient(
    grad_output: Tensor,
    input: Tensor,
    message: Tensor | None,
    moments: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    activation: int,
    slope: float,
    tag: int,
    from_output: bool = False,
    residual: Tensor | None = None,
) -> Tensor:
    """weight * invstd * (dz - mean(dz) - (x - mean) * invstd^2 * mean(dz * (x - mean))).

    Without a message the statistics were frozen, and only weight * invstd * dz is left.
    """
    x, grad = widened(input), widened(grad_output)
    if activation != NONE:
        z = x if from_output else _before_activation(x, None, moments, weight, bias)
        grad = TABLE[activation].backward(grad, z, slope)
    mean, invstd = moments
    if message is not None:
        if from_output:
            centred = _recover(TABLE[activation].inverse(x, slope), residual, invstd, weight, bias)
        else:
            centred = x - _spread(mean, x)
        grad_mean, product_mean, count = _means(message)
        invstd = invstd * (count > 1)  # a lone value's gradient is zero, however dz was rounded
        along_x = centred * _spread(product_mean * invstd.double().square(), x)
        grad = grad - _spread(grad_mean, x) - along_x
    return _like(input, grad * _spread(invstd if weight is None else invstd * weight, x))


STAGES: dict[str, Callable[..., Any]] = {
    f"batch_norm_{stage.__name__}": stage
    for stage in (statistics, output, parameter_gradients, data_gradient, check_tags)
}


def message_length(channels: int) -> int:
    return 2 * channels + 1 + TAG_VALUES


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def mean_and_variance(message: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Of a forward message, and its count."""
    mean, mean_square, count = _means(message)
    return mean, (mean_square - mean.square()).clamp(min=0), count


def moments_of(mean: Tensor, variance: Tensor, eps: float) -> Tensor:
    return torch.stack([mean, (variance + eps).rsqrt()])


def _is_trackable(message: Tensor, count: Tensor) -> Tensor:
    # A batch leaves no trace if it has too few values for an unbiased variance, a value that isn't
    # finite in any channel, or the mark that the CUDA kernel of check_tags gives it.
    return (count > 1) & message.isfinite().all() & (message[-TAG_VALUES] >= 0)


def _track(
    mean: Tensor,
    variance: Tensor,
    count: Tensor,
    trackable: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    batches_tracked: Tensor | None,
    momentum: float | None,
) -> None:
    share: Tensor | float | None = momentum
    if batches_tracked is not None:
        batches_tracked.add_(trackable)
        if momentum is None:
            share = 1 / batches_tracked.double()
    if running_mean is None or running_var is None:
        return
    assert share is not None
    for running, value in (running_mean, mean), (running_var, variance * count / (count - 1)):
        old = running.double()
        new = (1 - share) * old + share * value
        if running is running_var:  # an infinite one would stay so for good
            new = new.clamp(max=torch.finfo(running.dtype).max)
        running.copy_(torch.where(trackable, new, old))


def _before_activation(
    x: Tensor, residual: Tensor | None, moments: Tensor, weight: Tensor | None, bias: Tensor | None
) -> Tensor:
    mean, invstd = moments
    z = (x - _spread(mean, x)) * _spread(invstd if weight is None else invstd * weight, x)
    if bias is not None:
        z += _spread(bias, x)
    return z if residual is None else z.add_(residual)


def _recover(
    z: Tensor, residual: Tensor | None, invstd: Tensor, weight: Tensor | None, bias: Tensor | None
) -> Tensor:
    """x - mean, from the value before the activation."""
    if residual is not None:
        z = z - residual
    if bias is not None:
        z = z - _spread(bias, z)
    if weight is None:
        return z / _spread(invstd, z)
    is_lost = weight.to(z.dtype).abs() < _LEAST_INVERTIBLE_WEIGHT
    return z * _spread(torch.where(is_lost, 0.0, 1 / (invstd * weight)), z)


def _message(first: Tensor, second: Tensor, count: int, tag: int) -> Tensor:
    return with_tag(torch.cat([first, second, first.new_full((1,), count)]), tag)


def _means(message: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The message's two sums over its count (zeros where every rank was empty), and the count."""
    sums, count = message[: -TAG_VALUES - 1], message[-TAG_VALUES - 1]
    first, second = (sums / count.clamp(min=1)).chunk(2)
    return first, second, count


def _values_per_channel(tensor: Tensor) -> int:
    return tensor.numel() // tensor.size(1)


def _channel_sums(tensor: Tensor) -> Tensor:
    return tensor.sum([0, *range(2, tensor.dim())], dtype=torch.float64)


def _spread(vector: Tensor, x: Tensor) -> Tensor:
    """One value a channel, in x's dtype and shaped to broadcast against it."""
    return vector.to(x.dtype).view(-1, *[1] * (x.dim() - 2))


def _like(input: Tensor, values: Tensor) -> Tensor:
    """`values` with the input's dtype and strides."""
    return torch.empty_like(input).copy_(values)
