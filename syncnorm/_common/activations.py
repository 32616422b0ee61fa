"""The table of the activations that a norm can fuse. The operators take a kind and a slope."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Activation: TypeAlias = str | nn.Module | None


class Entry(NamedTuple):
    name: str | None
    module: type[nn.Module] | None
    # torch's functions for it, each with what makes that module from its arguments after the input.
    functions: dict[Any, Callable[..., nn.Module]]
    forward: Callable[[Tensor, float], Tensor]  # of z and the slope
    backward: Callable[[Tensor, Tensor, float], Tensor]  # of the output's gradient, z and the slope
    # Whether torch's own backward keeps this module's output.
    keeps_output: Callable[[Any], bool] = lambda module: False
    is_invertible: Callable[[float], bool] = lambda slope: False
    inverse: Callable[[Tensor, float], Tensor] = lambda output, slope: output


def _silu_backward(grad: Tensor, z: Tensor, slope: float) -> Tensor:
    gate = torch.sigmoid(z)
    return grad * gate * (1 + z * (1 - gate))


# A kind is a place here, and a value of Activation::Kind in csrc/kernels/common/activation.h.
# Exported programs hold kinds, so a new entry comes last.
TABLE = (
    Entry(
        name=None,
        module=None,
        functions={},
        forward=lambda z, slope: z,
        backward=lambda grad, z, slope: grad,
        is_invertible=lambda slope: True,
    ),
    Entry(
        name="relu",
        module=nn.ReLU,
        functions={F.relu: nn.ReLU, torch.relu: nn.ReLU, torch.relu_: lambda: nn.ReLU(True)},
        forward=lambda z, slope: torch.relu(z),
        backward=lambda grad, z, slope: torch.where(z <= 0, 0.0, grad),
        keeps_output=lambda module: True,
    ),
    Entry(
        name="leaky_relu",
        module=nn.LeakyReLU,
        functions={
            F.leaky_relu: nn.LeakyReLU,
            F.leaky_relu_: lambda negative_slope=0.01: nn.LeakyReLU(negative_slope, True),
        },
        forward=lambda z, slope: F.leaky_relu(z, slope),
        backward=lambda grad, z, slope: torch.where(z > 0, grad, grad * slope),
        keeps_output=lambda module: module.inplace and module.negative_slope >= 0,
        is_invertible=lambda slope: slope > 0,
        inverse=lambda output, slope: torch.where(output > 0, output, output / slope),
    ),
    Entry(
        name="silu",
        module=nn.SiLU,
        functions={F.silu: nn.SiLU},
        forward=lambda z, slope: F.silu(z),
        backward=_silu_backward,
    ),
)

NONE = 0
# By exact type, since a subclass may compute something else.
KIND_OF_MODULE = {entry.module: kind for kind, entry in enumerate(TABLE) if entry.module}


def _slope_of(module: nn.Module) -> float:
    return float(module.negative_slope) if type(module) is nn.LeakyReLU else 0.0


_BY_NAME = {TABLE[kind].name: (kind, _slope_of(cls())) for cls, kind in KIND_OF_MODULE.items()}


def kind_and_slope(activation: Activation) -> tuple[int, float]:
    if activation is None:
        return NONE, 0.0
    if isinstance(activation, str):
        if activation in _BY_NAME:
            return _BY_NAME[activation]
    elif type(activation) in KIND_OF_MODULE:
        return KIND_OF_MODULE[type(activation)], _slope_of(activation)
    *others, last = (f"nn.{cls.__name__}" for cls in KIND_OF_MODULE)
    raise ValueError(
        f"activation must be None, {', '.join(map(repr, _BY_NAME))}, or an {', '.join(others)} or "
        f"{last} module, but got {activation!r}"
    )


def is_invertible(kind: int, slope: float) -> bool:
    return TABLE[kind].is_invertible(slope)


def activate(z: Tensor, kind: int, slope: float) -> Tensor:
    return TABLE[kind].forward(z, slope)
