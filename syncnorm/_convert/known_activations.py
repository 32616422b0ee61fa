"""The layers and functions that compute one of the kernels' activations, unless they are patched.

A patch may be older than the import of syncnorm, so what was there at that time proves nothing.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import nn

from .._common.activations import KIND_OF_MODULE, TABLE
from .._common.known_forward import library_forward


def is_known(layer: object) -> bool:
    """Whether a fused call should be made for it. That call asks `twin_of` each time."""
    return type(layer) in KIND_OF_MODULE


def twin_of(layer: Any) -> nn.Module | None:
    """The module of torch's that does what the layer's forward would now, if the kernels can."""
    known = _ACTIVATIONS.get(type(layer))
    if known is None:
        return None
    forward, name, function = known
    return layer if forward.is_unchanged() and getattr(F, name) is function else None


def twin_maker_of(function: object) -> Callable[..., nn.Module] | None:
    """For one of torch's functions: what makes its module from its arguments after the input."""
    makers = (each for entry in TABLE for each in entry.functions.items())
    return next((maker for known, maker in makers if known is function), None)  # may be unhashable


def is_torchs_function(function: Any, twin: type[nn.Module]) -> bool:
    """Whether it is one of torch's functions for that activation, in place or not."""
    # functools.wraps copies a function's name, but not its globals.
    is_torchs = inspect.isbuiltin(function) or getattr(function, "__globals__", None) is vars(F)
    return is_torchs and function.__name__.rstrip("_") == TABLE[KIND_OF_MODULE[twin]].name


def _function_called_by(cls: type[nn.Module]) -> tuple[str, Any]:
    name = str(TABLE[KIND_OF_MODULE[cls]].name)
    return name, getattr(F, name) if is_torchs_function(getattr(F, name), cls) else None


_ACTIVATIONS = {cls: (library_forward(cls), *_function_called_by(cls)) for cls in KIND_OF_MODULE}
