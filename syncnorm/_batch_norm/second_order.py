"""Batch norm's backward under `create_graph=True`: the reference stages, recorded by autograd."""

from typing import Any

import torch
from torch import Tensor

from .._common.activations import NONE
from .._common.operators import Call
from .._exchange.layer_tags import TAG_VALUES, with_tag
from . import reference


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


def differentiable_backward(call: Call) -> reference.Gradients:
    """The gradients of the input, the weight and the bias; and the residual's, if it is gated."""
    call.from_output = False
    if call.training:
        # The saved moments are constants to autograd. They keep their values, so that each element
        # stays on its side of the activation's kink, and take the derivative of fresh ones.
        statistics = _summed(reference.statistics(call), call.group, call.tag - 1)
        mean, variance, _ = reference.mean_and_variance(statistics)
        fresh = reference.moments_of(mean, variance, call.eps)
        call.moments = call.moments + (fresh - fresh.detach()).to(call.moments.dtype)
    message, grad_weight, grad_bias, gated = reference.parameter_gradients(call)
    if gated is not None:
        call.grad_output, call.activation = gated, NONE
    call.message = _summed(message, call.group, call.tag) if call.training else None
    return reference.data_gradient(call), grad_weight, grad_bias, gated
