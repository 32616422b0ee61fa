"""This machine's GPUs, found without torch and without starting CUDA in this process."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterable

Capability = tuple[int, int]

OLDEST = (8, 0)


def supported(gpus: Iterable[Capability]) -> list[Capability]:
    """Each kind that the kernels can run on, once."""
    return sorted({gpu for gpu in gpus if gpu >= OLDEST})


def names(gpus: Iterable[Capability]) -> str:
    return " ".join(f"sm_{major}{minor}" for major, minor in gpus)


def from_driver() -> list[Capability]:
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "" or not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    output = subprocess.run(query, capture_output=True, text=True).stdout
    found = re.findall(r"^(\d+)\.(\d)$", output, re.MULTILINE)
    return [(int(major), int(minor)) for major, minor in found]
