"""Ranks that are not at the same layer get an error that says so, and no false alarm otherwise."""

import contextlib
import copy
import functools
import os
import re
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import syncnorm
from syncnorm import _native
from syncnorm._exchange.layer_tags import with_tag
from tests.batch_norm.loops import (
    assert_follows,
    batch,
    joined_batch,
    loss_of,
    our_model,
    outcome,
    torch_model,
)
from tests.support import jobs
from tests.support.collectives import collectives_during

NAMES = ("left", "middle", "right")


def named_layers(rank, group=None, width=4, **options):
    layers = nn.ModuleDict({name: nn.BatchNorm1d(width, **options) for name in NAMES})
    return syncnorm.convert(layers, group).to(rank.device)


def new_input(rank, width=4, dtype=None):
    return torch.randn(3, width, device=rank.device, dtype=dtype, requires_grad=True)


def assert_untracked(layers):
    for layer in layers.values():
        fresh = nn.BatchNorm1d(layer.num_features).to(layer.weight)
        assert_close(layer.state_dict(), fresh.state_dict(), rtol=0, atol=0)


def error_of(rank, call, layers):
    """The CPU raises at once. A GPU raises in a call made after it has run the exchange."""

    def call_and_go_on():
        call()
        if rank.device.type == "cuda":
            torch.cuda.synchronize()
            layers["left"](new_input(rank, dtype=layers["left"].weight.dtype))

    with pytest.raises(RuntimeError, match="mixed the statistics") as error:
        call_and_go_on()
    return str(error.value)


def run_other_layers(rank, names, options):
    layers = named_layers(rank, **options)
    x = new_input(rank, dtype=options.get("dtype"))
    message = error_of(rank, lambda: layers[names[rank.index]](x), layers)
    assert_untracked(layers)
    layers["left"](x)
    assert layers["left"].num_batches_tracked == 1, "the error was not the end of it"
    return message


@pytest.mark.parametrize("options", [{}, {"momentum": None}, {"dtype": torch.float64}], ids=str)
def test_another_layer_on_one_rank_is_named_before_it_does_damage(ranks, options):
    messages = ranks.run(run_other_layers, ["left"] * 3 + ["right"], options)
    template = "of layer '{}' while {} of the group's 4 ranks ran the forward of layer '{}'"
    assert all(template.format("left", 1, "right") in message for message in messages[:3])
    assert template.format("right", 3, "left") in messages[3]


def test_each_of_three_layers_is_named_by_its_rank(ranks):
    names = [*NAMES, "left"]
    for name, message in zip(names, ranks.run(run_other_layers, names, {}), strict=True):
        assert f"This rank ran the forward of layer '{name}' while other ranks" in message


def run_other_backward(rank, skips):
    layers, x = named_layers(rank), new_input(rank)
    losses = {name: loss_of(layer(x)) for name, layer in layers.items()}
    call = losses["left"].backward
    if rank.index == 1:
        call = (lambda: layers["left"](x)) if skips else losses["right"].backward
    message = error_of(rank, call, layers)
    assert layers["left"].num_batches_tracked == 1
    return message


@pytest.mark.parametrize(
    ("skips", "place"), [(False, "backward of layer 'right'"), (True, "forward of layer 'left'")]
)
def test_a_backward_that_meets_another_exchange_is_named(ranks, skips, place):
    for message in ranks.run(run_other_backward, skips):
        assert "backward of layer 'left'" in message
        assert place in message


def run_downstream(rank, dtype):
    alone = [rank.group([index]) for index in range(4)][rank.index]
    layers, later = named_layers(rank), named_layers(rank, alone, dtype=dtype)
    x = new_input(rank)
    # A first call loads kernels and sets NCCL up, which waits for the device.
    named_layers(rank, alone, dtype=dtype)["left"](named_layers(rank)["left"](x).to(dtype))
    torch.cuda._sleep(1)
    torch.cuda.synchronize()

    outputs = []

    def call():
        torch.cuda._sleep(500_000_000)  # the host runs ahead, as it does in training
        outputs.append(later["left"](layers["left" if rank.index else "right"](x).to(dtype)))

    error_of(rank, call, layers)
    assert outputs, "the host saw the mismatch too early for this test"
    assert_untracked(later)


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", ["cuda"], indirect=True)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_layers_that_run_before_the_host_knows_track_nothing(ranks, dtype):
    assert ranks.run(run_downstream, dtype) == [None] * 4


def run_partly_named(rank):
    model = torch_model()
    for block in model:
        syncnorm.convert(block[1])  # a layer by itself has no name
    if rank.index % 2:
        syncnorm.convert(model)
        syncnorm.convert(nn.ModuleDict({f"wrapper {rank.index}": model}))  # the first name stays
    loss_of(model.to(rank.device)(batch(rank.index).to(rank.device))).backward()
    return outcome(model)


def debugging(seconds=60):
    return mock.patch.dict(os.environ, SYNCNORM_DEBUG="1", SYNCNORM_DEBUG_TIMEOUT=str(seconds))


def run_partly_named_and_count(rank, debug):
    with debugging() if debug else contextlib.nullcontext():
        collectives, result = collectives_during(lambda: run_partly_named(rank))
    assert collectives == ["c10d::allreduce_"] * 4
    return result


@pytest.mark.parametrize("debug", [False, True])
def test_ranks_that_agree_raise_no_alarm_whichever_have_names(ranks, debug):
    reference = torch_model().double()
    loss_of(reference(joined_batch())).backward()
    assert_follows(ranks.run(run_partly_named_and_count, debug), reference)


@pytest.mark.parametrize("ranks_in_all", [2, 1000, 8192, 100_003])
def test_many_ranks_raise_no_alarm_and_hide_no_mismatch(ranks_in_all):
    _native.load()
    largest = 2**20 - 1
    messages = with_tag(torch.zeros(0).double(), largest).repeat(ranks_in_all, 1)
    torch.ops.syncnorm.batch_norm_check_tags(messages.cumsum(0)[-1], largest)
    if ranks_in_all <= 8192:
        messages[-1] = with_tag(torch.zeros(0).double(), largest - 2)
        with pytest.raises(RuntimeError, match="mixed the statistics"):
            torch.ops.syncnorm.batch_norm_check_tags(messages.cumsum(0)[-1], largest)


def run_fault(rank, fault):
    """Global rank 2 is at fault, in a group that leaves out rank 0."""
    group = dist.new_group([1, 2, 3])
    if rank.index == 0:
        return None
    faulty = rank.index == 2
    width = 5 if faulty and fault == "has another width" else 4
    layers, x = named_layers(rank, group, width), new_input(rank, width)
    dist.barrier(group)
    loss = loss_of(named_layers(rank, group)["middle"](new_input(rank)))
    steps = [loss.backward] if fault == "skips a backward" and not faulty else []
    steps += [lambda name=name: layers[name](x) for name in NAMES]
    if faulty and fault == "skips a layer":
        del steps[0]
    if faulty and fault == "has a layer in eval":
        layers["left"].eval()
    if faulty and fault == "is in eval":
        layers.eval()
    if faulty and fault == "has run out of data":
        steps = []
    never_comes = fault in ("is in eval", "has run out of data")
    try:
        with debugging(3 if never_comes else 60):
            for step in steps:
                step()
    except RuntimeError as error:
        return str(error)
    finally:
        assert_untracked(layers)
    return None


LEFT = "at the forward of layer 'left' (4 channels)"
ABSENT = "no exchange within 3 s"


@pytest.mark.parametrize(
    ("fault", "others", "faulty"),
    [
        ("skips a layer", LEFT, "at the forward of layer 'middle' (4 channels)"),
        ("skips a backward", "at the backward of layer 'middle' (4 channels)", LEFT),
        ("has another width", LEFT, "at the forward of layer 'left' (5 channels)"),
        ("has a layer in eval", LEFT, "at the forward of layer 'middle' (4 channels)"),
        ("is in eval", LEFT, ABSENT),
        ("has run out of data", LEFT, ABSENT),
    ],
)
def test_the_debug_switch_names_the_layer_and_the_rank(ranks, fault, others, faulty):
    messages = ranks.run(run_fault, fault)
    assert [message is None for message in messages] == [True, False, faulty == ABSENT, False]
    for message in filter(None, messages):
        assert f"ranks 1, 3: {others}" in message
        assert f"rank 2: {faulty}" in message


def run_compiled_fault(rank):
    layers, x = named_layers(rank, dist.new_group()), new_input(rank)
    torch.compiler.reset()
    forward = torch.compile(lambda layer: layer(x), backend="aot_eager", fullgraph=True)
    for layer in layers.values():
        forward(layer)
    with debugging(), pytest.raises(RuntimeError, match="not at the same exchange") as error:
        forward(layers["left" if rank.index else "right"])
    return str(error.value)


def test_the_debug_switch_reaches_a_model_that_is_compiled_already(ranks):
    for message in ranks.run(run_compiled_fault):
        assert f"ranks 1, 2, 3: {LEFT}" in message
        assert "rank 0: at the forward of layer 'right'" in message


def run_with_timeout(rank, text):
    with debugging(text), pytest.raises(ValueError, match="SYNCNORM_DEBUG_TIMEOUT") as error:
        our_model(rank)(batch(rank.index).to(rank.device))
    return str(error.value)


@pytest.mark.parametrize("text", ["soon", "0", "nan"])
def test_a_bad_timeout_is_named(ranks, text):
    assert all(repr(text) in message for message in ranks.run(run_with_timeout, text))


def run_faulty_job(fault, device, folder, **variables):
    program = jobs.ROOT / "tests/distributed/faulty_job.py"
    command = [sys.executable, program, fault, folder / "store"]
    variables |= {"WORLD_SIZE": 2}
    variables |= {"TORCH_NCCL_DUMP_ON_TIMEOUT": 0, "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": 100}
    results = jobs.run_together([(command, variables | {"RANK": each}) for each in (0, 1)], device)
    for status, output in results:
        assert status != 0
        assert "finished step 1" in output, output
        assert "finished step 4" not in output
    return [output for _, output in results]


def test_a_job_that_swaps_two_layers_ends_with_their_names(device, tmp_path):
    reports = [
        line
        for output in run_faulty_job("swaps", device, tmp_path)
        for line in output.splitlines()
        if "mixed the statistics" in line
    ]
    assert reports
    assert all("layer 'left'" in line and "layer 'right'" in line for line in reports)


@pytest.mark.parametrize("debug", ["0", "1"])
def test_a_dead_rank_ends_the_job(device, debug, tmp_path):
    survivor, _ = run_faulty_job("dies", device, tmp_path, SYNCNORM_DEBUG=debug)
    if debug == "1":
        assert f"rank 0: {LEFT}" in survivor
        assert "rank 1: no exchange within 2 s" in survivor
    elif device == "cpu":
        assert "the exchange failed in the forward of layer 'left'" in survivor
    else:
        assert "NCCL" in survivor


def call_two_models(rank, make_second, has_own_model, compiled):
    """Ranks 0 and 1 call the first model first, and the others the second."""
    group, name = dist.new_group(), f"bn {make_second} {has_own_model} {compiled}"

    def new_model():
        return syncnorm.convert(nn.ModuleDict({name: nn.BatchNorm1d(4)}), group).to(rank.device)

    if has_own_model and rank.index == 2:
        new_model()
    first = new_model()
    second = new_model() if make_second == "converted" else copy.deepcopy(first)
    torch.compiler.reset()
    calls = [
        functools.partial(torch.compile(layer, backend="aot_eager") if compiled else layer, x)
        for layer, x in ((first[name], new_input(rank)), (second[name], new_input(rank) + 100))
    ]

    def call_all(calls):
        for call in calls:
            call()

    with debugging():
        with pytest.raises(RuntimeError, match="not at the same exchange") as error:
            call_all(calls if rank.index < 2 else calls[::-1])
        if not has_own_model:
            assert_untracked(first)
            assert_untracked(second)
            call_all(calls * 2)
    return str(error.value)


@pytest.mark.parametrize(
    ("make_second", "has_own_model", "compiled"),
    [
        ("converted", False, False),
        ("copied", False, False),
        ("converted", True, False),
        ("converted", False, True),
    ],
)
def test_the_debug_switch_tells_two_models_with_equal_names_apart(
    ranks, make_second, has_own_model, compiled
):
    (message,) = set(ranks.run(call_two_models, make_second, has_own_model, compiled))
    # With a rank's own model, the first pair of calls can't be told from a sound one.
    first, second = (2, 1) if has_own_model else (1, 2)
    assert re.search(rf"ranks 0, 1: at the forward of layer 'bn .*, number {first} of 2", message)
    assert re.search(rf"3: at the forward of layer 'bn .*, number {second} of 2", message)


def swap_unnamed_layers(rank, convert):
    group = dist.new_group()
    layers = [
        syncnorm.convert(nn.BatchNorm1d(4), group)
        if convert
        else syncnorm.SyncBatchNorm(4, process_group=group)
        for _ in range(2)
    ]
    calls = [functools.partial(layer.to(rank.device), new_input(rank)) for layer in layers]
    with debugging():
        assert all(call().isfinite().all() for call in calls)
        with pytest.raises(RuntimeError, match="not at the same exchange") as error:
            calls[rank.index == 3]()
    return str(error.value)


@pytest.mark.parametrize("convert", [False, True])
def test_the_debug_switch_tells_two_unnamed_layers_apart(ranks, convert):
    for message in ranks.run(swap_unnamed_layers, convert):
        assert "rank 3: at the forward of an unnamed layer (4 channels), number" in message


def compile_many_models(rank):
    torch.compiler.reset()
    with debugging():
        for _ in range(10):  # more than torch would compile
            layer = named_layers(rank)["left"]
            torch.compile(layer, backend="aot_eager", fullgraph=True)(new_input(rank))
    return layer.num_batches_tracked.item()


def test_the_debug_switch_lets_equal_models_share_compiled_code(ranks):
    assert ranks.run(compile_many_models) == [1] * 4


def keep_copies_at_different_times(rank):
    group = dist.new_group()
    with debugging():
        for fold in range(2):
            layers = syncnorm.convert(nn.ModuleDict({"fold": nn.BatchNorm1d(4)}), group)
            if fold == 1 and rank.index % 2:
                copy.deepcopy(layers)
            layers.to(rank.device)["fold"](new_input(rank))
            if fold == 0 and not rank.index % 2:
                copy.deepcopy(layers)
        layers["fold"](new_input(rank))
    return layers["fold"].num_batches_tracked.item()


def test_copies_that_ranks_make_at_different_times_raise_no_alarm(ranks):
    assert ranks.run(keep_copies_at_different_times) == [2] * 4


def call_two_models_in_order(rank):
    kept = [named_layers(rank) for _ in range(rank.index)]
    first = named_layers(rank)
    kept += [copy.deepcopy(first) for _ in range(rank.index % 2)]
    second = named_layers(rank)
    with debugging():
        for layers in first, second, second, first:
            loss_of(layers["left"](new_input(rank))).backward()
    return second["left"].num_batches_tracked.item()


def test_models_that_only_some_ranks_have_raise_no_alarm(ranks):
    assert ranks.run(call_two_models_in_order) == [2] * 4


def run_micro_batches(rank, how):
    layer = syncnorm.SyncBatchNorm(4, process_group=dist.new_group(), device=rank.device)
    layer.memory_efficient = how == "memory_efficient"
    torch.compiler.reset()
    forward = torch.compile(layer, backend="aot_eager") if how == "compiled" else layer

    def run(reverse, overflows=False):
        inputs = [new_input(rank) * (torch.inf if overflows else 1) for _ in range(2)]
        losses = [loss_of(forward(x)) for x in inputs]
        for loss in losses[::-1] if reverse else losses:
            torch.autograd.grad(loss, layer.weight, create_graph=how == "create_graph")

    with debugging():
        run(reverse=True)
        run(reverse=False, overflows=True)
        with pytest.raises(RuntimeError, match="different forward passes") as error:
            run(reverse=rank.index == 1)
    return str(error.value)


@pytest.mark.parametrize("how", ["eager", "memory_efficient", "compiled", "create_graph"])
def test_the_debug_switch_tells_two_micro_batches_apart(ranks, how):
    (message,) = set(ranks.run(run_micro_batches, how))
    assert re.search(r"ranks 0, 2, 3: at the .* \(4 channels\), for batch A", message)
    assert re.search(r"rank 1: at the .* \(4 channels\), for batch B", message)
