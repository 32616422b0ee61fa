"""Stage two: the C++ operators, compiled against the installed torch. Needs no CUDA toolkit."""

import platform
import re
from pathlib import Path

import torch

from .sources import CSRC, digest, files_in
from .toolchain import BuildError, build_library, cxx_command

TESTED_TORCH = "2.11 and 2.14"

_TORCH = Path(torch.__file__).parent
_CXX11_ABI = int(torch.compiled_with_cxx11_abi())

# All that a library built against torch depends on, and nothing of where it was built.
TORCH_FACTS = (
    str(torch.__version__),
    str(torch.version.git_version),
    str(torch.version.cuda),
    str(_CXX11_ABI),
    platform.machine(),
)

# No run path: both torch and the kernels are loaded first, so the library can be moved.
TORCH_LIBRARIES = [f"-L{_TORCH / 'lib'}", "-lc10", "-ltorch_cpu"]


def torch_compiler() -> list[str]:
    return [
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
    ]


def library_name(kernels: Path | None) -> str:
    kernel_name = kernels.name if kernels else "no kernels"
    return f"libsyncnorm_ops-{digest(CSRC, *TORCH_FACTS, kernel_name)}.so"


def build(kernels: Path | None, folder: Path) -> Path:
    """Build the operator library in `folder`, and return its path."""
    sources, libraries = files_in(CSRC / "ops", ".cpp"), list(TORCH_LIBRARIES)
    if kernels:
        libraries.append(str(kernels))
    else:
        sources = [source for source in sources if source.stem != "cuda"]
    commands = dict.fromkeys(sources, [*torch_compiler(), f"-I{CSRC / 'kernels'}"])
    linker = [*cxx_command(), "-shared"]
    try:
        return build_library(folder, library_name(kernels), commands, linker, libraries)
    except BuildError as error:
        if lack := re.search(r"torch_compat\.h:\d+:\d+: (?:fatal )?error: (.*)", str(error)):
            raise BuildError(explain_lack(lack[1])) from error
        raise


def explain_lack(cause: object) -> str:
    return (
        f"syncnorm needs a private interface that torch {torch.__version__} lacks: {cause}. "
        f"syncnorm is tested with torch {TESTED_TORCH}."
    )
