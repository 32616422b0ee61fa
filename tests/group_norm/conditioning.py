"""How far rounding alone can move each element of a group norm's results."""

import torch

from tests.batch_norm.cases import EPS, MOMENTUM
from tests.batch_norm.conditioning import _activate
from tests.support.conditioning import Estimate, Normalisation


def group_norm_errors(case, operands, grad, name, dtype):
    """The bound for each element of the result `name`, whose dtype is `dtype`."""
    samples, channels = case.shape[:2]
    groups = case.groups or channels

    def grouped(tensor, rows):
        return tensor.double().reshape(rows, groups, channels // groups, -1)

    def operand(key, default):
        found = operands.get(key, grad.new_full([channels], default))
        return Estimate.exactly(grouped(found, found.numel() // channels), case.dtype)

    x = grouped(operands["input"], samples)
    variance, mean = torch.var_mean(x, (2, 3), correction=0, keepdim=True)
    if not case.training:
        mean, variance = operand("running_mean", 0).value, operand("running_var", 1).value
    norm = Normalisation(x, mean, variance, EPS, case.dtype)
    weight, bias, factor = operand("weight", 1), operand("bias", 0), operand("scale", 0) + 1
    z = (norm.values() * weight + bias) * factor + operand("shift", 0)
    output, slope = _activate(case.activation, z)

    grad_z, gain = slope * grouped(grad, samples), weight * factor
    total, products = grad_z.sum(-1), norm.sum_of_products(grad_z)
    grad_input, share = grad_z * gain, norm.share * groups / channels
    if case.training:
        along_x = norm.values() * ((products * gain).sum(-2) * share)
        grad_input = grad_input - along_x - (total * gain).sum(-2) * share

    def updated(key, values):
        return values.sum(0) * (MOMENTUM / samples) + operand(key, 0) * (1 - MOMENTUM)

    def by_sample(sums):
        return sums.sum(0) if case.shared else sums

    unbiased = Estimate.exactly(variance / (1 - norm.share), case.dtype)
    unbiased = unbiased.give_or_take(8 * unbiased.eps * unbiased.value)
    result = {
        "output": output,
        "running_mean": updated("running_mean", norm.shift + mean),
        "running_var": updated("running_var", unbiased),
        "grad of input": grad_input * norm.scale,
        "grad of weight": (products * factor).sum(0),
        "grad of bias": (total * factor).sum(0),
        "grad of scale": by_sample(products * weight + total * bias),
        "grad of shift": by_sample(total),
    }[name]
    like = operands.get(name.removeprefix("grad of "), grad)
    return result.rounded_to(dtype).error.reshape(like.shape)
