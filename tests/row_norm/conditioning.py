"""How far rounding alone can move each element of a row norm's results."""

import math

import torch

from tests.row_norm import cases
from tests.support.conditioning import Estimate, Normalisation


def row_norm_errors(case, operands, grads, name, dtype):
    """The bound for each element of the result `name`, whose dtype is `dtype`."""
    width = math.prod(case.shape[-case.dims :])
    rows = {key: x.double().reshape(-1, width) for key, x in (operands | grads).items()}
    alpha = case.options.get("alpha", 1)
    total = rows["input"] + alpha * rows.get("residual", 0) + rows.get("input_bias", 0)
    total = total.to(case.sum_dtype).double()
    mean = total.mean(-1, keepdim=True) * (case.norm == "layer")
    variance = (total - mean).square().mean(-1, keepdim=True)
    norm = Normalisation(total, mean, variance, cases.EPS, case.dtype)

    def operand(key, default):
        return Estimate.exactly(rows.get(key, torch.full_like(total[:1], default)), case.dtype)

    offset = int(case.options.get("zero_centered_weight", False))
    gain, gain2 = (operand(key, 1 - offset) + offset for key in ("weight", "weight2"))
    normalised = norm.values().rounded_to(case.normalised_dtype)
    output = normalised * gain + operand("bias", 0)
    seconds = {
        "pre": Estimate.exactly(total, case.dtype),
        "dual": normalised * gain2 + operand("bias2", 0),
    }
    if case.options.get("memory_efficient"):  # backward reads the values off the rounded output
        recovered = output.rounded_to(case.result_dtypes[0]).error / gain.value.abs()
        norm.centred = norm.centred.give_or_take(recovered / norm.scale.value)

    grad, grad2 = (
        Estimate.exactly(rows.get(index, torch.zeros_like(total)), case.dtype) for index in (0, 1)
    )
    grad = grad + grad2 if case.form == "post" else grad
    weighted = grad * gain + grad2 * gain2 if case.form == "dual" else grad * gain
    grad_total = norm.input_gradient(weighted, case.norm == "layer")
    grad_total = grad_total + grad2 if case.form == "pre" else grad_total

    result = {
        "result 0": output,
        "result 1": seconds.get(case.form, output),
        "grad of input": grad_total,
        "grad of residual": grad_total * alpha,
        "grad of input_bias": grad_total,
        "grad of weight": grad * norm.values(),
        "grad of bias": grad,
        "grad of weight2": grad2 * norm.values(),
        "grad of bias2": grad2,
    }[name]
    if name.removeprefix("grad of ") not in cases.PARAMETERS:
        return result.rounded_to(dtype).error.reshape(case.shape)
    result = result.sum(0)
    if getattr(case.grad_layout, "expanded", False):
        # Equal terms all round the same way, and a block adds up to 512 of them one after another.
        result = result.give_or_take(min(len(total), 512) / 4 * result.eps * result.value.abs())
    return result.rounded_to(dtype).error.reshape(case.shape[-case.dims :])
