"""`build`: compile now what the first use would need."""

from pathlib import Path

import torch

from .. import _native
from .._build import fatbin, gpus
from .._build.cache import cache_folder
from .._build.toolchain import BuildError, find_nvcc, say


def run(*, rebuild_kernels: bool, for_this_machine: bool) -> None:
    kernels = _kernels(rebuild_kernels, for_this_machine)
    operators = _native.build_operators(kernels)
    fast_call = _native.build_fast_call()
    print(f"cache:     {cache_folder()}")
    print(f"kernels:   {fatbin.describe(kernels) if kernels else 'not built; CPU only'}")
    print(f"operators: {operators}")
    print(f"fast call: {fast_call or 'not built; it needs Python.h, and saves a few µs a call'}")


def _kernels(rebuild: bool, for_this_machine: bool) -> Path | None:
    library, present = _native.find_kernels(), _native.visible_gpus()
    if for_this_machine and present and not gpus.supported(present):
        raise BuildError(
            f"the kernels need a GPU of sm_80 or newer, but this machine has "
            f"{gpus.names(sorted(set(present)))}. To run on the CPU, set CUDA_VISIBLE_DEVICES=''."
        )
    # Without a GPU in sight, as in a container build, nvcc is the sign that kernels are wanted.
    wanted = present or (not for_this_machine and torch.version.cuda and find_nvcc())
    if rebuild or (wanted and _native.lacks_kernels(present)):
        if library and (unserved := fatbin.unserved(library, present)):
            say(f"{library} has no code for this machine's {gpus.names(unserved)}")
        library = _native.build_kernels(present, rebuild=rebuild)
    if library and (unserved := fatbin.unserved(library, present)):
        say(
            f"the kernels won't run on this machine's {gpus.names(unserved)}, which "
            f"TORCH_CUDA_ARCH_LIST leaves out. Unset it and run `python -m syncnorm build`."
        )
    return library
