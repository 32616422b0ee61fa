"""Batch norm's and group norm's kernels run on simulated GPUs. Needs no real one.

on_chip/ compiles the kernels for the host, and runs all their threads at once as fibers, in a
seeded random order. Memory is sequentially consistent there, which a GPU's is not.
"""

import pytest

from tests.simulators.harness import DEVICES, HERE, Simulator

KERNELS = ["on_chip/backward.cu", "on_chip/forward.cu", "comm/peer_exchange.cu"]
KERNELS += ["on_chip/plan.cpp", "on_chip/choice.cpp"]
KERNELS += ["staged/parameter_gradients.cu", "staged/data_gradient.cu", "staged/output.cu"]
KERNELS += ["staged/statistics.cu", "staged/plan.cpp"]
GROUP_KERNELS = [f"group_norm/{name}" for name in ("backward.cu", "forward.cu")]
GROUP_KERNELS += ["group_norm/plan.cpp", "group_norm/choice.cpp"]
SCHEDULER = ["block.cpp", "checker.cpp", "fiber.cpp"]  # where the time goes

TRAVERSALS = ["columns", "folded columns", "small planes", "planes", "ragged planes"]
CACHINGS = ["fetched at once", "fetched in rounds", "prefetching"]
REDUCTIONS = ["one part", "all gather", "two hops"]
DIRECTIONS = ["forward", "backward"]
ACTIVATIONS = ["none", "relu", "leaky_relu", "silu", "relu6", "hardswish", "gelu", "gelu_tanh"]
FUSIONS = {f"{name} {how} a residual" for name in ACTIVATIONS for how in ("with", "without")}
FUSIONS |= {"from input", "from input and residual", "from input and output", "from output"}
STAGED_TRAVERSALS = {"scalar columns", "vector columns", "folded columns", "small planes"}
STAGED_TRAVERSALS |= {"scalar planes", "vector planes", "ragged planes", "ragged planes by rows"}


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    simulator = Simulator("on_chip", tmp_path_factory.mktemp("on_chip"))
    sources = [f"batch_norm/{name}" for name in KERNELS] + GROUP_KERNELS
    sources += sorted(path.name for path in HERE.glob("on_chip/*.cpp"))
    simulator.build("on_chip", sources, optimised=SCHEDULER)
    return lambda name, gpu="sm_90-H100": simulator.sweep("on_chip", name, gpu)


def test_every_path_gives_the_reference_values(sweep):
    paths = {
        f"{way} {order}, {kind}" for way in DIRECTIONS for order in TRAVERSALS for kind in CACHINGS
    }
    paths -= {f"{way} folded columns, prefetching" for way in DIRECTIONS}  # they are one group
    paths |= {
        f"{order}, merged {how}" for order in TRAVERSALS[:3] for how in ("in warps", "in memory")
    }
    paths |= {f"{order}, {reduction}" for order in TRAVERSALS for reduction in REDUCTIONS}
    paths |= {f"{order}, partial last group" for order in TRAVERSALS if order != "folded columns"}
    assert (paths | FUSIONS) - sweep("values") == set()


def test_the_stages_give_the_reference_values(sweep):
    assert sweep("stages") >= {"columns", "planes", "a shortcut's gradient", *FUSIONS}


def test_the_stages_give_the_reference_values_with_a_sample_scale(sweep):
    paths = STAGED_TRAVERSALS | {f"{name} with a residual" for name in ACTIVATIONS[:4]}
    paths |= {"from input", "from input and residual", "from input and output"}
    assert sweep("scaled stages") >= {*paths, "samples that aren't whole vectors"}


def test_the_stages_give_the_reference_values_whatever_the_padding_holds(sweep):
    paths = {"one kernel", "two kernels", "uncovered elements", "a shortcut's gradient"}
    paths |= {"0 positions", "1 positions", "padding", "no padding", "a misaligned mask"}
    assert sweep("masked stages") >= paths | STAGED_TRAVERSALS | FUSIONS


def test_activations_are_accurate_over_all_of_float32_and_agree_with_torch_at_its_edges(sweep):
    assert sweep("activations") == {"any"}


def test_bits_do_not_depend_on_how_many_blocks_are_resident(sweep):
    cachings = {f"{way} {kind}" for way in DIRECTIONS for kind in CACHINGS}
    assert sweep("stealing") >= {*REDUCTIONS, *cachings}


def test_ranks_agree_whichever_route_each_takes(sweep):
    assert sweep("peers") >= {*REDUCTIONS, "staged rank", "empty rank"}


def test_only_the_finalizer_waits_for_a_late_rank_and_gets_the_same_bits(sweep):
    assert sweep("late rank") >= set(REDUCTIONS)


@pytest.mark.parametrize("fault", ["missing rank", "other width", "other tag", "non-finite value"])
def test_a_fault_shows_and_leaves_the_running_statistics(sweep, fault):
    assert sweep(fault) >= {"one part", "all gather"}


def test_a_step_back_of_the_clock_neither_ends_a_wait_nor_makes_it_endless(sweep):
    assert sweep("clock step") >= {"staged rank"}


def test_a_warp_writes_its_packets_without_gaps(sweep):
    assert sweep("contiguous packets") == {"any"}


def test_a_message_may_be_wider_than_a_workspace(sweep):
    assert sweep("wide exchange") == {"any"}


@pytest.mark.parametrize("gpu", DEVICES)
def test_chosen_plans_keep_within_the_limits(sweep, gpu):
    assert sweep("limits", gpu) >= {"columns", "planes", "huge", "no choice"}


def group_norm_paths(*own):
    shapes = ["whole vectors", "ragged", "one group", "one channel a group", "wide groups"]
    options = ["scale", "shift", "no gradient for the input", "no other gradient"]
    return {*ACTIVATIONS, *options} | {
        f"{way} {order}, {path}"
        for way in DIRECTIONS
        for order in ("columns", "planes")
        for path in (*shapes, "mixed dtypes", *own)
    }


def test_group_norm_in_one_launch_gives_the_reference_values_with_any_room(sweep):
    paths = group_norm_paths(
        *REDUCTIONS, "stolen parts", "waves", "partial last tile", "tiny planes"
    )
    for order in "columns", "planes":  # of the sums for the parameters' gradients
        paths |= {f"backward {order}, shares", f"backward {order}, shares stolen parts"}
    assert paths - sweep("group norm on chip") == set()


def test_group_norm_in_several_launches_gives_the_reference_values(sweep):
    paths = group_norm_paths("small planes", "scalar stages", "vector stages", "split")
    paths |= {f"{way} planes, runs of samples" for way in DIRECTIONS}
    assert paths - sweep("group norm as planned") == set()


@pytest.mark.parametrize("gpu", DEVICES)
def test_group_norm_launches_keep_within_the_limits(sweep, gpu):
    ways = {"one launch", "stages", "small planes"}
    assert sweep("group norm limits", gpu) >= ways | {f"huge {way}" for way in ways}
