"""A job that torchrun restarts must not take the last attempt's failure for its own."""

import re
import sys
from pathlib import Path

import torch

from tests.support import jobs

# On a GPU, torch itself sets the signal, since rank 0 waits for an all-reduce in vain.
SIGNALLING_RANK = """
import datetime, os, sys, torch, torch.distributed as dist, syncnorm
signal, is_first_attempt = sys.argv[1], os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
device = syncnorm.init_distributed(timeout=120)
store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
one = torch.ones(1, device=device)
if is_first_attempt:
    if device.type == "cuda":
        group = dist.new_group(timeout=datetime.timedelta(seconds=5))
        for _ in range(2 - dist.get_rank()):
            dist.all_reduce(one, group=group, async_op=True)
    else:
        store.set(signal, "")
    store.wait([signal])
    os.write(1, b"signal was set\\n")
    os._exit(1)
if store.check([signal]):
    os.write(1, b"signal is stale\\n")
    os._exit(1)  # an orderly exit would take eight minutes
dist.all_reduce(one)
os.write(1, f"finished with {one.item():g} ranks\\n".encode())
dist.destroy_process_group()
"""


def failure_signal():
    """The key as the installed torch names it."""
    header = (
        Path(torch.__file__).parent / "include/torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp"
    )
    return re.search(r'kStoreDumpKey = "(\w+)"', header.read_text())[1]


def test_a_restarted_job_does_not_see_the_last_attempts_failure_signal(device):
    program = ["--no-python", sys.executable, "-c", SIGNALLING_RANK, failure_signal()]
    command = [jobs.ROOT / "launch/torchrun.sh", *program]
    status, output = jobs.run(command, device, RANKS=2, RESTARTS=1, **jobs.on_loopback())
    assert "signal was set" in output
    assert status == 0, output
    assert output.count("finished with 2 ranks") == 2
