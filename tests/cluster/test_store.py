"""The exchange's gather, in a store that outlives the attempt or the group that wrote to it."""

import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

from syncnorm._exchange.store import gather
from tests.support import jobs

_thread = threading.local()


@pytest.fixture(autouse=True)
def _ranks_are_threads(monkeypatch):
    monkeypatch.setattr(dist, "get_rank", lambda: _thread.rank)
    monkeypatch.setattr(dist, "get_process_group_ranks", lambda group: list(range(group.size())))


def new_groups(store):
    return [dist.ProcessGroup(store, rank, 3) for rank in range(3)]


def answers(groups, ranks, word, seconds=60.0, turns=1):
    """What each of `ranks` hears at the last turn. They come one after another."""

    def run(rank):
        _thread.rank = rank
        time.sleep(0.03 * ranks.index(rank))
        return [gather(groups[rank], "test", f"{word}{rank}", seconds) for _ in range(turns)][-1]

    with ThreadPoolExecutor(3) as pool:
        return list(pool.map(run, ranks))


def heard(word, ranks):
    return [{rank: f"{word}{rank}" if rank in ranks else None for rank in range(3)}] * len(ranks)


@pytest.mark.parametrize("ranks", [(0, 1, 2), (2, 1, 0), (1, 2), (2, 0)], ids=str)
@pytest.mark.parametrize(
    ("whole_turns", "stragglers"), [(0, (0,)), (0, (0, 1)), (3, ()), (3, (1,))], ids=str
)
def test_new_groups_hear_each_other_and_nothing_older(whole_turns, stragglers, ranks):
    store = dist.HashStore()
    old = new_groups(store)
    if whole_turns:
        assert answers(old, (0, 1, 2), "old", turns=whole_turns) == heard("old", (0, 1, 2))
    answers(old, stragglers, "old", seconds=0.1)
    start, seconds = time.monotonic(), 60 if len(ranks) == 3 else 1
    assert answers(new_groups(store), ranks, "new", seconds) == heard("new", ranks)
    assert time.monotonic() - start < 30


def test_a_quick_rank_may_start_the_next_group_while_the_others_are_in_the_last():
    store = dist.HashStore()

    def run(rank):
        _thread.rank = rank
        groups = (dist.ProcessGroup(store, rank, 3) for _ in range(50))
        return [gather(group, "test", life, 10) for life, group in enumerate(groups)]

    with ThreadPoolExecutor(3) as pool:
        for results in pool.map(run, range(3)):
            assert results == [dict.fromkeys(range(3), life) for life in range(50)]


def test_a_long_job_does_not_fill_the_store():
    groups, sizes = new_groups(store := dist.HashStore()), set()
    for _ in range(2):
        assert answers(groups, (0, 1, 2), "word", turns=10) == heard("word", (0, 1, 2))
        sizes.add(store.num_keys())
    assert len(sizes) == 1


# init_distributed's group has fresh keys at each attempt. The second group, like one that the
# program starts itself, has those that the failed attempt used.
RESTARTED_RANK = """
import os, pathlib, sys, time, torch, torch.distributed as dist, syncnorm
from syncnorm._exchange.store import gather
crashed = pathlib.Path(sys.argv[1])
life = "second" if crashed.exists() else "first"
syncnorm.init_distributed(timeout=120)
syncnorm.SyncBatchNorm(2)(torch.randn(3, 2)).sum().backward()
rank = dist.get_rank()
store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
dist.get_process_group_ranks, group = lambda group: [0, 1], dist.ProcessGroup(store, rank, 2)
time.sleep(rank / 2)
assert gather(group, "test", life, 20) == {0: life, 1: life}
if life == "first":
    gather(group, "test", life, 0.1) if rank else time.sleep(300)
    crashed.touch()
    os._exit(1)
print("finished after", os.environ["TORCHELASTIC_RESTART_COUNT"], flush=True)
dist.barrier()
dist.destroy_process_group()
"""


def test_torchrun_nodes_that_count_their_restarts_differently(tmp_path):
    program = ["--no-python", sys.executable, "-c", RESTARTED_RANK, tmp_path / "crashed"]
    command = [jobs.ROOT / "launch/torchrun.sh", "--local-addr=127.0.0.1", *program]
    node = {"NODES": 2, "RANKS": 1, "RESTARTS": 1, "HEAD": f"127.0.0.1:{jobs.free_port()}"}
    node |= {"SYNCNORM_DEBUG": 1, "SYNCNORM_DEBUG_TIMEOUT": 20}
    results = jobs.run_together([(command, node | jobs.on_loopback())] * 2)
    output = "\n".join(result.output for result in results)
    assert [result.status for result in results] == [0, 0], output
    assert "finished after 0" in output
    assert "finished after 1" in output
