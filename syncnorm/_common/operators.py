"""Calling the operators of csrc/ops/library.cpp, and writing their Python kernels, both by name."""

import ctypes
import functools
import warnings
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from .. import _native
from .._build.toolchain import BuildError
from .exporters import refuse_onnx_export
from .torch_compat import arguments_of, is_jit_tracing, run_while_tracing, wrap_entry

Function = Callable[..., Any]
# What a Python kernel takes: its attributes are the arguments in the operator's schema.
Call = SimpleNamespace
Kernel = Callable[[Call], Any]

# Compiled code calls these through `torch.ops`, so the fast call path is put behind those names.
COMPILED_STAGES: list[str] = []


@run_while_tracing
def load() -> None:
    """Call this early, so that a first build happens before training and not in a step."""
    _fast_call_for()


def overload(name: str) -> Any:
    return getattr(torch.ops.syncnorm, name).default


def callers(general: Function) -> Callable[[str], Function]:
    """`callers(general)(name)(input, **arguments)` is `general(name, input, **arguments)`.

    A call with plain tensors and numbers skips `general`, and takes the fast call path.
    """

    @functools.cache
    def fastest(name: str) -> Function:
        fast_call_for, call = _fast_call_for(), functools.partial(general, name)
        return fast_call_for(f"syncnorm::{name}".encode(), call) if fast_call_for else call

    def operator(name: str) -> Function:
        if is_dynamo_compiling():
            load()
            return functools.partial(general, name)
        if is_jit_tracing():
            refuse_onnx_export()
        return fastest(name)

    return operator


@functools.cache
def _fast_call_for() -> Callable[[bytes, Function], Function] | None:
    _native.load()
    try:
        library = _native.build_fast_call()
    except BuildError as error:
        warnings.warn(f"each norm call will take a few µs longer, because {error}", stacklevel=2)
        return None
    if library is None:
        return None
    signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_char_p, ctypes.py_object)
    fast_call_for = signature(("fast_call_for", ctypes.PyDLL(str(library))))
    for name in COMPILED_STAGES:
        wrap_entry(overload(name), functools.partial(fast_call_for, f"syncnorm::{name}".encode()))
    return fast_call_for


def by_name(operator: Any, arguments: Any, keywords: Any) -> dict[str, Any]:
    """All of a call's arguments, in order. torch leaves out those that have their defaults."""
    defaults = arguments_of(operator)
    return {**defaults, **dict(zip(defaults, arguments, strict=False)), **keywords}


def call_with(name: str, arguments: dict[str, Any]) -> Any:
    """Calls an operator with those of `arguments` that its schema names."""
    operator = overload(name)
    return operator(**{key: arguments[key] for key in arguments_of(operator).keys() & arguments})


def add_kernel(library: torch.library.Library, name: str, key: str, kernel: Kernel) -> None:
    operator = overload(name)

    def run(*arguments: Any, **keywords: Any) -> Any:
        return kernel(Call(**by_name(operator, arguments, keywords)))

    library.impl(name, run, key)


def add_reference(loaded: _native.Loaded, name: str, stage: Kernel) -> None:
    """For the CPU, and float64 on a GPU. Without kernels, other CUDA tensors are an error."""

    def refuse_unless_float64(call: Call) -> Any:
        if next(iter(vars(call).values())).dtype == torch.float64:
            return stage(call)
        raise RuntimeError(
            "syncnorm got a CUDA tensor, but its CUDA kernels are not built. "
            + _native.how_to_get_nvcc()
        )

    add_kernel(loaded.library, name, "CPU", stage)
    if not loaded.has_kernels:
        add_kernel(loaded.library, name, "CUDA", refuse_unless_float64)
