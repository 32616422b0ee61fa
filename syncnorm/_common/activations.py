"""The table of the activations that a norm can fuse. The operators take a kind and a slope."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Activation: TypeAlias = str | nn.Module | None

# The formulas call operators, as the kernels don't follow a patch of torch's functions either.
aten = torch.ops.aten


class Entry(NamedTuple):
    name: str | None
    module: type[nn.Module] | None  # None too if an option of another entry's module selects it
    # torch's functions for it, each with what makes that module from its arguments after the input.
    functions: dict[Any, Callable[..., nn.Module]]
    forward: Callable[[Tensor, float], Tensor]  # of z and the slope
    backward: Callable[[Tensor, Tensor, float], Tensor]  # of the output's gradient, z and the slope
    module_calls: str | None = None  # the function of F's, if it has another name than the entry
    # Whether torch's own backward keeps this module's output.
    keeps_output: Callable[[Any], bool] = lambda module: False
    is_invertible: Callable[[float], bool] = lambda slope: False
    inverse: Callable[[Tensor, float], Tensor] = lambda output, slope: output
    is_basic: bool = False  # the kernels for the others, the extended set, take no sample scale


def _silu_backward(grad: Tensor, z: Tensor, slope: float) -> Tensor:
    gate = torch.sigmoid(z)
    return grad * gate * (1 + z * (1 - gate))


def _gelu_module(*, approximate: str = "none") -> nn.Module:
    if approximate not in ("none", "tanh"):
        raise ValueError(f"F.gelu has no approximation {approximate!r}")
    return nn.GELU(approximate)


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
        is_basic=True,
    ),
    Entry(
        name="relu",
        module=nn.ReLU,
        functions={F.relu: nn.ReLU, torch.relu: nn.ReLU, torch.relu_: lambda: nn.ReLU(True)},
        forward=lambda z, slope: aten.relu(z),
        backward=lambda grad, z, slope: torch.where(z <= 0, 0.0, grad),
        keeps_output=lambda module: True,
        is_basic=True,
    ),
    Entry(
        name="leaky_relu",
        module=nn.LeakyReLU,
        functions={
            F.leaky_relu: nn.LeakyReLU,
            F.leaky_relu_: lambda negative_slope=0.01: nn.LeakyReLU(negative_slope, True),
        },
        forward=lambda z, slope: aten.leaky_relu(z, slope),
        backward=lambda grad, z, slope: torch.where(z > 0, grad, grad * slope),
        keeps_output=lambda module: module.inplace and module.negative_slope >= 0,
        is_invertible=lambda slope: slope > 0,
        inverse=lambda output, slope: torch.where(output > 0, output, output / slope),
        is_basic=True,
    ),
    Entry(
        name="silu",
        module=nn.SiLU,
        functions={F.silu: nn.SiLU},
        forward=lambda z, slope: aten.silu(z),
        backward=_silu_backward,
        is_basic=True,
    ),
    Entry(
        name="relu6",
        module=nn.ReLU6,
        functions={F.relu6: nn.ReLU6},
        forward=lambda z, slope: aten.hardtanh(z, 0.0, 6.0),
        backward=lambda grad, z, slope: aten.hardtanh_backward(grad, z, 0.0, 6.0),
        module_calls="hardtanh",
    ),
    Entry(
        name="hardswish",
        module=nn.Hardswish,
        functions={F.hardswish: nn.Hardswish},
        forward=lambda z, slope: aten.hardswish(z),
        backward=lambda grad, z, slope: aten.hardswish_backward(grad, z),
    ),
    Entry(
        name="gelu",
        module=nn.GELU,
        functions={F.gelu: _gelu_module},
        forward=lambda z, slope: aten.gelu(z),
        backward=lambda grad, z, slope: aten.gelu_backward(grad, z),
    ),
    Entry(
        name="gelu_tanh",
        module=None,
        functions={},
        forward=lambda z, slope: aten.gelu(z, approximate="tanh"),
        backward=lambda grad, z, slope: aten.gelu_backward(grad, z, approximate="tanh"),
    ),
)

NONE = 0
# By exact type, since a subclass may compute something else. Its options may make it another kind.
KIND_OF_MODULE = {entry.module: kind for kind, entry in enumerate(TABLE) if entry.module}
_KIND_OF_NAME = {entry.name: kind for kind, entry in enumerate(TABLE)}
_LEAKY_RELU = _KIND_OF_NAME["leaky_relu"]
_RELU6, _GELU, _GELU_TANH = ((_KIND_OF_NAME[name], 0.0) for name in ("relu6", "gelu", "gelu_tanh"))

# For the modules whose options count, which can change at any time. None if the kernels lack them.
READ_OPTIONS: dict[type, Callable[[Any], tuple[int, float] | None]] = {
    nn.LeakyReLU: lambda module: (_LEAKY_RELU, float(module.negative_slope)),
    nn.ReLU6: lambda module: _RELU6 if module.min_val == 0 and module.max_val == 6 else None,
    nn.GELU: lambda module: (
        _GELU if (form := module.approximate) == "none" else _GELU_TANH if form == "tanh" else None
    ),
}
_BY_TYPE: dict[type, tuple[int, float]] = {type(None): (NONE, 0.0)}
_BY_TYPE |= {cls: (kind, 0.0) for cls, kind in KIND_OF_MODULE.items() if cls not in READ_OPTIONS}
_BY_NAME = {
    TABLE[kind].name: _BY_TYPE.get(cls) or READ_OPTIONS[cls](cls())
    for cls, kind in KIND_OF_MODULE.items()
}


def kind_and_slope(activation: Activation) -> tuple[int, float]:
    cls = type(activation)
    found = _BY_TYPE.get(cls)
    if found is not None:
        return found
    if isinstance(activation, str):
        found = _BY_NAME.get(activation)
    elif cls in READ_OPTIONS:
        found = READ_OPTIONS[cls](activation)
    if found is None:
        raise ValueError(_why_refused(activation))
    return found


def _why_refused(activation: Any) -> str:
    if type(activation) is nn.ReLU6:  # which doesn't print its bounds
        bounds = f"{activation.min_val} and {activation.max_val}"
        return f"an activation nn.ReLU6 must have the bounds 0 and 6, but has {bounds}"
    *others, last = (f"nn.{cls.__name__}" for cls in KIND_OF_MODULE)
    return (
        f"activation must be None, {', '.join(map(repr, _BY_NAME))}, or an {', '.join(others)} or "
        f"{last} module, but got {activation!r}"
    )


def is_invertible(kind: int, slope: float) -> bool:
    return TABLE[kind].is_invertible(slope)


def activate(z: Tensor, kind: int, slope: float) -> Tensor:
    return TABLE[kind].forward(z, slope)
