"""Finding, building and loading the native libraries."""

import ctypes
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ._batch_norm import compile as _batch_norm_tracing
from ._batch_norm import meta as _batch_norm_shapes
from ._batch_norm import reference as _batch_norm_stages
from ._batch_norm.second_order import differentiable_backward
from ._build import cache, direct_call, kernels, operators
from ._build.sources import PACKAGE
from ._build.toolchain import BuildError, find_nvcc
from ._exchange import layer_tags as _layer_tags
from ._exchange import peers as _peers
from ._exchange.desync_check import roll_call
from ._row_norm import reference as _row_norm_stages

_load_lock = threading.Lock()
_registrations: torch.library.Library | None = None  # they last as long as this object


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


def build_direct_call() -> Path | None:
    """None where Python's headers are missing, unless the cache has it already."""
    name = direct_call.library_name()
    if direct_call.has_python_headers() or (cache.cache_folder() / name).is_file():
        return cache.cached(name, direct_call.build)
    return None


def load() -> None:
    """Make `torch.ops.syncnorm` usable, compiling the operators first if the cache lacks them."""
    global _registrations
    if _registrations is not None:
        return
    with _load_lock:
        if _registrations is not None:
            return
        kernel_library = find_kernels()
        operator_library = build_operators(kernel_library)
        if kernel_library:
            ctypes.CDLL(str(kernel_library))
        torch.ops.load_library(str(operator_library))

        _registrations = _register_plain_stages(have_kernels=kernel_library is not None)
        if kernel_library:
            _peers.stop_watching_at_exit()


# torch.compile then calls it as it traces, instead of tracing it. This is the mark that
# torch.compiler.assume_constant_result sets, which would add a second to `import syncnorm`.
load._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _register_plain_stages(have_kernels: bool) -> torch.library.Library:
    library = torch.library.Library("syncnorm", "IMPL")
    for name, stage in (_batch_norm_stages.STAGES | _row_norm_stages.STAGES).items():
        library.impl(name, stage, "CPU")
        if not have_kernels:
            library.impl(name, _without_kernels(stage), "CUDA")
    for key in ("CPU",) if have_kernels else ("CPU", "CUDA"):
        library.impl("batch_norm_peer_exchange", _peers.refuse_peers, key)
    for name, shapes in (_batch_norm_shapes.SHAPES | _row_norm_stages.SHAPES).items():
        library.impl(name, shapes, "Meta")
    for name, stage in _row_norm_stages.STAGES.items():
        for key in ("CompositeImplicitAutograd", "FuncTorchBatchedDecomposition", "Batched"):
            library.impl(f"{name}_plain", stage, key)
    for function in (
        differentiable_backward,
        _layer_tags.describe,
        _layer_tags.explain_mismatch,
        roll_call,
        _peers.connect_peers,
        _peers.explain_peer_failure,
    ):
        library.impl(f"batch_norm_{function.__name__}", function, "CompositeImplicitAutograd")
    _batch_norm_tracing.register(library)
    return library


def _without_kernels(stage: Callable[..., Any]) -> Callable[..., Any]:
    """The CUDA stage of an installation that has no kernels: an error, never a slow path."""

    def refuse(tensor: torch.Tensor, *arguments: Any) -> Any:
        if tensor.dtype == torch.float64:
            return stage(tensor, *arguments)
        raise RuntimeError(
            f"syncnorm got a CUDA tensor, but its CUDA kernels are not built. {how_to_get_nvcc()}"
        )

    return refuse
