"""Finding the compilers, and running ninja."""

import importlib.util
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Iterable
from pathlib import Path


class BuildError(RuntimeError):
    """Native code could not be built. The message says how to mend that."""


def find_nvcc() -> Path | None:
    """Look in CUDA_HOME, on PATH, in /usr/local/cuda, then among NVIDIA's pip packages."""
    if home := os.environ.get("CUDA_HOME"):
        candidates = [Path(home, "bin", "nvcc")]
    else:
        on_path = shutil.which("nvcc")
        candidates = [Path(on_path)] if on_path else []
        candidates.append(Path("/usr/local/cuda/bin/nvcc"))
    nvidia = importlib.util.find_spec("nvidia")
    for folder in (nvidia and nvidia.submodule_search_locations) or []:
        candidates += sorted(Path(folder).glob("cu*/bin/nvcc"), reverse=True)
    return next((path for path in candidates if path.is_file()), None)


def nvcc_version(nvcc: Path) -> tuple[int, int] | None:
    """None if it doesn't tell."""
    output = subprocess.run([nvcc, "--version"], capture_output=True, text=True, timeout=60).stdout
    release = re.search(r"release (\d+)\.(\d+)", output)
    return (int(release[1]), int(release[2])) if release else None


def cxx_command() -> list[str]:
    command = shlex.split(os.environ.get("CXX") or "c++")
    if shutil.which(command[0]) is None:
        raise BuildError(
            f"syncnorm compiles its operators against your torch, but the C++ compiler "
            f"{command[0]!r} was not found. Install g++ 11 or newer (`apt install g++`) or set "
            f"CXX; or run `python -m syncnorm build` on a machine that has one, and copy the "
            f"folder that it prints to SYNCNORM_CACHE_DIR here."
        )
    return command


def build_library(
    folder: Path,
    name: str,
    sources: list[Path],
    compiler: list[str],
    linker: list[str],
    libraries: Iterable[str] = (),
) -> Path:
    """Compile the sources and link them into `folder / name`, through ninja."""
    try:
        import ninja
    except ImportError:
        raise BuildError("syncnorm builds with ninja: run `pip install ninja`.") from None

    def quoted(command: Iterable[str]) -> str:
        return ninja.escape(shlex.join(command))

    folder.mkdir(parents=True, exist_ok=True)
    objects = [f"{source.parent.name}_{source.stem}.o" for source in sources]
    with (folder / "build.ninja").open("w") as file:
        writer = ninja.Writer(file, width=10_000)  # type: ignore[arg-type]
        writer.rule("compile", f"{quoted(compiler)} -MD -MF $out.d -c $in -o $out", "$in", "$out.d")
        writer.rule("link", f"{quoted(linker)} $in {quoted(libraries)} -o $out", "$out")
        for target, source in zip(objects, sources, strict=True):
            writer.build([target], "compile", [str(source)])
        writer.build([name], "link", objects)

    program = shutil.which("ninja", path=ninja.BIN_DIR) or shutil.which("ninja")
    if program is None:
        raise BuildError("the ninja program was not found: run `pip install -I ninja`.")
    jobs = ["-j", os.environ["MAX_JOBS"]] if os.environ.get("MAX_JOBS") else []
    result = subprocess.run(
        [program, *jobs], cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    if result.returncode != 0:
        raise BuildError(f"building {name} failed:\n{result.stdout}")
    return folder / name
