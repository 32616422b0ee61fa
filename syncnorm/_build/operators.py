"""Stage two: the operators and their fast call path, built against torch. Needs no CUDA toolkit."""

import platform
import re
import sysconfig
from pathlib import Path

import torch

from .sources import CSRC, digest, files_in
from .toolchain import BuildError, build_library, cxx_command

TESTED_TORCH = "2.11 and 2.14.1"

_TORCH = Path(torch.__file__).parent
_PYTHON_HEADERS = Path(sysconfig.get_path("include"))
_CXX11_ABI = int(torch.compiled_with_cxx11_abi())

# All that a library built against torch depends on, and nothing of where it was built.
_TORCH_FACTS = (
    str(torch.__version__),
    str(torch.version.git_version),
    str(torch.version.cuda),
    str(_CXX11_ABI),
    platform.machine(),
)


def _build_against_torch(
    folder: Path, name: str, sources: list[Path], flags: list[str], libraries: list[str]
) -> Path:
    compiler = [
        *cxx_command(),
        "-std=c++20",
        "-O2",
        "-fPIC",
        "-fvisibility=hidden",
        "-Wall",
        f"-D_GLIBCXX_USE_CXX11_ABI={_CXX11_ABI}",
        f"-I{CSRC}",
        f"-isystem{_TORCH / 'include'}",
        f"-isystem{_TORCH / 'include/torch/csrc/api/include'}",
        *flags,
    ]
    # No run path: both torch and the kernels are loaded first, so the library can be moved.
    libraries = [f"-L{_TORCH / 'lib'}", "-lc10", "-ltorch_cpu", *libraries]
    linker = [*cxx_command(), "-shared"]
    try:
        return build_library(folder, name, sources, compiler, linker, libraries)
    except BuildError as error:
        if lack := re.search(r"torch_compat\.h:\d+:\d+: (?:fatal )?error: (.*)", str(error)):
            raise BuildError(explain_lack(lack[1])) from error
        raise


def library_name(kernels: Path | None) -> str:
    kernel_name = kernels.name if kernels else "no kernels"
    return f"libsyncnorm_ops-{digest(CSRC, *_TORCH_FACTS, kernel_name)}.so"


def build(kernels: Path | None, folder: Path) -> Path:
    """Build the operator library in `folder`, and return its path."""
    sources = [path for path in files_in(CSRC / "ops", ".cpp") if kernels or path.stem != "cuda"]
    flags, libraries = [f"-I{CSRC / 'kernels'}"], [str(kernels)] if kernels else []
    return _build_against_torch(folder, library_name(kernels), sources, flags, libraries)


def fast_call_name() -> str:
    python_abi = str(sysconfig.get_config_var("SOABI"))
    return f"libsyncnorm_call-{digest(CSRC, *_TORCH_FACTS, python_abi)}.so"


def has_python_headers() -> bool:
    return (_PYTHON_HEADERS / "Python.h").is_file()


def build_fast_call(folder: Path) -> Path:
    """Build the optional path from Python into the operators: see csrc/python/fast_call.cpp."""
    sources = files_in(CSRC / "python", ".cpp")
    flags = ["-DSYNCNORM_WITH_PYTHON", f"-isystem{_PYTHON_HEADERS}"]
    return _build_against_torch(folder, fast_call_name(), sources, flags, ["-ltorch_python"])


def explain_lack(cause: object) -> str:
    return (
        f"syncnorm needs a private interface that torch {torch.__version__} lacks: {cause}. "
        f"syncnorm is tested with torch {TESTED_TORCH}."
    )
