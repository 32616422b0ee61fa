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
        """Set the weight to 1, or to 0 with `zero_centered_weight`, and any bias to 0."""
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
        """Add the input to the residual, and normalise each row of the sum.

        Args:
            input: The tensor to add to the residual, in float32, float16, bfloat16 or float64. Its
                last dimensions must equal `normalized_shape`. The parameters' dtype must be the
                input's, the output's or float32.
            residual: The residual stream, which is a float tensor of the input's shape. None counts
                as zero.
            input_bias: Is added to the input first, as the bias of the linear layer before it would
                be. It has a row's shape, and its dtype is the input's, the output's or float32.
            input_scale: A float tensor that multiplies the input before the add, and broadcasts to
                its shape. For a `(B, T, D)` input, a shape of `(D,)` gives LayerScale, `(B, 1, 1)`
                gives drop-path and `(B, 1, D)` gives a gate.
            scale: Multiplies the result by `1 + scale`. It is a float tensor that broadcasts to the
                input's shape, as `(B, 1, D)` does to `(B, T, D)`. Its dtype doesn't change the
                output's.
            shift: Is added last. It follows the rules for `scale`, and either may be given alone.

        Returns:
            The pair `(output, next_residual)`. Both are contiguous and have the input's shape.

        Raises:
            RuntimeError: The input's shape, dtype or device doesn't fit the layer's, or another
                tensor doesn't fit the input.
            TypeError: The layer's `alpha` is a tensor.
        """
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
    """`torch.nn.LayerNorm` on syncnorm's kernels, with an optional scale and shift.

        normalised = (input - mean) / sqrt(var + eps) * weight + bias
        output = normalised * (1 + scale) + shift

    A row is the input's last dimensions, and each row is normalised by itself. The layer is a
    subclass of torch's, and has the same state dict. `eps` and the keyword-only options can be read
    and set as attributes of the same names. See docs/row-norms.md for layouts, autocast, DTensor
    and `torch.compile`.

    Args:
        normalized_shape: The shape of a row, which must equal each input's last dimensions. An int
            `D` stands for `(D,)`.
        eps: A number that is added to the variance, so that nothing is divided by zero.
        elementwise_affine: Whether to learn a weight for each column.
        bias: Whether to learn a bias for each column too. It needs `elementwise_affine`.
        device: Where to make the parameters. None means torch's default device.
        dtype: The parameters' dtype. None means torch's default dtype.
        out_dtype: The output's dtype. None gives what torch's norm gives: the input's dtype, or
            float32 where autocast runs that norm in float32. "autocast" gives autocast's dtype
            while autocast is on, and is otherwise like None.
        memory_efficient: Whether backward keeps the output instead of the input, which saves memory
            if the next layer keeps the output anyway. The gradients are then less precise, and
            wrong where a weight is zero. The layer warns of such weights in its first training call
            and when they are loaded. The output must not be changed in place. The option has no
            effect on a call with `scale` or `shift`.
        zero_centered_weight: Whether to multiply by `1 + weight` instead of `weight`, as Gemma
            does. The weight then starts at 0.

    Attributes:
        weight: The learned factors, of shape `normalized_shape`. None without `elementwise_affine`.
        bias: The learned offsets, of shape `normalized_shape`. None if the layer learns no bias.

    Raises:
        ValueError: `out_dtype` is unknown.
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
        """Normalise each row of the input, and apply the scale and the shift.

        Args:
            input: The tensor to normalise, in float32, float16, bfloat16 or float64. Its last
                dimensions must equal `normalized_shape`. The parameters' dtype must be the input's,
                the output's or float32.
            out_dtype: A dtype or "autocast" for this call's output. None uses the layer's
                `out_dtype`.
            scale: Multiplies the result by `1 + scale`. It is a float tensor that broadcasts to the
                input's shape, as `(B, 1, D)` does to `(B, T, D)`. Its dtype doesn't change the
                output's.
            shift: Is added last. It follows the rules for `scale`, and either may be given alone.

        Returns:
            A contiguous tensor of the input's shape.

        Raises:
            RuntimeError: The input's shape, dtype or device doesn't fit the layer's, or `scale` or
                `shift` doesn't fit the input.
        """
        if _TORCH_LAYER_NORM.is_unchanged():
            return self._run_operator(input, out_dtype, scale, shift)
        return self._run_patched(_TORCH_LAYER_NORM, input, out_dtype, scale, shift)


class RMSNorm(_RowNorm, nn.RMSNorm):
    """`torch.nn.RMSNorm` on syncnorm's kernels, with an optional scale and shift.

        normalised = input / sqrt(mean(input^2) + eps) * weight
        output = normalised * (1 + scale) + shift

    A row is the input's last dimensions, and each row is normalised by itself. The layer is a
    subclass of torch's, and has the same state dict. `eps` and the keyword-only options can be read
    and set as attributes of the same names. See docs/row-norms.md for layouts, autocast, DTensor
    and `torch.compile`.

    Args:
        normalized_shape: The shape of a row, which must equal each input's last dimensions. An int
            `D` stands for `(D,)`.
        eps: A number that is added to the mean square, so that nothing is divided by zero. None
            means float32's epsilon (about 1.2e-7), or float64's for a float64 input.
        elementwise_affine: Whether to learn a weight for each column.
        device: Where to make the parameters. None means torch's default device.
        dtype: The parameters' dtype. None means torch's default dtype.
        out_dtype: The output's dtype. None gives what torch's norm gives: the input's dtype, or
            float32 where autocast runs that norm in float32. "autocast" gives autocast's dtype
            while autocast is on, and is otherwise like None.
        memory_efficient: Whether backward keeps the output instead of the input, which saves memory
            if the next layer keeps the output anyway. The gradients are then less precise, and
            wrong where a weight is zero. The layer warns of such weights in its first training call
            and when they are loaded. The output must not be changed in place. The option has no
            effect on a call with `scale` or `shift`.
        zero_centered_weight: Whether to multiply by `1 + weight` instead of `weight`, as Gemma
            does. The weight then starts at 0.
        round_before_weight: Whether to round the normalised value before the weight multiplies it,
            as Llama and T5 do. It is rounded to the input's dtype if that has 16 bits, and
            otherwise to the output's.

    Attributes:
        weight: The learned factors, of shape `normalized_shape`. None without `elementwise_affine`.

    Raises:
        ValueError: `out_dtype` is unknown.

    Example:
        norm = syncnorm.RMSNorm(64, out_dtype="autocast")
        with torch.autocast("cpu", torch.bfloat16):
            assert norm(torch.randn(2, 16, 64)).dtype == torch.bfloat16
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
        """Normalise each row of the input, and apply the scale and the shift.

        The input may also be passed as `x=`, which is its name in torch's layer.

        Args:
            input: The tensor to normalise, in float32, float16, bfloat16 or float64. Its last
                dimensions must equal `normalized_shape`. The parameters' dtype must be the input's,
                the output's or float32.
            out_dtype: A dtype or "autocast" for this call's output. None uses the layer's
                `out_dtype`.
            scale: Multiplies the result by `1 + scale`. It is a float tensor that broadcasts to the
                input's shape, as `(B, 1, D)` does to `(B, T, D)`. Its dtype doesn't change the
                output's.
            shift: Is added last. It follows the rules for `scale`, and either may be given alone.

        Returns:
            A contiguous tensor of the input's shape.

        Raises:
            RuntimeError: The input's shape, dtype or device doesn't fit the layer's, or `scale` or
                `shift` doesn't fit the input.
        """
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
    """A residual add and a LayerNorm of the sum, in one kernel.

        sum = input_scale * (input + input_bias) + alpha * residual
        normalised = (sum - mean) / sqrt(var + eps) * weight + bias
        output = normalised * (1 + scale) + shift
        next_residual = output if post_norm else sum

    The layer is called as `output, next_residual = layer(input, residual)`. It is a subclass of
    `LayerNorm`, and has the same state dict. `eps` and the keyword-only options can be read and set
    as attributes of the same names. See docs/row-norms.md for layouts, autocast, DTensor and
    `torch.compile`.

    Args:
        normalized_shape: The shape of a row, which must equal each input's last dimensions. An int
            `D` stands for `(D,)`.
        eps: A number that is added to the variance, so that nothing is divided by zero.
        elementwise_affine: Whether to learn a weight for each column.
        bias: Whether to learn a bias for each column too. It needs `elementwise_affine`.
        device: Where to make the parameters. None means torch's default device.
        dtype: The parameters' dtype. None means torch's default dtype.
        alpha: The factor for the residual. It is a number, and can't be a tensor.
        post_norm: Whether the next residual is the output, as in BERT, instead of the sum. The two
            results then share memory if their dtypes are equal.
        residual_dtype: The dtype of the next residual, which the sum is also rounded to before it
            is normalised. None means the dtype of `input + residual`; with `post_norm`, the next
            residual then has the output's dtype if that is wider.
        **options: Any of `out_dtype`, `memory_efficient` and `zero_centered_weight`, as in
            `LayerNorm`. `memory_efficient` also has no effect on a call with `input_scale`.

    Attributes:
        weight: The learned factors, of shape `normalized_shape`. None without `elementwise_affine`.
        bias: The learned offsets, of shape `normalized_shape`. None if the layer learns no bias.

    Raises:
        ValueError: `out_dtype` is unknown.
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
    """A residual add and an RMSNorm of the sum, in one kernel.

        sum = input_scale * (input + input_bias) + alpha * residual
        normalised = sum / sqrt(mean(sum^2) + eps) * weight
        output = normalised * (1 + scale) + shift
        next_residual = output if post_norm else sum

    The layer is called as `output, next_residual = layer(input, residual)`. It is a subclass of
    `RMSNorm`, and has the same state dict. `eps` and the keyword-only options can be read and set
    as attributes of the same names. See docs/row-norms.md for layouts, autocast, DTensor and
    `torch.compile`.

    Args:
        normalized_shape: The shape of a row, which must equal each input's last dimensions. An int
            `D` stands for `(D,)`.
        eps: A number that is added to the mean square, so that nothing is divided by zero. None
            means float32's epsilon (about 1.2e-7), or float64's for a float64 input.
        elementwise_affine: Whether to learn a weight for each column.
        device: Where to make the parameters. None means torch's default device.
        dtype: The parameters' dtype. None means torch's default dtype.
        alpha: The factor for the residual. It is a number, and can't be a tensor.
        post_norm: Whether the next residual is the output, as in BERT, instead of the sum. The two
            results then share memory if their dtypes are equal.
        residual_dtype: The dtype of the next residual, which the sum is also rounded to before it
            is normalised. None means the dtype of `input + residual`; with `post_norm`, the next
            residual then has the output's dtype if that is wider.
        **options: Any of `out_dtype`, `memory_efficient`, `zero_centered_weight` and
            `round_before_weight`, as in `RMSNorm`. `memory_efficient` also has no effect on a call
            with `input_scale`.

    Attributes:
        weight: The learned factors, of shape `normalized_shape`. None without `elementwise_affine`.

    Raises:
        ValueError: `out_dtype` is unknown.

    Example:
        norm = syncnorm.AddRMSNorm(64)
        update, stream = torch.randn(2, 16, 64, dtype=torch.bfloat16), torch.randn(2, 16, 64)
        output, stream = norm(update, stream)
        assert (output.dtype, stream.dtype) == (torch.bfloat16, torch.float32)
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
    """An RMSNorm and a SiLU gate in one kernel, as Mamba2 and Qwen3-Next use them.

        output = rms_norm(input) * silu(gate)    # by default
        output = rms_norm(input * silu(gate))    # with gate_first

    Here `rms_norm` includes the weight. The layer is called as `layer(input, gate)`. It is a
    subclass of `RMSNorm`, and has the same state dict. `eps` and the keyword-only options can be
    read and set as attributes of the same names. See docs/row-norms.md for layouts, autocast,
    DTensor and `torch.compile`.

    Args:
        normalized_shape: The shape of a row, which must equal each input's last dimensions. An int
            `D` stands for `(D,)`.
        eps: A number that is added to the mean square, so that nothing is divided by zero. None
            means float32's epsilon (about 1.2e-7), or float64's for a float64 input.
        elementwise_affine: Whether to learn a weight for each column.
        device: Where to make the parameters. None means torch's default device.
        dtype: The parameters' dtype. None means torch's default dtype.
        gate_first: Whether to apply the gate before the norm, as Mamba2 does. By default it comes
            last, as in Qwen3-Next.
        group_size: Splits each row into runs of this many columns, and normalises each run by its
            own mean square. It must divide the row's width. The weight still spans the whole row.
            None means one run.
        out_dtype: The output's dtype. None gives what torch's norm gives: the input's dtype, or
            float32 where autocast runs that norm in float32. "autocast" gives autocast's dtype
            while autocast is on, and is otherwise like None.
        zero_centered_weight: Whether to multiply by `1 + weight` instead of `weight`, as Gemma
            does. The weight then starts at 0.
        round_before_weight: Whether to round the normalised value before the weight multiplies it,
            as Llama and T5 do. It is rounded to the input's dtype if that has 16 bits, and
            otherwise to the output's.

    Attributes:
        weight: The learned factors, of shape `normalized_shape`. None without `elementwise_affine`.

    Raises:
        ValueError: `out_dtype` is unknown.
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
        """Normalise each row of the input, and apply the gate.

        Args:
            input: The tensor to normalise, in float32, float16, bfloat16 or float64. Its last
                dimensions must equal `normalized_shape`. The parameters' dtype must be the input's,
                the output's or float32.
            gate: A float tensor of the input's shape. Its dtype doesn't change the output's.

        Returns:
            A contiguous tensor of the input's shape.

        Raises:
            RuntimeError: The input's shape, dtype or device doesn't fit the layer's, or the gate
                doesn't fit the input.
            TypeError: `gate` is None.
            ValueError: The layer's `group_size` doesn't divide a row's width.
        """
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
