"""GroupNorm and InstanceNorm as modules."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.proxy import Proxy

from .._batch_norm.modules import FX_LEAF, as_fx_leaf
from .._common import operators, torch_compat
from .._common.activations import Activation, activate, kind_and_slope
from .._common.exporters import refuse_scripting
from .._common.known_forward import KnownForward, is_patched, library_forward
from .._common.precision import OutDType, cast_output, split_out_dtype
from .._common.torch_compat import buffer, parameter
from .op import operator

_TORCH_GROUP_NORM = library_forward(nn.GroupNorm)


class _GroupedNorm(nn.Module):
    """What the four modules add to their torch.nn base, whose constructor they call first."""

    weight: Any
    bias: Any
    activation: Activation
    out_dtype: OutDType = None
    memory_efficient = False  # `convert` asks every norm that fuses

    __prepare_scriptable__ = refuse_scripting

    def _set_options(self, bias: bool, activation: Activation, out_dtype: OutDType) -> None:
        kind_and_slope(activation)  # these two raise for a wrong value
        split_out_dtype(out_dtype)
        if not bias:
            self.register_parameter("bias", None)  # torch 2.11's classes have no such argument
        self.activation, self.out_dtype = activation, out_dtype
        vars(self).update(FX_LEAF)
        operators.load()

    def reset_parameters(self) -> None:
        if self.weight is not None:
            nn.init.ones_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def _keeps_layout(self, input: Tensor) -> bool:
        """Whether the output has the input's layout, or else the one that torch's layer gives."""
        return True

    def _finish(
        self,
        output: Tensor,
        residual: Tensor | None,
        activation: Activation,
        scale: Tensor | None = None,
        shift: Tensor | None = None,
    ) -> Tensor:
        """What follows the norm, in torch's operators, for a call that the kernels can't finish."""
        shape = -1, output.size(1), *[1] * (output.dim() - 2)
        output = output if scale is None else output * (1 + scale.reshape(shape))
        output = output if shift is None else output + shift.reshape(shape)
        output = output if residual is None else output + residual
        return cast_output(activate(output, *kind_and_slope(activation)), self.out_dtype)

    def extra_repr(self) -> str:
        text = super().extra_repr()
        if self.weight is not None and self.bias is None and "bias=" not in text:
            text += ", bias=False"
        if isinstance(activation := getattr(self, "activation", None), str):
            text += f", activation={activation!r}"
        return text if self.out_dtype is None else f"{text}, out_dtype={self.out_dtype!r}"


class GroupNorm(_GroupedNorm, nn.GroupNorm):
    """activation(((input - mean) / sqrt(var + eps) * weight + bias) * (1 + scale) + shift)

    `torch.nn.GroupNorm` on syncnorm's kernels. The output has the input's layout. `forward` takes
    `scale` and `shift`, of shape (N, C).

    Args:
        bias: with `affine`, whether to learn a bias as well as a weight.
        activation: any that `SyncBatchNorm` takes.
        out_dtype: the output's dtype, whatever the input's and whatever autocast says. "autocast"
            is autocast's dtype while that is on.
    """

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
        activation: Activation = None,
        out_dtype: OutDType = None,
    ) -> None:
        super().__init__(num_groups, num_channels, eps, affine, device, dtype)
        self._set_options(bias, activation, out_dtype)

    def forward(
        self, input: Tensor, *, scale: Tensor | None = None, shift: Tensor | None = None
    ) -> Tensor:
        return self._normalise(input, None, self.activation, scale=scale, shift=shift)

    def _normalise(
        self,
        input: Tensor,
        residual: Tensor | None,
        activation: Activation,
        *,
        scale: Tensor | None = None,
        shift: Tensor | None = None,
    ) -> Tensor:
        """activation(norm(input) * (1 + scale) + shift + residual)"""
        # A converted layer follows a patch of torch's forward or of its function.
        if "_converted_from" in vars(self) and not _TORCH_GROUP_NORM.is_unchanged():
            patched = nn.GroupNorm.forward(self, input)
            return self._finish(patched, residual, activation, scale, shift)
        kind, slope = kind_and_slope(activation if residual is None else None)
        dtype, to_autocast = split_out_dtype(self.out_dtype)
        output: Tensor = operator("group_norm")(
            input,
            groups=self.num_groups,
            weight=parameter(self, "weight"),
            bias=parameter(self, "bias"),
            eps=self.eps,
            activation=kind,
            slope=slope,
            out_dtype=dtype,
            to_autocast=to_autocast,
            scale=scale,
            shift=shift,
            keeps_layout=self._keeps_layout(input),
        )
        return output if residual is None else self._finish(output, residual, activation)


class _InstanceNorm(_GroupedNorm, torch_compat.InstanceNormBase):
    _sample_dims: int  # those of an unbatched input
    _torch_forward: KnownForward

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
        activation: Activation = None,
        out_dtype: OutDType = None,
    ) -> None:
        factor: Any = momentum  # torch's layer takes None, though its annotation doesn't
        super().__init__(num_features, eps, factor, affine, track_running_stats, device, dtype)
        self._set_options(bias, activation, out_dtype)

    def reset_parameters(self) -> None:
        self.reset_running_stats()
        super().reset_parameters()

    def forward(self, input: Tensor) -> Tensor:
        if isinstance(input, Proxy):
            return as_fx_leaf(self, input)
        return self._normalise(input, None, self.activation)

    def _normalise(
        self,
        input: Tensor,
        residual: Tensor | None,
        activation: Activation,
        *,
        scale: Tensor | None = None,
        shift: Tensor | None = None,
    ) -> Tensor:
        """As `GroupNorm`'s. An unbatched input counts as one sample."""
        is_unbatched = self._check_input(input)
        if "_converted_from" in vars(self) and (
            is_patched("instance_norm") or not self._torch_forward.is_unchanged()
        ):
            output: Tensor = self._torch_forward.cls.forward(self, input)
            batch = output.unsqueeze(0) if is_unbatched else output
            output = self._finish(batch, residual, activation, scale, shift)
            return output.squeeze(0) if is_unbatched else output
        kind, slope = kind_and_slope(activation if residual is None else None)
        dtype, to_autocast = split_out_dtype(self.out_dtype)
        output = operator("instance_norm")(
            input.unsqueeze(0) if is_unbatched else input,
            running_mean=buffer(self, "running_mean"),
            running_var=buffer(self, "running_var"),
            use_input_stats=self.training or not self.track_running_stats,
            momentum=self.momentum or 0.0,
            weight=parameter(self, "weight"),
            bias=parameter(self, "bias"),
            eps=self.eps,
            activation=kind,
            slope=slope,
            out_dtype=dtype,
            to_autocast=to_autocast,
            scale=scale,
            shift=shift,
            keeps_layout=self._keeps_layout(input),
        )
        output = output if residual is None else self._finish(output, residual, activation)
        return output.squeeze(0) if is_unbatched else output

    def _check_input(self, input: Tensor) -> bool:
        """Returns whether it is unbatched. The errors and the warning are torch's."""
        dims = self._sample_dims
        channel_dim = input.dim() - dims
        if channel_dim not in (0, 1):
            raise ValueError(f"expected {dims}D or {dims + 1}D input (got {input.dim()}D input)")
        if (channels := input.size(channel_dim)) != self.num_features:
            problem = f"input's size at dim={channel_dim}"
            if self.affine:
                raise ValueError(
                    f"expected {problem} to match num_features ({self.num_features}), "
                    f"but got: {channels}."
                )
            warnings.warn(
                f"{problem} does not match num_features, which is not used because affine=False",
                stacklevel=3,
            )
        return channel_dim == 0


class InstanceNorm1d(_InstanceNorm, nn.InstanceNorm1d):
    """`torch.nn.InstanceNorm1d` on syncnorm's kernels, with `GroupNorm`'s keyword options."""

    _sample_dims, _torch_forward = 2, library_forward(nn.InstanceNorm1d)


class InstanceNorm2d(_InstanceNorm, nn.InstanceNorm2d):
    """`torch.nn.InstanceNorm2d` on syncnorm's kernels, with `GroupNorm`'s keyword options."""

    _sample_dims, _torch_forward = 3, library_forward(nn.InstanceNorm2d)


class InstanceNorm3d(_InstanceNorm, nn.InstanceNorm3d):
    """`torch.nn.InstanceNorm3d` on syncnorm's kernels, with `GroupNorm`'s keyword options."""

    _sample_dims, _torch_forward = 4, library_forward(nn.InstanceNorm3d)
