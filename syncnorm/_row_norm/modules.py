"""LayerNorm and RMSNorm as modules, alone, with the residual add and with a gate."""

import functools
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._common import operators
from .._common.exporters import refuse_scripting
from .._common.known_forward import KnownForward, library_forward
from .._common.precision import OutDType, as_kernel_parameter, cast_output, split_out_dtype
from .._common.torch_compat import forward_pre_hooks_of, parameter
from .._common.weight_check import Affine, ChecksWeight
from .functional import Pair, as_number, required_gate
from .op import operator
from .rerouting import refuse_patch, run_with_options

Shape = int | Sequence[int]

_TORCH_LAYER_NORM, _TORCH_RMS_NORM = library_forward(nn.LayerNorm), library_forward(nn.RMSNorm)


def _keep_forward(module: nn.Module, arguments: object) -> None:
    """Without a hook, nn.TransformerEncoderLayer's fast path applies a norm's parameters itself."""


class _RowNorm(ChecksWeight):
    """What the modules add to their torch.nn base, whose constructor they call first."""

    _centred: bool
    normalized_shape: tuple[int, ...]
    weight: Any
    eps: Any
    # Also the values that torch's constructors see, when they reset the parameters.
    out_dtype: OutDType = None
    zero_centered_weight = False
    round_before_weight = False
    _takes_any_weight = False  # as nn.RMSNorm does, and so a layer converted from one

    _OPTIONS: tuple[str, ...] = (
        "out_dtype",
        "memory_efficient",
        "zero_centered_weight",
        "round_before_weight",
    )

    __prepare_scriptable__ = refuse_scripting

    def _set_options(self, **options: object) -> None:
        for name, value in options.items():
            setattr(self, name, value)
        split_out_dtype(self.out_dtype)  # raises for an unknown one
        self.reset_parameters()
        operators.load()

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in ("out_dtype", "zero_centered_weight") and self._centred:
            hooks = forward_pre_hooks_of(self)
            for key in [key for key, hook in hooks.items() if hook is _keep_forward]:
                del hooks[key]
            # That path isn't taken under autocast.
            if self.zero_centered_weight or isinstance(self.out_dtype, torch.dtype):
                self.register_forward_pre_hook(_keep_forward)

    def reset_parameters(self) -> None:
        if self.weight is not None:
            nn.init.constant_(self.weight, 0.0 if self.zero_centered_weight else 1.0)
        if (bias := self._bias()) is not None:
            nn.init.zeros_(bias)

    def _bias(self) -> Any:
        return parameter(self, "bias") if self._centred else None

    def _run_operator(
        self,
        input: Tensor,
        out_dtype: OutDType,
        scale: Tensor | None = None,
        shift: Tensor | None = None,
    ) -> Tensor:
        dtype, to_autocast = split_out_dtype(out_dtype or self.out_dtype)
        weight = parameter(self, "weight")
        if self._takes_any_weight and isinstance(input, Tensor):
            weight = as_kernel_parameter(weight, input.dtype)
        output: Tensor = operator("row_norm")(
            input,
            normalized_shape=self.normalized_shape,
            weight=weight,
            bias=parameter(self, "bias") if self._centred else None,
            eps=self.eps,
            centred=self._centred,
            scale=scale,
            shift=shift,
            out_dtype=dtype,
            to_autocast=to_autocast,
            zero_centered_weight=self.zero_centered_weight,
            round_before_weight=self.round_before_weight,
            memory_efficient=self.memory_efficient,
        )
        if self.memory_efficient and scale is None and shift is None:
            self._check_weight_for(output)
        return output

    def _run_patched(
        self,
        known: KnownForward,
        input: Tensor,
        out_dtype: OutDType,
        scale: Tensor | None,
        shift: Tensor | None,
    ) -> Tensor:
        """torch's forward or its function has been patched, which a converted layer follows."""
        if "_converted_from" not in vars(self):
            return self._run_operator(input, out_dtype, scale, shift)
        forward = functools.partial(known.cls.forward, self, input)
        dtype = out_dtype or self.out_dtype
        if not (self.zero_centered_weight or self.round_before_weight):
            output: Tensor = forward()
        elif known.has_same_code():
            options = {
                "out_dtype": dtype,
                "zero_centered_weight": self.zero_centered_weight,
                "round_before_weight": self.round_before_weight,
            }
            output = run_with_options(forward, self, options, patched=f"F.{known.calls[0]}")
        else:
            refuse_patch(f"nn.{known.cls.__name__}.forward", self)
        modulated = output if scale is None else output * (1 + scale)
        modulated = modulated if shift is None else modulated + shift
        return cast_output(modulated if modulated is output else modulated.to(output.dtype), dtype)

    def _affine(self) -> Affine:
        return Affine(self.weight, self._bias(), self.zero_centered_weight, self.out_dtype)

    def extra_repr(self) -> str:
        changed = [
            name for name in self._OPTIONS if getattr(self, name) != getattr(type(self), name)
        ]
        options = (f"{name}={getattr(self, name)}" for name in changed)
        return ", ".join([super().extra_repr(), *options])


class _AddRowNorm(_RowNorm):
    alpha: float = 1.0
    post_norm = False
    residual_dtype: torch.dtype | None = None

    _OPTIONS = (*_RowNorm._OPTIONS, "alpha", "post_norm", "residual_dtype")

    def forward(
        self,
        input: Tensor,
        residual: Tensor | None,
        *,
        input_bias: Tensor | None = None,
        input_scale: Tensor | None = None,
        scale: Tensor | None = None,
        shift: Tensor | None = None,
    ) -> Pair:
        dtype, to_autocast = split_out_dtype(self.out_dtype)
        results: Pair = operator("add_row_norm")(
            input,
            residual=residual,
            input_bias=input_bias,
            normalized_shape=self.normalized_shape,
            weight=parameter(self, "weight"),
            bias=self._bias(),
            eps=self.eps,
            centred=self._centred,
            alpha=as_number(self.alpha),
            post_norm=self.post_norm,
            residual_dtype=self.residual_dtype,
            input_scale=input_scale,
            scale=scale,
            shift=shift,
            out_dtype=dtype,
            to_autocast=to_autocast,
            zero_centered_weight=self.zero_centered_weight,
            round_before_weight=self.round_before_weight,
            memory_efficient=self.memory_efficient,
        )
        if self.memory_efficient and scale is None and shift is None and input_scale is None:
            self._check_weight_for(results[0])
        return results


class LayerNorm(_RowNorm, nn.LayerNorm):
    """`torch.nn.LayerNorm` on syncnorm's kernels.

    `forward(input, *, out_dtype=None, scale=None, shift=None)` returns
    norm(input) * (1 + scale) + shift, where `scale` and `shift` broadcast to the input's shape.
    Its `out_dtype` overrides the layer's.

    Args:
        normalized_shape: the shape of a row, which is the input's last dimensions.
        eps: is added to the variance.
        elementwise_affine: whether to learn a weight, of a row's shape.
        bias: with `elementwise_affine`, whether to learn a bias too.
        device, dtype: the parameters'.
        out_dtype: the output's dtype; by default, what torch's layer gives. "autocast" is
            autocast's dtype while that is on, and otherwise the default.
        memory_efficient: run backward from the output, so that the input isn't kept. It has no
            effect on a call with `scale` or `shift`.
        zero_centered_weight: scale by 1 + weight, and start the weight at 0.
    """

    _centred = True

    def __init__(
        self,
        normalized_shape: Shape,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        out_dtype: OutDType = None,
        memory_efficient: bool = False,
        zero_centered_weight: bool = False,
    ) -> None:
        shape: Any = normalized_shape
        super().__init__(shape, eps, elementwise_affine, bias, device, dtype)
        self._set_options(
            out_dtype=out_dtype,
            memory_efficient=memory_efficient,
            zero_centered_weight=zero_centered_weight,
        )

    def forward(
        self,
        input: Tensor,
        *,
        out_dtype: OutDType = None,
        scale: Tensor | None = None,
        shift: Tensor | None = None,
    ) -> Tensor:
        if _TORCH_LAYER_NORM.is_unchanged():
            return self._run_operator(input, out_dtype, scale, shift)
        return self._run_patched(_TORCH_LAYER_NORM, input, out_dtype, scale, shift)


class RMSNorm(_RowNorm, nn.RMSNorm):
    """`torch.nn.RMSNorm` on syncnorm's kernels.

    It is called as `LayerNorm` is. The arguments are `LayerNorm`'s, without `bias`, and:

    Args:
        eps: None is float32's epsilon, or float64's for a float64 input.
        round_before_weight: round the normalised value to half precision before the weight scales
            it, as Llama and T5 do.
    """

    _centred = False

    def __init__(
        self,
        normalized_shape: Shape,
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        out_dtype: OutDType = None,
        memory_efficient: bool = False,
        zero_centered_weight: bool = False,
        round_before_weight: bool = False,
    ) -> None:
        shape: Any = normalized_shape
        super().__init__(shape, eps, elementwise_affine, device, dtype)
        self._set_options(
            out_dtype=out_dtype,
            memory_efficient=memory_efficient,
            zero_centered_weight=zero_centered_weight,
            round_before_weight=round_before_weight,
        )

    def forward(  # type: ignore[override]
        self,
        input: Any = None,
        *,
        out_dtype: OutDType = None,
        scale: Tensor | None = None,
        shift: Tensor | None = None,
        x: Any = None,
    ) -> Tensor:
        """`x` is torch's name for the input."""
        if (input is None) is (x is None):
            raise TypeError("RMSNorm.forward takes one input: by position, as input= or as x=")
        if _TORCH_RMS_NORM.is_unchanged():
            return self._run_operator(input if x is None else x, out_dtype, scale, shift)
        return self._run_patched(
            _TORCH_RMS_NORM, input if x is None else x, out_dtype, scale, shift
        )

    # Tracers and exporters must see that the input is required.
    forward.__signature__ = inspect.signature(LayerNorm.forward)  # type: ignore[attr-defined]


class AddLayerNorm(_AddRowNorm, LayerNorm):  # type: ignore[misc]
    """`LayerNorm` of s = input_scale * (input + input_bias) + alpha * residual, in one kernel.

    `forward(input, residual, *, input_bias=None, input_scale=None, scale=None, shift=None)`
    returns (output, next_residual). `syncnorm.functional.add_layer_norm` explains those tensors.
    The constructor's arguments are `LayerNorm`'s, and:

    Args:
        alpha: the residual's factor.
        post_norm: the next residual is the output, and not s.
        residual_dtype: the dtype of s and of the next residual; by default, that of
            input + residual.
    """

    def __init__(
        self,
        normalized_shape: Shape,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        alpha: float = 1.0,
        post_norm: bool = False,
        residual_dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine, bias, device, dtype, **options)
        self.alpha, self.post_norm, self.residual_dtype = alpha, post_norm, residual_dtype


class AddRMSNorm(_AddRowNorm, RMSNorm):  # type: ignore[misc]
    """`RMSNorm` of s = input_scale * (input + input_bias) + alpha * residual, in one kernel.

    It is called as `AddLayerNorm` is. The arguments are `RMSNorm`'s, and `AddLayerNorm`'s `alpha`,
    `post_norm` and `residual_dtype`.
    """

    def __init__(
        self,
        normalized_shape: Shape,
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        alpha: float = 1.0,
        post_norm: bool = False,
        residual_dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine, device, dtype, **options)
        self.alpha, self.post_norm, self.residual_dtype = alpha, post_norm, residual_dtype


class GatedRMSNorm(RMSNorm):
    """`RMSNorm` times silu(gate), in one kernel, as Mamba2 and Qwen3-Next use it.

    It is called as `forward(input, gate)`, with two tensors of one shape. The arguments are
    `RMSNorm`'s, without `memory_efficient`, and:

    Args:
        gate_first: normalise input * silu(gate), and not the input.
        group_size: take the statistics over each run of that many columns. The weight still spans
            the row.
    """

    gate_first = False
    group_size: int | None = None

    _OPTIONS = (*_RowNorm._OPTIONS, "gate_first", "group_size")

    def __init__(
        self,
        normalized_shape: Shape,
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        gate_first: bool = False,
        group_size: int | None = None,
        out_dtype: OutDType = None,
        zero_centered_weight: bool = False,
        round_before_weight: bool = False,
    ) -> None:
        super().__init__(
            normalized_shape,
            eps,
            elementwise_affine,
            device,
            dtype,
            out_dtype=out_dtype,
            zero_centered_weight=zero_centered_weight,
            round_before_weight=round_before_weight,
        )
        self.gate_first, self.group_size = gate_first, group_size

    def forward(self, input: Tensor, gate: Tensor) -> Tensor:  # type: ignore[override]
        dtype, to_autocast = split_out_dtype(self.out_dtype)
        output: Tensor = operator("gated_row_norm")(
            input,
            gate=required_gate(gate),
            normalized_shape=self.normalized_shape,
            weight=parameter(self, "weight"),
            eps=self.eps,
            gate_first=self.gate_first,
            group_size=self.group_size,
            out_dtype=dtype,
            to_autocast=to_autocast,
            zero_centered_weight=self.zero_centered_weight,
            round_before_weight=self.round_before_weight,
        )
        return output
