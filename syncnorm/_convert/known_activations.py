"""The layers and functions that compute one of the kernels' activations, unless they are patched.

A patch may be older than the import of syncnorm, so what was there at that time proves nothing.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from .._common.activations import KIND_OF_MODULE, READ_OPTIONS, TABLE
from .._common.known_forward import library_forward
from .recognise.activation_trial import ActivationReading
from .recognise.trial_readings import current_reading_of, is_stateless, reading_of


def is_known(layer: object) -> bool:
    """Whether a fused call should be made for it. That call asks `twin_of` each time."""
    cls = type(layer)
    if cls in KIND_OF_MODULE:
        return cls not in READ_OPTIONS or READ_OPTIONS[cls](layer) is not None
    return reading_of(layer, ActivationReading) is not None


def twin_of(layer: Any) -> nn.Module | None:
    """The module of torch's that does what the layer's forward would now, if the kernels can."""
    cls = type(layer)
    if cls is _RELU:  # the commonest, without the table's look-ups
        is_unchanged = (
            _RELU.forward is _RELU_FORWARD
            and _RELU_FORWARD.__code__ is _RELU_CODE
            and F.relu is _RELU_FUNCTION
            and _IN_TORCH["relu"] is _TORCH_RELU  # which F.relu calls
            and _IN_TORCH["relu_"] is _TORCH_RELU_
        )
        return layer if is_unchanged else None
    known = _AS_WRITTEN.get(cls)
    if known is None:
        return twin_by_trial(layer) if is_stateless(layer) else None
    forward, code, name, function, read_options = known
    if cls.forward is forward and forward.__code__ is code and getattr(F, name) is function:
        return layer if read_options is None or read_options(layer) is not None else None
    return None


def twin_by_trial(layer: Any) -> nn.Module | None:
    """The same for a stateless layer of another class than torch's activations."""
    reading = current_reading_of(layer, ActivationReading)
    return None if reading is None else reading.twin_in_call_of(layer)


def twin_maker_of(function: object) -> Callable[..., nn.Module] | None:
    """For one of torch's functions: what makes its module from its arguments after the input."""
    makers = (each for entry in TABLE for each in entry.functions.items())
    return next((maker for known, maker in makers if known is function), None)  # may be unhashable


def is_torchs_function(function: Any, twin: type[nn.Module]) -> bool:
    """Whether it is one of torch's functions for that activation, in place or not."""
    return (
        _is_torchs(function) and function.__name__.rstrip("_") == TABLE[KIND_OF_MODULE[twin]].name
    )


def _is_torchs(function: Any) -> bool:
    # functools.wraps copies a function's name, but not its globals.
    return inspect.isbuiltin(function) or getattr(function, "__globals__", None) is vars(F)


def _unpatched(holder: Any, name: str) -> Any:
    function = getattr(holder, name)
    return function if _is_torchs(function) and function.__name__ == name else None


def _as_written(cls: type[nn.Module]) -> tuple[Any, Any, str, Any, Any]:
    """Its forward and that one's code, the function that it calls, and what reads its options."""
    entry, forward = TABLE[KIND_OF_MODULE[cls]], library_forward(cls)
    name = str(entry.module_calls or entry.name)
    return forward.function, forward.code, name, _unpatched(F, name), READ_OPTIONS.get(cls)


_AS_WRITTEN = {cls: _as_written(cls) for cls in KIND_OF_MODULE}
_RELU = nn.ReLU
_RELU_FORWARD, _RELU_CODE, _, _RELU_FUNCTION, _ = _AS_WRITTEN[_RELU]
_IN_TORCH = vars(torch)  # quicker to read than the module, which has a __getattr__
_TORCH_RELU, _TORCH_RELU_ = _unpatched(torch, "relu"), _unpatched(torch, "relu_")
