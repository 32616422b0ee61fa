"""How far rounding alone can move each element of a result, given the data.

Twice eager torch's error plus a floor is no bound where a result is small beside the terms that
make it. With two values a channel the input's gradient cancels to almost nothing, and close values
magnify the mean's rounding up to 1 / sqrt(eps) times. One element then sets both errors, and the
ratio of two such errors is over 2 by chance. Here the formulas carry their roundings along instead.
"""

import dataclasses
import math

import torch

import cases
import row_cases


@dataclasses.dataclass(frozen=True)
class Estimate:
    value: torch.Tensor  # float64
    error: torch.Tensor
    eps: float  # what each operation may add, relative to its result: two roundings

    @classmethod
    def exactly(cls, value, dtype):
        """For arithmetic on a `dtype` input. In float64 the reference's own sums err as well."""
        eps = 2**-44 if dtype == torch.float64 else torch.finfo(torch.float32).eps
        return cls(value.double(), torch.zeros_like(value, dtype=torch.float64), eps)

    def give_or_take(self, error):
        return Estimate(self.value, self.error + error, self.eps)

    def _result(self, value, error):
        return Estimate(value, error + self.eps * value.abs(), self.eps)

    def __add__(self, other):
        value, error = _value_and_error(other)
        return self._result(self.value + value, self.error + error)

    def __sub__(self, other):
        value, error = _value_and_error(other)
        return self._result(self.value - value, self.error + error)

    def __mul__(self, other):
        value, error = _value_and_error(other)
        spread = self.error * (abs(value) + error) + self.value.abs() * error
        return self._result(self.value * value, spread)

    def sum(self, dim):
        """In any order. Many independent errors add up to under five times their 2-norm."""
        additions = 1 + math.log2(self.value.size(dim)) / 2
        errors = self.error + additions * self.eps * self.value.abs()
        error = errors.sum(dim, keepdim=True).minimum(5 * errors.norm(dim=dim, keepdim=True))
        total = self.value.sum(dim, keepdim=True)
        return Estimate(total, error + additions * self.eps * total.abs(), self.eps)

    def rounded_to(self, dtype):
        limits = torch.finfo(dtype)
        size = (self.value.abs() + self.error).clamp(min=limits.smallest_normal)
        return self.give_or_take(size * limits.eps / 2)


def _value_and_error(operand):
    return (operand.value, operand.error) if isinstance(operand, Estimate) else (operand, 0)


class Normalisation:
    """Along the last dimension. The statistics' errors are kept apart: they don't average out."""

    def __init__(self, x, mean, variance, eps, dtype):
        def estimate(value):
            return Estimate.exactly(value, dtype)

        deviation, scale = variance.sqrt(), (variance + eps).rsqrt()
        unit = estimate(mean).eps
        self.share = 1 / x.size(-1)
        # The mean is stored rounded, and the sums are taken about a value a few deviations from it.
        self.shift = estimate(0 * mean).give_or_take(unit * (mean.abs() + 2 * deviation))
        self.centred = estimate(x - mean).give_or_take(unit * ((x - mean).abs() + deviation))
        # Two units for rsqrtf, and four for the sum of squares.
        self.scale = estimate(scale).give_or_take(6 * unit * scale)

    def values(self):
        return (self.centred + self.shift) * self.scale

    def sum_of_products(self, grad):
        return ((grad * self.centred).sum(-1) + grad.sum(-1) * self.shift) * self.scale

    def input_gradient(self, grad, centred=True):
        along_values = self.values() * (self.sum_of_products(grad) * self.share)
        return (grad - along_values - (grad.sum(-1) * self.share if centred else 0)) * self.scale


def _activate(name, z):
    """The activation's value and derivative. No gradient arrives near a kink."""
    leaf = z.value.clone().requires_grad_()
    value = cases.ACTIVATIONS[name](leaf)
    (slope,) = torch.autograd.grad(value.sum(), leaf)
    if name != "silu":
        return Estimate(value.detach(), z.error, z.eps) * 1, Estimate(slope, 0 * slope, z.eps)
    # SiLU's first two derivatives are at most 1.1 and 0.5; the fast sigmoid is good to four units.
    sigmoid_error = 4 * z.eps
    return (
        Estimate(value.detach(), 1.1 * z.error + sigmoid_error * z.value.abs(), z.eps),
        Estimate(slope, 0.5 * z.error + sigmoid_error * (1 + z.value.abs()), z.eps),
    )


def batch_norm_errors(case, state, data, name, dtype):
    """The bound for each element of the result `name`, whose dtype is `dtype`."""
    x, residual, grad = (data[key][0].double() for key in ("input", "residual", "grad"))
    state = {key: value.double()[:, None] for key, value in state.items()}
    mean, variance = state["running_mean"], state["running_var"]
    if case.training:
        variance, mean = torch.var_mean(x, -1, correction=0, keepdim=True)
    norm = Normalisation(x, mean, variance, cases.EPS, case.dtype)
    # The variance is a difference of two float64 sums: see "The message" in docs/architecture.md.
    lost = 8 * torch.finfo(torch.float64).eps * mean.square()
    norm.scale = norm.scale.give_or_take(lost * norm.scale.value**3)

    weight = state.get("weight", 1)
    z = norm.values() * weight + state.get("bias", 0) + residual * case.residual
    output, slope = _activate(case.activation, z)
    grad = slope * grad
    grad_input = norm.input_gradient(grad) if case.training else grad * norm.scale
    if case.residual and case.activation:  # it is computed from the residual's rounded gradient
        rounding = grad.rounded_to(case.dtype).error - grad.error
        grad_input = grad_input.give_or_take(rounding * norm.scale.value)

    if name in ("grad_weight", "grad_bias"):
        owners = cases.owners_of(case)[0]
        shares = (grad * (owners == rank).double() for rank in range(len(case.shapes)))
        sums = (norm.sum_of_products(g) if name == "grad_weight" else g.sum(-1) for g in shares)
        return torch.stack([each.rounded_to(dtype).error[:, 0] for each in sums])
    if name.startswith("running"):
        unbiased = Estimate.exactly(variance / (1 - norm.share), case.dtype)
        unbiased = unbiased.give_or_take(8 * unbiased.eps * unbiased.value + 2 * lost)
        batch = norm.shift + mean if name == "running_mean" else unbiased
        updated = batch * cases.MOMENTUM + state[name] * (1 - cases.MOMENTUM)
        return updated.rounded_to(dtype).error[:, 0]
    results = {"output": output, "grad_input": grad_input * weight, "grad_residual": grad}
    return results[name].rounded_to(dtype).error[None]


def row_norm_errors(case, operands, grads, name, dtype):
    """The bound for each element of the result `name`, whose dtype is `dtype`."""
    width = math.prod(case.shape[-case.dims :])
    rows = {key: x.double().reshape(-1, width) for key, x in (operands | grads).items()}
    alpha = case.options.get("alpha", 1)
    total = rows["input"] + alpha * rows.get("residual", 0) + rows.get("input_bias", 0)
    total = total.to(case.sum_dtype).double()
    mean = total.mean(-1, keepdim=True) * (case.norm == "layer")
    variance = (total - mean).square().mean(-1, keepdim=True)
    norm = Normalisation(total, mean, variance, row_cases.EPS, case.dtype)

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
    if name.removeprefix("grad of ") not in row_cases.PARAMETERS:
        return result.rounded_to(dtype).error.reshape(case.shape)
    result = result.sum(0)
    if getattr(case.grad_layout, "expanded", False):
        # Equal terms all round the same way, and a block adds up to 512 of them one after another.
        result = result.give_or_take(min(len(total), 512) / 4 * result.eps * result.value.abs())
    return result.rounded_to(dtype).error.reshape(case.shape[-case.dims :])
