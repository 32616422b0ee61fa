"""Calls of the operator itself, in eval mode and with `frozen`, which no public name can make."""

import torch

from syncnorm._batch_norm import op


def operands(device, *, learns=False):
    x, residual = (
        torch.randn(4, 6, 3, 5, device=device).to(memory_format=torch.channels_last) for _ in "ab"
    )
    mean, weight, bias = torch.randn(3, 6, device=device)
    state = {
        "running_mean": mean,
        "running_var": torch.rand(6, device=device) + 0.5,
        "weight": weight.clone().requires_grad_(learns),
        "bias": bias,
    }
    return x.requires_grad_(), residual.requires_grad_(), state


def frozen_call(x, residual, state, activation=None, *, memory_efficient=False, **options):
    kind, slope, route = op.check_options(activation, memory_efficient, "local")
    options |= {"activation": kind, "slope": slope, "route": route, "group": None}
    options |= {"from_output": memory_efficient}
    options |= {"batches_tracked": None, "training": False, "momentum": 0.0, "eps": 1e-5}
    return op.operator("sync_batch_norm")(x, residual=residual, frozen=True, **state, **options)
