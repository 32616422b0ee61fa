"""What group and instance norms become. Pickled models hold these names."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.proxy import Proxy
from torch.overrides import TorchFunctionMode

from .._common.activations import NONE
from .._common.precision import OutDType, split_out_dtype
from .._group_norm import modules
from .._group_norm.op import operator
from .layouts.routes import Route
from .out_dtypes import in_dtype


class ConvertedGroupNorm(nn.Module):
    """Its model may rely on torch's layout, so it keeps the input's only where none could tell."""

    out_dtype: OutDType = None
    _route: Route | None = None

    def _keeps_layout(self, input: Tensor) -> bool:
        route = self._route
        if route is None or type(input) is not Tensor or input.is_contiguous():
            return False
        return route.obstacle() is None


class GroupNorm(ConvertedGroupNorm, modules.GroupNorm):
    pass


class InstanceNorm1d(ConvertedGroupNorm, modules.InstanceNorm1d):
    pass


class InstanceNorm2d(ConvertedGroupNorm, modules.InstanceNorm2d):
    pass


class InstanceNorm3d(ConvertedGroupNorm, modules.InstanceNorm3d):
    pass


class LazyInstanceNorm1d(nn.LazyInstanceNorm1d, InstanceNorm1d):
    cls_to_become: Any = InstanceNorm1d


class LazyInstanceNorm2d(nn.LazyInstanceNorm2d, InstanceNorm2d):
    cls_to_become: Any = InstanceNorm2d


class LazyInstanceNorm3d(nn.LazyInstanceNorm3d, InstanceNorm3d):
    cls_to_become: Any = InstanceNorm3d


class Inner(ConvertedGroupNorm):
    """What `super().forward` reaches in a subclass, whose `activation`, if any, is its own."""

    _torch_class: Any
    _normalise: Callable[..., Tensor]

    def forward(self, input: Tensor) -> Any:
        if isinstance(input, Proxy):  # torch.fx traces through a subclass, as it did before
            return in_dtype(self._torch_class.forward(self, input), self.out_dtype)
        return self._normalise(input, None, None)


class InnerGroupNorm(Inner, modules.GroupNorm):  # type: ignore[misc]
    _torch_class = nn.GroupNorm


class InnerInstanceNorm1d(Inner, modules.InstanceNorm1d):
    _torch_class = nn.InstanceNorm1d


class InnerInstanceNorm2d(Inner, modules.InstanceNorm2d):
    _torch_class = nn.InstanceNorm2d


class InnerInstanceNorm3d(Inner, modules.InstanceNorm3d):
    _torch_class = nn.InstanceNorm3d


class GroupRerouting(TorchFunctionMode):
    """Sends the calls of torch's functions in a layer's own forward to our operators."""

    def __init__(self, layer: ConvertedGroupNorm) -> None:
        super().__init__()
        self.layer = layer

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is nn.functional.group_norm or func is torch.group_norm:
            func = self._group_norm
        elif func is nn.functional.instance_norm:
            func = self._instance_norm
        return func(*args, **(kwargs or {}))

    def _group_norm(
        self,
        input: Tensor,
        num_groups: int,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        eps: float = 1e-5,
        cudnn_enabled: bool = True,
    ) -> Any:
        return self._run("group_norm", input, groups=num_groups, weight=weight, bias=bias, eps=eps)

    def _instance_norm(self, input: Tensor, *arguments: Any, **keywords: Any) -> Any:
        placed = dict(zip(_INSTANCE_NORM_DEFAULTS, arguments, strict=False))
        return self._run(
            "instance_norm", input, **{**_INSTANCE_NORM_DEFAULTS, **placed, **keywords}
        )

    def _run(self, name: str, input: Tensor, **arguments: Any) -> Any:
        dtype, to_autocast = split_out_dtype(self.layer.out_dtype)
        return operator(name)(
            input,
            **arguments,
            activation=NONE,
            slope=0.0,
            out_dtype=dtype,
            to_autocast=to_autocast,
            scale=None,
            shift=None,
            keeps_layout=self.layer._keeps_layout(input),
        )


# In the order of F.instance_norm's arguments after the input.
_INSTANCE_NORM_DEFAULTS = {
    **dict.fromkeys(("running_mean", "running_var", "weight", "bias")),
    **{"use_input_stats": True, "momentum": 0.1, "eps": 1e-5},
}
