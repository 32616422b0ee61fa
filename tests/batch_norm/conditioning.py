"""How far rounding alone can move each element of a batch norm's results."""

import torch

from tests.batch_norm import cases
from tests.support.conditioning import Estimate, Normalisation

# Bounds on the first two derivatives of the activations that are z times a gate.
_GATED = {
    "silu": (1.1, 0.5),
    "hardswish": (1.5, 0.34),
    "gelu": (1.13, 0.8),
    "gelu_tanh": (1.13, 0.8),
}


def _activate(name, z):
    """The activation's value and derivative. No gradient arrives near a kink."""
    leaf = z.value.clone().requires_grad_()
    value = cases.ACTIVATIONS[name](leaf)
    (slope,) = torch.autograd.grad(value.sum(), leaf)
    if name not in _GATED:
        return Estimate(value.detach(), z.error, z.eps) * 1, Estimate(slope, 0 * slope, z.eps)
    (first, second), gate_error = _GATED[name], 4 * z.eps  # a fast gate is good to four units
    return (
        Estimate(value.detach(), first * z.error + gate_error * z.value.abs(), z.eps),
        Estimate(slope, second * z.error + gate_error * (1 + z.value.abs()), z.eps),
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
    z = norm.values() * weight + state.get("bias", 0)
    sample_scale = cases.joined_sample_scale(case)[0].double() if case.sample_scale else 1
    z = (z * sample_scale if case.sample_scale else z) + residual * case.residual
    is_apart = case.sample_scale and case.activation in cases.EXTENDED  # so z and dz are stored
    output, slope = _activate(case.activation, z.rounded_to(case.dtype) if is_apart else z)
    grad = grad_residual = slope * grad
    if case.sample_scale:
        grad = (grad.rounded_to(case.dtype) if is_apart else grad) * sample_scale
    grad_input = norm.input_gradient(grad) if case.training else grad * norm.scale
    if case.residual and case.activation:  # it is computed from the residual's rounded gradient
        rounding = grad_residual.rounded_to(case.dtype).error - grad_residual.error
        grad_input = grad_input.give_or_take(rounding * sample_scale * norm.scale.value)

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
    results = {"output": output, "grad_input": grad_input * weight, "grad_residual": grad_residual}
    return results[name].rounded_to(dtype).error[None]
