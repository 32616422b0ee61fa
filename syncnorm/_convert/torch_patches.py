"""Whether the code that a fused call skips is still torch's own.

A patch may be older than the import of syncnorm, so what was there at that time proves nothing.
"""

import inspect
import sys
from typing import Any

import torch.nn.functional as F
from torch import nn

from .._common.activations import KIND_OF_MODULE, TABLE


def is_torchs_method(cls: type, name: str) -> bool:
    method = getattr(cls, name)
    return _is_from(cls.__module__, method) and method.__qualname__ == f"{cls.__name__}.{name}"


def is_torchs_function(function: Any, twin: type[nn.Module]) -> bool:
    """Whether it is one of torch's functions for that activation, in place or not."""
    is_torchs = inspect.isbuiltin(function) or _is_from(F.__name__, function)
    return is_torchs and function.__name__.rstrip("_") == TABLE[KIND_OF_MODULE[twin]].name


def _is_from(module: str, function: Any) -> bool:
    """functools.wraps copies a function's names, but not its globals."""
    return getattr(function, "__globals__", None) is vars(sys.modules[module])


def _torchs_code(cls: Any) -> tuple[Any, str | None, Any] | None:
    """Its forward's code, and the name and the value of the function that this calls."""
    name = TABLE[KIND_OF_MODULE.get(cls, 0)].name
    function = getattr(F, name) if name else None
    is_torchs = is_torchs_method(cls, "forward") and (not name or is_torchs_function(function, cls))
    return (cls.forward.__code__, name, function) if is_torchs else None


SKIPPED_CLASSES = {cls: _torchs_code(cls) for cls in (nn.Identity, *KIND_OF_MODULE)}


def is_unpatched(cls: Any) -> bool:
    """For one of `SKIPPED_CLASSES`. Every fused call asks."""
    known = SKIPPED_CLASSES[cls]
    if known is None:
        return False
    code, name, function = known
    return getattr(cls.forward, "__code__", None) is code and (
        name is None or getattr(F, name) is function
    )
