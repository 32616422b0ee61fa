"""Reading off whether a layer is a LayerScale: its input times one of its parameters."""

import contextlib
from collections.abc import Callable
from typing import Any, ClassVar

from torch import nn

from ..._common.torch_compat import parameters_of
from .trial import Proxy, TensorProxy, Trial, refuse
from .trial_assumptions import Expected
from .trial_readings import Reading, Readings

_INPUT = ""  # which is no parameter's name


class ScaleReading(Reading):
    by_layer: ClassVar[Readings] = {}

    def __init__(self, layer: nn.Module) -> None:
        trial = _ScaleTrial(layer)
        self.parameter = trial.factor_of(layer)
        super().__init__(layer, trial.expected, is_recognised=bool(self.parameter))


class _ScaleTrial(Trial):
    """A tensor's value is the list of its factors' names."""

    def factor_of(self, layer: nn.Module) -> str:
        with contextlib.suppress(Exception):  # such as a TypeError, for what a proxy lacks
            output = self._object(layer, self.expected)(self._tensor([_INPUT]))
            input, parameter = sorted(_factors_of(output))
            return parameter if input == _INPUT else ""
        return ""

    def _tensor(self, factors: list[str]) -> TensorProxy:
        tensor: TensorProxy = TensorProxy(lambda n: self._tensor_method(tensor, n), refuse, factors)
        return tensor

    def _operate(self, operator: str, /, *arguments: Any, **keywords: Any) -> Any:
        if operator != "mul" or keywords:
            refuse()
        left, right = map(_factors_of, arguments)
        return self._tensor(left + right)

    def _attribute(self, proxy: Proxy, expected: Expected, name: str) -> Any:
        if expected is self.expected and name in parameters_of(proxy.__value__):
            return self._tensor([name])
        return super()._attribute(proxy, expected, name)

    def _callee(self, proxy: Proxy, expected: Expected) -> Callable[..., Any]:
        """A hook on another layer would miss its call."""
        return super()._callee(proxy, expected) if expected is self.expected else refuse()


def _factors_of(value: Any) -> list[str]:
    factors: list[str] = value.__value__ if type(value) is TensorProxy else refuse()
    return factors
