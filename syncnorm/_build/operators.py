"""Stage two: the operators and their fast call path, built against torch. Needs no CUDA toolkit."""

import json
import platform
import re
import sysconfig
from pathlib import Path

import torch

from .sources import CSRC, INSTALLED, digest, files_in
from .toolchain import BuildError, build_library, cxx_command

TESTED_TORCH = "2.11 and 2.14.1"

_TORCH = Path(torch.__file__).parent
_PYTHON_HEADERS = Path(sysconfig.get_path("include"))
_CXX11_ABI = int(torch.compiled_with_cxx11_abi())

# All that a library built against torch depends on, and nothing of where it was built.
_TORCH_FACTS = {
    "torch": str(torch.__version__),
    "torch's commit": str(torch.version.git_version),
    "CUDA": str(torch.version.cuda),
    "the C++11 ABI setting": str(_CXX11_ABI),
    "the processor": platform.machine(),
}
_PYTHON_ABI = str(sysconfig.get_config_var("SOABI"))

# Beside a wheel's libraries. Their names decide whether they are used; this only tells why not.
_RECORD = "built_for.json"


def _build_against_torch(
    folder: Path, name: str, sources: list[Path], flags: list[str], libraries: list[str], title: str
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
        return build_library(folder, name, sources, compiler, linker, libraries, title=title)
    except BuildError as error:
        if lack := re.search(r"torch_compat\.h:\d+:\d+: (?:fatal )?error: (.*)", str(error)):
            raise BuildError(explain_lack(lack[1])) from error
        raise


def library_name(kernels: Path | None) -> str:
    kernel_name = kernels.name if kernels else "no kernels"
    return f"libsyncnorm_ops-{digest(CSRC, *_TORCH_FACTS.values(), kernel_name)}.so"


def _join(sources: list[Path], unit: Path) -> Path:
    """Parsing torch's headers is most of a source's cost, so many sources compile as one file."""
    unit.parent.mkdir(parents=True, exist_ok=True)
    unit.write_text("".join(f'#include "{source.relative_to(CSRC)}"\n' for source in sources))
    return unit


def build(kernels: Path | None, folder: Path) -> Path:
    """Build the operator library in `folder`, and return its path."""
    sources = files_in(CSRC / "ops", ".cpp")
    cuda = [path for path in sources if path.stem == "cuda"]
    units = [_join([path for path in sources if path not in cuda], folder / "units/common.cpp")]
    if kernels:
        units.append(_join(cuda, folder / "units/cuda.cpp"))
    flags, libraries = [f"-I{CSRC / 'kernels'}"], [str(kernels)] if kernels else []
    return _build_against_torch(folder, library_name(kernels), units, flags, libraries, "operators")


def fast_call_name() -> str:
    return f"libsyncnorm_call-{digest(CSRC, *_TORCH_FACTS.values(), _PYTHON_ABI)}.so"


def has_python_headers() -> bool:
    return (_PYTHON_HEADERS / "Python.h").is_file()


def build_fast_call(folder: Path) -> Path:
    """Build the optional path from Python into the operators: see csrc/python/fast_call.cpp."""
    sources = files_in(CSRC / "python", ".cpp")
    flags = ["-DSYNCNORM_WITH_PYTHON", f"-isystem{_PYTHON_HEADERS}"]
    libraries = ["-ltorch_python"]
    return _build_against_torch(folder, fast_call_name(), sources, flags, libraries, "fast call")


def write_record(folder: Path, kernels: Path | None, fast_call: Path | None) -> None:
    """Note what the libraries in a wheel's `folder` are for."""
    record = _TORCH_FACTS | {"kernels": bool(kernels), "Python": _PYTHON_ABI if fast_call else ""}
    (folder / _RECORD).write_text(json.dumps(record, indent=2))


def why_not_installed(kernels: Path | None, *, fast_call: bool = False) -> str:
    """Why the installed package has no operators, or no fast call path, that could be loaded."""
    what = "fast call path" if fast_call else "operators"
    path = INSTALLED / _RECORD
    record = json.loads(path.read_text()) if path.is_file() else None
    if record is None or (fast_call and not record["Python"]):
        return f"this copy of syncnorm came with no compiled {what}"
    built = f"syncnorm's wheel has its {what} compiled"
    for fact, here in (_TORCH_FACTS | ({"Python": _PYTHON_ABI} if fast_call else {})).items():
        if record[fact] != here:
            return f"{built} for {fact} {record[fact]}, but here it is {here}"
    if not fast_call and kernels and not record["kernels"]:
        return f"{built} without CUDA kernels, so they can't call {kernels}"
    return f"files in {INSTALLED.parent} have been changed or deleted since they were installed"


def explain_lack(cause: object) -> str:
    return (
        f"syncnorm needs a private interface that torch {torch.__version__} lacks: {cause}. "
        f"syncnorm is tested with torch {TESTED_TORCH}."
    )
