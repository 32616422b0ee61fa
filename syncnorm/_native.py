"""Finding, building and loading the native libraries. The families register themselves here."""

import ctypes
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch

from ._build import cache, fatbin, gpus, kernels, operators
from ._build.sources import INSTALLED
from ._build.toolchain import BuildError, cxx_command, find_nvcc

# Without these flags, pip keeps the installed wheel of the same version, or replaces torch too.
REINSTALL = "pip install --force-reinstall --no-deps syncnorm-*.whl"


class Loaded(NamedTuple):
    library: torch.library.Library  # for Python kernels, which last as long as it does
    functions: ctypes.CDLL  # the operator library's C functions
    has_kernels: bool


_lock = threading.Lock()
_loaded: Loaded | None = None
_callbacks: list[Callable[[Loaded], object]] = []


def _copies_of(name: str) -> list[Path]:
    """The installed one comes first. Path.is_file would raise for a cache that can't be read."""
    return [
        path for path in (INSTALLED / name, cache.cache_folder() / name) if os.path.isfile(path)
    ]


def find_kernels() -> Path | None:
    """The kernel library for these sources: one that the user built, or else the installed one."""
    copies = _copies_of(kernels.library_name())
    if len(copies) < 2:
        return copies[0] if copies else None
    installed, built = copies
    # Another machine may have filled the cache for its own GPUs, before this copy was installed.
    if not set(fatbin.targets(installed)) <= set(fatbin.targets(built)):
        present = gpus.from_driver()
        if fatbin.unserved(built, present) and not fatbin.unserved(installed, present):
            return installed
    return built


def find_operators(kernel_library: Path | None) -> Path | None:
    return next(iter(_copies_of(operators.library_name(kernel_library))), None)


def find_fast_call() -> Path | None:
    return next(iter(_copies_of(operators.fast_call_name())), None)


def visible_gpus() -> list[gpus.Capability]:
    """Those that torch can use. This starts CUDA, so loading the libraries doesn't call it."""
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return [torch.cuda.get_device_capability(index) for index in range(count)]


def lacks_kernels(present: Sequence[gpus.Capability]) -> bool:
    """Whether building the kernels would give these GPUs something that they don't have."""
    library = find_kernels()
    return library is None or not kernels.is_enough(library, present)


def nvcc_requirement() -> str | None:
    """The pip requirement for an nvcc that matches torch. Before CUDA 13, pip has none."""
    version = torch.version.cuda or "13.0"
    return f"cuda-toolkit[nvcc,cccl,cudart]=={version}.*" if float(version) >= 13 else None


def how_to_get_nvcc() -> str:
    with_pip = f" (or `pip install '{pip}'`)" if (pip := nvcc_requirement()) else ""
    home = os.environ.get("CUDA_HOME")
    where = f"correct CUDA_HOME (now {home}) if needed" if home else "put nvcc on PATH"
    return f"Install the CUDA toolkit{with_pip}, {where}, and run `python -m syncnorm build`."


def build_kernels(present: Sequence[gpus.Capability] = (), *, rebuild: bool = False) -> Path:
    nvcc = find_nvcc()
    if nvcc is None:
        raise BuildError(f"nvcc was not found. {how_to_get_nvcc()}")
    name = kernels.library_name()
    return cache.cached(
        name,
        lambda folder: kernels.build(nvcc, folder, present, replaced=_copies_of(name)),
        serves=lambda library: not rebuild and kernels.is_enough(library, present),
    )


def require_compiler(kernel_library: Path | None, *, fast_call: bool = False) -> None:
    """Without one, raises an error that says why a library has to be compiled here."""
    try:
        cxx_command()
    except BuildError as error:
        raise BuildError(
            f"{operators.why_not_installed(kernel_library, fast_call=fast_call)}. So syncnorm must "
            f"compile for this Python and torch {torch.__version__}, but {error} Or run "
            f"`make wheel` beside the same Python and torch on a machine that has a compiler, and "
            f"install that wheel here with `{REINSTALL}`."
        ) from None


def build_operators(kernel_library: Path | None) -> Path:
    if found := find_operators(kernel_library):
        return found
    require_compiler(kernel_library)

    def build(folder: Path) -> Path:
        # The fast call path is wanted next, and can use another core now. Since this runs under
        # the operators' lock, one rank builds both. Its errors come up again when it is asked for.
        with ThreadPoolExecutor(1) as pool:
            if os.environ.get("MAX_JOBS") != "1":
                pool.submit(build_fast_call)
            return operators.build(kernel_library, folder)

    return cache.cached(operators.library_name(kernel_library), build)


def build_fast_call() -> Path | None:
    """None where Python's headers are missing, unless it is built already."""
    found = find_fast_call()
    if found or not operators.has_python_headers():
        return found
    require_compiler(None, fast_call=True)
    return cache.cached(operators.fast_call_name(), operators.build_fast_call)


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
