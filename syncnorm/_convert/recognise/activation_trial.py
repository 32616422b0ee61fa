"""Reading off whether a layer of another library's class is one of our activations."""

from typing import Any, ClassVar

import torch
from torch import nn

from .activation_formula import (
    INPUT,
    OPERATORS,
    WIDENED_BY_AUTOCAST,
    Polynomial,
    constant,
    twin_for,
)
from .trial import TensorProxy, Trial, refuse
from .trial_readings import Reading, Readings


class ActivationReading(Reading):
    by_layer: ClassVar[Readings] = {}

    def __init__(self, layer: nn.Module) -> None:
        trial = ActivationTrial(layer)
        super().__init__(layer, trial.expected, is_recognised=trial.twin is not None)
        self.twin = trial.twin
        self.depends_on_autocast = not WIDENED_BY_AUTOCAST.isdisjoint(trial.operators)

    def twin_in_call_of(self, layer: nn.Module) -> nn.Module | None:
        if self.depends_on_autocast and torch.is_autocast_enabled("cuda"):
            return None
        return None if self.expected.calls_layer_with_hooks(layer) else self.twin


class ActivationTrial(Trial):
    """A tensor's value is a list of its formula and of the operator that last wrote it."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__(layer)
        self.operators: set[str] = set()
        self.twin: nn.Module | None
        try:
            input = self._tensor(INPUT, "")
            output = self._object(layer, self.expected)(input)
            if type(output) is not TensorProxy:
                refuse()
            self.twin = twin_for(*output.__value__, overwrites_input=input.__value__[1] != "")
        except Exception:  # such as a TypeError, for what a proxy lacks
            self.twin = None

    def _tensor(self, formula: Polynomial, operator: str) -> TensorProxy:
        value = [formula, operator]
        tensor: TensorProxy = TensorProxy(lambda n: self._tensor_method(tensor, n), refuse, value)
        return tensor

    def _operate(self, operator: str, input: Any, /, *arguments: Any, **keywords: Any) -> Any:
        def operand(value: Any) -> Any:
            if type(value) is TensorProxy:
                return value.__value__[0]
            return value if type(value) is str else constant(value)

        if type(input) is not TensorProxy:
            refuse()
        name = operator.removesuffix("_")
        self.operators.add(name)
        keywords = {key: operand(value) for key, value in keywords.items()}
        formula = OPERATORS[name](*map(operand, (input, *arguments)), **keywords)
        if name == operator:
            return self._tensor(formula, operator)
        input.__value__[:] = formula, operator
        return input
