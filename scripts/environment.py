"""Print the path of a Python that has syncnorm's dependencies and those of the given extras.

That is the Python that runs this, if it has them: nothing is then downloaded. Otherwise it is the
checkout's .venv, which is created and filled as needed. Uses the standard library alone.
"""

import argparse
import importlib.metadata
import importlib.util
import re
import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
VENV_PYTHON = ROOT / ".venv" / "bin" / "python"

# What a new .venv gets. An environment of the user's own may have any torch that syncnorm supports.
TESTED_TORCH = ("torch==2.14.1", "torchvision==0.29.1")

# The pip requirement for an nvcc to match torch, if a GPU is present and nvcc is not.
_MISSING_NVCC = """
from syncnorm import _native
gpus = _native.visible_gpus()
if gpus and _native.lacks_kernels(gpus) and not _native.find_nvcc():
    print(_native.nvcc_requirement() or "")
"""


def requirements(extras: list[str]) -> list[str]:
    # Python 3.10 has no TOML parser, and these are flat lists of strings.
    text = (ROOT / "pyproject.toml").read_text()
    lists = dict(re.findall(r"^(\w+) = \[(.*?)\]$", text, re.MULTILINE | re.DOTALL))
    return [entry for key in ("dependencies", *extras) for entry in lists[key].split('"')[1::2]]


def is_installed(requirement: str) -> bool:
    def numbers(version: str) -> list[int]:
        return [int(part) for part in re.findall(r"\d+", version.split("+")[0])]

    name, *constraint = re.split(r"([>=]=)", requirement)
    try:
        installed = numbers(importlib.metadata.version(name))
    except importlib.metadata.PackageNotFoundError:
        return False
    if not constraint:
        return True
    wanted = numbers(constraint[1])
    return installed >= wanted if constraint[0] == ">=" else installed == wanted


def install(*packages: str) -> None:
    pip = subprocess.run([sys.executable, "-m", "pip", "install", *packages], stdout=sys.stderr)
    if pip.returncode != 0:
        sys.exit(f"could not install {', '.join(packages)} into {sys.prefix}")


def complete_own_venv(missing: list[str]) -> None:
    if missing and importlib.util.find_spec("torch"):
        # Unpinned, the newest torchvision would bring its own torch in place of this one.
        install(*missing, f"torch=={importlib.metadata.version('torch')}")
    elif missing:
        install(*missing, *TESTED_TORCH)
    if shutil.which("nvidia-smi"):
        probe = [sys.executable, "-c", _MISSING_NVCC]
        if nvcc := subprocess.check_output(probe, cwd=ROOT, text=True).strip():
            install(nvcc)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("extras", nargs="*")
    parser.add_argument(
        "--optional", nargs="*", default=[], help="packages to install only along with others"
    )
    arguments = parser.parse_args()
    missing = [entry for entry in requirements(arguments.extras) if not is_installed(entry)]
    if all(re.split("[>=]=", entry)[0] in arguments.optional for entry in missing):
        missing = []
    if Path(sys.prefix).resolve() == (ROOT / ".venv").resolve():
        complete_own_venv(missing)
    elif missing:
        print(f"{sys.executable} lacks {', '.join(missing)}; using .venv", file=sys.stderr)
        if not VENV_PYTHON.with_name("pip").exists():
            venv.create(ROOT / ".venv", symlinks=True, with_pip=True)
        sys.exit(subprocess.run([VENV_PYTHON, __file__, *sys.argv[1:]]).returncode)
    print(sys.executable)


if __name__ == "__main__":
    main()
