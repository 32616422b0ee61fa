"""Stage one: the CUDA kernels, as a shared library that needs neither torch nor a GPU to build."""

import os
import re
import shutil
import subprocess
import warnings
from pathlib import Path

from .sources import CSRC, digest, files_in
from .toolchain import BuildError, build_library, cxx_command, nvcc_version

SOURCES = CSRC / "kernels"

# 8.0's code also runs on 8.6 and 8.9, and 9.0's PTX on any later GPU that isn't listed.
DEFAULT_ARCHITECTURES = "8.0 9.0+PTX 10.0 12.0"

# The names that torch accepts in TORCH_CUDA_ARCH_LIST.
_NAMED_ARCHITECTURES = {
    "Volta": "7.0+PTX",
    "Turing": "7.5+PTX",
    "Ampere": "8.0 8.6+PTX",
    "Ampere+Tegra": "8.7",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0 10.3 12.0 12.1+PTX",
    "Blackwell+Tegra": "11.0",
}


def library_name() -> str:
    """The name holds the sources' digest, so a library built from other sources is never loaded."""
    return f"libsyncnorm_kernels-{digest(SOURCES)}.so"


def gencode_flags(architectures: str) -> list[str]:
    """Translate a TORCH_CUDA_ARCH_LIST into nvcc's flags."""
    names = architectures.replace(";", " ").split()
    flags = []
    for entry in " ".join(_NAMED_ARCHITECTURES.get(name, name) for name in names).split():
        match = re.fullmatch(r"(\d+)\.(\d[af]?)(\+PTX)?", entry)
        if match is None:
            raise BuildError(
                f"TORCH_CUDA_ARCH_LIST holds {entry!r}; expected entries such as 8.0 or 9.0+PTX."
            )
        major, minor, ptx = match.groups()
        if int(major) < 8:
            warnings.warn(f"syncnorm needs sm_80 or newer, and skips {entry}", stacklevel=2)
            continue
        flags.append(f"-gencode=arch=compute_{major}{minor},code=sm_{major}{minor}")
        if ptx:
            flags.append(f"-gencode=arch=compute_{major}{minor},code=compute_{major}{minor}")
    if not flags:
        raise BuildError(f"TORCH_CUDA_ARCH_LIST={architectures!r} names no GPU of 8.0 or newer.")
    return list(dict.fromkeys(flags))


def _wanted_gencode_flags(nvcc: Path) -> list[str]:
    if architectures := os.environ.get("TORCH_CUDA_ARCH_LIST", "").strip():
        return gencode_flags(architectures)
    known = subprocess.run([nvcc, "--list-gpu-arch"], capture_output=True, text=True).stdout.split()
    flags = gencode_flags(DEFAULT_ARCHITECTURES)
    return [flag for flag in flags if any(f"arch={name}," in flag for name in known)]


def nvcc_problem(nvcc: Path) -> str | None:
    """Why this nvcc is too old for the wanted GPUs, if it is."""
    version = nvcc_version(nvcc)
    if version is None or version >= (12, 1):
        return None
    problem = (
        f"{nvcc} is version {version[0]}.{version[1]}, but syncnorm's kernels need nvcc 12.1 or "
        f"newer. Install a newer CUDA toolkit, and point CUDA_HOME at it."
    )
    if version < (12, 0):
        return problem
    # From sm_90 on the kernels use st.async, which came with 12.1.
    if all("arch=compute_8" in flag for flag in _wanted_gencode_flags(nvcc)):
        return None
    return f"{problem} Or build only for GPUs before 9.0, with TORCH_CUDA_ARCH_LIST=8.0."


def build(nvcc: Path, folder: Path) -> Path:
    """Build the kernel library in `folder`, and return its path."""
    if problem := nvcc_problem(nvcc):
        raise BuildError(problem)
    name = library_name()
    # nvcc takes one program: not CXX's flags, nor a wrapper such as ccache before it.
    host_compiler = [word for word in cxx_command() if shutil.which(word)][-1]
    base = [str(nvcc), f"-ccbin={host_compiler}", *_wanted_gencode_flags(nvcc)]
    compiler = [
        *base,
        "-std=c++17",
        "-O3",
        "--threads=0",
        "-Xfatbin=-compress-all",
        "-Xcompiler=-fPIC,-fvisibility=hidden,-Wall",
        f"-I{SOURCES}",
    ]
    linker = [
        *base,
        "-shared",
        "-cudart=static",
        f"-L{nvcc.parents[1] / 'lib'}",  # where NVIDIA's pip packages keep the runtime
        f"-Xlinker=-soname={name},--exclude-libs=ALL",
    ]
    return build_library(folder, name, files_in(SOURCES, ".cu", ".cpp"), compiler, linker)
