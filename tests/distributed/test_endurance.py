"""A long training run holds no more memory at its end than at its start."""

import ctypes
import gc
import mmap
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import syncnorm

WARM_UP_STEPS = 1200  # enough to fill torch's record of the last 2,000 collectives
STEPS = {"cuda": 10_000, "cpu": 3000}  # the reference over gloo is several times slower
SLACK_BYTES = 3 * 2**20  # both the system and torch hand out memory in pieces of up to 2 MiB


@pytest.fixture
def _group_of_one(monkeypatch):
    """Over gloo on a GPU too: on a group of one, NCCL itself leaks (NVIDIA/nccl#1944)."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def memory_in_use(device):
    """The resident bytes on the host, and the allocated and the reserved bytes on the device."""
    gc.collect()
    on_device = 0, 0
    if device == "cuda":
        torch.cuda.synchronize()
        time.sleep(0.3)  # gloo's thread may still hold the last message
        on_device = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
    ctypes.CDLL(None).malloc_trim(0)  # a leak could otherwise hide in pages that were freed earlier
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE, *on_device


@pytest.mark.usefixtures("_group_of_one")
@pytest.mark.parametrize(
    ("device", "exchange"),
    [
        ("cpu", "collective"),
        pytest.param("cuda", "collective", marks=pytest.mark.gpu),
        pytest.param("cuda", "peer", marks=pytest.mark.gpu),  # in one launch
    ],
)
def test_memory_stays_flat_over_a_long_run(device, exchange):
    model = nn.Sequential(nn.BatchNorm1d(8), nn.LayerNorm(8), nn.RMSNorm(8)).to(device)
    syncnorm.convert(model, exchange=exchange)
    assert all(
        map(isinstance, model, [syncnorm.SyncBatchNorm, syncnorm.LayerNorm, syncnorm.RMSNorm])
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    x, target = torch.randn(2, 16, 8, device=device)

    def train(steps):
        for _ in range(steps):
            optimizer.zero_grad()
            loss = nn.functional.mse_loss(model(x.detach().requires_grad_()), target)
            loss.backward()
            optimizer.step()
        return loss.item()

    first_loss = train(1)
    train(WARM_UP_STEPS)
    resident_before, allocated_before, reserved_before = memory_in_use(device)
    last_loss = train(STEPS[device])
    resident, allocated, reserved = memory_in_use(device)

    assert resident - resident_before < SLACK_BYTES
    assert allocated == allocated_before
    assert reserved - reserved_before < SLACK_BYTES
    assert last_loss < first_loss
    assert model[0].num_batches_tracked == 1 + WARM_UP_STEPS + STEPS[device]
