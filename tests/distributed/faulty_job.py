"""One rank of a training loop in which the last rank goes wrong at step 2: `dies` or `swaps`."""

import datetime
import os
import signal
import sys
import time

import torch
import torch.distributed as dist
from torch import nn

import syncnorm
from syncnorm._cluster.devices import share_gpu_between_nccl_ranks

fault, store_path = sys.argv[1:]
rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
share_gpu_between_nccl_ranks(rank)
device = "cuda" if torch.cuda.is_available() else "cpu"
model = syncnorm.convert(nn.ModuleDict({name: nn.BatchNorm1d(4) for name in ("left", "right")}))
model.to(device)
dist.init_process_group(
    "nccl" if device == "cuda" else "gloo",
    store=dist.FileStore(store_path, ranks),
    rank=rank,
    world_size=ranks,
    timeout=datetime.timedelta(seconds=20 if device == "cuda" else 120),
)

for step in range(100):
    layers = list(model.values())
    if step == 2:
        dist.barrier()
        os.environ["SYNCNORM_DEBUG_TIMEOUT"] = "2"
    if step == 2 and rank == ranks - 1:
        if fault == "dies":
            time.sleep(0.5)  # the other ranks may still be in the barrier
            os.kill(os.getpid(), signal.SIGKILL)
        layers.reverse()
    loss = sum(layer(torch.randn(3, 4, device=device)).square().sum() for layer in layers)
    loss.backward()
    print(f"finished step {step}: {loss.item():.1f}", flush=True)
