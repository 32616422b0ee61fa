"""Ranks of a peer exchange as streams of one process, which, unlike processes, share a GPU at once.

A kernel that waits for a rank would wait in vain for a host that is itself waiting for the GPU, as
it may be to load a kernel. So `StreamRank.warm_up` runs a step without peers first.
"""

import copy
import dataclasses
import itertools
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn

import syncnorm
from syncnorm import _native
from syncnorm._common.torch_compat import register_without_backend
from syncnorm._exchange import peers

_group_numbers = itertools.count()
_buffers: list[torch.Tensor] = []


@dataclasses.dataclass
class StreamRank:
    group: dist.ProcessGroup
    stream: torch.cuda.Stream

    def warm_up(self, model: nn.Module, step: Callable[[nn.Module], object]) -> None:
        twin, alone = copy.deepcopy(model), _groups(1, 1.0)[0]
        for layer in twin.modules():
            if isinstance(layer, syncnorm.SyncBatchNorm):
                layer.process_group = alone
        torch.cuda.synchronize()
        with torch.cuda.stream(self.stream):
            step(twin)
        torch.cuda.synchronize()


def stream_ranks(size: int, timeout_seconds: float) -> list[StreamRank]:
    ranks = [StreamRank(group, torch.cuda.Stream()) for group in _groups(size, timeout_seconds)]
    # A group's first exchange allocates. In a capture it does so without running.
    message = torch.zeros(8, dtype=torch.float64, device="cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        for rank in ranks:
            torch.ops.syncnorm.batch_norm_peer_exchange(message, rank.group.group_name, 0)
    return ranks


def _groups(size: int, timeout_seconds: float) -> list[dist.ProcessGroup]:
    _native.load()
    length = torch.ops.syncnorm.batch_norm_receive_buffer_bytes(size)
    buffers = torch.zeros(size, length, dtype=torch.uint8, device="cuda")
    _buffers.append(buffers)
    addresses = [each.data_ptr() for each in buffers]
    connection = peers.Connection(addresses, timeout_seconds, global_ranks=list(range(size)))
    groups = [dist.ProcessGroup(dist.HashStore(), rank, size) for rank in range(size)]
    for group in groups:
        register_without_backend(group, f"streams {next(_group_numbers)}")
        peers.connections[group] = connection
    return groups
