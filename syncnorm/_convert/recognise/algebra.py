"""Turning a forward's operators into algebra, as the readers of row norms and frozen norms do."""

import contextlib
import inspect
import operator
from collections.abc import Callable
from typing import Any, NoReturn

import sympy
from torch import Tensor, nn

from ..._common.torch_compat import CAST_OPERATOR, TorchDispatchMode
from ..refusal import UnconvertibleError

_HALF = sympy.Rational(1, 2)
INPUT = sympy.Symbol("the input")
ELEMENTWISE: dict[str, Callable[..., Any]] = {
    CAST_OPERATOR: lambda x: x,
    "add": operator.add,
    "clone": lambda x: x,
    "div": operator.truediv,
    "mul": operator.mul,
    "pow": operator.pow,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: x**-_HALF,
    "sqrt": lambda x: x**_HALF,
    "sub": operator.sub,
}
# With any of these keywords, an elementwise operator has another formula.
OTHER_FORMS = {"alpha", "rounding_mode", "value"}

_TRIAL_EPS = (0.0, 1024.0)  # the extremes show a bound or a default


class Trace(TorchDispatchMode):
    """Knows each tensor's formula, given those of the input and of the layer's `state`."""

    def __init__(self, values: dict[Tensor, Any], *, state: str) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._values, self._state = values, state

    def value_of(self, argument: Any) -> Any:
        if isinstance(argument, Tensor) and argument in self._values:
            return self._values[argument]
        if type(argument) in (int, float):
            return sympy.Rational(argument)
        raise UnconvertibleError(f"it uses more than its input, its {self._state} and numbers")


def standardised(deviation: Any, variance: Any, eps: Any) -> Any:
    return deviation * (variance + eps) ** -_HALF


def eps_in(value: Any) -> Any:
    """The number under a norm's square root."""
    roots = [power.base for power in value.atoms(sympy.Pow) if power.exp == -_HALF]
    return roots[0].as_coeff_Add()[0] if roots else 0


def attribute_for_eps(
    layer: nn.Module, eps: float, follows: Callable[[str, float], bool]
) -> str | None:
    """The one, of the layer or its class, that eps follows when it changes."""
    for owner in layer, *type(layer).__mro__:
        for name, value in vars(owner).items():
            is_equal = type(value) is not bool and isinstance(value, float | int) and value == eps
            with contextlib.suppress(UnconvertibleError):
                if is_equal and all(follows(name, trial) for trial in _TRIAL_EPS):
                    return name
    return None


def check_takes_only_input(layer: nn.Module) -> None:
    if len(inspect.signature(layer.forward).parameters) != 1:
        raise UnconvertibleError("its forward takes more than the input")


def refuse_question(name: str) -> NoReturn:
    """For a forward that asks a tensor for something that it could branch on."""
    raise UnconvertibleError(f"its forward uses {name}, so it may differ from call to call")
