"""A thread of gloo's that lives while Python shuts down can abort a job that has finished."""

import sys

from tests.support import jobs

# Registered before syncnorm's own handler, this one runs after it.
COUNT_AT_EXIT = """
import atexit, os, subprocess, time

def gloo_threads():
    return subprocess.getoutput(f"cat /proc/{os.getpid()}/task/*/comm").count("gloo")

@atexit.register
def count():
    deadline = time.monotonic() + 10  # a thread is listed for a moment after it has been joined
    while gloo_threads() and time.monotonic() < deadline:
        pass
    print(f"at exit: {gloo_threads()} threads")
"""
DESTROY_UNDER_DDP = """
import torch, torch.distributed as dist, syncnorm

def main():
    syncnorm.init_distributed(timeout=120)
    model = torch.nn.parallel.DistributedDataParallel(syncnorm.SyncBatchNorm(2))
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
    model(torch.randn(3, 2)).sum().backward()
    optimiser.step()
    dist.all_reduce(torch.ones(1))
    dist.destroy_process_group()

main()
assert gloo_threads() > 0, "DDP has freed the group, which can hang under torch 2.11"
"""
TRAIN = "import train; train.main(); assert gloo_threads() > 0"


def check_no_thread_is_left(program, *arguments):
    command = [sys.executable, "-c", COUNT_AT_EXIT + program, *arguments]
    launches = [(command, job | jobs.importing_train()) for _, job in jobs.by_hand(command, 2)]
    for status, output in jobs.run_together(launches):
        assert status == 0, output
        assert "at exit: 0 threads" in output


def test_a_group_that_ddp_held_when_it_was_destroyed_is_freed_at_exit():
    check_no_thread_is_left(DESTROY_UNDER_DDP)


def test_so_is_the_training_programs():
    settings = ["width=4", "epochs=1", "batch_size=300", "output=null"]
    check_no_thread_is_left(TRAIN, jobs.ROOT / "configs/digits.yaml", *settings)
