"""Whether the code that a fused call skips is still torch's own.

A patch may be older than the import of syncnorm, so what was there at that time proves nothing.
"""

import inspect
from typing import Any

import torch.nn.functional as F
from torch import nn

from .._common.activations import KIND_OF_MODULE, TABLE
from .._common.known_forward import library_forward


def is_torchs_function(function: Any, twin: type[nn.Module]) -> bool:
    """Whether it is one of torch's functions for that activation, in place or not."""
    # functools.wraps copies a function's name, but not its globals.
    is_torchs = inspect.isbuiltin(function) or getattr(function, "__globals__", None) is vars(F)
    return is_torchs and function.__name__.rstrip("_") == TABLE[KIND_OF_MODULE[twin]].name


def _function_called_by(cls: type[nn.Module]) -> tuple[str, Any]:
    name = str(TABLE[KIND_OF_MODULE[cls]].name)
    return name, getattr(F, name) if is_torchs_function(getattr(F, name), cls) else None


IDENTITY_FORWARD = library_forward(nn.Identity)
_ACTIVATIONS = {cls: (library_forward(cls), *_function_called_by(cls)) for cls in KIND_OF_MODULE}


def runs_torchs_activation(cls: type[nn.Module]) -> bool:
    """For a class in the table of activations. Every fused call asks."""
    forward, name, function = _ACTIVATIONS[cls]
    return forward.is_unchanged() and getattr(F, name) is function
