"""Compiles the kernels for the host, against shims of CUDA, and runs a simulator's sweeps."""

import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from syncnorm._build.sources import CSRC, files_in
from syncnorm._build.toolchain import cxx_command

HERE = Path(__file__).parent
FLAGS = [
    *("-std=c++20", "-Og", "-fno-strict-aliasing"),
    "-fsanitize=signed-integer-overflow,integer-divide-by-zero,shift",
    "-fsanitize-undefined-trap-on-error",  # needs no runtime library
    "-U_FORTIFY_SOURCE",  # it forbids a fiber's jump to another stack
    *("-D__CUDACC__", "-include", "cuda_runtime.h"),  # as nvcc does
]

# What no macro can turn into host code.
REWRITES = {
    "__noinline__": "",
    r"extern __shared__ (\w+) (\w+)\[\];": r"\1* \2 = static_cast<\1*>(dynamic_shared_memory());",
    r"__shared__ (\w+) (\w+);": r"\1& \2 = *static_cast<\1*>(static_shared_memory(sizeof(\1)));",
    r'asm volatile\("st\.global\.v4\.b32 [^"]*"[^;]*;': "store_vector(words, target);",
    r'asm volatile\("" :.*?\);': "",
}


class Device(NamedTuple):
    multiprocessors: int
    shared_kib: int  # the most for one block, from NVIDIA's tuning guide for the architecture
    clusters: tuple[int, int, int] = (0, 0, 0)  # resident at once, of 2, 4 and 8 blocks


# The counts of clusters are typical ones: they vary from chip to chip.
DEVICES = {
    "sm_80-A100": Device(108, 163),
    "sm_89-L4": Device(58, 99),
    "sm_90-H100": Device(132, 227, (66, 32, 16)),
    "sm_90-slice": Device(16, 227, (8, 3, 0)),  # a partition with no room for the largest cluster
    "sm_100-B200": Device(148, 227, (74, 36, 16)),
}


class Simulator:
    """The programs of one simulator, `plans`, `on_chip` or `streams`, built in `folder`."""

    def __init__(self, name, folder):
        self.folder = folder
        shutil.copytree(CSRC / "kernels", folder, dirs_exist_ok=True)
        for path in files_in(folder, ".cu", ".cuh"):
            text = path.read_text()
            for pattern, replacement in REWRITES.items():
                text = re.sub(pattern, replacement, text)
            path.write_text(text)
        for overlay in ("shims", name):
            shutil.copytree(HERE / overlay, folder, dirs_exist_ok=True)
        for path in HERE.glob("checker.*"):
            shutil.copy(path, folder)

    def build(self, program, sources, *, optimised=()):
        """Sources are relative to csrc/kernels or to the simulator. Each is compiled once."""

        def compiled(source):
            target = self.folder / f"{source}.o"
            if not target.exists():
                options = [*FLAGS, f"-I{self.folder}", *(["-O2"] if source in optimised else [])]
                files = ["-x", "c++", "-c", self.folder / source, "-o", target]
                subprocess.run([*cxx_command(), *options, *files], check=True)
            return target

        with ThreadPoolExecutor(4) as pool:
            objects = list(pool.map(compiled, ["checker.cpp", *sources]))
        subprocess.run(
            [*cxx_command(), *objects, "-pthread", "-o", self._path(program)], check=True
        )

    def sweep(self, program, name, gpu):
        """Runs one of a program's sweeps, and returns the paths of the kernels that it reached."""
        device, seed = DEVICES[gpu], list(DEVICES).index(gpu)
        numbers = (seed, device.multiprocessors, device.shared_kib * 1024, *device.clusters)
        command = [self._path(program), name, *map(str, numbers)]
        result = subprocess.run(command, capture_output=True, text=True, timeout=600)
        assert result.returncode == 0, result.stderr
        return {line.partition(":")[0] for line in result.stdout.splitlines()}

    def _path(self, program):
        return self.folder / f"check_{program}"
