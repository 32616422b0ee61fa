"""Finding the compilers, and running ninja."""

import contextlib
import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Iterable
from pathlib import Path

PROGRESS_SECONDS = 10.0


class BuildError(RuntimeError):
    """Native code could not be built. The message says how to mend that."""


def say(news: str) -> None:
    """In one write, since two libraries may be building at once."""
    print(f"syncnorm: {news}\n", end="", file=sys.stderr, flush=True)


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
            f"the C++ compiler {command[0]!r} was not found. Install g++ 11 or newer "
            f"(`apt install g++`) or set CXX."
        )
    return command


def build_library(
    folder: Path,
    name: str,
    sources: list[Path],
    compiler: list[str],
    linker: list[str],
    libraries: Iterable[str] = (),
    *,
    title: str,
) -> Path:
    """Compile the sources and link them into `folder / name`, through ninja.

    `title` names the library in the lines that show the progress.
    """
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
    status, output = _run_ninja([program, *jobs], folder, title, steps=len(objects) + 1)
    if status != 0:
        raise BuildError(f"building {name} failed:\n{output}")
    return folder / name


def _run_ninja(command: list[str], folder: Path, title: str, steps: int) -> tuple[int, str]:
    """Reports by the clock, since one step can take minutes, and in whole lines, to suit a log."""
    log, start = folder / "ninja.log", time.monotonic()
    environment = os.environ | {"NINJA_STATUS": "[%f/%t] "}
    with (
        log.open("w") as file,
        subprocess.Popen(command, cwd=folder, env=environment, stdout=file, stderr=file) as ninja,
    ):
        while True:
            with contextlib.suppress(subprocess.TimeoutExpired):
                ninja.wait(PROGRESS_SECONDS)
            output, seconds = log.read_text(errors="replace"), time.monotonic() - start
            if ninja.returncode is not None:
                break
            counts = re.findall(r"^\[(\d+/\d+)\]", output, re.MULTILINE) or [f"0/{steps}"]
            say(f"{title}: {counts[-1].replace('/', ' of ')} steps done after {seconds:.0f} s")
    if ninja.returncode == 0:
        say(f"{title}: built in {seconds:.0f} s")
    return ninja.returncode, output
