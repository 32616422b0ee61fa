"""Launch plans cover every element and keep within each architecture's limits. Needs no GPU.

The checkers in plans/ compile the kernels for the host and run their threads one by one.
"""

import functools

import pytest

from tests.simulators.harness import DEVICES, Simulator

COMMON_SOURCES = ["emulator.cpp", "checked_buffer.cpp"]
SOURCES = {
    "batch_norm": ["batch_norm.cpp", "batch_norm/staged/plan.cpp"],
    "row_norm": [
        *("row_norm.cpp", "row_cases.cpp", "row_passes.cpp", "row_arrays.cpp", "row_kernels.cpp"),
        *("row_norm/plan.cpp", "row_norm/problem.cpp"),
    ],
}

pytestmark = [
    pytest.mark.parametrize("gpu", DEVICES),
    pytest.mark.parametrize("family", SOURCES),
]


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    simulator = Simulator("plans", tmp_path_factory.mktemp("plans"))
    build = functools.cache(
        lambda family: simulator.build(family, COMMON_SOURCES + SOURCES[family])
    )

    def run(name, family, gpu):
        build(family)
        return simulator.sweep(family, name, gpu)

    return run


def every_path(family, gpu):
    if family == "batch_norm":
        traversals = ["columns", "scalar columns", "folded columns"]
        traversals += ["planes", "scalar planes", "ragged planes", "ragged planes by rows"]
        reductions = {
            f"{split} {traversal}" for split in ("split", "unsplit") for traversal in traversals
        }
        if DEVICES[gpu].clusters[-1]:
            reductions.add("clustered columns")
        maps = {"map with a record", "map without a record", "map of uncovered elements"}
        return reductions | maps | {"uncovered elements", "short runs", "long runs"}
    clusters = zip((2, 4, 8), DEVICES[gpu].clusters, strict=True)
    ways = ["within a warp", "within a block", "reading twice"]
    ways += [f"in a cluster of {size}" for size, resident in clusters if resident]
    ways += [f"in chunks of {lanes}" for lanes in (1, 4, 8)]
    ways += [f"with {each}" for each in ("a gate", "groups", "a scaled add")]
    ways += ["with a scale", "with a uniform scale"]
    ways += ["in consecutive segments", "in interleaved segments"]
    passes = {f"{name} {way}" for name in ("forward", "backward") for way in ways}
    return passes | {"backward round the ring", "forward with a chunk more"}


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
