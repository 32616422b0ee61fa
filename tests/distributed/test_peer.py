"""exchange="peer" between processes, whose receive buffers torch's symmetric memory maps."""

import os
import re
import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.utils import counters
from torch.nn.parallel import DistributedDataParallel

import syncnorm
from syncnorm._common import torch_compat
from syncnorm._exchange import peers
from tests.batch_norm import loops
from tests.batch_norm.across_ranks import CASES
from tests.batch_norm.cases import Case, check, run_rank
from tests.batch_norm.loops import penalised_loss
from tests.support.collectives import collectives_during
from tests.support.ranks import TIMEOUT

PAIRS = ((0, 2), (1, 3))


on_gpus = pytest.mark.parametrize(
    "ranks", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)


def run_case(rank, case):
    """Two ranks are both pairs, so that all four have set up equally many groups."""
    if len(case.shapes) == 4:
        return run_rank(case, rank.index, rank.device, None, "peer")
    groups = [rank.group(pair) for pair in PAIRS]
    return run_rank(case, rank.index // 2, rank.device, groups[rank.index % 2], "peer")


@on_gpus
@pytest.mark.parametrize(
    "case",
    [
        *(case for case in CASES if len(case.shapes) in (2, 4)),
        Case(
            [(8, 64, 28, 28)] * 4, layout=("contiguous", "channels_last", "strided", "misaligned")
        ),
        Case([(16, 128, 56, 56), (3, 128, 20, 20)], torch.bfloat16, layout="channels_last"),
        Case([(4, 8200), (3, 8200)], cumulative=True),
    ],
    ids=str,
)
def test_equals_one_device_holding_all_the_data(ranks, case):
    results = ranks.run(run_case, case)
    check(case, results if len(case.shapes) == 4 else results[::2], "cuda")


def train_under_ddp(rank, compiled):
    model = syncnorm.convert(loops.torch_model(), exchange="peer").to(rank.device)
    # Each parameter has a bucket, so all-reduces run beside the next layers' exchanges.
    # torch 2.11 can't compile DDP with such small ones.
    wrapped = DistributedDataParallel(model, bucket_cap_mb=None if compiled else 1e-6)
    forward = torch.compile(wrapped, backend="aot_eager") if compiled else wrapped
    for step in range(3):
        model.zero_grad()
        loops.loss_of(
            forward(loops.batch(rank.index, step, (3, 2, 4, 2)).to(rank.device))
        ).backward()
    return loops.outcome(model)


@on_gpus
@pytest.mark.parametrize("compiled", [False, True])
def test_under_ddp(ranks, compiled):
    reference = loops.torch_model().double()
    for step in range(3):
        reference.zero_grad()
        loops.loss_of(reference(loops.joined_batch(step, (3, 2, 4, 2)))).backward()
    loops.assert_follows(ranks.run(train_under_ddp, compiled), reference, ddp=True)


def penalise(rank):
    model = syncnorm.convert(loops.torch_model(), exchange="peer").to(rank.device)
    penalised_loss(model, loops.batch(rank.index).to(rank.device), "silu", True, True).backward()
    return loops.outcome(model)


@on_gpus
def test_a_gradient_penalty(ranks):
    reference = loops.torch_model().double()
    penalised_loss(reference, loops.joined_batch(), "silu", True, False).backward()
    loops.assert_follows(ranks.run(penalise), reference)


def step_beside_an_all_reduce(rank):
    """Grids that fill the GPU, and a collective that ranks start before and after them."""
    layer = syncnorm.SyncBatchNorm(64, exchange="peer", device=rank.device)
    x = torch.randn(16, 64, 96, 96, device=rank.device).contiguous(
        memory_format=torch.channels_last
    )
    ones = torch.ones(2**20, device=rank.device)
    dist.all_reduce(ones)
    collectives, _ = collectives_during(lambda: layer(x.requires_grad_()).sum().backward())
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    if rank.index % 2:
        output = layer(x)
    with torch.cuda.stream(side):
        dist.all_reduce(ones)
    if rank.index % 2 == 0:
        side.synchronize()  # this rank's exchange comes only after every rank's collective
        output = layer(x)
    torch.cuda.synchronize()
    return collectives, ones.unique().tolist(), output.isfinite().all().item()


@on_gpus
def test_no_collective_is_called_and_none_is_starved(ranks):
    assert ranks.run(step_beside_an_all_reduce) == [([], [16.0], True)] * 4


def first_call_while_debugging(rank):
    """The empty rank takes the stages, and the others one launch."""
    layer = syncnorm.SyncBatchNorm(8, process_group=dist.new_group(), exchange="peer")
    x = torch.full((rank.index, 8), float(rank.index), device=rank.device)
    with mock.patch.dict(os.environ, SYNCNORM_DEBUG="1"):
        layer.to(rank.device)(x)
    return layer.running_mean.cpu()


@on_gpus
def test_the_debug_switch_lets_ranks_on_different_paths_set_up(ranks):
    for mean in ranks.run(first_call_while_debugging):
        torch.testing.assert_close(mean, torch.full((8,), 0.1 * (1 + 4 + 9) / 6))


def wait_for_a_pair_that_skips(rank):
    # New groups, since a failure ends a group's peer exchange.
    group = [dist.new_group(list(pair)) for pair in PAIRS][rank.index % 2]
    model = syncnorm.convert(loops.torch_model(), group, exchange="peer").to(rank.device)
    x = loops.batch(0).to(rank.device)
    os.environ[peers.TIMEOUT_VARIABLE] = "3"
    try:
        output = model(x)
    finally:
        del os.environ[peers.TIMEOUT_VARIABLE]
    torch.cuda.synchronize()
    if rank.index >= 2:
        return None
    model[1][1](x)
    torch.cuda.synchronize()
    with pytest.raises(RuntimeError) as error:
        model(x)
    return output.isfinite().all().item(), str(error.value)


@on_gpus
def test_the_missing_rank_is_named_by_its_global_number(ranks):
    for index, (was_sound, message) in enumerate(ranks.run(wait_for_a_pair_that_skips)[:2]):
        assert was_sound
        assert re.search(rf"layer '1.1'.*rank {index + 2} did not come within 3 s", message)


def refusal(rank, cpu_ranks):
    group = dist.new_group(backend="gloo")
    device = "cpu" if rank.index in cpu_ranks else rank.device
    layer = syncnorm.SyncBatchNorm(3, process_group=group, exchange="peer", device=device)
    messages = []
    for _ in range(2):
        with pytest.raises(RuntimeError) as error:
            layer(torch.randn(4, 3, device=device))
        messages.append(str(error.value))
    assert layer.num_batches_tracked == 0
    assert layer.eval()(torch.randn(4, 3, device=device)).isfinite().all()
    return messages


def test_all_ranks_refuse_together_and_say_why(ranks):
    messages = {message for own in ranks.run(refusal, [2]) for message in own}
    who = "rank 2" if ranks.device == "cuda" else "ranks 0, 1, 2, 3"
    assert len(messages) == 1
    assert f"on {who}, the input is not on a GPU" in messages.pop()


def set_up_with_a_fault_on_one_rank(rank):
    def step():
        if rank.index == 1:
            raise RuntimeError("out of handles")

    with pytest.raises(peers.PeersUnavailableError) as error:
        peers._Setup(dist.group.WORLD, rank.device, 1)._together(step)
    return str(error.value)


def test_one_ranks_fault_in_mapping_reaches_all(ranks):
    (message,) = set(ranks.run(set_up_with_a_fault_on_one_rank))
    assert "on rank 1, torch's symmetric memory says: out of handles" in message


def set_up_elsewhere(rank):
    setup = peers._Setup(dist.group.WORLD, rank.device, 1)
    return setup._together(threading.get_ident) != threading.get_ident()


def test_the_set_up_allocates_on_another_thread(ranks):
    """Inductor's warm-up of a CUDA graph takes over the calling thread's allocations."""
    assert ranks.run(set_up_elsewhere) == [True] * 4


def train_fresh_group_with_cuda_graphs(rank):
    model = syncnorm.convert(loops.torch_model(), dist.new_group(), exchange="peer").to(rank.device)
    torch.compiler.reset()
    counters.clear()
    forward = torch.compile(model, fullgraph=True, mode="reduce-overhead")
    for step in range(4):
        model.zero_grad()
        x = loops.batch(rank.index, step, (3, 2, 4, 2)).to(rank.device)
        loops.loss_of(forward(x)).backward()
    results = loops.outcome(model)
    assert counters["inductor"]["cudagraph_skips"] == 0
    torch.compiler.reset()
    return results


@on_gpus
def test_a_fresh_group_sets_up_under_reduce_overhead(ranks):
    reference = loops.torch_model().double()
    for step in range(4):
        reference.zero_grad()
        loops.loss_of(reference(loops.joined_batch(step, (3, 2, 4, 2)))).backward()
    loops.assert_follows(ranks.run(train_fresh_group_with_cuda_graphs), reference)


def set_up_with_a_dead_link(rank):
    """Rank 1's writes to rank 2 go astray."""
    map_symmetric = torch_compat.map_symmetric
    astray = []

    def mapped(buffer, group):
        handle, addresses = map_symmetric(buffer, group)
        if rank.index == 1:
            astray.append(torch.empty_like(buffer))
            addresses[2] = astray[0].data_ptr()
        return handle, addresses

    layer = syncnorm.SyncBatchNorm(3, process_group=dist.new_group(), exchange="peer")
    layer.to(rank.device)
    with (
        mock.patch.object(torch_compat, "map_symmetric", mapped),
        mock.patch.object(peers, "TEST_SECONDS", 3),
        pytest.raises(RuntimeError) as error,
    ):
        layer(torch.randn(4, 3, device=rank.device))
    assert layer.num_batches_tracked == 0
    return str(error.value)


@on_gpus
def test_all_ranks_refuse_a_link_that_loses_packets(ranks):
    (message,) = set(ranks.run(set_up_with_a_dead_link))
    assert "on rank 2, a test exchange failed: rank 1's packets did not arrive" in message


def set_up_with_p2p_disabled_on_one_rank(rank):
    group = dist.new_group(backend="gloo")
    layer = syncnorm.SyncBatchNorm(3, process_group=group, exchange="peer", device=rank.device)
    with (
        mock.patch.dict(os.environ, NCCL_P2P_DISABLE=str(int(rank.index == 3))),
        pytest.raises(RuntimeError) as error,
    ):
        layer(torch.randn(4, 3, device=rank.device))
    return str(error.value)


def test_all_ranks_refuse_if_one_has_p2p_disabled(ranks):
    (message,) = set(ranks.run(set_up_with_p2p_disabled_on_one_rank))
    assert "on rank 3, NCCL_P2P_DISABLE=1 forbids peer access" in message


@pytest.mark.parametrize(
    ("name", "forbidding", "allowing"),
    [
        ("NCCL_P2P_DISABLE", ["1", " 1", "01", "0x1", "1 # why"], ["", "0", "2", "10", "true"]),
        ("NCCL_P2P_LEVEL", ["LOC", "0"], ["", "NVL", "SYS", "2", "loc"]),
    ],
)
def test_nccls_variables_are_read_as_nccl_does(monkeypatch, name, forbidding, allowing):
    monkeypatch.delenv("NCCL_P2P_DISABLE", raising=False)
    monkeypatch.delenv("NCCL_P2P_LEVEL", raising=False)
    assert peers.setting_against_p2p() is None
    for value in forbidding + allowing:
        monkeypatch.setenv(name, value)
        assert peers.setting_against_p2p() == (f"{name}={value}" if value in forbidding else None)


def default_wait(rank):
    with mock.patch.object(peers._Setup, "run", return_value=[]):
        group = dist.new_group(timeout=TIMEOUT / 2)
        return peers.connect_peers(group.group_name, torch.empty(0, device=rank.device), True)[1]


def test_the_wait_is_the_groups_timeout_by_default(ranks):
    assert ranks.run(default_wait) == [TIMEOUT.total_seconds() / 2] * 4


def test_ranks_must_be_on_one_machine_and_on_gpus_of_their_own(monkeypatch):
    monkeypatch.delenv(peers.SHARING_VARIABLE, raising=False)
    assert peers.placement_problem({0: ("a", "x", 0), 1: ("a", "y", 0)}) is None
    assert "spans 2 machines" in peers.placement_problem({0: ("a", "x", 0), 1: ("b", "y", 0)})
    assert "share a GPU" in peers.placement_problem({0: ("a", "x", 0), 1: ("a", "x", 0)})
    monkeypatch.setenv(peers.SHARING_VARIABLE, "1")
    assert peers.placement_problem({0: ("a", "x", 0), 1: ("a", "x", 0)}) is None


def test_it_needs_a_process_group(device):
    with pytest.raises(RuntimeError, match="needs a process group"):
        syncnorm.SyncBatchNorm(3, exchange="peer", device=device)(torch.randn(4, 3, device=device))
