"""The folder of built libraries, shared by every process that can see it."""

import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from .toolchain import BuildError, say


def cache_folder() -> Path:
    if chosen := os.environ.get("SYNCNORM_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "syncnorm")


def cached(
    name: str, build: Callable[[Path], Path], *, serves: Callable[[Path], bool] = lambda _: True
) -> Path:
    """Return the cache's library `name`, calling `build(scratch_folder)` unless one there `serves`.

    Of many processes, one builds and the others wait. The lock is the operating system's, so it
    dies with its holder, and the library appears by a rename, so it is never seen half-written.
    """
    folder = cache_folder()
    library = folder / name
    if os.path.isfile(library) and serves(library):
        return library
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / f"{name}.lock"):
            if not (library.is_file() and serves(library)):
                _build_into(library, build)
    except OSError as error:
        raise BuildError(
            f"syncnorm could not build in {folder} ({error}). "
            f"Set SYNCNORM_CACHE_DIR to a folder that you can write to."
        ) from error
    return library


def _build_into(library: Path, build: Callable[[Path], Path]) -> None:
    say(f"building {library} (once; a minute or more)")
    prefix = f"{library.name}.build-"
    for abandoned in library.parent.glob(f"{prefix}*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    # A fresh folder each time, because a killed build's compilers may still be writing to theirs.
    with tempfile.TemporaryDirectory(prefix=prefix, dir=library.parent) as scratch:
        build(Path(scratch)).replace(library)
