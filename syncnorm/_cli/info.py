"""`info`: what is installed and built, and how to mend what is wrong. It builds nothing."""

import collections
import importlib.metadata
import importlib.util
import os
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist

from .. import _native
from .._build import __version__, fatbin, gpus, kernels, operators
from .._build.cache import cache_folder
from .._build.sources import CSRC, INSTALLED, PACKAGE, files_in
from .._build.toolchain import BuildError, cxx_command, find_nvcc, nvcc_version
from .._cluster.launchers import find_launch

# Run in another process, since a damaged library can take its loader down with it.
_TRIAL = """
import sys, torch, syncnorm
syncnorm._build.operators.has_python_headers = lambda: False  # so no fast call path is built
for device in sys.argv[1:]:
    syncnorm.SyncBatchNorm(2, device=device)(torch.rand(4, 2, device=device)).sum().item()
"""


class Problem(Exception):
    """What a line of the report says, and how to mend it."""

    def __init__(self, finding: str, remedy: str) -> None:
        self.finding, self.remedy = finding, remedy


def run() -> bool:
    """Print the report, and return whether all is well."""
    remedies = []
    for label, describe in _LINES.items():
        try:
            finding = describe()
        except Problem as problem:
            finding = problem.finding
            remedies.append(f"{label}: {problem.remedy}")
        except Exception as error:  # whatever is broken, the other lines still help
            finding = "unknown"
            remedies.append(f"{label}: {error}")
        print(f"{label + ':':<11}{finding}", flush=True)
    if remedies:
        print("\nTo mend:", *remedies, sep="\n- ")
    else:
        print("\nNothing to mend. `python -m syncnorm check` tests training, under any launcher.")
    return not remedies


def _package() -> str:
    finding = f"{__version__} in {PACKAGE}"
    if not files_in(CSRC / "ops", ".cpp"):
        raise Problem(finding, "its C++ sources are missing. Install syncnorm again.")
    return finding


def _torch() -> str:
    cuda = f"CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
    backends = [name for name in ("gloo", "nccl", "mpi") if dist.is_backend_available(name)]
    finding = f"{torch.__version__}, {cuda}; backends: {', '.join(backends)}"
    if "nccl" in backends:
        finding += f"; NCCL {'.'.join(map(str, torch.cuda.nccl.version()))}"
    if torch.__version__ < "2.11.0.dev0":
        raise Problem(finding, "syncnorm needs torch 2.11 or newer.")
    return finding


def _gpus() -> str:
    capabilities = _native.visible_gpus()
    if not capabilities:
        return _why_no_gpu()
    names = collections.Counter(
        f"{torch.cuda.get_device_name(index)} (sm_{major}{minor})"
        for index, (major, minor) in enumerate(capabilities)
    )
    finding = ", ".join(f"{count} x {name}" for name, count in names.items())
    if min(capabilities) < gpus.OLDEST:
        raise Problem(
            finding, "the kernels need sm_80 or newer. Hide older GPUs with CUDA_VISIBLE_DEVICES."
        )
    return finding


def _why_no_gpu() -> str:
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return f"none (CUDA_VISIBLE_DEVICES={visible!r})"
    if not shutil.which("nvidia-smi") or "GPU 0" not in _output("nvidia-smi", "-L"):
        return "none"
    remedy = "Install a CUDA build of torch."
    if torch.version.cuda:
        remedy = (
            f"Update the driver for CUDA {torch.version.cuda}, or install an older CUDA's torch."
        )
    raise Problem("none", f"nvidia-smi lists a GPU that torch can't use. {remedy}")


def _output(*command: str | Path) -> str:
    return subprocess.run(command, capture_output=True, text=True, timeout=60).stdout


def _compiler() -> str:
    try:
        _native.require_compiler(_native.find_kernels())
    except BuildError as error:
        if _operator_library():
            return "not found, and not needed while the operators are built"
        raise Problem("not found", str(error)) from None
    command = cxx_command()
    finding = _output(*command, "--version").partition("\n")[0] or " ".join(command)
    if _operator_library():
        return finding
    trial = [*command, "-std=c++20", "-fsyntax-only", "-xc++", "-"]
    if subprocess.run(trial, input=b"#include <span>\n", capture_output=True).returncode:
        raise Problem(finding, "it can't compile C++20. Install g++ 11 or newer, or set CXX.")
    if importlib.util.find_spec("ninja") is None:
        raise Problem(finding, "syncnorm builds with ninja: run `pip install ninja`.")
    return finding


def _nvcc() -> str:
    if (nvcc := find_nvcc()) is None:
        return "not found; only building the kernels needs it"
    version = nvcc_version(nvcc)
    finding = f"{'.'.join(map(str, version)) if version else 'unknown version'} at {nvcc}"
    present = _native.visible_gpus()
    is_needed = present and _native.lacks_kernels(present)
    if is_needed and (problem := kernels.nvcc_problem(nvcc, present)):
        raise Problem(finding, problem)
    return finding


def _cache() -> str:
    folder = cache_folder()
    nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    if nearest.is_dir() and os.access(nearest, os.W_OK):
        return str(folder)
    finding = f"{folder} (can't be written to)"
    if _operator_library():
        return finding
    raise Problem(finding, "set SYNCNORM_CACHE_DIR to a folder that you can write to.")


def _kernels() -> str:
    library, present = _native.find_kernels(), _native.visible_gpus()
    remedy = "Run `python -m syncnorm build`." if find_nvcc() else _native.how_to_get_nvcc()
    if library is None:
        if present:
            raise Problem("not built", f"CUDA tensors will be refused. {remedy}")
        return "not built; CPU only"
    finding = fatbin.describe(library)
    if unserved := fatbin.unserved(library, present):
        if os.environ.get("TORCH_CUDA_ARCH_LIST"):
            remedy = f"Unset TORCH_CUDA_ARCH_LIST. {remedy}"
        raise Problem(finding, f"they don't run on this machine's {gpus.names(unserved)}. {remedy}")
    return finding


def _operator_library() -> Path | None:
    return _native.find_operators(_native.find_kernels())


def _not_built(*, fast_call: bool) -> str:
    cause = operators.why_not_installed(_native.find_kernels(), fast_call=fast_call)
    try:
        cxx_command()
    except BuildError:
        return f"{cause}, and there is no compiler"
    return f"{cause}; the first use or `python -m syncnorm build` builds what is missing"


def _operators() -> str:
    return str(_operator_library() or f"not built for this torch: {_not_built(fast_call=False)}")


def _fast_call() -> str:
    if library := _native.find_fast_call():
        return str(library)
    if operators.has_python_headers():
        return f"not built: {_not_built(fast_call=True)}"
    return "not built; it needs Python.h (python3-dev), and saves a few µs a call"


def _trial() -> str:
    if (library := _operator_library()) is None:
        return "not run, since the operators aren't built"
    capabilities = _native.visible_gpus() if _native.find_kernels() else []
    one_of_each_kind = sorted({capabilities.index(each) for each in capabilities})
    devices = ["cpu", *(f"cuda:{index}" for index in one_of_each_kind)]
    # The other process must import this very copy of syncnorm.
    code = f"import sys; sys.path[:] = {sys.path!r}\n{_TRIAL}"
    command = [sys.executable, "-c", code, *devices]
    trial = subprocess.run(command, capture_output=True, text=True, timeout=300)
    if trial.returncode == 0:
        return f"a layer loads and runs on {', '.join(devices)}"
    errors = re.findall(r"^[\w.]*Error: .*", trial.stderr, re.MULTILINE)
    reason = errors[0] if errors else f"it ended with status {trial.returncode}"
    remedy = f"delete the libsyncnorm files in {cache_folder()} and run `python -m syncnorm build`"
    if library.parent == INSTALLED:
        remedy = f"run `make wheel` on a Linux no newer than this one, then `{_native.REINSTALL}`"
    raise Problem(
        "failed", f"{reason}\n  If a library is damaged or from another system, {remedy}."
    )


def _mpi4py() -> str:
    try:
        return importlib.metadata.version("mpi4py")
    except importlib.metadata.PackageNotFoundError:
        return "not installed; only mpirun needs it: `pip install 'syncnorm[mpi]'`"


def _launcher() -> str:
    launch = find_launch()
    return f"{launch.launcher}, rank {launch.rank} of {launch.size}"


_LINES: dict[str, Callable[[], str]] = {
    "syncnorm": _package,
    "python": lambda: f"{platform.python_version()} at {sys.executable}, {platform.machine()}",
    "torch": _torch,
    "GPUs": _gpus,
    "compiler": _compiler,
    "nvcc": _nvcc,
    "cache": _cache,
    "kernels": _kernels,
    "operators": _operators,
    "fast call": _fast_call,
    "trial": _trial,
    "mpi4py": _mpi4py,
    "launcher": _launcher,
}
