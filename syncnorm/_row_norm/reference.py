"""The row norms' two stages in plain torch: the specification, and the path for CPU and float64.

They are differentiable, so they also serve second derivatives and torch.func. Each returns a list
of just the results that were asked for, all contiguous. A row is the last `dims` dimensions, and
its `statistics` are its mean, if `centred`, and its inverse deviation. With `group_size`, each
group has its own.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._common.operators import Call, Kernel
from .._common.precision import widened

# The numbers of c10::ScalarType, for `gradient_dtypes`. There -1 means that none is wanted.
DTYPES = {5: torch.float16, 6: torch.float32, 7: torch.float64, 15: torch.bfloat16}


def forward(call: Call) -> list[Tensor]:
    """[output, second output, sum, statistics]"""
    total = widened(call.input)
    if call.input_bias is not None:
        total = total + call.input_bias
    if call.input_scale is not None:
        total = total * call.input_scale
    if call.residual is not None:
        total = total.add(widened(call.residual), alpha=call.alpha)
    total = total.to(call.sum_dtype)

    x, means = (
        _groups(widened(total) * _gate(call) if call.gate_first else widened(total), call),
        [],
    )
    if call.centred:  # the deviations correct a first estimate, which keeps a large mean's digits
        estimate = _mean(x)
        x = x - estimate
        correction = _mean(x)
        x, means = x - correction, [estimate + correction]
    variance = _mean(x.square())
    if call.variance_floor:
        variance = variance.clamp_min(call.variance_floor)
    inverse = (variance + call.eps).rsqrt()
    normalised = (x * inverse).reshape(total.shape)
    if call.rounding is not None:
        normalised = widened(normalised.to(call.rounding))

    def result(weight: Tensor | None, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        output = _affine(normalised, _gain(weight, call.zero_centered), bias)
        if call.scale is not None or call.shift is not None:
            output = _affine(output, _gain(call.scale, zero_centered=True), call.shift)
        if call.gate is not None and not call.gate_first:
            output = (output.to(total.dtype) if call.round_before_gate else output) * _gate(call)
        return output.to(dtype).contiguous()

    results = [result(call.weight, call.bias, call.output_dtype)]
    if call.second_dtype is not None:
        results.append(result(call.second_weight, call.second_bias, call.second_dtype))
    if call.keep_sum:
        results.append(total.clone(memory_format=torch.contiguous_format))
    if call.keep_statistics:
        results.append(torch.cat([*means, inverse], dim=-1).contiguous())
    return results


def backward(call: Call) -> list[Tensor]:
    """The gradients of the operands, in the order of `Operand` in csrc/ops/row_norm/call.h.

    `source` is the sum, or the output if `from_output`. Unless `dual`, the second output has the
    first's parameters. Only a second derivative sends a `grad_statistics`.
    """
    source, gain = widened(call.source), _gain(call.weight, call.zero_centered)
    normalised = _normalised(source, gain, call)

    incoming = widened(call.grad_output)
    second = None if call.grad_second is None else widened(call.grad_second)
    if second is not None and not call.dual:
        incoming = incoming + second
    grad = incoming  # of normalised * weight + bias
    if call.scale is not None:
        grad = grad * _gain(call.scale, zero_centered=True)
    if call.gate is not None and not call.gate_first:
        grad = grad * _gate(call)
    weighted = grad * gain
    if second is not None and call.dual:
        weighted = weighted + second * _gain(call.second_weight, call.zero_centered)

    inner = _through_normalisation(weighted, normalised, call)
    total = inner * _gate(call) if call.gate_first else inner
    if call.grad_sum is not None:
        total = total + call.grad_sum
    grad_input = total if call.input_scale is None else total * call.input_scale

    def column_sum(terms: Any) -> Tensor:
        summed: Tensor = terms.unsqueeze(0).sum(list(range(terms.dim() - call.dims + 1)))
        return summed

    def by_factor() -> Tensor:
        """The gradient of 1 + scale, or of the gate's activation."""
        if call.gate_first:
            return inner * source
        return incoming * _affine(normalised, gain, call.bias)

    def by_input_scale() -> Tensor:
        return total * _affine(widened(call.unscaled), 1.0, call.input_bias)

    gradients: list[Callable[[], Tensor]] = [
        lambda: grad_input,
        lambda: total * call.alpha,
        lambda: column_sum(grad_input),
        lambda: column_sum(grad * normalised),
        lambda: column_sum(grad),
        lambda: column_sum(normalised.mul(second)),  # type: ignore[arg-type]
        lambda: column_sum(second),
        lambda: by_input_scale().sum_to_size(call.input_scale.shape),
        lambda: by_factor().sum_to_size(call.scale.shape),
        lambda: incoming.sum_to_size(call.shift.shape).clone(),
        lambda: by_factor() * _gate_derivative(call),
    ]
    wanted = zip(gradients, call.gradient_dtypes, strict=False)
    return [make().to(DTYPES[dtype]).contiguous() for make, dtype in wanted if dtype >= 0]


def _normalised(source: Tensor, gain: Tensor | float, call: Call) -> Tensor:
    x = _groups(source * _gate(call) if call.gate_first else source, call)
    if call.from_output:
        return _recover(source, gain, call.bias, bound=x.size(-1) ** 0.5)
    mean = call.statistics[..., :1] if call.centred else 0
    normalised: Tensor = (x - mean) * call.statistics[..., -1:]
    return normalised.reshape(source.shape)


def _through_normalisation(grad: Tensor, normalised: Tensor, call: Call) -> Tensor:
    """Turns the gradient of the normalised values into that of the values before."""
    g, n, inverse = _groups(grad, call), _groups(normalised, call), call.statistics[..., -1:]
    along = _mean(g * n)
    across = _mean(g) if call.centred else 0
    if call.grad_statistics is not None:
        along = along + call.grad_statistics[..., -1:] * inverse / n.size(-1)
    if call.variance_floor:  # the margin is for the rounding of the inverse deviation
        along = along * (inverse < (1 - 1e-6) * (call.variance_floor + call.eps) ** -0.5)
    total: Tensor = (g - n * along - across) * inverse
    if call.grad_statistics is not None and call.centred:
        total = total + call.grad_statistics[..., :1] / n.size(-1)
    return total.reshape(grad.shape)


def _recover(output: Tensor, gain: Tensor | float, bias: Tensor | None, bound: float) -> Tensor:
    """The normalised values behind an output: 0 where a zero weight has lost them."""
    scaled = output if bias is None else output - bias
    if isinstance(gain, Tensor):
        lost = gain.abs() < torch.finfo(gain.dtype).tiny
        scaled = torch.where(lost, 0, scaled / torch.where(lost, 1, gain))
    return scaled.clamp(-bound, bound)  # no normalised value is larger


def _gain(weight: Tensor | None, zero_centered: bool) -> Tensor | float:
    if weight is None:
        return 1.0
    return widened(weight) + 1 if zero_centered else widened(weight)


def _affine(x: Tensor, gain: Tensor | float, bias: Tensor | None) -> Tensor:
    return x * gain if bias is None else x * gain + bias


def _gate(call: Call) -> Tensor:
    gate = widened(call.gate)
    return gate.sigmoid() if call.sigmoid_gate else gate * gate.sigmoid()


def _gate_derivative(call: Call) -> Tensor:
    gate = widened(call.gate)
    sigmoid = gate.sigmoid()
    return sigmoid * (1 - sigmoid if call.sigmoid_gate else 1 + gate * (1 - sigmoid))


def _groups(x: Tensor, call: Call) -> Tensor:
    """With the values that share their statistics in the last dimension."""
    width, size = math.prod(x.shape[-call.dims :]), call.group_size
    return x.reshape(*x.shape[: -call.dims], *([width] if size is None else [width // size, size]))


def _mean(x: Tensor) -> Tensor:
    return x.mean(-1, keepdim=True)


STAGES: dict[str, Kernel] = {
    "row_norm_forward": forward,
    "row_norm_backward": backward,
}
