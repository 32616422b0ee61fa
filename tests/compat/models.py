"""A user's classes, which the stored pickles name. Add to them, but rename and change none.

Importing this file doesn't import syncnorm, so that loading a pickle has to.
"""

import torch
from torch import nn
from torch.nn import functional as F


class Each(nn.ModuleDict):
    """Runs its layers side by side, so that a wrong result names its layer."""

    def forward(self, x):
        return {name: layer(x) for name, layer in self.items()}


class WithResidual(nn.Module):
    def __init__(self, norm, has_input_bias=False):
        super().__init__()
        self.norm, self.has_input_bias = norm, has_input_bias

    def forward(self, x):
        keywords = {"input_bias": x[0, 0, 0]} if self.has_input_bias else {}
        return self.norm(x, x.flip(0), **keywords)


class HoldsFunction(nn.Module):
    def __init__(self, function, *arguments):
        super().__init__()
        self.function, self.arguments = function, arguments

    def forward(self, x):
        return self.function(x, *self.arguments)


class PlainBatchNorm(nn.BatchNorm2d):
    pass


class PlainSyncBatchNorm(nn.SyncBatchNorm):
    pass


class PlainLayerNorm(nn.LayerNorm):
    pass


class PlainRMSNorm(nn.RMSNorm):
    pass


class DoubledLayerNorm(nn.LayerNorm):
    def forward(self, x):
        return 2 * super().forward(x)


class ChannelsFirstLayerNorm(nn.LayerNorm):
    def forward(self, x):
        x = x.permute(0, 2, 3, 1)
        x = F.layer_norm(x, self.normalized_shape, self.weight, self.bias, self.eps)
        return x.permute(0, 3, 1, 2)


class SquashedLayerNorm(nn.LayerNorm):
    def forward(self, x):
        return F.layer_norm(x.tanh(), self.normalized_shape, self.weight, self.bias, self.eps)


class FunctionalRMSNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x):
        return F.rms_norm(x, self.weight.shape, self.weight, 0.03)


class RoundingRMSNorm(nn.Module):
    """Rounds to the input's dtype before the weight, as Llama's does."""

    def __init__(self, width, epsilon):
        super().__init__()
        self.weight, self.epsilon = nn.Parameter(torch.ones(width)), epsilon

    def forward(self, x):
        wide = x.float()
        scale = (wide.pow(2).mean(-1, keepdim=True) + self.epsilon).rsqrt()
        return self.weight * (wide * scale).to(x.dtype)


class OffsetRMSNorm(nn.Module):
    """Scales by 1 + weight, as Gemma's does. Its eps is no attribute."""

    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(width))

    def forward(self, x):
        wide = x.float()
        scale = (wide.pow(2).mean(-1, keepdim=True) + 0.04).rsqrt()
        return (wide * scale * (1 + self.weight.float())).to(x.dtype)


class MisnamedLayerNorm(RoundingRMSNorm):
    """An RMSNorm whose output has its weight's dtype, as T5's has."""

    def forward(self, x):
        scale = (x.float().pow(2).mean(-1, keepdim=True) + self.epsilon).rsqrt()
        return self.weight * (x * scale).to(self.weight.dtype)


class CentredLayerNorm(nn.Module):
    def __init__(self, width, epsilon):
        super().__init__()
        self.gamma, self.beta = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width))
        self.epsilon = epsilon

    def forward(self, x):
        wide = x.float()
        centred = wide - wide.mean(-1, keepdim=True)
        scale = (centred.pow(2).mean(-1, keepdim=True) + self.epsilon).rsqrt()
        return (centred * scale * self.gamma.float() + self.beta.float()).to(x.dtype)


class SquashingBatchNorm(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x).tanh()


class OpaqueRMSNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(width))

    def forward(self, x):
        return x / (x.square().mean(-1, keepdim=True) + 0.02).sqrt() * self.gain


def run_opaque_rms_norm(layer, x):
    from syncnorm.functional import rms_norm

    return rms_norm(x, x.shape[-1], layer.gain, 0.02, memory_efficient=layer.memory_efficient)


def convolution():
    return nn.Conv2d(4, 4, 1, bias=False)


class Residual(nn.Module):
    def __init__(self, activation, shortcut=None):
        super().__init__()
        self.conv, self.norm, self.activation = convolution(), nn.BatchNorm2d(4), activation
        self.drop, self.gate, self.shortcut = nn.Identity(), None, shortcut

    def forward(self, x):
        y = self.conv(x)
        y = self.norm(y)
        y = self.drop(y)
        if self.gate is not None:
            y = self.gate(y)
        if self.shortcut is not None:
            x = self.shortcut(x)
        y += x
        return self.activation(y)


class Inheriting(Residual):
    def __init__(self):
        super().__init__(nn.ReLU())
        self.first = nn.BatchNorm2d(4, momentum=0.4)

    def forward(self, x):
        return super().forward(self.prepare(x))

    def prepare(self, x):
        return F.silu(self.first(x))


class Expressions(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c, self.d = (nn.BatchNorm2d(4) for _ in range(4))
        self.tanh = nn.Tanh()

    def forward(self, x):
        first = F.leaky_relu(self.a(x), 0.3)
        second = F.relu(self.b(first) + x)
        third = torch.relu(x + self.c(second))
        return self.tanh(self.d(third))


class Sharing(nn.Module):
    """Its norm can't move past the shortcut, which would reorder the running statistics."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.relu = convolution(), nn.BatchNorm2d(4, momentum=0.5), nn.ReLU()
        self.shortcut = nn.Sequential(convolution(), self.norm)

    def forward(self, x):
        y = self.conv(x)
        y = self.norm(y)
        skip = self.shortcut(x)
        y = self.relu(y + skip)
        return self.relu(self.norm(y))


class Stage(nn.Sequential):
    def forward(self, x):
        return super().forward(x) * 0.5
