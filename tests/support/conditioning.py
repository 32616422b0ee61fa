"""How far rounding alone can move each element of a result, given the data.

Twice eager torch's error plus a floor is no bound where a result is small beside the terms that
make it. With two values a channel the input's gradient cancels to almost nothing, and close values
magnify the mean's rounding up to 1 / sqrt(eps) times. One element then sets both errors, and the
ratio of two such errors is over 2 by chance. Here the formulas carry their roundings along instead.
"""

import dataclasses
import math

import torch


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

    def sum_to(self, whole, shape):
        """The elements are those of a tensor of shape `whole`, to which `shape` broadcasts."""
        padded = (1,) * (len(whole) - len(shape)) + tuple(shape)
        order = sorted(range(len(whole)), key=lambda dim: padded[dim] == whole[dim])
        value, error = (
            each.reshape(whole).permute(order).reshape(-1, *shape)
            for each in (self.value, self.error)
        )
        return Estimate(value, error, self.eps).sum(0)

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
