"""Stage one: the CUDA kernels, as a shared library that needs neither torch nor a GPU to build."""

import os
import re
import shutil
import subprocess
import warnings
from collections.abc import Sequence
from pathlib import Path

from .fatbin import Target, targets, unserved
from .gpus import Capability, supported
from .sources import CSRC, digest, files_in
from .toolchain import BuildError, build_library, cxx_command, nvcc_version

SOURCES = CSRC / "kernels"

# For a build that sees no GPU. 8.0's code also runs on 8.6 and 8.9, and 9.0's PTX on any later GPU.
DEFAULT_ARCHITECTURES = "8.0 9.0+PTX 10.0 12.0"

# From sm_90 on the kernels use st.async, which came with this version.
_NVCC_FOR_SM_90 = (12, 1)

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


def _flag(target: Target) -> str:
    return f"-gencode=arch=compute_{target.major}{target.minor},code={target}"


def _listed_flags() -> list[str]:
    architectures = os.environ.get("TORCH_CUDA_ARCH_LIST", "").strip()
    return gencode_flags(architectures) if architectures else []


def _known_to(nvcc: Path) -> list[Capability]:
    output = subprocess.run([nvcc, "--list-gpu-arch"], capture_output=True, text=True).stdout
    return [(int(major), int(minor)) for major, minor in re.findall(r"compute_(\d+)(\d)", output)]


def _wanted_flags(nvcc: Path, gpus: Sequence[Capability]) -> list[str]:
    if listed := _listed_flags():
        return listed
    known, flags = _known_to(nvcc), []
    for gpu in supported(gpus):
        # A GPU that nvcc doesn't know runs the code of its generation's first, or an earlier PTX.
        firsts = [each for each in known if each[1] == 0 and each < gpu]
        nearest = gpu if gpu in known else max(firsts, default=gpu)
        flags.append(_flag(Target(*nearest, is_ptx=nearest[0] != gpu[0])))
    prefixes = tuple(f"-gencode=arch=compute_{major}{minor}," for major, minor in known)
    defaults = gencode_flags(DEFAULT_ARCHITECTURES)
    return flags or [flag for flag in defaults if flag.startswith(prefixes)]


def _kept_flags(nvcc: Path, replaced: Sequence[Path]) -> list[str]:
    known, version, flags = _known_to(nvcc), nvcc_version(nvcc) or _NVCC_FOR_SM_90, []
    for library in replaced:
        for target in targets(library):
            gpu = target.major, target.minor
            if gpu in known and (target.major == 8 or version >= _NVCC_FOR_SM_90):
                flags.append(_flag(target))
            else:
                warnings.warn(
                    f"{library} has code for {target}, which {nvcc} can't compile. Machines with "
                    f"such a GPU now need a SYNCNORM_CACHE_DIR of their own.",
                    stacklevel=2,
                )
    return flags


def is_enough(library: Path, gpus: Sequence[Capability]) -> bool:
    """Whether it runs on the GPUs, or at least has all that TORCH_CUDA_ARCH_LIST asks for."""
    if not unserved(library, gpus):
        return True
    listed = set(_listed_flags())
    return bool(listed) and listed <= set(map(_flag, targets(library)))


def nvcc_problem(nvcc: Path, gpus: Sequence[Capability] = ()) -> str | None:
    """Why this nvcc is too old for the wanted GPUs, if it is."""
    version = nvcc_version(nvcc)
    if version is None or version >= _NVCC_FOR_SM_90:
        return None
    problem = (
        f"{nvcc} is version {version[0]}.{version[1]}, but syncnorm's kernels need nvcc 12.1 or "
        f"newer. Install a newer CUDA toolkit, and point CUDA_HOME at it."
    )
    if version < (12, 0):
        return problem
    if all("arch=compute_8" in flag for flag in _wanted_flags(nvcc, gpus)):
        return None
    return f"{problem} Or build only for GPUs before 9.0, with TORCH_CUDA_ARCH_LIST=8.0."


def build(
    nvcc: Path, folder: Path, gpus: Sequence[Capability] = (), replaced: Sequence[Path] = ()
) -> Path:
    """Build the kernel library in `folder`, and return its path.

    It is for TORCH_CUDA_ARCH_LIST, or else for `gpus`, or else for the default architectures. It
    also keeps the GPUs of the `replaced` libraries, which other machines may be using.
    """
    if problem := nvcc_problem(nvcc, gpus):
        raise BuildError(problem)
    name = library_name()
    # nvcc takes one program: not CXX's flags, nor a wrapper such as ccache before it.
    host_compiler = [word for word in cxx_command() if shutil.which(word)][-1]
    flags = dict.fromkeys([*_wanted_flags(nvcc, gpus), *_kept_flags(nvcc, replaced)])
    base = [str(nvcc), f"-ccbin={host_compiler}", *flags]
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
    title = f"CUDA kernels for {' '.join(flag.rpartition('=')[2] for flag in flags)}"
    sources = files_in(SOURCES, ".cu", ".cpp")
    return build_library(folder, name, sources, compiler, linker, title=title)
