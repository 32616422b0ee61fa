"""The row norms' operators, by the fastest route that the caller can take."""

import ctypes
import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .. import _native
from .._build.toolchain import BuildError

_NAMES = ("row_norm", "add_row_norm", "dual_layer_norm", "row_norm_into")


def operator(name: str) -> Callable[..., Any]:
    """One of csrc/ops/library.cpp's, which takes all its arguments by position."""
    if is_dynamo_compiling():
        _native.load()
        return functools.partial(_call_with_anything, name)
    return load()[name]


def _call_with_anything(name: str, *arguments: Any) -> Any:
    """The general route, which also unwraps the kinds of tensor that the operators don't know."""
    overload = getattr(torch.ops.syncnorm, name).default
    with torch._C.DisableTorchFunction():  # a subclass or a mode should see the operator alone
        is_nested = isinstance(arguments[0], Tensor) and arguments[0].is_nested
    if is_nested and name == "row_norm":
        return _on_nested_rows(overload, *arguments)
    if any(isinstance(each, Tensor) and hasattr(each, "device_mesh") for each in arguments):
        from .dtensor import on_local_rows  # importing DTensor takes half a second

        return on_local_rows(name, overload, arguments)
    return overload(*arguments)


def _on_nested_rows(norm: Callable[..., Tensor], input: Any, shape: Any, *others: Any) -> Tensor:
    if input.layout != torch.jagged:
        return torch.nested.as_nested_tensor([norm(x, shape, *others) for x in input.unbind()])
    if input.dim() - len(shape) <= input._ragged_idx:
        raise RuntimeError("normalized_shape can't include the input's ragged dimension")
    values = norm(input.values(), shape, *others)
    return torch.nested.nested_tensor_from_jagged(
        values, input.offsets(), input.lengths(), input._ragged_idx
    )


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
    general: dict[str, Callable[..., Any]] = {
        name: functools.partial(_call_with_anything, name) for name in _NAMES
    }
    if library is None:
        return general
    direct_call_for = ctypes.PyDLL(str(library)).direct_call_for
    direct_call_for.argtypes = ctypes.c_char_p, ctypes.py_object
    direct_call_for.restype = ctypes.py_object
    return {name: direct_call_for(f"syncnorm::{name}".encode(), general[name]) for name in _NAMES}
