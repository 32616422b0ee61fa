"""Batch norm's four stages in plain torch: the specification, and the path for CPU and float64.

csrc/ops/batch_norm/autograd.h calls them in this order, and sums each message over the ranks:

    statistics -> exchange -> output        parameter_gradients -> exchange -> data_gradient

A message is 2C + 4 float64 values: two sums for each channel, the count of values a channel, and
three for the layer's tag (see _exchange/layer_tags.py).
`moments` is (2, C): the means and the inverse standard deviations that the output used.

Where a mask is False, nothing is counted or read, and the output and its two gradients are zero.
"""

import torch
from torch import Tensor

from .._common.activations import NONE, TABLE, activate
from .._common.operators import Call, Kernel
from .._common.precision import widened
from .._common.torch_compat import in_backward
from .._exchange.layer_tags import TAG_VALUES, with_tag

# A smaller weight has lost its channel's values, which are then taken to be the mean.
_LEAST_INVERTIBLE_WEIGHT = 1e-8

Gradients = tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]


def statistics(call: Call) -> Tensor:
    """[sum(x), sum(x^2), count] over this rank's input."""
    x, count = _input(call), _values_per_channel(call)
    # Sums about the mean keep their digits; float64 then has the room to drop the shift.
    shift = (_channel_sums(x.detach()) / count.clamp(min=1)).to(x.dtype)
    centred = masked(x - _spread(shift, x), call.mask)
    rest, squares = _channel_sums(centred), _channel_sums(centred.square())
    total = count * shift.double() + rest
    return _message(total, squares + shift.double() * (total + rest), count, call.tag)


def output(call: Call) -> tuple[Tensor, Tensor]:
    """activation(((x - mean) * invstd * weight + bias) * sample_scale + residual), and the moments.

    With a message, its statistics are used and the running ones updated; without, those are used.
    """
    if call.message is None:
        mean, variance = call.running_mean.double(), call.running_var.double()
    else:
        mean, variance, count = mean_and_variance(call.message)
        # A forward that runs inside a backward is a checkpoint's, and has been tracked already.
        if call.tracks_repeats or not in_backward():
            trackable = _is_trackable(call.message, count)
            _track(call, mean.detach(), variance.detach(), count.detach(), trackable)
    x = _input(call)
    call.moments = moments_of(mean, variance, call.eps).to(x.dtype)
    activated = activate(_before_activation(call, x), call.activation, call.slope)
    return _like(call.input, masked(activated, call.mask)), call.moments


def parameter_gradients(call: Call) -> Gradients:
    """[sum(dz), sum(dz * (x - mean)), count], and this rank's weight and bias gradients.

    dz is the gradient before the activation. Where a residual was added, x alone doesn't give it:
    the residual is passed, or an output that has z's sign, and dz is the fourth result.
    So it is for a residual with a mask, even if there is no activation.
    With a sample scale, dz in the sums and in the data gradient stands for dz * sample_scale.
    If `from_output`, here and below, `input` is the layer's output, and any residual is passed.
    """
    if getattr(call, "grad_shortcut", None) is not None:  # the differentiable backward has none
        call.grad_output = call.grad_output + call.grad_shortcut
    x = _input(call)
    gated, (_, invstd) = _grad_before_activation(call, x, call.output), call.moments
    grad = scaled(gated, call.sample_scale)
    total, products = _channel_sums(grad), _channel_sums(grad * _centred(call, x))
    return (
        _message(total, products, _values_per_channel(call), call.tag),
        None if call.weight is None else (products * invstd).to(call.weight.dtype),
        None if call.bias is None else total.to(call.bias.dtype),
        _like(call.input, gated) if gates_residual(call) else None,
    )


def data_gradient(call: Call) -> Tensor:
    """weight * invstd * (dz - mean(dz) - (x - mean) * invstd^2 * mean(dz * (x - mean))).

    Without a message the statistics were frozen, and only weight * invstd * dz is left.
    """
    x = _input(call)
    grad, (_, invstd) = _grad_before_activation(call, x, None), call.moments
    grad = scaled(grad, call.sample_scale)
    if call.message is not None:
        grad_mean, product_mean, count = _means(call.message)
        invstd = invstd * (count > 1)  # a lone value's gradient is zero, however dz was rounded
        along_x = _centred(call, x) * _spread(product_mean * invstd.double().square(), x)
        grad = grad - _spread(grad_mean, x) - along_x
    scale = invstd if call.weight is None else invstd * call.weight
    return _like(call.input, masked(grad * _spread(scale, x), call.mask))


STAGES: dict[str, Kernel] = {
    f"batch_norm_{stage.__name__}": stage
    for stage in (statistics, output, parameter_gradients, data_gradient)
}


def message_length(channels: int) -> int:
    return 2 * channels + 1 + TAG_VALUES


def gates_residual(call: Call) -> bool:
    if call.mask is not None and call.has_residual:
        return True
    return call.activation != NONE and (call.residual is not None or call.output is not None)


def scaled(values: Tensor, sample_scale: Tensor | None) -> Tensor:
    """Each sample times its scale, in the values' dtype."""
    if sample_scale is None:
        return values
    return (values * sample_scale.view(values.size(0), *[1] * (values.dim() - 1))).to(values.dtype)


def masked(values: Tensor, mask: Tensor | None) -> Tensor:
    """With zeros in the padding. A product would keep a NaN there, and so would its gradient."""
    return values if mask is None else torch.where(mask.unsqueeze(1), values, 0)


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


def _track(call: Call, mean: Tensor, variance: Tensor, count: Tensor, trackable: Tensor) -> None:
    share = call.momentum
    if call.batches_tracked is not None:
        call.batches_tracked.add_(trackable)
        if call.momentum is None:
            share = 1 / call.batches_tracked.double()
    running_mean, running_var = call.running_mean, call.running_var
    if running_mean is None or running_var is None:
        return
    for running, value in (running_mean, mean), (running_var, variance * count / (count - 1)):
        old = running.double()
        new = (1 - share) * old + share * value
        if running is running_var:  # an infinite one would stay so for good
            new = new.clamp(max=torch.finfo(running.dtype).max)
        running.copy_(torch.where(trackable, new, old))


def _input(call: Call) -> Tensor:
    return masked(widened(call.input), call.mask)


def _before_activation(call: Call, x: Tensor) -> Tensor:
    mean, invstd = call.moments
    z = (x - _spread(mean, x)) * _spread(invstd if call.weight is None else invstd * call.weight, x)
    if call.bias is not None:
        z = z + _spread(call.bias, x)
    if call.residual is None:
        return z
    return scaled(z, call.sample_scale) + masked(call.residual, call.mask)


def _grad_before_activation(call: Call, x: Tensor, output: Tensor | None) -> Tensor:
    grad = masked(widened(call.grad_output), call.mask)
    if call.activation == NONE:
        return grad
    z = x if call.from_output else output  # an output has z's sign, which is all that counts
    z = _before_activation(call, x) if z is None else z
    return masked(TABLE[call.activation].backward(grad, z, call.slope), call.mask)


def _centred(call: Call, x: Tensor) -> Tensor:
    """The input less its mean, which with `from_output` is recovered from the output."""
    (mean, invstd), weight = call.moments, call.weight
    if not call.from_output:
        return x - _spread(mean, x)
    z = TABLE[call.activation].inverse(x, call.slope)
    if call.residual is not None:
        z = z - masked(call.residual, call.mask)
    if call.bias is not None:
        z = z - _spread(call.bias, z)
    if weight is None:
        return z / _spread(invstd, z)
    is_lost = weight.to(z.dtype).abs() < _LEAST_INVERTIBLE_WEIGHT
    return z * _spread(torch.where(is_lost, 0.0, 1 / (invstd * weight)), z)


def _message(first: Tensor, second: Tensor, count: Tensor, tag: int) -> Tensor:
    return with_tag(torch.cat([first, second, count.view(1)]), tag)


def _means(message: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The message's two sums over its count (zeros where every rank was empty), and the count."""
    sums, count = message[: -TAG_VALUES - 1], message[-TAG_VALUES - 1]
    first, second = (sums / count.clamp(min=1)).chunk(2)
    return first, second, count


def _values_per_channel(call: Call) -> Tensor:
    input, mask = call.input, call.mask
    if mask is None:
        return torch.full(
            (), input.numel() // input.size(1), dtype=torch.float64, device=input.device
        )
    count: Tensor = mask.sum(dtype=torch.float64)
    return count


def _channel_sums(tensor: Tensor) -> Tensor:
    return tensor.sum([0, *range(2, tensor.dim())], dtype=torch.float64)


def _spread(vector: Tensor, x: Tensor) -> Tensor:
    """One value a channel, in x's dtype and shaped to broadcast against it."""
    return vector.to(x.dtype).view(-1, *[1] * (x.dim() - 2))


def _like(input: Tensor, values: Tensor) -> Tensor:
    """`values` with the input's dtype and strides."""
    # Made from `values`, which under vmap are batched where the input isn't.
    return values.new_empty_strided(input.shape, input.stride(), dtype=input.dtype).copy_(values)
