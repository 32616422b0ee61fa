"""The one-launch batch norm kernels, run on simulated GPUs. Needs no real one.

tests/on_chip compiles the kernels for the host, and runs all their threads at once as fibers, in a
seeded random order. Memory is sequentially consistent there, which a GPU's is not.
"""

import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from syncnorm._build.sources import CSRC, files_in
from syncnorm._build.toolchain import cxx_command
from test_plans import CHECKERS, DEVICES, FLAGS

SIMULATOR = Path(__file__).with_name("on_chip")
KERNELS = ["on_chip/backward.cu", "on_chip/forward.cu", "peer_exchange.cu"]
KERNELS += ["on_chip/plan.cpp", "on_chip/choice.cpp"]
SCHEDULER = ["block.cpp", "checker.cpp", "fiber.cpp"]  # where the time goes

# What no macro can turn into host code.
REWRITES = {
    "__noinline__": "",
    r"extern __shared__ \w+ (\w+)\[\];": r"void* const \1 = dynamic_shared_memory();",
    r"__shared__ ([\w:]+) (\w+);": r"\1& \2 = *static_cast<\1*>(static_shared_memory(sizeof(\1)));",
    r'asm volatile\("st\.global\.v4\.b32 [^"]*"[^;]*;': "store_vector(words, target);",
}

WALKS = ["columns", "folded columns", "small planes", "planes", "ragged planes"]
STASHES = ["fetched at once", "fetched in rounds", "prefetching"]
MEETINGS = ["one part", "all gather", "two hops"]
DIRECTIONS = ["forward", "backward"]


def gather_sources(folder):
    shutil.copytree(CSRC / "kernels", folder, dirs_exist_ok=True)
    for path in files_in(folder, ".cu", ".cuh"):
        text = path.read_text()
        for pattern, replacement in REWRITES.items():
            text = re.sub(pattern, replacement, text)
        path.write_text(text)
    for shared in ("checker.h", "checker.cpp", "shims/cuda_runtime.h"):
        shutil.copy(CHECKERS / shared, folder)
    for overlay in (SIMULATOR / "shims", SIMULATOR):
        shutil.copytree(overlay, folder, dirs_exist_ok=True)


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    """Runs one of the simulator's sweeps, and returns the paths of the kernels that it reached."""
    folder = tmp_path_factory.mktemp("on_chip")
    gather_sources(folder)

    def compiled(source):
        options = [*FLAGS, f"-I{folder}", "-include", "intrinsics.h", "-U_FORTIFY_SOURCE"]
        options += ["-O2"] if source.name in SCHEDULER else []
        command = [*cxx_command(), *options, "-x", "c++", "-c", source, "-o", f"{source}.o"]
        subprocess.run(command, check=True)
        return f"{source}.o"

    sources = [folder / "batch_norm" / name for name in KERNELS] + sorted(folder.glob("*.cpp"))
    with ThreadPoolExecutor(4) as pool:
        objects = list(pool.map(compiled, sources))
    subprocess.run([*cxx_command(), *objects, "-o", folder / "simulator"], check=True)

    def run(name, gpu="sm_90-H100"):
        device, seed = DEVICES[gpu], list(DEVICES).index(gpu)
        numbers = (seed, device.multiprocessors, device.shared_kib * 1024, *device.clusters)
        command = [folder / "simulator", name, *map(str, numbers)]
        result = subprocess.run(command, capture_output=True, text=True, timeout=600)
        assert result.returncode == 0, result.stderr
        return {line.partition(":")[0] for line in result.stdout.splitlines()}

    return run


def test_every_path_gives_the_reference_values(sweep):
    paths = {f"{way} {walk}, {kind}" for way in DIRECTIONS for walk in WALKS for kind in STASHES}
    paths -= {f"{way} folded columns, prefetching" for way in DIRECTIONS}  # they are one group
    paths |= {f"{way} {walk}, overflowing" for way in DIRECTIONS for walk in WALKS[:3]}
    paths |= {f"{walk}, merged {how}" for walk in WALKS[:3] for how in ("in warps", "in memory")}
    paths |= {f"{walk}, {meeting}" for walk in WALKS for meeting in MEETINGS}
    paths |= {f"{walk}, partial last group" for walk in WALKS if walk != "folded columns"}
    paths |= {"from input", "from input and residual", "from input and output", "from output"}
    assert paths - sweep("values") == set()


def test_bits_do_not_depend_on_how_many_blocks_are_resident(sweep):
    stashes = {f"{way} {kind}" for way in DIRECTIONS for kind in [*STASHES, "overflowing"]}
    assert sweep("orphans") >= {*MEETINGS, *stashes}


def test_ranks_agree_whichever_route_each_takes(sweep):
    assert sweep("peers") >= {*MEETINGS, "staged rank", "empty rank"}


def test_only_the_clerk_waits_for_a_late_rank_and_gets_the_same_bits(sweep):
    assert sweep("late rank") >= set(MEETINGS)


@pytest.mark.parametrize("fault", ["missing rank", "other width", "other tag", "non-finite value"])
def test_a_fault_shows_and_leaves_the_running_statistics(sweep, fault):
    assert sweep(fault) >= {"one part", "all gather"}


def test_a_message_may_be_wider_than_a_station(sweep):
    assert sweep("wide exchange") == {"any"}


@pytest.mark.parametrize("gpu", DEVICES)
def test_chosen_plans_keep_within_the_limits(sweep, gpu):
    assert sweep("limits", gpu) >= {"columns", "planes", "huge", "no choice"}
