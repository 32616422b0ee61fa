"""The row norms under torch.compile: on our kernels, or written out in torch's operators.

Inductor can't see into our operator, so the adds, casts and gradient sums around it take kernels
and saved tensors of their own. A call that is written out fuses with them, as torch's norm does.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from .._common.precision import widened
from .._common.torch_compat import holds_or_is_unknown

Form = Literal["plain", "add", "modulated", "scaled by row", "gated", "dual"]

WIDE, VERY_WIDE = 4096, 16384


def keeps_kernels(width: int, form: Form, needs_gradients: bool, dtype: torch.dtype) -> bool:
    """The rule, which benchmarks/row_norm_compiled.py measures.

    `width` is the number of values that share their statistics, and `dtype` the input's.
    """
    if form == "scaled by row":
        return False
    if not needs_gradients:  # Inductor's forward is at the floor too, and takes in its neighbours
        return width > VERY_WIDE
    if form in ("modulated", "gated"):
        return True
    # An unfused add costs a float32 stream more than our backward saves.
    return width > (VERY_WIDE if form == "plain" and dtype.itemsize > 2 else WIDE)


@dataclasses.dataclass
class Arguments:
    """Those of all the operators, with their schemas' defaults. An unknown one is an error."""

    input: Tensor
    residual: Tensor | None = None
    input_bias: Tensor | None = None
    input_scale: Tensor | None = None
    gate: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None
    weight2: Tensor | None = None
    bias2: Tensor | None = None
    scale: Tensor | None = None
    shift: Tensor | None = None
    normalized_shape: Sequence[int] | None = None
    group_size: int | None = None
    centred: bool = False
    eps: float | None = None
    variance_floor: float = 0.0
    alpha: float = 1.0
    post_norm: bool = False
    gate_first: bool = False
    sigmoid_gate: bool = False
    residual_dtype: torch.dtype | None = None
    out_dtype: torch.dtype | None = None
    to_autocast: bool = False
    zero_centered_weight: bool = False
    round_before_weight: bool = False
    round_before_gate: bool = False
    memory_efficient: bool = False

    def row_shape(self) -> Sequence[int]:
        dims = 1 if self.normalized_shape is None else len(self.normalized_shape)
        for parameter in self.weight, self.bias, self.weight2, self.bias2:
            if parameter is not None:
                dims = parameter.dim()
        return self.input.shape[-dims:]

    def sum_dtype(self) -> torch.dtype:
        other = self.input if self.residual is None else self.residual
        return self.residual_dtype or torch.promote_types(self.input.dtype, other.dtype)

    def is_modulated(self) -> bool:
        return self.scale is not None or self.shift is not None


def choose(name: str, results: Any, input: Tensor, arguments: dict[str, Any]) -> Any:
    """The operator's `results`, or the same from torch's operators.

    The operator has checked the call, and has chosen the results' dtypes. If nothing uses its
    results, the compiler drops it.
    """
    if name == "dual_layer_norm":
        first = {"weight1": "weight", "bias1": "bias"}
        arguments = {first.get(key, key): value for key, value in arguments.items()}
        arguments["centred"] = True
    call = Arguments(input, **arguments)
    output, second = (results, None) if isinstance(results, Tensor) else results
    form = _form_of(name, call)
    width = call.group_size or math.prod(call.row_shape())
    if output.requires_grad and _runs_backward_from_output(call, output.dtype):
        return results
    if holds_or_is_unknown(keeps_kernels(width, form, output.requires_grad, input.dtype)):
        return results

    total = _sum(call)
    if form == "dual":
        normalised = _normalise(total, call)
        pairs = (call.weight, call.bias), (call.weight2, call.bias2)
        both = [_affine(normalised, _gain(weight, call), bias) for weight, bias in pairs]
        return _result(both[0], output.dtype), _result(both[1], output.dtype, copy=True)
    unrounded = _output(total, call, output.dtype)
    output = _result(unrounded, output.dtype)
    if second is None:
        return output
    if not call.post_norm:
        is_input = call.residual is None and call.input_bias is None and call.input_scale is None
        return output, _result(total, second.dtype, copy=is_input)
    is_view = second.dtype == output.dtype
    return output, output.view_as(output) if is_view else _result(unrounded, second.dtype)


def _form_of(name: str, call: Arguments) -> Form:
    if call.gate is not None:
        return "gated"
    # A scale for each row makes our backward run around its kernel, and Inductor does that better.
    dim = -1 - len(call.row_shape())
    scales = [each for each in (call.input_scale, call.scale, call.shift) if each is not None]
    if any(each.dim() >= -dim and holds_or_is_unknown(each.size(dim) != 1) for each in scales):
        return "scaled by row"
    if call.is_modulated():
        return "modulated"
    return "add" if name == "add_row_norm" else "dual" if name == "dual_layer_norm" else "plain"


def _runs_backward_from_output(call: Arguments, out_dtype: torch.dtype) -> bool:
    """As csrc/ops/row_norm/checks.h decides it. Only the operator can do so."""
    is_scaled = call.is_modulated() or call.input_scale is not None
    is_no_wider = out_dtype.itemsize <= call.sum_dtype().itemsize
    return call.memory_efficient and not is_scaled and is_no_wider


def _sum(call: Arguments) -> Tensor:
    total, residual, dtype = call.input, call.residual, call.sum_dtype()
    if call.input_bias is not None:
        total = widened(total) + call.input_bias
    if call.input_scale is not None:
        total = widened(total) * call.input_scale
    if residual is not None:
        if call.alpha != 1 or call.residual_dtype is not None:  # or torch's add rounds as ours
            total, residual = widened(total), widened(residual)
        total = (residual if call.alpha == 1 else residual * call.alpha) + total
    return total.to(dtype)


def _output(total: Tensor, call: Arguments, out_dtype: torch.dtype) -> Tensor:
    """Before its last rounding."""
    x, gain = widened(total), _gain(call.weight, call)
    if call.gate is not None and call.gate_first:
        x = x * _activated(call.gate, call)
    if _is_layer_norm(call) and call.group_size is None:
        output = _layer_norm(x, call.row_shape(), gain, call.bias, call)
    else:
        x = _normalise(x, call)
        if call.round_before_weight and not call.centred:
            x = x.to(call.input.dtype if call.input.dtype.itemsize == 2 else out_dtype)
        if call.weight is not None and x.dtype == out_dtype and _ends_with_weight(call):
            return call.weight * x  # torch's product rounds as ours, and this is Llama's graph
        output = _affine(widened(x), gain, call.bias)
    output = _affine(output, None if call.scale is None else 1 + widened(call.scale), call.shift)
    if call.gate is not None and not call.gate_first:
        output = output.to(total.dtype) if call.round_before_gate else output
        output = output * _activated(call.gate, call)
    return output


def _normalise(total: Tensor, call: Arguments) -> Tensor:
    """RMSNorm is spelt as models spell it, which is also how the compiler takes torch's apart."""
    x, shape = widened(total), call.row_shape()
    if call.group_size is not None:
        groups = math.prod(shape) // call.group_size
        x = x.flatten(-len(shape)).unflatten(-1, (groups, call.group_size))
        shape = x.shape[-1:]
    if _is_layer_norm(call):
        x = _layer_norm(x, shape, None, None, call)
    else:
        dims = list(range(-len(shape), 0))
        x = x - x.mean(dims, keepdim=True) if call.centred else x
        variance = x.pow(2).mean(dims, keepdim=True)
        variance = variance.clamp_min(call.variance_floor) if call.variance_floor else variance
        x = x * torch.rsqrt(variance + _eps(call))
    return x if call.group_size is None else x.reshape(total.shape)


def _ends_with_weight(call: Arguments) -> bool:
    has_more = call.bias is not None or call.gate is not None or call.is_modulated()
    return not (has_more or call.zero_centered_weight or call.post_norm)


def _is_layer_norm(call: Arguments) -> bool:
    return call.centred and not call.variance_floor


def _layer_norm(
    x: Tensor, shape: Sequence[int], gain: Tensor | None, bias: Tensor | None, call: Arguments
) -> Tensor:
    """Not by `layer_norm`, which may be patched, or rerouted with an outer layer's options."""
    bias = None if bias is None else widened(bias)
    return torch.native_layer_norm(x, shape, gain, bias, _eps(call))[0]


def _eps(call: Arguments) -> float:
    dtype = torch.promote_types(call.input.dtype, torch.float32)
    return torch.finfo(dtype).eps if call.eps is None else call.eps


def _gain(weight: Tensor | None, call: Arguments) -> Tensor | None:
    if weight is None:
        return None
    return 1 + widened(weight) if call.zero_centered_weight else widened(weight)


def _affine(x: Tensor, gain: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if gain is None else x * gain
    return x if bias is None else x + bias


def _activated(gate: Tensor, call: Arguments) -> Tensor:
    return widened(gate).sigmoid() if call.sigmoid_gate else torch.ops.aten.silu(widened(gate))


def _result(value: Tensor, dtype: torch.dtype, *, copy: bool = False) -> Tensor:
    """`copy` is for one that would otherwise be an argument, or the other result."""
    return (value.clone() if copy else value).to(dtype).contiguous()
