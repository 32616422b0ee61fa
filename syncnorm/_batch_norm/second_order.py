"""Batch norm's backward under `create_graph=True`: the plain-torch stages, recorded by autograd."""

from typing import Any

import torch
from torch import Tensor

from .._common.activations import NONE
from .._exchange.layer_tags import TAG_VALUES, with_tag
from . import reference as stages


class _SumOverRanks(torch.autograd.Function):
    """Every rank's loss depends on every rank's message, so the gradient is the same sum."""

    @staticmethod
    def forward(context: Any, message: Tensor, group: str, tag: int) -> Tensor:
        context.group, context.tag = group, tag
        summed = with_tag(message[:-TAG_VALUES], tag)
        torch.ops.syncnorm.batch_norm_exchange(summed, group, tag)
        return summed

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _summed(grad, context.group, context.tag | 1), None, None


def _summed(message: Tensor, group: str | None, tag: int) -> Tensor:
    return message if group is None else _SumOverRanks.apply(message, group, tag)


def differentiable_backward(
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
    training: bool,
    eps: float,
    group: str | None,
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    """The gradients of the input, the weight and the bias; and the residual's, if it is gated."""
    if training:
        # The saved moments are constants to autograd. They keep their values, so that each element
        # stays on its side of the activation's kink, and take the derivative of fresh ones.
        statistics = _summed(stages.statistics(input, tag), group, tag - 1)
        mean, variance, _ = stages.mean_and_variance(statistics)
        fresh = stages.moments_of(mean, variance, eps)
        moments = moments + (fresh - fresh.detach()).to(moments.dtype)
    message, grad_weight, grad_bias, gated = stages.parameter_gradients(
        grad_output, input, residual, output, moments, weight, bias, activation, slope, tag
    )
    if gated is not None:
        grad_output, activation = gated, NONE
    sums = _summed(message, group, tag) if training else None
    grad_input = stages.data_gradient(
        grad_output, input, sums, moments, weight, bias, activation, slope, tag
    )
    return grad_input, grad_weight, grad_bias, gated
