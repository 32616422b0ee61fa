"""The algebra of one call of a hand-written row norm, on meta tensors."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import sympy
import torch
from torch import Tensor, nn

from ..._common.torch_compat import RMS_NORM_OPERATOR
from ..refusal import UnconvertibleError
from . import algebra
from .algebra import ELEMENTWISE, INPUT, OTHER_FORMS
from .row_input import Questions, Span, TrialInput, span_of
from .stand_in import stand_in_for

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
GATE = sympy.Symbol("the gate")
MEAN = sympy.Function("mean")  # of a value, over each run of so many in a row
FLOOR = sympy.Function("floor_at")
SIGMOID = sympy.Function("sigmoid")

_NORMS = ("native_layer_norm", RMS_NORM_OPERATOR)
_REDUCTIONS = ("linalg_vector_norm", "mean", "sum", "var")
_RESHAPES = ("_unsafe_view", "alias", "slice", "squeeze", "unsqueeze", "view")
_WIDENED_BY_AUTOCAST = {"pow", "reciprocal", "rsqrt", "sqrt", *_REDUCTIONS}
_ELEMENTWISE = ELEMENTWISE | {"sigmoid": SIGMOID, "silu": lambda x: x * SIGMOID(x)}


class Call(NamedTuple):
    input: TrialInput
    dtype: torch.dtype = torch.float32
    weight_dtype: torch.dtype | None = torch.float32
    gate: tuple[str, torch.dtype] | None = None  # the argument's name, and its dtype
    autocast: bool = False


def normalised(x: Any, size: int, centred: bool, eps: Any, floor: Any = 0) -> Any:
    deviation = x - MEAN(x, size) if centred else x
    variance = MEAN(deviation**2, size)
    return algebra.standardised(deviation, FLOOR(variance, floor) if floor else variance, eps)


def _refuse(name: str) -> NoReturn:
    raise UnconvertibleError(f"its forward calls {name} as no norm over rows or channels does")


class RowTrace(algebra.Trace):
    """Knows each tensor's span too, which shows whether a broadcast lines its operands up."""

    def __init__(self, layer: nn.Module, call: Call, changes: dict[str, Any]) -> None:
        self.rounded: set[tuple[Any, torch.dtype]] = set()  # values made in half precision
        self.depends_on_autocast = False  # which does nothing to meta tensors
        self.depends_on_shape = False
        self._trial = call.input
        self._views: set[Tensor] = set()  # and their bases
        self.input = call.input.new(call.dtype)
        gates = {name: call.input.new(dtype) for name, dtype in filter(None, [call.gate])}
        parameters = {
            name: torch.empty(each.shape, dtype=call.weight_dtype, device="meta")
            for name, each in layer.named_parameters()
        }
        self._has_width = bool(parameters)
        values = {self.input: INPUT} | dict.fromkeys(gates.values(), GATE)
        self._spans = dict.fromkeys(values, call.input.whole_span)
        self._spans |= dict.fromkeys(parameters.values(), call.input.row_span)
        values |= {each: sympy.Symbol(name) for name, each in parameters.items()}
        super().__init__(values, state="parameters")
        self._given = {(value, tensor.dtype) for tensor, value in values.items()}
        questions = Questions(call.input, list(parameters.values()), self._spans.__getitem__)
        with stand_in_for(layer, parameters, changes, call.autocast) as stand_in, questions, self:
            self.output = stand_in.forward(self.input, **gates)
        self.depends_on_shape |= questions.has_told_shape
        self.value = self.value_of(self.output)
        if not isinstance(self.output, Tensor) or self.output.shape != self.input.shape:
            raise UnconvertibleError("its output hasn't its input's shape")

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__
        if not torch.is_grad_enabled():
            raise UnconvertibleError("it has a backward of its own")
        if name.endswith("_"):
            name = name[:-1]
            if self.value_of(args[0]).is_Symbol:
                raise UnconvertibleError("it overwrites its input or its parameters")
            if args[0] in self._views or name in _RESHAPES:
                raise UnconvertibleError("it overwrites a tensor that shares its memory")
        value = self._algebra(name, args, kwargs)
        results = func(*args, **kwargs)
        result = results[0] if isinstance(results, tuple) else results
        if result.dtype not in DTYPES:
            raise UnconvertibleError(f"it computes in {result.dtype}")
        self._spans[result] = self._span_of(result, name, args)
        self._values[result] = value
        if name in (*_RESHAPES, "expand"):
            self._views |= {args[0], result}
        if result.dtype != torch.float32 and (value, result.dtype) not in self._given:
            self.rounded.add((value, result.dtype))
            self.depends_on_autocast |= name in _WIDENED_BY_AUTOCAST
        return results

    def _algebra(self, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if name in _ELEMENTWISE and not OTHER_FORMS & kwargs.keys():
            value = _ELEMENTWISE[name](*map(self.value_of, args))
            return _without_unit_factor(value) if self.depends_on_shape else value
        if name in (*_RESHAPES, "expand"):
            return self.value_of(args[0])
        if name in _REDUCTIONS:
            return self._statistic(name, args, kwargs)
        if name in ("clamp", "clamp_min") and len(args) == 2:
            return _floored(*map(self.value_of, args), name=name)
        if name in _NORMS:
            x, shape, weight, *bias, eps = args
            eps = torch.finfo(torch.float32).eps if eps is None else eps
            size = self._size_of(name, x, range(-len(shape), 0))
            value = normalised(self.value_of(x), size, bool(bias), self.value_of(eps))
            if weight is not None:
                value *= self.value_of(weight)
            return value + sum(self.value_of(each) for each in bias if each is not None)
        _refuse(name)

    def _statistic(self, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        x, size = self.value_of(args[0]), self._size_of(name, args[0], _dims_of(name, args))
        if name == "mean":
            return MEAN(x, size)
        if name == "var" and kwargs.get("correction") == 0:
            return MEAN((x - MEAN(x, size)) ** 2, size)
        self._depend_on_width(name)
        if name == "sum":
            return size * MEAN(x, size)
        if name == "linalg_vector_norm" and args[1] == 2:
            return sympy.sqrt(size) * sympy.sqrt(MEAN(x**2, size))
        _refuse(name)

    def _size_of(self, name: str, x: Tensor, dims: Sequence[int]) -> int:
        """Of the runs of a row that these dimensions hold."""
        size, step = math.prod(x.shape[dim] for dim in dims), self._trial.step
        is_run = span_of(x.shape, dims) == {step, step * size} and size > 1
        is_whole = self._spans.get(x) == self._trial.whole_span
        if not (is_run and is_whole and math.prod(self._trial.row) % size == 0):
            _refuse(name)
        return size

    def _depend_on_width(self, name: str) -> None:
        """Without parameters, the trial's width is a guess."""
        if not self._has_width:
            _refuse(name)
        self.depends_on_shape = True

    def _span_of(self, result: Tensor, name: str, args: Any) -> Span:
        operands = [each for each in args if isinstance(each, Tensor)]
        first, whole = operands[0], self._trial.whole_span
        if name in _REDUCTIONS:
            return whole ^ span_of(first.shape, _dims_of(name, args))
        if name in _RESHAPES:
            self._check_reshape(result, name, args)
            return self._spans[first]
        if result.numel() == self.input.numel():
            if all(_broadcast_span(each, result) == self._spans[each] for each in operands):
                return whole
        elif all((self._spans[x], x.shape) == (self._spans[first], result.shape) for x in operands):
            return self._spans[first]
        raise UnconvertibleError("its parameters or its statistics don't line up with its rows")

    def _check_reshape(self, result: Tensor, name: str, args: Any) -> None:
        """A slice or a squeeze that does nothing to the trial's sizes may to others."""
        self._depend_on_width(name)
        is_parameter = self._spans[args[0]] == self._trial.row_span
        if name == "squeeze" and not is_parameter:
            is_safe = len(args) == 2 and type(args[1]) is int and result.dim() < args[0].dim()
        else:
            is_safe = is_parameter or name != "slice"
        if not is_safe or result.numel() != args[0].numel() or result.dtype != args[0].dtype:
            _refuse(name)


def _dims_of(name: str, args: Any) -> Sequence[int]:
    place = 2 if name == "linalg_vector_norm" else 1
    return (args[place] if len(args) > place else None) or ()


def _broadcast_span(operand: Tensor, whole: Tensor) -> Span:
    return span_of(whole.shape, [dim for dim in range(-operand.dim(), 0) if operand.shape[dim] > 1])


def _factor_and_rest(value: Any) -> Any:
    return value.as_independent(*value.free_symbols, as_Add=False)


def _without_unit_factor(value: Any) -> Any:
    """`width ** 0.5` cancels a sum's square root only to within a float's rounding."""
    factor, rest = _factor_and_rest(value)
    return rest if factor != 1 and factor.is_real and abs(float(factor) - 1) < 1e-15 else value


def _floored(value: Any, least: Any, *, name: str) -> Any:
    """A lower bound on a mean or on its root, as F.normalize has."""
    factor, rest = _factor_and_rest(value)
    mean, power = rest.as_base_exp()
    if not (isinstance(mean, MEAN) and least.is_number and factor.is_positive and least > 0):
        _refuse(name)
    if power not in (1, sympy.Rational(1, 2)):
        _refuse(name)
    return factor * FLOOR(mean, (least / factor) ** (1 / power)) ** power
