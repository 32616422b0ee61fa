"""How far rounding alone can move each element of a row norm's results."""

import torch

from tests.row_norm import cases
from tests.support.conditioning import Estimate, Normalisation


def gate_and_slope(gate, is_sigmoid):
    """A fast exponential loses about a unit for each unit of its argument."""
    value = gate.value.sigmoid()
    relative = gate.eps * (3 + (1 - value) * gate.value.abs())
    sigmoid = Estimate(value, value * relative, gate.eps)
    slope = sigmoid * (sigmoid * -1 + 1)
    return (sigmoid, slope) if is_sigmoid else (gate * sigmoid, sigmoid + gate * slope)


def normalisation_of(case, total):
    mean = total.value.mean(-1, keepdim=True) * (case.norm == "layer")
    variance = (total.value - mean).square().mean(-1, keepdim=True)
    norm = Normalisation(total.value, mean, variance, case.eps, case.dtype)
    # What is normalised has errors of its own after a gate.
    norm.centred = norm.centred.give_or_take(total.error)
    of_variance = 2 * (total.value.abs() * total.error).mean(-1, keepdim=True)
    norm.scale = norm.scale.give_or_take(of_variance / 2 * norm.scale.value**3)
    return norm


def row_norm_errors(case, operands, grads, name, dtype):
    """The bound for each element of the result `name`, whose dtype is `dtype`."""
    rows = {
        key: x.double().expand(case.shape).reshape(-1, case.group_size)
        for key, x in (operands | grads).items()
    }

    def exactly(value):
        return Estimate.exactly(value, case.dtype)

    def operand(key, default):
        return exactly(rows.get(key, torch.full_like(rows["input"], default)))

    def times(estimate, key, factor):
        """An absent operand costs no rounding."""
        return estimate * factor if key in rows else estimate

    alpha, option = case.options.get("alpha", 1), case.options.get
    branch = rows["input"] + rows.get("input_bias", 0)
    total = branch * rows.get("input_scale", 1) + alpha * rows.get("residual", 0)
    total = exactly(total.to(case.sum_dtype))
    gate, slope = gate_and_slope(operand("gate", 0), option("sigmoid_gate"))
    gate_first = option("gate_first")
    gate_last = case.form == "gated" and not gate_first
    norm = normalisation_of(case, total * gate if gate_first else total)

    offset = int(option("zero_centered_weight", False))
    gain, gain2 = (operand(key, 1 - offset) + offset for key in ("weight", "weight2"))
    normalised = norm.values().rounded_to(case.normalised_dtype)
    affine = normalised * gain + operand("bias", 0)
    affine = affine.rounded_to(case.dtype) if option("round_before_gate") else affine
    modulation = operand("scale", 0) + 1
    output = affine * gate if gate_last else times(affine, "scale", modulation)
    output = output + operand("shift", 0) if "shift" in rows else output
    seconds = {"pre": total, "dual": normalised * gain2 + operand("bias2", 0)}
    if case.from_output:  # backward reads the values off the rounded output
        recovered = output.rounded_to(case.result_dtypes[0]).error / gain.value.abs()
        norm.centred = norm.centred.give_or_take(recovered / norm.scale.value)

    grad_output, grad2 = operand(0, 0), operand(1, 0)
    grad_output = grad_output + grad2 if case.form == "post" else grad_output
    grad = grad_output * gate if gate_last else times(grad_output, "scale", modulation)
    weighted = grad * gain + grad2 * gain2 if case.form == "dual" else grad * gain
    grad_total = norm.input_gradient(weighted, case.norm == "layer")
    grad_total = grad_total + grad2 if case.form == "pre" else grad_total
    grad_branch = times(grad_total, "input_scale", operand("input_scale", 1))

    result = {
        "result 0": output,
        "result 1": seconds.get(case.form, output),
        "grad of input": grad_total * gate if gate_first else grad_branch,
        "grad of gate": (grad_total * total if gate_first else grad_output * affine) * slope,
        "grad of residual": grad_total * alpha,
        "grad of input_bias": grad_branch,
        "grad of input_scale": grad_total * exactly(branch),
        "grad of weight": grad * norm.values(),
        "grad of bias": grad,
        "grad of weight2": grad2 * norm.values(),
        "grad of bias2": grad2,
        "grad of scale": grad_output * affine,
        "grad of shift": grad_output,
    }[name]
    if (key := name.removeprefix("grad of ")) not in cases.PARAMETERS + cases.BROADCAST:
        return result.rounded_to(dtype).error.reshape(case.shape)
    result = result.sum_to(case.shape, case.shape_of(key))
    if getattr(case.grad_layout, "expanded", False):
        # Equal terms all round the same way, and a block adds up to 512 of them one after another.
        in_turn = min(case.terms_of(key), 512)
        result = result.give_or_take(in_turn / 4 * result.eps * result.value.abs())
    return result.rounded_to(dtype).error.reshape(case.shape_of(key))
