"""The operator's `frozen` argument: a fixed affine map keeps no input for backward."""

import pytest
import torch
import torch.nn.functional as F

from tests.batch_norm.direct_calls import frozen_call, operands

ACTIVATIONS = {None: lambda z: z, "relu": F.relu, "silu": F.silu}


def torchs_call(x, residual, state, activation):
    z = F.batch_norm(x, **state)
    return ACTIVATIONS[activation](z if residual is None else z + residual)


@pytest.mark.parametrize("learns", [False, True])
@pytest.mark.parametrize("adds", [False, True])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_first_and_second_derivatives_are_torch_s(device, activation, adds, learns):
    x, residual, state = operands(device, learns=learns)
    leaves = [x, *[residual] * adds, *[state["weight"]] * learns]
    grad = torch.randn(x.shape, device=device)  # in another layout than the output's

    def results(call):
        output = call(x, residual if adds else None, state, activation)
        first = torch.autograd.grad(output, leaves, grad, retain_graph=True)
        (slope,) = torch.autograd.grad(output.square().sum(), x, create_graph=True)
        return output, first, torch.autograd.grad(slope, leaves, grad)

    torch.testing.assert_close(results(frozen_call), results(torchs_call), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("activation", [None, "relu"])
def test_it_keeps_what_torch_s_operators_would(device, activation):
    x, residual, state = operands(device)
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        output = frozen_call(x, residual, state, activation)
    large = [each.data_ptr() for each in kept if each.shape == x.shape]
    assert large == ([output.data_ptr()] if activation else [])
