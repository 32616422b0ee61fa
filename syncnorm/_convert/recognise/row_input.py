"""The input on which a row norm is tried, and what its forward may learn of that input's shape."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..._row_norm.rerouting import LAYER_NORMS, RMS_NORMS
from ..refusal import CallsTorchNormError
from .algebra import refuse_question

# The part of the input's flat index along which a tensor varies, as the steps at which a run of
# its dimensions starts or ends. A reshape keeps it, and runs that touch join by `^`.
Span = frozenset[int]

_TAKE_SIZES = {
    *(Tensor.view, Tensor.reshape, Tensor.unflatten, Tensor.expand, torch.reshape),
    *(*LAYER_NORMS, *RMS_NORMS),
}


def span_of(shape: Sequence[int], dims: Iterable[int]) -> Span:
    """Of these dimensions of the input, reshaped to `shape`."""
    span: Span = frozenset()
    for dim in dims:
        step = math.prod(shape[dim:]) // shape[dim]
        span ^= {step} ^ {step * shape[dim]}
    return span


class TrialInput(NamedTuple):
    row: tuple[int, ...]
    others: tuple[int, ...]  # the sizes of its other dimensions
    over_channels: bool
    is_channels_last: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        before = 1 if self.over_channels else len(self.others)
        return (*self.others[:before], *self.row, *self.others[before:])

    @property
    def step(self) -> int:
        """In the flat index, from one value of a row to the next."""
        return math.prod(self.others[1:]) if self.over_channels else 1

    @property
    def row_span(self) -> Span:
        return frozenset({self.step, self.step * math.prod(self.row)})

    @property
    def whole_span(self) -> Span:
        return frozenset({1, math.prod(self.shape)})

    def new(self, dtype: torch.dtype) -> Tensor:
        if self.is_channels_last:
            return torch.empty(*self.others, *self.row, dtype=dtype, device="meta").movedim(-1, 1)
        return torch.empty(self.shape, dtype=dtype, device="meta")


def _refuse_size(*_: Any) -> NoReturn:
    refuse_question("shape")


class _HiddenSize:
    """A size that varies from call to call. It can be handed on to a reshape, but not looked at."""

    def __init__(self, size: int) -> None:
        self.size = size

    __bool__ = __eq__ = __lt__ = __le__ = __gt__ = __ge__ = __hash__ = __str__ = _refuse_size
    __add__ = __mul__ = __mod__ = __floordiv__ = __pow__ = __rtruediv__ = _refuse_size
    __torch_function__ = classmethod(_refuse_size)  # so that torch's functions accept it


def _revealed(argument: Any) -> Any:
    if type(argument) in (tuple, list):
        return [_revealed(each) for each in argument]
    return argument.size if isinstance(argument, _HiddenSize) else argument


class Questions(TorchFunctionMode):
    """Tells a forward only its tensors' dtypes, their numbers of dimensions and a row's sizes.

    It then takes one path for all inputs that agree in those.
    """

    def __init__(
        self, input: TrialInput, parameters: list[Tensor], span_of: Callable[[Tensor], Span]
    ) -> None:
        super().__init__()
        self.input, self.parameters, self.span_of = input, parameters, span_of
        self.has_told_shape = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (*LAYER_NORMS, *RMS_NORMS) and args[0].dtype != torch.float32:
            raise CallsTorchNormError
        if func in _TAKE_SIZES:
            args, kwargs = _revealed(args), {key: _revealed(each) for key, each in kwargs.items()}
        result = func(*args, **kwargs)
        is_known = isinstance(result, torch.Size) and any(args[0] is p for p in self.parameters)
        if is_known or isinstance(result, Tensor | torch.dtype):
            return result
        name = (func.__self__ if func.__name__ == "__get__" else func).__name__
        if name not in ("dim", "ndim", "shape", "size"):
            refuse_question(name)
        self.has_told_shape = True
        if name in ("dim", "ndim"):
            return result
        sizes, dims = self._sizes_of(args[0]), (*args[1:], *kwargs.values())
        return sizes if isinstance(result, torch.Size) else sizes[dims[0]]

    def _sizes_of(self, tensor: Tensor) -> tuple[Any, ...]:
        """Only parameters fix the width."""
        start, end = sorted(self.input.row_span)
        is_whole = self.span_of(tensor) == self.input.whole_span

        def is_fixed(dim: int) -> bool:
            is_in_row = all(start <= step <= end for step in span_of(tensor.shape, [dim]))
            return bool(self.parameters) and is_whole and is_in_row

        return tuple(n if is_fixed(dim) else _HiddenSize(n) for dim, n in enumerate(tensor.shape))
