"""Choosing and checking backends. NCCL goes by several names, so ask torch what each serves."""

from collections.abc import Sequence

import torch
import torch.distributed as dist


def names(backend: str) -> set[str]:
    """Of either form: "nccl", or "cpu:gloo,cuda:nccl"."""
    return {part.split(":")[-1] for part in backend.lower().split(",")}


def needs_gpu(backend: str) -> bool:
    return any(map(_serves_only_gpus, names(backend)))


def _serves_only_gpus(name: str) -> bool:
    dist.is_backend_available(name)  # which makes torch register it
    return dist.Backend.backend_capability.get(name) == ["cuda"]


def is_meant_for_gpus(config: str) -> bool:
    """Of a running group. Plain gloo lists both devices, and is meant for the CPU."""
    return needs_gpu(config) or ("cuda:" in config and "cpu:" not in config)


def checked(backend: str | None, device: torch.device) -> str:
    if backend is None:
        return "nccl" if device.type == "cuda" else "gloo"
    if not isinstance(backend, str):
        raise TypeError(f"backend must be a name such as 'nccl' or 'gloo', but got {backend!r}")
    for name in names(backend):
        if device.type != "cuda" and _serves_only_gpus(name):
            raise ValueError(f"backend {name!r} needs a GPU, but this rank's device is the CPU")
        if not dist.is_backend_available(name):
            raise ValueError(f"this torch has no backend {name!r}; use 'nccl' or 'gloo'")
    return backend.lower()


def refusal(backends: Sequence[str]) -> str | None:
    """`backends` has an entry for each rank."""
    for rank, backend in enumerate(backends):
        if backend != backends[0]:
            return (
                f"rank 0 would use {backends[0]}, but rank {rank} {backend}. Does each see a GPU? "
                f"`python -m syncnorm info` tells."
            )
    return None
