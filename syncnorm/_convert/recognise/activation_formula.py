"""The algebra that tells whether a chain of elementwise operators is one of our activations.

A value is a polynomial in the input and in functions of such polynomials. Two chains match only
term for term, so they agree on every input, and in their gradients at the kinks. `clamp` is left
out, since its gradient at the bounds differs from ReLU's in some versions of torch.
"""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from torch import nn

from ..refusal import UnconvertibleError

# Sorted terms. A term is its sorted factors and its coefficient, and a factor is a function's name
# and its arguments.
Polynomial: TypeAlias = tuple[tuple[tuple[Any, ...], float], ...]

# Constants are often written to nine or ten digits. This is well under float32's precision.
_TOLERANCE = 1e-8


def constant(number: float) -> Polynomial:
    return (((), float(number)),)


def _number(value: Polynomial) -> float:
    if len(value) != 1 or value[0][0]:
        raise UnconvertibleError("it has a tensor where an activation has a number")
    return value[0][1]


def _function(name: str, *arguments: Polynomial) -> Polynomial:
    return ((((name, *arguments),), 1.0),)


def _sum(terms: Iterable[tuple[tuple[Any, ...], float]]) -> Polynomial:
    sums: dict[tuple[Any, ...], float] = {}
    for factors, coefficient in terms:
        if sums.get(factors, 0.0) * coefficient < 0:  # (x + 2**23) - 2**23 rounds to integers
            raise UnconvertibleError("its terms cancel")
        sums[factors] = sums.get(factors, 0.0) + coefficient
    return tuple(sorted(sums.items()))


def _add(left: Polynomial, right: Polynomial) -> Polynomial:
    return _sum(left + right)


def _mul(left: Polynomial, right: Polynomial) -> Polynomial:
    return _sum((tuple(sorted(a + b)), p * q) for a, p in left for b, q in right)


def _div(left: Polynomial, right: Polynomial) -> Polynomial:
    return _mul(left, constant(1 / _number(right)))


def _pow(base: Polynomial, exponent: Polynomial) -> Polynomial:
    if _number(exponent) not in (2, 3):
        raise UnconvertibleError("no activation has that power")
    return functools.reduce(_mul, [base] * int(_number(exponent)))


def _hardtanh(x: Polynomial, min_val: Polynomial, max_val: Polynomial) -> Polynomial:
    return _function("hardtanh", x, min_val, max_val)


def _relu6(x: Polynomial) -> Polynomial:
    return _hardtanh(x, constant(0), constant(6))


def _hardsigmoid(x: Polynomial) -> Polynomial:
    return _div(_relu6(_add(x, constant(3))), constant(6))


def _gelu(x: Polynomial, *, approximate: str = "none") -> Polynomial:
    cubic = _add(x, _mul(constant(0.044715), _pow(x, constant(3))))
    gates = {
        "none": _function("erf", _mul(x, constant(math.sqrt(0.5)))),
        "tanh": _function("tanh", _mul(cubic, constant(math.sqrt(2 / math.pi)))),
    }
    return _mul(_div(x, constant(2)), _add(constant(1), gates[approximate]))


INPUT = _function("the input")
_DEFAULT_SLOPE = constant(nn.LeakyReLU().negative_slope)

# By the names of torch's operators, with their numbers as constant polynomials.
OPERATORS: dict[str, Callable[..., Polynomial]] = {
    "add": _add,
    "div": _div,
    "erf": lambda x: _function("erf", x),
    "gelu": _gelu,
    "hardsigmoid": _hardsigmoid,
    "hardswish": lambda x: _mul(x, _hardsigmoid(x)),
    "hardtanh": _hardtanh,
    "leaky_relu": lambda x, negative_slope=_DEFAULT_SLOPE: _function("leaky", x, negative_slope),
    "mul": _mul,
    "pow": _pow,
    "relu": lambda x: _function("relu", x),
    "relu6": _relu6,
    "sigmoid": lambda x: _function("sigmoid", x),
    "silu": lambda x: _mul(x, _function("sigmoid", x)),
    "tanh": lambda x: _function("tanh", x),
}
# CUDA's autocast runs these in float32, so that the activation's output is float32 too.
WIDENED_BY_AUTOCAST = {"pow"}


def twin_for(output: Polynomial, last_operator: str, *, overwrites_input: bool) -> nn.Module:
    """The module of torch's with that formula, whose backward keeps its output only if this does.

    A fused call keeps the output where the twin would, and the model must then not overwrite it.
    """
    if last_operator in ("relu", "relu_") and output == OPERATORS["relu"](INPUT):
        return nn.ReLU(overwrites_input)
    if last_operator in ("leaky_relu", "leaky_relu_"):
        factors, _ = output[0]
        slope = factors[0][-1]
        if output == OPERATORS["leaky_relu"](INPUT, slope):
            return nn.LeakyReLU(_number(slope), inplace=last_operator.endswith("_"))
    for formula, make_twin in _FORMULAS:
        if _is_close(output, formula):
            twin = make_twin()
            vars(twin)["inplace"] = overwrites_input
            return twin
    raise UnconvertibleError("its formula is none of the kernels' activations")


def _is_close(found: Any, expected: Any) -> bool:
    if isinstance(found, tuple) and isinstance(expected, tuple):
        return len(found) == len(expected) and all(map(_is_close, found, expected))
    if isinstance(found, float) and isinstance(expected, float):
        return math.isclose(found, expected, rel_tol=_TOLERANCE)
    return bool(found == expected)


_FORMULAS: tuple[tuple[Polynomial, Callable[[], nn.Module]], ...] = (
    (OPERATORS["silu"](INPUT), nn.SiLU),
    (_relu6(INPUT), nn.ReLU6),
    (OPERATORS["hardswish"](INPUT), nn.Hardswish),
    (_gelu(INPUT), nn.GELU),
    (_gelu(INPUT, approximate="tanh"), functools.partial(nn.GELU, "tanh")),
)
