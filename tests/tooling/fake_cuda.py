"""Stand-ins for nvcc and nvidia-smi, so that tests of the build compile no kernels."""

import re
import struct
import sys
from pathlib import Path


def write_program(path, script):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return path


def write_library(path, targets):
    """A fat binary's headers for targets such as "sm_90 compute_90", and no code."""
    entries = b"".join(
        struct.pack("<H2xIQ12xI", 2 if kind == "sm" else 1, 32, 0, int(number))
        for kind, number in re.findall(r"(sm|compute)_(\d+)", targets)
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(entries)) + entries)


def write_nvcc(home, version="13.0", knows=(80, 86, 89, 90, 100, 120), links=None):
    """Its library names the targets that it was given, or is a copy of `links`."""
    link = f'cp "{links}" "$output"' if links else f'"{sys.executable}" -S "{__file__}" "$@"'
    script = f"""for output; do :; done
case "$*" in
  --version) echo "Cuda compilation tools, release {version}, V{version}.76" ;;
  --list-gpu-arch) printf 'compute_%s\\n' {" ".join(map(str, knows))} ;;
  *" -shared "*) {link} ;;
  *) : > "$output" ;;
esac"""
    return write_program(home / "bin/nvcc", script)


def write_nvidia_smi(folder, *capabilities):
    write_program(folder / "nvidia-smi", "\n".join(f"echo {each}" for each in capabilities))


if __name__ == "__main__":
    write_library(Path(sys.argv[-1]), " ".join(re.findall(r",code=(\w+)", " ".join(sys.argv))))
