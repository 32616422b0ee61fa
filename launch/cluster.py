"""Joining the other ranks of a torchrun job, or running alone under plain python."""

import os
import socket

import torch
import torch.distributed as dist


def share_gpu_between_nccl_ranks(rank: int) -> None:
    """NCCL refuses two ranks of one host on one GPU, so make each look like a host of its own."""
    os.environ["NCCL_HOSTID"] = f"{socket.gethostname()}-rank-{rank}"
    os.environ.setdefault("NCCL_IB_DISABLE", "1")


def join() -> torch.device:
    """Start the default process group, NCCL on GPUs and gloo on the CPU; return our device."""
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if local_ranks == ranks:  # one machine: nothing needs to listen on its network
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    store = None if "RANK" in os.environ else dist.HashStore()

    gpus = torch.cuda.device_count()
    if gpus == 0:
        dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks)
        return torch.device("cpu")
    if local_ranks > gpus:
        share_gpu_between_nccl_ranks(rank)
        if local_rank == 0:
            print(
                f"{local_ranks} ranks share {gpus} GPU(s) on this machine and take turns: "
                f"the result is right, but the speed means nothing."
            )
    device = torch.device("cuda", local_rank % gpus)
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", store=store, rank=rank, world_size=ranks, device_id=device)
    return device
