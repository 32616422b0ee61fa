"""Finding, building and loading the native libraries. The families register themselves here."""

import ctypes
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

from ._build import cache, kernels, operators
from ._build.sources import PACKAGE
from ._build.toolchain import BuildError, find_nvcc


class Loaded(NamedTuple):
    library: torch.library.Library  # for Python kernels, which last as long as it does
    functions: ctypes.CDLL  # the operator library's C functions
    has_kernels: bool


_lock = threading.Lock()
_loaded: Loaded | None = None
_callbacks: list[Callable[[Loaded], object]] = []


def find_kernels() -> Path | None:
    """The kernel library for these sources: one that the user built, or else the installed one."""
    name = kernels.library_name()
    candidates = (cache.cache_folder() / name, PACKAGE / "lib" / name)
    return next((path for path in candidates if path.is_file()), None)


def nvcc_requirement() -> str | None:
    """The pip requirement for an nvcc that matches torch. Before CUDA 13, pip has none."""
    version = torch.version.cuda or "13.0"
    return f"cuda-toolkit[nvcc,cccl,cudart]=={version}.*" if float(version) >= 13 else None


def how_to_get_nvcc() -> str:
    with_pip = f" (or `pip install '{pip}'`)" if (pip := nvcc_requirement()) else ""
    home = os.environ.get("CUDA_HOME")
    where = f"correct CUDA_HOME (now {home}) if needed" if home else "put nvcc on PATH"
    return f"Install the CUDA toolkit{with_pip}, {where}, and run `python -m syncnorm build`."


def build_kernels(*, rebuild: bool = False) -> Path:
    nvcc = find_nvcc()
    if nvcc is None:
        raise BuildError(f"nvcc was not found. {how_to_get_nvcc()}")
    name = kernels.library_name()
    return cache.cached(name, lambda folder: kernels.build(nvcc, folder), rebuild=rebuild)


def build_operators(kernel_library: Path | None) -> Path:
    name = operators.library_name(kernel_library)
    return cache.cached(name, lambda folder: operators.build(kernel_library, folder))


def build_fast_call() -> Path | None:
    """None where Python's headers are missing, unless the cache has it already."""
    name = operators.fast_call_name()
    if operators.has_python_headers() or (cache.cache_folder() / name).is_file():
        return cache.cached(name, operators.build_fast_call)
    return None


def when_loaded(callback: Callable[[Loaded], object]) -> None:
    """Runs `callback` as part of `load`, or at once if that is over."""
    with _lock:
        if _loaded is None:
            _callbacks.append(callback)
        else:
            callback(_loaded)


def load() -> None:
    """Make `torch.ops.syncnorm` usable, compiling the operators first if the cache lacks them."""
    global _loaded
    with _lock:
        if _loaded is not None:
            return
        kernel_library = find_kernels()
        operator_library = str(build_operators(kernel_library))
        if kernel_library:
            ctypes.CDLL(str(kernel_library))
        torch.ops.load_library(operator_library)
        library = torch.library.Library("syncnorm", "IMPL")
        loaded = Loaded(library, ctypes.CDLL(operator_library), kernel_library is not None)
        for callback in _callbacks:
            callback(loaded)
        _loaded = loaded
