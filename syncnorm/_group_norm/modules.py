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
        """Set the weight to 1 and the bias to 0."""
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
    """`torch.nn.GroupNorm` on syncnorm's kernels, with an optional scale, shift and activation.

        normalised = (input - mean) / sqrt(var + eps) * weight + bias
        output = activation(normalised * (1 + scale) + shift)

    The mean and variance are those of one group of channels in one sample, so ranks exchange
    nothing. The layer is a subclass of torch's, and has the same state dict. `eps`, `activation`
    and `out_dtype` can be read and set as attributes of the same names. See docs/group-norm.md for
    layouts, autocast and `torch.compile`.

    Args:
        num_groups: How many groups of consecutive channels there are. It must divide `C`.
        num_channels: The number of channels, `C`.
        eps: A number that is added to the variance, so that nothing is divided by zero.
        affine: Whether to learn a weight and a bias for each channel.
        device: Where to make the parameters. None means torch's default device.
        dtype: The parameters' dtype. None means torch's default dtype.
        bias: False learns a weight alone. It matters only with `affine`.
        activation: The activation to apply last, in the same kernel: None, "relu", "leaky_relu"
            (with slope 0.01), "silu", "relu6", "hardswish" or "gelu". The matching `torch.nn`
            module works too, and can give other options, as `nn.LeakyReLU(0.2)` and
            `nn.GELU("tanh")` do.
        out_dtype: The output's dtype. None gives what torch's norm gives: the input's dtype, or
            float32 where autocast runs that norm in float32. "autocast" gives autocast's dtype
            while autocast is on, and is otherwise like None.

    Attributes:
        weight: The learned factors, of shape `(C,)`. None without `affine`.
        bias: The learned offsets, of shape `(C,)`. None if the layer learns no bias.

    Raises:
        ValueError: `num_groups` doesn't divide `num_channels`, or `activation` or `out_dtype` is
            unknown.

    Example:
        norm = syncnorm.GroupNorm(2, 8, activation="silu")
        images, scale = torch.randn(4, 8, 5, 5), torch.randn(4, 8, 1, 1)
        expected = nn.functional.silu(nn.GroupNorm(2, 8)(images) * (1 + scale))
        torch.testing.assert_close(norm(images, scale=scale), expected)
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
        """Normalise each group of channels, and apply the scale, the shift and the activation.

        Args:
            input: The batch, of shape `(N, C, ...)`, in float32, float16, bfloat16 or float64. If
                it is float64, every other tensor must be too.
            scale: Multiplies the normalised value by `1 + scale`. It is a float tensor of shape
                `(N, C)`, or `(1, C)` for all samples alike. Dimensions of size 1 may follow.
            shift: Is added before the activation. It follows the rules for `scale`, and either may
                be given alone.

        Returns:
            A tensor of the input's shape. A channels-last input gives a channels-last output.

        Raises:
            RuntimeError: The input's shape, dtype or device doesn't fit the layer's, or `scale` or
                `shift` doesn't fit the input.
            ValueError: The batch is one sample with one value in each group.
        """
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
        """Set the weight to 1 and the bias to 0, and reset the running statistics."""
        self.reset_running_stats()
        super().reset_parameters()

    def forward(self, input: Tensor) -> Tensor:
        """Normalise each channel of each sample. In training, update any running statistics.

        Args:
            input: A batch of shape `(N, C, ...)` or one sample of shape `(C, ...)`, in float32,
                float16, bfloat16 or float64. One, two or three dimensions follow `C`, as the
                layer's name says.

        Returns:
            A tensor of the input's shape. A channels-last input gives a channels-last output.

        Raises:
            RuntimeError: The input's dtype or device doesn't fit the layer's.
            ValueError: The input has the wrong number of dimensions; the layer has a weight for
                another number of channels; or a sample has only one value in each channel to take
                statistics from.
        """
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
    """`torch.nn.InstanceNorm1d` on syncnorm's kernels, with an optional activation.

        output = activation((input - mean) / sqrt(var + eps) * weight + bias)

    The input has shape `(N, C, L)` or `(C, L)`. The mean and variance are those of one channel in
    one sample, so ranks exchange nothing. The layer is a subclass of torch's, and has the same
    state dict. `eps`, `momentum`, `activation` and `out_dtype` can be read and set as attributes of
    the same names. See docs/group-norm.md for layouts, autocast and `torch.compile`.

    Args:
        num_features: The number of channels, `C`.
        eps: A number that is added to the variance, so that nothing is divided by zero.
        momentum: How far each training batch moves the running statistics towards the average of
            its samples' own. None leaves them as they are.
        affine: Whether to learn a weight and a bias for each channel.
        track_running_stats: Whether to keep running statistics, and to normalise by them in eval
            mode.
        device: Where to make the parameters and buffers. None means torch's default device.
        dtype: The dtype of the parameters and the running statistics. None means torch's default
            dtype.
        bias: False learns a weight alone. It matters only with `affine`.
        activation: The activation to apply last, in the same kernel: None, "relu", "leaky_relu"
            (with slope 0.01), "silu", "relu6", "hardswish" or "gelu". The matching `torch.nn`
            module works too, and can give other options, as `nn.LeakyReLU(0.2)` and
            `nn.GELU("tanh")` do.
        out_dtype: The output's dtype. None gives what torch's norm gives: the input's dtype, or
            float32 where autocast runs that norm in float32. "autocast" gives autocast's dtype
            while autocast is on, and is otherwise like None.

    Attributes:
        weight: The learned factors, of shape `(C,)`. None without `affine`.
        bias: The learned offsets, of shape `(C,)`. None if the layer learns no bias.
        running_mean: This rank's running mean, of shape `(C,)`. None without `track_running_stats`.
        running_var: This rank's running unbiased variance, of shape `(C,)`. None without
            `track_running_stats`.

    Raises:
        ValueError: `activation` or `out_dtype` is unknown.
    """

    _sample_dims, _torch_forward = 2, library_forward(nn.InstanceNorm1d)


class InstanceNorm2d(_InstanceNorm, nn.InstanceNorm2d):
    """`torch.nn.InstanceNorm2d` on syncnorm's kernels, with an optional activation.

        output = activation((input - mean) / sqrt(var + eps) * weight + bias)

    The input has shape `(N, C, H, W)` or `(C, H, W)`. The mean and variance are those of one
    channel in one sample, so ranks exchange nothing. The layer is a subclass of torch's, and has
    the same state dict. `eps`, `momentum`, `activation` and `out_dtype` can be read and set as
    attributes of the same names. See docs/group-norm.md for layouts, autocast and `torch.compile`.

    Args:
        num_features: The number of channels, `C`.
        eps: A number that is added to the variance, so that nothing is divided by zero.
        momentum: How far each training batch moves the running statistics towards the average of
            its samples' own. None leaves them as they are.
        affine: Whether to learn a weight and a bias for each channel.
        track_running_stats: Whether to keep running statistics, and to normalise by them in eval
            mode.
        device: Where to make the parameters and buffers. None means torch's default device.
        dtype: The dtype of the parameters and the running statistics. None means torch's default
            dtype.
        bias: False learns a weight alone. It matters only with `affine`.
        activation: The activation to apply last, in the same kernel: None, "relu", "leaky_relu"
            (with slope 0.01), "silu", "relu6", "hardswish" or "gelu". The matching `torch.nn`
            module works too, and can give other options, as `nn.LeakyReLU(0.2)` and
            `nn.GELU("tanh")` do.
        out_dtype: The output's dtype. None gives what torch's norm gives: the input's dtype, or
            float32 where autocast runs that norm in float32. "autocast" gives autocast's dtype
            while autocast is on, and is otherwise like None.

    Attributes:
        weight: The learned factors, of shape `(C,)`. None without `affine`.
        bias: The learned offsets, of shape `(C,)`. None if the layer learns no bias.
        running_mean: This rank's running mean, of shape `(C,)`. None without `track_running_stats`.
        running_var: This rank's running unbiased variance, of shape `(C,)`. None without
            `track_running_stats`.

    Raises:
        ValueError: `activation` or `out_dtype` is unknown.
    """

    _sample_dims, _torch_forward = 3, library_forward(nn.InstanceNorm2d)


class InstanceNorm3d(_InstanceNorm, nn.InstanceNorm3d):
    """`torch.nn.InstanceNorm3d` on syncnorm's kernels, with an optional activation.

        output = activation((input - mean) / sqrt(var + eps) * weight + bias)

    The input has shape `(N, C, D, H, W)` or `(C, D, H, W)`. The mean and variance are those of one
    channel in one sample, so ranks exchange nothing. The layer is a subclass of torch's, and has
    the same state dict. `eps`, `momentum`, `activation` and `out_dtype` can be read and set as
    attributes of the same names. See docs/group-norm.md for layouts, autocast and `torch.compile`.

    Args:
        num_features: The number of channels, `C`.
        eps: A number that is added to the variance, so that nothing is divided by zero.
        momentum: How far each training batch moves the running statistics towards the average of
            its samples' own. None leaves them as they are.
        affine: Whether to learn a weight and a bias for each channel.
        track_running_stats: Whether to keep running statistics, and to normalise by them in eval
            mode.
        device: Where to make the parameters and buffers. None means torch's default device.
        dtype: The dtype of the parameters and the running statistics. None means torch's default
            dtype.
        bias: False learns a weight alone. It matters only with `affine`.
        activation: The activation to apply last, in the same kernel: None, "relu", "leaky_relu"
            (with slope 0.01), "silu", "relu6", "hardswish" or "gelu". The matching `torch.nn`
            module works too, and can give other options, as `nn.LeakyReLU(0.2)` and
            `nn.GELU("tanh")` do.
        out_dtype: The output's dtype. None gives what torch's norm gives: the input's dtype, or
            float32 where autocast runs that norm in float32. "autocast" gives autocast's dtype
            while autocast is on, and is otherwise like None.

    Attributes:
        weight: The learned factors, of shape `(C,)`. None without `affine`.
        bias: The learned offsets, of shape `(C,)`. None if the layer learns no bias.
        running_mean: This rank's running mean, of shape `(C,)`. None without `track_running_stats`.
        running_var: This rank's running unbiased variance, of shape `(C,)`. None without
            `track_running_stats`.

    Raises:
        ValueError: `activation` or `out_dtype` is unknown.
    """

    _sample_dims, _torch_forward = 4, library_forward(nn.InstanceNorm3d)
