"""Other processes, and a process group, that stay on this machine."""

import contextlib
import json
import os
import subprocess
import sys
from unittest import mock

import torch
import torch.distributed as dist

from tests.compat.files import ROOT


@contextlib.contextmanager
def group_of_one():
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"):
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        try:
            yield
        finally:
            dist.destroy_process_group()


def run_python(*arguments, root=ROOT):
    """What a job of one rank prints, with the syncnorm that lies in `root`."""
    launchers = ("RANK", "WORLD_SIZE", "LOCAL_", "MASTER_", "TORCHELASTIC", "SLURM", "OMPI", "PMI")
    variables = {name: text for name, text in os.environ.items() if not name.startswith(launchers)}
    variables |= {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(root), os.environ.get("PYTHONPATH")])),
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
    }
    command = [sys.executable, *map(str, arguments)]
    job = subprocess.run(
        command, cwd=root, env=variables, capture_output=True, text=True, timeout=600
    )
    assert job.returncode == 0, job.stdout + job.stderr
    return job.stdout


def outcome_of_run(output):
    """The last weights and every epoch's metrics, from a trainer's output folder."""
    lines = (output / "metrics.jsonl").read_text().splitlines()
    weights = torch.load(output / "checkpoint.pt", weights_only=True)["model"]
    return {"weights": weights, "metrics": [json.loads(line) for line in lines]}
