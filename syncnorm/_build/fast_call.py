"""The optional fast call path from Python into the operators: see csrc/python/fast_call.cpp."""

import sysconfig
from pathlib import Path

from .operators import TORCH_FACTS, TORCH_LIBRARIES, torch_compiler
from .sources import CSRC, digest, files_in
from .toolchain import build_library, cxx_command

_PYTHON_HEADERS = Path(sysconfig.get_path("include"))


def library_name() -> str:
    python_abi = str(sysconfig.get_config_var("SOABI"))
    return f"libsyncnorm_call-{digest(CSRC, *TORCH_FACTS, python_abi)}.so"


def has_python_headers() -> bool:
    return (_PYTHON_HEADERS / "Python.h").is_file()


def build(folder: Path) -> Path:
    """Build the library in `folder`, and return its path."""
    compiler = [*torch_compiler(), "-DSYNCNORM_WITH_PYTHON", f"-isystem{_PYTHON_HEADERS}"]
    commands = dict.fromkeys(files_in(CSRC / "python", ".cpp"), compiler)
    libraries = [*TORCH_LIBRARIES, "-ltorch_python"]
    return build_library(folder, library_name(), commands, [*cxx_command(), "-shared"], libraries)
