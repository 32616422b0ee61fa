"""Where the native sources are, and a digest that changes when they do."""

import hashlib
from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[1]

# A wheel holds csrc inside the package; a checkout holds it beside.
CSRC = PACKAGE / "csrc" if (PACKAGE / "csrc").is_dir() else PACKAGE.parent / "csrc"

# The libraries that setup.py built.
INSTALLED = PACKAGE / "lib"


def files_in(folder: Path, *suffixes: str) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.suffix in suffixes)


def digest(folder: Path, *facts: str) -> str:
    """Hash the sources under `folder` and `facts`, wherever the folder happens to lie."""
    state = hashlib.sha256(repr(facts).encode())
    for path in files_in(folder, ".h", ".cuh", ".cpp", ".cu"):
        state.update(f"\0{path.relative_to(folder).as_posix()}\0".encode())
        state.update(path.read_bytes())
    return state.hexdigest()[:16]
