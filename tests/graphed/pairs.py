"""A graphed model beside its eager twin."""

import copy

import torch
from torch import nn
from torch.testing import assert_close

import syncnorm


class Net(nn.Module):
    """`body(self, x, ...)` is its forward."""

    def __init__(self, body=None, **extra):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(5, 4), nn.BatchNorm1d(4), nn.Linear(4, 3)
        self.body = body or Net.plain
        for name, value in extra.items():
            setattr(self, name, value)
        syncnorm.convert(self)

    def hidden(self, x):
        return self.norm(self.first(x).tanh())

    def plain(self, x):
        return self.last(self.hidden(x))

    def forward(self, *args, **kwargs):
        return self.body(self, *args, **kwargs)


def batch(device, size=6):
    return torch.randn(size, 5, device=device)


def pair(model, *args, **kwargs):
    twin = copy.deepcopy(model)
    assert syncnorm.graphed(model, *args, **kwargs) is model
    return model, twin


def net_pair(device, body=None, **extra):
    return pair(Net(body, **extra).to(device), batch(device))


def state_of(model):
    grads = {name: each.grad for name, each in model.named_parameters()}
    return copy.deepcopy((model.state_dict(), grads))


def train(model, x):
    output = model(x)
    output.square().sum().backward()
    return output.detach()


def assert_alike(models, action):
    """`action(model)` returns the same for both, and leaves them in the same state."""
    outcomes = []
    for model in models:
        torch.manual_seed(1)
        outcomes.append((action(model), state_of(model)))
    assert_close(*outcomes)


def assert_step_alike(models, x):
    assert_alike(models, lambda model: train(model, x))
