"""Stage two: the C++ operators, compiled against the installed torch. Needs no CUDA toolkit."""

import platform
from pathlib import Path

import torch

from .sources import CSRC, digest, files_in
from .toolchain import build_library, cxx_command

_TORCH = Path(torch.__file__).parent
_CXX11_ABI = int(torch.compiled_with_cxx11_abi())


def library_name(kernels: Path | None) -> str:
    """The name holds all that the library depends on, and nothing of where it was built."""
    facts = (
        str(torch.__version__),
        str(torch.version.git_version),
        str(torch.version.cuda),
        str(_CXX11_ABI),
        platform.machine(),
        kernels.name if kernels else "no kernels",
    )
    return f"libsyncnorm_ops-{digest(CSRC, *facts)}.so"


def build(kernels: Path | None, folder: Path) -> Path:
    """Build the operator library in `folder`, and return its path."""
    cxx = cxx_command()
    compiler = [
        *cxx,
        "-std=c++20",
        "-O2",
        "-fPIC",
        "-fvisibility=hidden",
        "-Wall",
        f"-D_GLIBCXX_USE_CXX11_ABI={_CXX11_ABI}",
        f"-I{CSRC / 'kernels'}",
        f"-isystem{_TORCH / 'include'}",
        f"-isystem{_TORCH / 'include/torch/csrc/api/include'}",
    ]
    sources = files_in(CSRC / "ops", ".cpp")
    # No run path: both torch and the kernels are loaded first, so the library can be moved.
    libraries = [f"-L{_TORCH / 'lib'}", "-lc10", "-ltorch_cpu"]
    if kernels:
        libraries.append(str(kernels))
    else:
        sources = [source for source in sources if not source.stem.endswith("_cuda")]
    commands = dict.fromkeys(sources, compiler)
    return build_library(folder, library_name(kernels), commands, [*cxx, "-shared"], libraries)
