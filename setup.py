"""Compile the CUDA kernels if there is an nvcc, and the operators if there is a torch.

pip hides the user's torch unless it is given --no-build-isolation. The operators' sources always
ship too, for any other torch. Nothing here needs a GPU.
"""

import importlib
import importlib.util
import os
import shutil
import sys
import types
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py

ROOT = Path(__file__).resolve().parent

# Reach the build's modules without running syncnorm/__init__.py, which imports torch.
_package = types.ModuleType("syncnorm_source")
_package.__path__ = [str(ROOT / "syncnorm")]
sys.modules[_package.__name__] = _package
gpus = importlib.import_module("syncnorm_source._build.gpus")
kernels = importlib.import_module("syncnorm_source._build.kernels")
toolchain = importlib.import_module("syncnorm_source._build.toolchain")

NVCC = toolchain.find_nvcc()
# `make wheel` sets this. An ordinary install can do without them, as the first use compiles them.
NEEDS_OPERATORS = os.environ.get("SYNCNORM_REQUIRE_OPERATORS") == "1"
TRIES_OPERATORS = NEEDS_OPERATORS or importlib.util.find_spec("torch") is not None


def add_operators(folder: Path, kernel_library: Path | None) -> None:
    """They come through the cache, which may have them already."""
    native = importlib.import_module("syncnorm_source._native")
    if native.find_operators(kernel_library) is None:
        toolchain.cxx_command()  # the next line's error would advise making a wheel
    libraries = [native.build_operators(kernel_library), native.build_fast_call()]
    for library in filter(None, libraries):
        shutil.copy2(library, folder)
    native.operators.write_record(folder, kernel_library, fast_call=libraries[1])


def build_kernels(nvcc: Path) -> Path:
    try:
        library: Path = kernels.build(nvcc, ROOT / "build" / "kernels", gpus.from_driver())
    except toolchain.BuildError as error:
        # In an editable install, setuptools would pass over any other exception.
        sys.exit(f"syncnorm could not compile its CUDA kernels: {error}")
    return library


class BuildWithLibraries(build_py):
    def run(self) -> None:
        super().run()
        package = ROOT / "syncnorm" if self.editable_mode else Path(self.build_lib, "syncnorm")
        kernel_library = build_kernels(NVCC) if NVCC else None
        # An earlier build's files must not ride along.
        shutil.rmtree(package / "lib", ignore_errors=True)
        (package / "lib").mkdir()
        if kernel_library is None:
            self.warn("nvcc was not found: syncnorm will run on the CPU only")
        else:
            shutil.copy2(kernel_library, package / "lib")
        if self.editable_mode:
            return
        shutil.rmtree(package / "csrc", ignore_errors=True)
        shutil.copytree(ROOT / "csrc", package / "csrc")
        try:
            if TRIES_OPERATORS:
                add_operators(package / "lib", kernel_library)
        except (toolchain.BuildError, ImportError) as error:
            if NEEDS_OPERATORS:
                sys.exit(f"syncnorm could not compile its operators: {error}")
            self.warn(f"the operators are left to the first use: {error}")


class NativeDistribution(Distribution):
    def has_ext_modules(self) -> bool:
        return NVCC is not None or TRIES_OPERATORS


class WheelForAnyPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    distclass=NativeDistribution,
    cmdclass={"build_py": BuildWithLibraries, "bdist_wheel": WheelForAnyPython},
)
