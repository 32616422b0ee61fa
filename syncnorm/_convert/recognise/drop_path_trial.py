"""Reading off whether a layer is drop-path: each sample times a random factor, and nothing in eval.

The code learns nothing of the input but its number of dimensions, and can size a draw only by the
batch. The layer's numbers stay unknown, and the trial takes each branch on them both ways, so one
reading serves every rate of a schedule, and one compiled graph may serve every block.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import nn

from .trial import Proxy, TensorProxy, Trial, refuse, tensor_operator
from .trial_assumptions import Expected
from .trial_readings import Reading, Readings

_DIMENSIONS = (2, 3, 4, 5)
_MOST_BRANCHES = 8  # in one run
_MAKERS = {"empty", "new_empty", "ones", "new_ones", "rand"}
_DRAWS = {"rand", "bernoulli", "uniform"}
_ELEMENTWISE = {"add", "sub", "mul", "div", "floor", "lt", "le", "gt", "ge", "float", *_DRAWS}
_JIT_TESTS = (torch.jit.is_scripting, torch.jit.is_tracing)
_PLACEMENTS = {"dtype", "device"}
_BUILTINS = {each.__name__: each for each in (len, list, range, tuple)}
# What a tensor may be. The second is the input times numbers and factors.
_INPUT, _SCALED, _FACTOR = "input", "scaled", "factor"


class DropPathReading(Reading):
    by_layer: ClassVar[Readings] = {}

    def __init__(self, layer: nn.Module) -> None:
        trial = _DropPathTrial(layer)
        self.dimensions = tuple(filter(trial.is_drop_path, _DIMENSIONS))  # of the inputs it suits
        super().__init__(layer, trial.expected, is_recognised=bool(self.dimensions))


class _Tensor(TensorProxy):
    __sub__, __lt__, __le__, __gt__, __ge__ = map(
        tensor_operator, ("__sub__", "__lt__", "__le__", "__gt__", "__ge__")
    )


class _Number(Proxy):
    """One that is unknown. Its value is the trial."""

    def _combine(self, other: Any) -> Any:
        return self if _is_number(other) else NotImplemented

    def _compare(self, other: Any) -> Any:
        return bool(self) if _is_number(other) else NotImplemented

    def __bool__(self) -> bool:  # type: ignore[override]
        return bool(self.__value__.branch())

    def __format__(self, _: str) -> str:
        self.__value__.must_raise = True  # the text is wrong, so it may only be an error's
        return ""

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _combine
    __truediv__ = __rtruediv__ = _combine
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _compare


class _DropPathTrial(Trial):
    def __init__(self, layer: nn.Module) -> None:
        super().__init__(layer)
        self._layer = layer
        self._shape: tuple[Proxy, ...] = ()
        self._training = self._has_drawn = self.must_raise = False
        self._answers: list[bool] = []  # for the first branches of this run
        self._taken: list[bool] = []

    def is_drop_path(self, dimensions: int) -> bool:
        self._shape, self._has_drawn = tuple(_opaque() for _ in range(dimensions)), False
        with contextlib.suppress(Exception):  # such as a TypeError, for what a proxy lacks
            if self._outputs(training=False) == {_INPUT}:
                return self._outputs(training=True) - {_INPUT} == {_SCALED} and self._has_drawn
        return False

    def _outputs(self, *, training: bool) -> set[str]:
        """Of every way through the code that raises no error."""
        self._training, outputs = training, set()
        untried: list[list[bool]] = [[]]
        while untried:
            self._answers, self._taken, self.must_raise = untried.pop(), [], False
            with contextlib.suppress(AssertionError):
                output = self._object(self._layer, self.expected)(self._tensor(_INPUT))
                outputs.add(refuse() if self.must_raise else _kind_of(output))
            new = range(len(self._answers), len(self._taken))
            untried += [[*self._taken[:place], True] for place in new]
        return outputs

    def branch(self) -> bool:
        place = len(self._taken)
        if place == _MOST_BRANCHES:
            refuse()
        self._taken.append(place < len(self._answers) and self._answers[place])
        return self._taken[-1]

    def _tensor(self, kind: str) -> _Tensor:
        def read(name: str) -> Any:
            if name in _PLACEMENTS:
                return _opaque()
            if kind != _FACTOR and name in ("shape", "ndim"):
                return self._shape if name == "shape" else len(self._shape)
            return self._tensor_method(tensor, name)

        tensor = _Tensor(read, refuse, kind)
        return tensor

    def _operate(self, operator: str, /, *arguments: Any, **keywords: Any) -> Any:
        name, kinds = operator.strip("_"), list(map(_kind_of, arguments))
        in_place = operator == f"{name}_"
        self._has_drawn |= name in _DRAWS
        if keywords.keys() - _PLACEMENTS:
            refuse()
        if name in _MAKERS:
            self._check_size(arguments[1:] if name.startswith("new_") else arguments)
            return self._tensor(_FACTOR)
        if kinds[0] == _FACTOR:
            is_elementwise = name in _ELEMENTWISE and set(kinds) <= {_FACTOR, "number"}
            if is_elementwise or name in ("to", "type_as"):  # these read no values of another
                return self._tensor(_FACTOR)
            if name == "mul" and not in_place:
                kinds.reverse()
        if kinds[0] not in (_INPUT, _SCALED):
            refuse()
        if name == "dim":
            return len(self._shape)
        if name == "size":
            return self._shape[arguments[1]] if arguments[1:] else self._shape
        scales = name in ("mul", "div") and kinds[1:] in ([_FACTOR], ["number"])
        return self._tensor(_SCALED) if scales and not (in_place and _INPUT in kinds) else refuse()

    def _check_size(self, arguments: tuple[Any, ...]) -> None:
        """It must have one value for each sample, or one for all."""
        first, *others = arguments[0] if len(arguments) == 1 else arguments
        ones = others if first is self._shape[0] else [first, *others]
        if len(others) + 1 != len(self._shape) or any(type(n) is not int or n != 1 for n in ones):
            refuse()

    def _found(self, owner: Any, name: str, value: Any, holder: Expected | None = None) -> Any:
        if owner is not None or not isinstance(value, int | float) or type(value) is bool:
            return super()._found(owner, name, value, holder)
        (holder or self.expected).add_part(owner, name, type(value))
        return _Number(refuse, refuse, self)

    def _attribute(self, proxy: Proxy, expected: Expected, name: str) -> Any:
        is_mode = name == "training" and expected is self.expected
        return self._training if is_mode else super()._attribute(proxy, expected, name)

    def _callee(self, proxy: Proxy, expected: Expected) -> Callable[..., Any]:
        """A hook on another layer would see what stands in for the input."""
        is_allowed = expected is self.expected or expected.cls is functools.partial
        return super()._callee(proxy, expected) if is_allowed else refuse()

    def _builtin(self, name: str) -> Any:
        # Unlike a ValueError, that can't come from the trial itself.
        return AssertionError if name == "ValueError" else _BUILTINS.get(name) or refuse()

    def _call(self, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if inspect.isfunction(function):
            name = f"{function.__globals__.get('__name__')}.{function.__code__.co_name}"
            if name == "torchvision.utils._log_api_usage_once":  # it takes no tensor
                return None
        if function in _JIT_TESTS:
            return False  # as in any fused call
        return super()._call(function, *arguments, **keywords)


def _opaque() -> Proxy:
    return Proxy(refuse, refuse, None)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float, _Number)


def _kind_of(value: Any) -> str:
    return value.__value__ if type(value) is _Tensor else "number" if _is_number(value) else ""
