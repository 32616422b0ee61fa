"""Group norm's two stages in plain torch: the specification, and the path for CPU and float64.

They are differentiable, so they also serve second derivatives and torch.func. `moments` is
(3, N, G): each group's mean, inverse standard deviation and biased variance. The output and the
input's gradient are dense, with the channels innermost if `channels_last`.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from .._common.activations import TABLE, activate
from .._common.operators import Call, Kernel
from .._common.precision import widened

# The tensors that take a gradient. `wanted` has a bit for each.
OPERANDS = ("input", "weight", "bias", "scale", "shift")


def forward(call: Call) -> tuple[Tensor, Tensor]:
    """activation(((x - mean) * invstd * weight + bias) * (1 + scale) + shift), and the moments."""
    normalised, moments = _normalised(call)
    return _output(call, normalised), moments


def backward(call: Call) -> tuple[Tensor | None, ...]:
    """The gradients of OPERANDS, or None for those that aren't wanted."""
    x, grad = _grouped(call, call.input), _grouped(call, call.grad_output)
    moments = call.moments
    if torch.is_grad_enabled():
        # The saved moments are constants to autograd. They keep their values, so that each element
        # stays on its side of the activation's kink, and take the derivative of fresh ones.
        _, fresh = _normalised(call)
        moments = moments + (fresh - fresh.detach())
    mean, invstd, _ = moments[(..., *[None] * (x.dim() - 2))]
    normalised = (x - mean) * invstd
    affine = _affine(call, normalised)

    grad_z = TABLE[call.activation].backward(grad, _modulated(call, affine), call.slope)
    grad_affine = grad_z if call.scale is None else grad_z * (1 + _spread(call, call.scale))

    def grad_input() -> Tensor:
        weighted = grad_affine if call.weight is None else grad_affine * _spread(call, call.weight)
        along_x = normalised * _group_mean(weighted * normalised)
        return _ungrouped(call, (weighted - _group_mean(weighted) - along_x) * invstd)

    def summed(terms: Tensor, like: Tensor) -> Tensor:
        by_sample = terms.unsqueeze(-1).sum(list(range(3, terms.dim() + 1)))
        return (by_sample.sum(0) if like.dim() == 1 else by_sample).reshape(like.shape).contiguous()

    gradients: list[Callable[[], Tensor]] = [
        grad_input,
        lambda: summed(grad_affine * normalised, call.weight),
        lambda: summed(grad_affine, call.bias),
        lambda: summed(grad_z * affine, call.scale),
        lambda: summed(grad_z, call.shift),
    ]
    wanted = zip(gradients, wanted_operands(call), strict=True)
    return tuple(None if like is None else make().to(like.dtype) for make, like in wanted)


def fixed(call: Call) -> Tensor:
    """Instance norm's output from its running statistics."""
    invstd = (_spread(call, call.running_var) + call.eps).rsqrt()
    return _output(call, (_grouped(call, call.input) - _spread(call, call.running_mean)) * invstd)


STAGES: dict[str, Kernel] = {"group_norm_forward": forward, "group_norm_backward": backward}


def wanted_operands(call: Call) -> list[Tensor | None]:
    return [vars(call)[name] if call.wanted >> i & 1 else None for i, name in enumerate(OPERANDS)]


def _normalised(call: Call) -> tuple[Tensor, Tensor]:
    x = _grouped(call, call.input)
    # The deviations correct a first estimate, which keeps a large mean's digits.
    estimate = _group_mean(x.detach())
    correction = _group_mean(x - estimate)
    centred = x - estimate - correction
    variance = _group_mean(centred.square())
    invstd = (variance + call.eps).rsqrt()
    moments = torch.stack([estimate + correction, invstd, variance])
    return centred * invstd, moments.flatten(2).contiguous()


def _affine(call: Call, normalised: Tensor) -> Tensor:
    z = normalised if call.weight is None else normalised * _spread(call, call.weight)
    return z if call.bias is None else z + _spread(call, call.bias)


def _modulated(call: Call, affine: Tensor) -> Tensor:
    z = affine if call.scale is None else affine * (1 + _spread(call, call.scale))
    return z if call.shift is None else z + _spread(call, call.shift)


def _output(call: Call, normalised: Tensor) -> Tensor:
    z = _modulated(call, _affine(call, normalised))
    # A copy, since autograd may keep the activation's result, and the caller may overwrite ours.
    output = _ungrouped(call, activate(z, call.activation, call.slope))
    return output.to(call.output_dtype, copy=True)


def _grouped(call: Call, array: Tensor) -> Tensor:
    """(N, C, *) as (N, G, C / G, *)"""
    samples, channels, *plane = array.shape
    return widened(array).reshape(samples, call.groups, channels // call.groups, *plane)


def _ungrouped(call: Call, grouped: Tensor) -> Tensor:
    array = grouped.reshape(call.input.shape)
    if call.channels_last:
        return array.movedim(1, -1).contiguous().movedim(-1, 1)
    return array.contiguous()


def _spread(call: Call, values: Tensor) -> Tensor:
    """One value a channel, or one a sample and channel, to broadcast against a grouped array."""
    samples, channels = 1 if values.dim() == 1 else values.size(0), call.input.size(1)
    plane = [1] * (call.input.dim() - 2)
    return widened(values).reshape(samples, call.groups, channels // call.groups, *plane)


def _group_mean(grouped: Tensor) -> Tensor:
    return grouped.mean(list(range(2, grouped.dim())), keepdim=True)
