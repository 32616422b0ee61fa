"""Launch plans cover every element and keep within each architecture's limits. Needs no GPU.

The checkers in tests/plans compile the kernels for the host and run their threads one by one.
"""

import functools
import re
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest

from syncnorm._build.sources import CSRC, files_in
from syncnorm._build.toolchain import cxx_command

CHECKERS = Path(__file__).with_name("plans")
FLAGS = [
    *("-std=c++20", "-Og", "-fno-strict-aliasing"),
    "-fsanitize=signed-integer-overflow,integer-divide-by-zero,shift",
    "-fsanitize-undefined-trap-on-error",  # needs no runtime library
]
COMMON_SOURCES = ["checker.cpp", "emulator.cpp", "watched_buffer.cpp"]
SOURCES = {
    "batch_norm": ["batch_norm.cpp", "batch_norm/staged/plan.cpp"],
    "row_norm": [
        *("row_norm.cpp", "row_arrays.cpp", "row_kernels.cpp"),
        *("row_norm/plan.cpp", "row_norm/problem.cpp"),
    ],
}


class Device(NamedTuple):
    multiprocessors: int
    shared_kib: int  # the most for one block, from NVIDIA's tuning guide for the architecture
    clusters: tuple[int, int, int] = (0, 0, 0)  # resident at once, of 2, 4 and 8 blocks


# The counts of clusters are typical ones: they vary from chip to chip.
DEVICES = {
    "sm_80-A100": Device(108, 163),
    "sm_89-L4": Device(58, 99),
    "sm_90-H100": Device(132, 227, (66, 32, 16)),
    "sm_90-slice": Device(16, 227, (8, 3, 0)),  # a partition with no room for the largest cluster
    "sm_100-B200": Device(148, 227, (74, 36, 16)),
}

pytestmark = [
    pytest.mark.parametrize("gpu", DEVICES),
    pytest.mark.parametrize("family", SOURCES),
]


def gather_sources(folder):
    """The kernels, less what no macro can hide from a host compiler, with the checkers on top."""
    shutil.copytree(CSRC / "kernels", folder, dirs_exist_ok=True)
    for path in files_in(folder, ".cu", ".cuh"):
        text = path.read_text().replace("extern __shared__", "extern")
        path.write_text(re.sub(r'asm volatile\("" :.*?\);', "", text))
    for overlay in (CHECKERS / "shims", CHECKERS):
        shutil.copytree(overlay, folder, dirs_exist_ok=True)


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    """Runs one of a checker's sweeps, and returns the paths of the kernels that it reached."""
    folder = tmp_path_factory.mktemp("plans")
    gather_sources(folder)

    @functools.cache
    def compiled(source):
        target = folder / f"{source}.o"
        command = [*cxx_command(), *FLAGS, f"-I{folder}", "-c", folder / source, "-o", target]
        subprocess.run(command, check=True)
        return target

    @functools.cache
    def checker(family):
        objects = map(compiled, COMMON_SOURCES + SOURCES[family])
        subprocess.run([*cxx_command(), *objects, "-o", folder / family], check=True)
        return folder / family

    def run(name, family, gpu):
        device, seed = DEVICES[gpu], list(DEVICES).index(gpu)
        numbers = (seed, device.multiprocessors, device.shared_kib * 1024, *device.clusters)
        command = [checker(family), name, *map(str, numbers)]
        result = subprocess.run(command, capture_output=True, text=True, timeout=600)
        assert result.returncode == 0, result.stderr
        return {line.partition(":")[0] for line in result.stdout.splitlines()}

    return run


def every_path(family, gpu):
    if family == "batch_norm":
        walks = ["columns", "scalar columns", "folded columns"]
        walks += ["planes", "scalar planes", "ragged planes", "ragged planes by rows"]
        reductions = {f"{split} {walk}" for split in ("split", "unsplit") for walk in walks}
        if DEVICES[gpu].clusters[-1]:
            reductions.add("clustered columns")
        return reductions | {"uncovered elements", "short runs", "long runs"}
    clusters = zip((2, 4, 8), DEVICES[gpu].clusters, strict=True)
    ways = ["within a warp", "within a block", "reading twice"]
    ways += [f"in a cluster of {size}" for size, resident in clusters if resident]
    ways += [f"in chunks of {lanes}" for lanes in (1, 4, 8)]
    passes = {f"{name} {way}" for name in ("forward", "backward") for way in ways}
    return passes | {"backward round the ring"}


def test_every_element_is_visited_once(sweep, family, gpu):
    assert sweep("coverage", family, gpu) >= every_path(family, gpu)


def test_launches_keep_within_the_limits(sweep, family, gpu):
    assert sweep("limits", family, gpu) >= every_path(family, gpu)


def test_huge_shapes_overflow_nothing(sweep, family, gpu):
    longest_loops = {
        "batch_norm": {"split folded columns", "split ragged planes", "split scalar planes"},
        "row_norm": {"forward reading twice", "backward reading twice", "backward round the ring"},
    }
    assert sweep("huge", family, gpu) >= longest_loops[family]
