"""Graphs across ranks, each of which has its own batch size."""

import gc
import inspect
import os
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import syncnorm
from syncnorm._exchange.communicators import communicators
from syncnorm._exchange.groups import route_of
from syncnorm._graphed import cuda, observer, replay, watchdog
from tests.batch_norm import loops
from tests.graphed import pairs
from tests.support.cpu_graphs import graphs_on
from tests.support.ranks import TIMEOUT

SIZES = loops.SIZES
ALL_SMALLER, ONE_SMALLER = (2, 1, 2, 1), (*SIZES[:3], 1)


def own_batch(rank, step=0, sizes=SIZES):
    return loops.batch(rank.index, step, sizes).to(rank.device)


def reference_after(schedule):
    reference = loops.torch_model().double()
    for step, sizes in enumerate(schedule):
        loops.loss_of(reference(loops.joined_batch(step, sizes))).backward()
    return reference


def run_schedule(rank, schedule, exchange="auto", order="graphed"):
    model = called = syncnorm.convert(loops.torch_model(), exchange=exchange).to(rank.device)
    with graphs_on(rank.device) as replays, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "syncnorm.graphed runs this call eagerly")
        warnings.filterwarnings("error", ".*AccumulateGrad")
        for wrapper in order.split():
            is_ddp = wrapper == "ddp"
            called = (
                DistributedDataParallel(called)
                if is_ddp
                else syncnorm.graphed(called, own_batch(rank, 9))
            )
        for step, sizes in enumerate(schedule):
            loops.loss_of(called(own_batch(rank, step, sizes))).backward()
    return loops.outcome(model), len(replays) // 2


@pytest.mark.parametrize("order", ["graphed", "graphed ddp", "ddp graphed"])
def test_all_ranks_replay_or_run_a_smaller_batch_eagerly(ranks, order):
    schedule = [SIZES, SIZES, ALL_SMALLER, SIZES, ALL_SMALLER, ALL_SMALLER, SIZES]
    outcomes, replayed = zip(*ranks.run(run_schedule, schedule, "auto", order), strict=True)
    loops.assert_follows(outcomes, reference_after(schedule), ddp="ddp" in order)
    assert replayed == (4,) * 4


def by_peer(rank, task, *arguments):
    """The CPU has no peer exchange, so there gloo's all-reduce passes for it."""
    if rank.device.type == "cuda":
        return task(rank, *arguments, "peer")
    with mock.patch.object(observer, "route_of", return_value=route_of("auto")):
        return task(rank, *arguments, "auto")


def test_with_the_peer_exchange_one_rank_may_run_eagerly(ranks):
    schedule = [SIZES, ONE_SMALLER, SIZES]
    outcomes, replayed = zip(*ranks.run(by_peer, run_schedule, schedule), strict=True)
    loops.assert_follows(outcomes, reference_after(schedule))
    assert replayed == (3, 3, 3, 2)


class WithSideResult(nn.Sequential):
    def forward(self, x):
        return self[0](x), self[1](x)


def run_alone_with_side_result(rank, exchange):
    model = syncnorm.convert(WithSideResult(*loops.torch_model()), exchange=exchange)
    with graphs_on(rank.device), mock.patch.dict(os.environ, SYNCNORM_GRAPH_TIMEOUT="0.01"):
        syncnorm.graphed(model.to(rank.device), own_batch(rank))
        if rank.index == 3:
            with (
                pytest.warns(UserWarning, match="eagerly"),
                pytest.raises(RuntimeError, match="replay or none"),
            ):
                model(own_batch(rank, 0, ONE_SMALLER))


def test_but_not_if_its_backward_might_skip_layers_that_the_others_replay(ranks):
    ranks.run(by_peer, run_alone_with_side_result)


def replay_in_different_orders(rank):
    """The two norms have one width and different names."""
    norms = nn.ModuleDict({name: nn.BatchNorm1d(loops.CHANNELS) for name in "ab"})
    syncnorm.convert(norms, exchange="peer").to(rank.device)
    x = own_batch(rank, 0, (2,) * 4)
    graphs = [syncnorm.graphed(each, x) for each in norms.values()]
    graphs[rank.index % 2](x)
    torch.cuda.synchronize()
    with pytest.raises(RuntimeError, match="mixed the statistics"):
        graphs[0](x)


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", ["cuda"], indirect=True)
def test_the_next_replay_raises_if_ranks_have_mixed_two_layers(ranks):
    ranks.run(replay_in_different_orders)


def run_locally(rank):
    model = syncnorm.convert(loops.torch_model(), exchange="local").to(rank.device)
    with graphs_on(rank.device) as replays, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        ddp = DistributedDataParallel(syncnorm.graphed(model, own_batch(rank, 0, (2,) * 4)))
        loops.loss_of(ddp(own_batch(rank, 0, (2, 2, 2, 3)))).backward()
    return len(replays)


def test_with_no_exchange_one_rank_may_run_eagerly(ranks):
    assert ranks.run(run_locally) == [2, 2, 2, 0]


def run_one_smaller(rank):
    """The refused rank then joins the others, who have been waiting in their replay."""
    model, message = loops.our_model(rank), None
    with graphs_on(rank.device), mock.patch.dict(os.environ, SYNCNORM_GRAPH_TIMEOUT="0.2"):
        syncnorm.graphed(model, own_batch(rank))
        if rank.index == 3:
            with pytest.warns(UserWarning, match="eagerly"), pytest.raises(RuntimeError) as refusal:
                model(own_batch(rank, 0, ONE_SMALLER))
            message = str(refusal.value)
        loops.loss_of(model(own_batch(rank))).backward()
    return loops.outcome(model), message


def test_one_rank_that_cannot_replay_is_refused_before_it_sends_anything(ranks):
    outcomes, messages = zip(*ranks.run(run_one_smaller), strict=True)
    assert "rank 3 can't replay this call, because args[0] differs" in messages[3]
    loops.assert_follows(outcomes, reference_after([SIZES]))


class ReadsValue(nn.Module):
    def forward(self, x):
        x.sum().item()
        return x


def fail_on_one_rank(rank):
    model = loops.our_model(rank)
    called = nn.Sequential(model, ReadsValue() if rank.index == 2 else nn.Identity())
    with graphs_on(rank.device) as replays:
        with pytest.raises(RuntimeError) as failure:
            syncnorm.graphed(called, own_batch(rank))
        loops.loss_of(called(own_batch(rank))).backward()
    assert replays == []
    return loops.outcome(model), str(failure.value)


def test_a_failed_capture_raises_on_every_rank_and_training_goes_on_eagerly(ranks):
    outcomes, messages = zip(*ranks.run(fail_on_one_rank), strict=True)
    assert all("capture of its forward failed" in each for each in messages)
    assert ["rank 2 failed" in each for each in messages] == [True, True, False, True]
    loops.assert_follows(outcomes, reference_after([SIZES]))


def test_ddp_finds_unused_parameters(alone_on, replays):
    def body(net, x):
        return net.plain(x), net.other(x)

    def run(model):
        ddp = DistributedDataParallel(model, find_unused_parameters=True)
        for _ in range(2):
            ddp(pairs.batch(alone_on))[0].square().sum().backward()

    models = pairs.net_pair(alone_on, body, other=nn.Linear(5, 1), unused=nn.Linear(1, 1))
    pairs.assert_alike(models, run)
    assert replays == [0, 1] * 2


def with_own_collective(net, x):
    total = x.sum(0)
    dist.all_reduce(total, group=net.groups())
    return net.plain(x + total)


@pytest.mark.parametrize("collective", ["exchange", "own"])
def test_graphs_are_released_before_their_communicator_ends(alone_on, replays, collective):
    """NCCL would wait for them."""
    group = dist.new_group([0])
    if collective == "own":
        model = pairs.Net(with_own_collective, groups=lambda: group)
    else:
        model = pairs.Net(
            norm=syncnorm.SyncBatchNorm(4, process_group=group, exchange="collective")
        )
    syncnorm.graphed(model.to(alone_on), pairs.batch(alone_on))
    pairs.train(model, pairs.batch(alone_on))
    assert replays == [0, 1]
    first_to_end = communicators.get(group, group)
    assert (first_to_end is group) == (collective == "own")
    ending, release = [], cuda.Graphs.release

    def note_and_release(graphs):
        frames = inspect.stack(0)
        ending.append(next(f.frame.f_locals["group"] for f in frames if f.function == "shutdown"))
        release(graphs)

    with mock.patch.object(cuda.Graphs, "release", note_and_release):
        dist.destroy_process_group(dist.new_group([0]))
        assert ending == []
        dist.destroy_process_group(group)
    assert ending[0] is first_to_end


def test_graphs_that_only_a_result_keeps_are_released_too(alone_on, replays):
    group = dist.new_group([0])
    model = pairs.Net(with_own_collective, groups=lambda: group).to(alone_on)
    result = syncnorm.graphed(model, pairs.batch(alone_on))(pairs.batch(alone_on))
    del model
    gc.collect()
    dist.destroy_process_group(group)
    with pytest.raises(RuntimeError, match="destroyed before this backward"):
        result.sum().backward()


def test_graphs_are_released_at_exit_if_their_group_is_still_alive(alone_on, replays):
    model = pairs.Net(with_own_collective, groups=lambda: None).to(alone_on)
    syncnorm.graphed(model, pairs.batch(alone_on))
    replay._release_at_exit()
    with pytest.warns(UserWarning, match="eagerly"):
        pairs.train(model, pairs.batch(alone_on))
    assert replays == []


def wait_for_a_late_rank(rank):
    """It comes once the others have given up, which here doesn't end their processes."""
    model, store = loops.our_model(rank), dist.group.WORLD.get_group_store()
    messages, limit = [], mock.Mock(return_value=TIMEOUT.total_seconds())

    def give_up(message):
        messages.append(message)
        store.set(f"gave up/{rank.index}", "")

    def step():
        loops.loss_of(model(own_batch(rank))).backward()
        torch.get_device_module(rank.device).synchronize()

    with (
        graphs_on(rank.device),
        mock.patch.multiple(watchdog, _give_up=give_up, _POLL_SECONDS=0.01),
        mock.patch.object(watchdog.torch_compat, "timeout_seconds", limit),
    ):
        syncnorm.graphed(model, own_batch(rank))
        step()
        assert messages == []
        if rank.index == 3:
            limit.return_value = 0.1
            store.wait([f"gave up/{index}" for index in range(3)])
            assert messages == []  # it has been idle for longer than that
            limit.return_value = TIMEOUT.total_seconds()
        else:
            limit.return_value = 0.2
        step()
    return messages


def test_a_replay_waits_no_longer_than_the_groups_timeout(ranks):
    messages = ranks.run(wait_for_a_late_rank)
    assert list(map(len, messages)) == [1, 1, 1, 0]
    assert "the group's timeout of 0.2 s" in messages[0][0]


@pytest.mark.parametrize(("handling", "ends"), [("3", True), ("1", True), ("0", False)])
def test_the_watchdog_ends_the_process_when_torchs_would(monkeypatch, capsys, handling, ends):
    monkeypatch.setenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", handling)
    with mock.patch.object(os, "_exit") as end:
        watchdog._give_up("the cause")
    assert end.call_args_list == [mock.call(1)] * ends
    assert capsys.readouterr().err == "the cause\n"
