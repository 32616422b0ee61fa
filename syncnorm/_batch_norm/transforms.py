"""Batch norm in torch's own operators, for what a C++ autograd node can't do.

That is `create_graph=True`, `torch.func`, forward mode, and gradients that vmap has batched.
"""

from typing import Any

import torch
from torch import Tensor

from .._common.activations import NONE, activate
from .._common.operators import Call, Kernel
from .._common.torch_compat import in_backward
from .._exchange.layer_tags import TAG_VALUES, with_tag
from . import reference


class _SumOverRanks(torch.autograd.Function):
    """Every rank's loss depends on every rank's message, so the gradient is the same sum."""

    @staticmethod
    def forward(context: Any, message: Tensor, call: Call, tag: int) -> Tensor:
        context.call = Call(group=call.group, moments=call.moments.detach())
        context.tag = tag
        summed = with_tag(message[:-TAG_VALUES], tag)
        # By the moments, the desync check tells one batch from another.
        torch.ops.syncnorm.batch_norm_exchange(summed, call.group, tag, context.call.moments)
        return summed

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _summed(grad, context.call, context.tag | 1), None, None


def _summed(message: Tensor, call: Call, tag: int) -> Tensor:
    return message if call.group is None else _SumOverRanks.apply(message, call, tag)


def differentiable_backward(call: Call) -> reference.Gradients:
    """The gradients of the input, the weight and the bias; and the residual's, if it is gated."""
    if call.training and torch.is_grad_enabled():
        # The saved moments are constants to autograd. They keep their values, so that each element
        # stays on its side of the activation's kink, and take the derivative of fresh ones.
        statistics = _summed(reference.statistics(call), call, call.tag - 1)
        mean, variance, _ = reference.mean_and_variance(statistics)
        fresh = reference.moments_of(mean, variance, call.eps)
        call.moments = call.moments + (fresh - fresh.detach()).to(call.moments.dtype)
    message, grad_weight, grad_bias, gated = reference.parameter_gradients(call)
    if gated is not None and not call.from_output:
        call.grad_output, call.activation = gated, NONE
    call.message = _summed(message, call, call.tag) if call.training else None
    return reference.data_gradient(call), grad_weight, grad_bias, gated


def transformable(call: Call) -> Tensor:
    """The whole of a call that exchanges nothing, with torch's rules for the running statistics."""
    if call.mask is not None:
        return _masked(call)
    running, momentum = [call.running_mean, call.running_var], call.momentum
    if call.training and in_backward() and not call.tracks_repeats:  # a checkpoint's second pass
        running = [None if each is None else each.clone() for each in running]
    elif call.training and call.batches_tracked is not None:
        call.batches_tracked.add_(1)
        momentum = 1 / float(call.batches_tracked) if momentum is None else momentum
    output = torch.nn.functional.batch_norm(
        call.input,
        running[0],
        running[1],
        call.weight,
        call.bias,
        call.training,
        momentum or 0.0,
        call.eps,
    )
    if call.residual is not None:
        output = reference.scaled(output, call.sample_scale) + call.residual
    return activate(output, call.activation, call.slope)


def _masked(call: Call) -> Tensor:
    """torch's batch norm takes no mask, but the reference is differentiable."""
    if call.residual is not None:
        call.input = call.input.to(torch.promote_types(call.input.dtype, call.residual.dtype))
    call.input, call.tag = call.input.contiguous(), 0
    call.message = reference.statistics(call) if call.training else None
    return reference.output(call)[0]


KERNELS: dict[str, Kernel] = {
    f"batch_norm_{each.__name__}": each for each in (differentiable_backward, transformable)
}
