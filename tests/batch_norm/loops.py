"""A small model for training loops across ranks, and its float64 twin on the joined batch."""

import torch
from torch import nn
from torch.testing import assert_close

import syncnorm
from tests.batch_norm.cases import ACTIVATIONS

CHANNELS, LENGTH = 4, 6
SIZES = (3, 0, 1, 2)  # by rank


def torch_model(**options):
    """Linear layers and no kinks, so that float32 follows float64 closely on any device."""
    torch.manual_seed(0)
    blocks = [
        nn.Sequential(nn.Linear(LENGTH, LENGTH), nn.BatchNorm1d(CHANNELS, **options), nn.Tanh())
        for _ in range(2)
    ]
    for _, norm, _ in blocks:
        for parameter in norm.parameters():
            nn.init.uniform_(parameter, 0.5, 1.5)
    return nn.Sequential(*blocks)


def our_model(rank, group=None, **options):
    return syncnorm.convert(torch_model(**options), group).to(rank.device)


def batch(index, step=0, sizes=SIZES):
    generator = torch.Generator().manual_seed(10 * step + index)
    return torch.randn(sizes[index], CHANNELS, LENGTH, generator=generator) + index / 2


def joined_batch(step=0, sizes=SIZES):
    return torch.cat([batch(index, step, sizes) for index in range(len(sizes))]).double()


def loss_of(output):
    """A sum, so that the ranks' losses add up to the joined batch's."""
    return (output - 0.25).square().sum()


def penalised_loss(model, x, activation, with_residual, fused):
    """The second block's norm takes the activation and the residual, inside or outside."""
    hidden = model[0](x.requires_grad_())
    linear, norm, _ = model[1]
    if fused:
        norm.activation = ACTIVATIONS[activation] if activation else None
        output = norm(linear(hidden), hidden if with_residual else None)
    else:
        output = ACTIVATIONS[activation](norm(linear(hidden)) + with_residual * hidden)
    (slope,) = torch.autograd.grad(loss_of(output), x, create_graph=True)
    return loss_of(output) + slope.square().sum()


def on_cpu(tensors):
    return {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors}


def outcome(model):
    """The parameters' gradients and the buffers."""
    grads = [(name, each.grad) for name, each in model.named_parameters() if each.grad is not None]
    return on_cpu(grads), on_cpu(model.named_buffers())


def assert_near(ours, exact):
    """Within a few dozen float32 roundings of the largest value."""
    assert ours.keys() == exact.keys()
    scale = max([1, *(value.abs().max().item() for value in exact.values() if value.numel())])
    assert_close(ours, exact, check_dtype=False, rtol=0, atol=1e-5 * scale)


def assert_follows(outcomes, reference, ddp=False):
    """The ranks' gradients add up to the reference's; DDP has given each rank their mean."""
    grads, buffers = zip(*outcomes, strict=True)
    exact_grads, exact_buffers = outcome(reference)
    assert all(own.keys() == exact_grads.keys() for own in grads)
    assert_near({name: sum(own[name] for own in grads) for name in exact_grads}, exact_grads)
    for name, exact in exact_buffers.items():
        assert_near({name: buffers[0][name]}, {name: exact})
    for own_grads, own_buffers in outcomes:
        assert_close(own_buffers, buffers[0], rtol=0, atol=0)
        if ddp:
            assert_close(own_grads, grads[0], rtol=0, atol=0)
