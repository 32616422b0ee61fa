"""The exchange has a communicator of its own, which needs only its group and ends with it."""

import copy
import datetime
import gc
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import syncnorm
from syncnorm._common import torch_compat
from syncnorm._exchange.communicators import communicators, connect_communicator
from syncnorm._exchange.store import fresh_store
from tests.batch_norm.loops import assert_follows, loss_of, outcome
from tests.support import jobs


class WithOptionalHead(nn.Module):
    def __init__(self, head_layers):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Linear(16, 8, bias=False), nn.BatchNorm1d(8))
        self.head = nn.Sequential(*(nn.Linear(8, 8) for _ in range(head_layers)))

    def forward(self, x, rows_for_head):
        hidden = self.body(x)
        loss = loss_of(hidden.tanh())
        return loss + loss_of(self.head(hidden[:rows_for_head])) if rows_for_head else loss


def rows_of(index):
    return torch.randn(3, 16, generator=torch.Generator().manual_seed(index)) + index


def train_head_on_rank_zero(rank, head_layers):
    model = syncnorm.convert(WithOptionalHead(head_layers)).to(rank.device)
    # A bucket for each parameter: rank 0 starts the head's before its exchange, the others after.
    ddp = DistributedDataParallel(model, find_unused_parameters=True, bucket_cap_mb=1e-6)
    x, rows_for_head = rows_of(rank.index).to(rank.device), 3 * (rank.index == 0)
    # On a GPU, ordinary steps load the kernels first: see docs/launching.md.
    for rows in [3, 3, rows_for_head, rows_for_head]:
        model.zero_grad()
        ddp(x, rows).backward()
    return outcome(model)


@pytest.mark.parametrize("head_layers", [1, 3])
def test_a_head_that_one_rank_uses_trains_under_ddp(ranks, head_layers):
    reference = WithOptionalHead(head_layers).double()
    for _ in range(4):
        reference.zero_grad()
        reference(torch.cat([rows_of(index) for index in range(4)]).double(), 3).backward()
    assert_follows(ranks.run(train_head_on_rank_zero, head_layers), reference, ddp=True)


def mean_seen_by(layer, rank):
    """The mean of the ranks' numbers, if the exchange is sound."""
    x = torch.full((2, layer.num_features), float(rank.index), device=rank.device)
    layer(x)
    return layer.running_mean.unique().item()


def new_layer(rank, group=None):
    return syncnorm.SyncBatchNorm(4, momentum=1.0, process_group=group, device=rank.device)


def exchange_beside_a_pending_all_reduce(rank):
    layer = new_layer(rank)
    like_a_message = torch.full((2 * 4 + 4,), 100.0, dtype=torch.float64, device=rank.device)
    dist.all_reduce(like_a_message.clone())
    mean_seen_by(layer, rank)
    pending = dist.all_reduce(like_a_message, async_op=True) if rank.index % 2 else None
    mean = mean_seen_by(layer, rank)
    (pending or dist.all_reduce(like_a_message, async_op=True)).wait()
    return mean, like_a_message.unique().item()


def test_a_pending_all_reduce_of_a_messages_size_stays_apart(ranks):
    assert ranks.run(exchange_beside_a_pending_all_reduce) == [(1.5, 400.0)] * 4


def train_in_one_pair(rank, compiled):
    timeout = datetime.timedelta(seconds=77)
    group = dist.new_group([1, 3], timeout)
    seen = None
    if rank.index in (1, 3):
        layer = new_layer(rank, group)
        if compiled:
            torch.compiler.reset()
            layer.compile(backend="aot_eager", fullgraph=True)
        seen = mean_seen_by(layer, rank)
        own = communicators[group]
        assert layer.process_group is group
        assert own is not group
        assert (own.rank(), own.size(), own.name()) == (group.rank(), 2, group.name())
        assert torch_compat.timeout_seconds(own) == 77
        assert mean_seen_by(copy.deepcopy(new_layer(rank, group)), rank) == seen
        assert communicators[group] is own
    # Groups that are made later must still get one name on all their ranks.
    total = torch.ones(1, device=rank.device)
    dist.all_reduce(total, group=dist.new_group())
    return seen, total.item()


@pytest.mark.parametrize("compiled", [False, True])
def test_it_needs_no_rank_outside_the_group_and_keeps_its_settings(ranks, compiled):
    assert ranks.run(train_in_one_pair, compiled) == [(None, 4), (2, 4), (None, 4), (2, 4)]


@pytest.mark.parametrize("end", [dist.destroy_process_group, lambda group: group.abort()])
def test_it_ends_with_its_group(alone_on, end):
    group = dist.new_group()
    layer = syncnorm.SyncBatchNorm(4, process_group=group, exchange="collective", device=alone_on)
    layer(torch.randn(3, 4, device=alone_on))
    own = weakref.ref(communicators[group])
    threads = set(threading.enumerate())
    end(group)
    for thread in set(threading.enumerate()) - threads:
        thread.join()
    gc.collect()
    assert own() is None


def test_an_aborted_group_does_not_connect_again(alone):
    group = dist.new_group()
    layer = syncnorm.SyncBatchNorm(4, process_group=group, exchange="collective")
    layer(torch.randn(3, 4))
    group.abort()
    assert dist.ProcessGroup.unbox(connect_communicator(group.group_name)) is group


def test_a_subclass_can_still_call_its_bases_methods(alone):
    class Counting(dist.ProcessGroup):
        calls = 0

        def abort(self):
            self.calls += 1
            super().abort()

    syncnorm.SyncBatchNorm(4, exchange="collective")(torch.randn(3, 4))
    group = Counting(0, 1)
    group.abort()
    assert group.calls == 1


def test_a_group_that_was_built_by_hand_serves_the_exchange_itself(alone):
    store = dist.HashStore()
    group = dist.ProcessGroup(store, 0, 1)
    backend = dist.ProcessGroupGloo(store, 0, 1)
    group._register_backend(torch.device("cpu"), group.BackendType.GLOO, backend)
    group._set_group_name("by hand")
    dist.distributed_c10d._register_process_group("by hand", group)
    x = torch.randn(3, 4)
    layer = syncnorm.SyncBatchNorm(4, process_group=group, exchange="collective")
    assert_close(layer(x), nn.BatchNorm1d(4)(x))
    assert group not in communicators


def connect_from_two_threads(rank):
    name = dist.new_group(backend="gloo", timeout=datetime.timedelta(seconds=60)).group_name
    with ThreadPoolExecutor(2) as threads:
        first, second = map(dist.ProcessGroup.unbox, threads.map(connect_communicator, [name] * 2))
    return first is second


@pytest.mark.parametrize("ranks", ["cpu"], indirect=True)
def test_two_threads_share_one_set_up(ranks):
    assert ranks.run(connect_from_two_threads) == [True] * 4


def test_it_takes_on_a_later_timeout(alone):
    syncnorm.SyncBatchNorm(4, exchange="collective")(torch.randn(3, 4))
    assert torch_compat.timeout_seconds(communicators[dist.group.WORLD]) == 1800
    dist.group.WORLD.set_timeout(datetime.timedelta(seconds=5))
    assert torch_compat.timeout_seconds(communicators[dist.group.WORLD]) == 5


def test_a_backend_that_cannot_be_duplicated_serves_the_exchange_itself():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        x = torch.randn(3, 4)
        assert_close(syncnorm.SyncBatchNorm(4)(x), nn.BatchNorm1d(4)(x))
        assert dist.group.WORLD not in communicators
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("debug", ["OFF", "DETAIL"])
def test_a_job_that_starts_again_keeps_no_dead_group(device, debug):
    command = [sys.executable, jobs.ROOT / "tests/distributed/restarting_job.py"]
    launches = jobs.by_hand(command, ranks=3)
    extra = {"TORCH_DISTRIBUTED_DEBUG": debug} | jobs.on_loopback()
    for status, output in jobs.run_together(
        [(each, own | extra) for each, own in launches], device
    ):
        assert status == 0, output
        assert "finished" in output
        if debug == "OFF":  # torch 2.11's debugging wrapper shuts down no backend, not even its own
            assert "destroy_process_group() was not called" not in output


def connect_after_a_failed_attempt(rank, absent):
    group, message = dist.new_group(backend="gloo"), None
    dist.barrier(group)
    if rank.index != absent:
        try:
            fresh_store(group, seconds=5).set("address", "stale")
        except RuntimeError as error:
            message = str(error)
    dist.barrier(group)
    time.sleep(0.3 * (rank.index == 0))  # the others come first, and meet only the old keys
    store = fresh_store(group, seconds=60)
    was_empty = not store.check(["address"])
    store.add("arrivals", 1)
    dist.barrier(group)
    return message, was_empty, store.add("arrivals", 0)


@pytest.mark.parametrize("ranks", ["cpu"], indirect=True)
@pytest.mark.parametrize(("absent", "told"), [(0, [1, 2, 3]), (2, [0])])
def test_the_set_up_names_a_missing_rank_and_ignores_old_keys(ranks, absent, told):
    missing = f"rank {absent} did not come within 5 s"
    expected = [(missing if index in told else None, True, 4) for index in range(4)]
    assert ranks.run(connect_after_a_failed_attempt, absent) == expected
