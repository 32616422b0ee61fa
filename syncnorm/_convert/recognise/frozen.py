"""Reading off whether a frozen batch norm computes batch norm's formula, and in which dtype.

As in formula.py, the layer runs on meta tensors, and each operator becomes algebra.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..._common.torch_compat import buffers_of, children_of
from ..bytecode import direct_names_in
from ..frozen import BUFFERS, FrozenFormula
from ..refusal import UnconvertibleError
from . import algebra
from .algebra import ELEMENTWISE, INPUT, OTHER_FORMS
from .stand_in import stand_in_for

_SYMBOLS = {name: sympy.Symbol(name) for name in BUFFERS}
_HALVES = (torch.bfloat16, torch.float16)
# The input's and the buffers', as the operator takes them.
_DTYPES = [(dtype, dtype) for dtype in (torch.float32, torch.float64, *_HALVES)]
_DTYPES += [(dtype, torch.float32) for dtype in _HALVES]
_VIEWS = {"view", "unsqueeze", "slice", "alias", "detach"}
_ARITHMETIC: dict[str, Callable[..., Any]] = ELEMENTWISE | {
    "neg": lambda x: -x,
    "addcmul": lambda x, first, second: x + first * second,
}
# CUDA's autocast runs these in float32, which meta tensors don't show.
_WIDENED_BY_AUTOCAST = {"pow", "reciprocal", "rsqrt"}
# What a forward may ask of any tensor: each call looks up its case by these.
_QUESTIONS = {"dtype", "requires_grad", "dim", "ndim"}


class _Case(NamedTuple):
    input_dtype: torch.dtype = torch.float32
    buffer_dtype: torch.dtype = torch.float32
    requires_grad: bool = True
    grad_mode: bool = True
    training: bool = True
    autocast: bool = False


@torch.inference_mode(False)  # in which composite operators aren't taken apart
def read_frozen(layer: nn.Module, layers_after: tuple[str, ...]) -> FrozenFormula:
    """The forward must end by calling `layers_after` in turn, whatever they are."""
    _check_parts(layer, layers_after)
    trace = functools.partial(_Trace, layer, layers_after)
    eps = trace(_Case()).eps
    out_dtypes = {}
    for dtypes, requires_grad in itertools.product(_DTYPES, (False, True)):
        modes = itertools.product((False, True), repeat=3)
        cases = [_Case(*dtypes, requires_grad, *mode) for mode in modes]
        with contextlib.suppress(UnconvertibleError):  # such inputs then run its own forward
            (found_eps, dtype), *others = {(each.eps, each.dtype) for each in map(trace, cases)}
            if found_eps == eps and dtype in dtypes and not others:
                out_dtypes[(*dtypes, requires_grad)] = dtype
    if not out_dtypes:
        raise UnconvertibleError("its formula or its dtypes depend on the mode or on autocast")

    def follows(name: str, value: float) -> bool:
        cases = [_Case(*key) for key in out_dtypes]
        return all(trace(case, {name: value}).eps == value for case in cases)

    return FrozenFormula(eps, algebra.attribute_for_eps(layer, eps, follows), out_dtypes)


def _check_parts(layer: nn.Module, layers_after: tuple[str, ...]) -> None:
    if any(buffers_of(layer).get(name) is None for name in BUFFERS):
        raise UnconvertibleError("its weight, bias and statistics aren't all buffers")
    algebra.check_takes_only_input(layer)
    asks_types = layers_after and {"isinstance", "type"} & direct_names_in(type(layer).forward)
    if children_of(layer).keys() != set(layers_after) or asks_types:
        raise UnconvertibleError("it holds other layers")


def _normalised(x: Any, weight: Any, bias: Any, mean: Any, variance: Any, eps: Any) -> Any:
    return algebra.standardised(x - mean, variance, eps) * weight + bias


@functools.lru_cache(maxsize=256)
def _eps_in(value: Any) -> float:
    eps = algebra.eps_in(value)
    weight, bias, mean, variance = _SYMBOLS.values()
    if sympy.expand(value - _normalised(INPUT, weight, bias, mean, variance, eps)) != 0:
        raise UnconvertibleError("its formula isn't batch norm's")
    return float(eps)


class _FewQuestions(TorchFunctionMode):
    """A forward that asks nothing else of its input takes one path for all inputs of a case."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = (func.__self__ if func.__name__ == "__get__" else func).__name__  # of a property
        if name == "contiguous" or "memory_format" in kwargs:
            raise UnconvertibleError("it sets its output's layout")
        result = func(*args, **kwargs)
        if not (isinstance(result, Tensor) or name in _QUESTIONS):
            algebra.refuse_question(name)
        return result


class _Trace(algebra.Trace):
    """One call, if it computes the formula: its `eps`, and its output's `dtype`."""

    def __init__(
        self,
        layer: nn.Module,
        layers_after: tuple[str, ...],
        case: _Case,
        changes: dict[str, Any] | None = None,
    ) -> None:
        self.case, self.width = case, max(buffers_of(layer)["weight"].numel(), 2)
        self.shape = (2, self.width, 3, 5)
        input = torch.empty(self.shape, dtype=case.input_dtype, device="meta")
        input.requires_grad = case.requires_grad
        buffers = {
            name: torch.empty(self.width, dtype=case.buffer_dtype, device="meta")
            for name in BUFFERS
        }
        values = {input: INPUT} | {each: _SYMBOLS[name] for name, each in buffers.items()}
        super().__init__(values, state="buffers")
        self._dtypes: set[torch.dtype] = set()  # of all that it computes
        calls: list[tuple[str, Any]] = []
        results = {name: object() for name in layers_after}  # nothing can be done with these

        def call(name: str, value: Any) -> object:
            calls.append((name, value))
            return results[name]

        layers = {name: functools.partial(call, name) for name in layers_after}
        changes = {"training": case.training, **layers, **(changes or {})}
        with stand_in_for(layer, {}, changes, case.autocast) as stand_in:
            own = buffers_of(stand_in)
            own.update(buffers)
            with torch.set_grad_enabled(case.grad_mode), _FewQuestions(), self:
                last = stand_in.forward(input)
        if any(own.get(name) is not buffer for name, buffer in buffers.items()):
            raise UnconvertibleError("its forward changes its buffers")

        output, *later = [*(value for _, value in calls), last]
        is_in_turn = [name for name, _ in calls] == [*layers_after]
        if not is_in_turn or list(map(id, later)) != list(map(id, results.values())):
            raise UnconvertibleError(f"its forward doesn't end in {' and '.join(layers_after)}")
        self.eps = _eps_in(self.value_of(output))
        self.dtype: torch.dtype = output.dtype
        if any(torch.promote_types(each, self.dtype) != each for each in self._dtypes):
            raise UnconvertibleError("it rounds to less precision than its output has")

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        if name == "empty":  # torch's batch norm makes one for cuDNN's sake
            return func(*args, **kwargs)
        if torch.is_grad_enabled() != self.case.grad_mode:
            raise UnconvertibleError("it has a backward of its own")
        if name.endswith("_"):
            name = name[:-1]
            is_shared = args[0].shape != self.shape  # a vector may have views
            if is_shared or self.value_of(args[0]).is_Symbol:
                raise UnconvertibleError("it overwrites its input or a vector")
        value = self._algebra(name, args, kwargs)
        # Each call checks for itself that buffers of half precision aren't under autocast.
        is_narrowed = self.case.buffer_dtype not in _HALVES and name in _WIDENED_BY_AUTOCAST
        if is_narrowed and getattr(args[0], "dtype", None) in _HALVES:
            raise UnconvertibleError("its dtypes depend on autocast")
        results = func(*args, **kwargs)
        result = results[0] if isinstance(results, tuple) else results
        if not self._is_by_channel(name, args, result):
            raise UnconvertibleError("it isn't a norm over the channels of an image")
        self._values[result] = value
        self._dtypes.add(result.dtype)
        return results

    def _is_by_channel(self, name: str, args: Any, result: Tensor) -> bool:
        """Whether vectors meet each other, and the input, along the channels alone."""
        if result.shape != self.shape:
            return result.numel() == self.width == max(result.shape)
        operands = [each for each in args if isinstance(each, Tensor)]
        is_aligned = all(each.shape[-3:-2] == (self.width,) for each in operands)
        return is_aligned or name == "native_batch_norm"

    def _algebra(self, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if name in _ARITHMETIC and not OTHER_FORMS & kwargs.keys():
            return _ARITHMETIC[name](*map(self.value_of, args))
        if name in _VIEWS and args[0].shape != self.shape:
            return self.value_of(args[0])
        if name == "native_batch_norm" and args[0].shape == self.shape:
            *tensors, training, _, eps = args
            if not training:
                return _normalised(*map(self.value_of, (*tensors, eps)))
        raise UnconvertibleError(f"its forward calls {name} as no frozen batch norm does")
