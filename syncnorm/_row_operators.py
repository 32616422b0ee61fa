"""The row norms' operators, by the fastest route that the caller can take."""

import ctypes
import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from . import _native
from ._build.toolchain import BuildError

_NAMES = ("row_norm", "add_row_norm", "dual_layer_norm", "row_norm_into")


def operator(name: str) -> Callable[..., Any]:
    """One of csrc/ops/library.cpp's, which takes all its arguments by position."""
    if is_dynamo_compiling():
        _native.load()
        return _overload(name)
    return load()[name]


def _overload(name: str) -> Callable[..., Any]:
    overload: Callable[..., Any] = getattr(torch.ops.syncnorm, name).default
    return overload


@functools.cache
def load() -> dict[str, Callable[..., Any]]:
    _native.load()
    try:
        library = _native.build_direct_call()
    except BuildError as error:
        warnings.warn(
            f"each row norm call will take a few µs longer, because {error}", stacklevel=2
        )
        library = None
    if library is None:
        return {name: _overload(name) for name in _NAMES}
    direct_call_for = ctypes.PyDLL(str(library)).direct_call_for
    direct_call_for.argtypes = ctypes.c_char_p, ctypes.py_object
    direct_call_for.restype = ctypes.py_object
    return {name: direct_call_for(f"syncnorm::{name}".encode(), _overload(name)) for name in _NAMES}
