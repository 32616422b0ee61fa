"""`build`: compile now what the first use would need."""

import torch

from .. import _native
from .._build.cache import cache_folder
from .._build.toolchain import find_nvcc


def run(rebuild_kernels: bool) -> None:
    kernels = _native.find_kernels()
    # Without a GPU in sight, as in a container build, nvcc is the sign that kernels are wanted.
    wanted = torch.cuda.is_available() or (torch.version.cuda and find_nvcc())
    if rebuild_kernels or (kernels is None and wanted):
        kernels = _native.build_kernels(rebuild=rebuild_kernels)
    operators = _native.build_operators(kernels)
    fast_call = _native.build_fast_call()
    print(f"cache:     {cache_folder()}")
    print(f"kernels:   {kernels or 'not built; CPU only'}")
    print(f"operators: {operators}")
    print(f"fast call: {fast_call or 'not built; it needs Python.h, and saves a few µs a call'}")
