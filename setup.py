"""Stage one of the build: compile the CUDA kernels, and ship the operators' sources.

Nothing here imports torch or needs a GPU. Stage two is syncnorm/_build/operators.py.
"""

import importlib
import shutil
import sys
import types
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py

ROOT = Path(__file__).resolve().parent

# Reach syncnorm._build without running syncnorm/__init__.py, which imports torch.
_package = types.ModuleType("syncnorm_build")
_package.__path__ = [str(ROOT / "syncnorm" / "_build")]
sys.modules[_package.__name__] = _package
kernels = importlib.import_module("syncnorm_build.kernels")
NVCC = importlib.import_module("syncnorm_build.toolchain").find_nvcc()


class BuildWithKernels(build_py):
    def run(self) -> None:
        super().run()
        package = ROOT / "syncnorm" if self.editable_mode else Path(self.build_lib, "syncnorm")
        # An earlier build's files must not ride along.
        shutil.rmtree(package / "lib", ignore_errors=True)
        if not self.editable_mode:
            shutil.rmtree(package / "csrc", ignore_errors=True)
            shutil.copytree(ROOT / "csrc", package / "csrc")
        if NVCC is None:
            self.warn("nvcc was not found: syncnorm will run on the CPU only")
            return
        library = kernels.build(NVCC, ROOT / "build" / "kernels")
        (package / "lib").mkdir()
        shutil.copy2(library, package / "lib")


class KernelDistribution(Distribution):
    def has_ext_modules(self) -> bool:
        return NVCC is not None


class WheelForAnyPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    distclass=KernelDistribution,
    cmdclass={"build_py": BuildWithKernels, "bdist_wheel": WheelForAnyPython},
)
