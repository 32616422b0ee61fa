"""Timing the exchange, and our layers beside torch's, on all ranks at once."""

import functools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._batch_norm.modules import SyncBatchNorm
from .._batch_norm.reference import message_length
from .._common.torch_compat import torch_sync_batch_norm
from .._exchange.groups import Exchange
from .._group_norm.modules import GroupNorm
from .._row_norm.modules import LayerNorm, RMSNorm

CHANNELS = 256
GPU_IMAGES = (8, CHANNELS, 28, 28)

_ROUNDS, _ROUND_SECONDS, _MOST_CALLS = 5, 0.04, 200


class Comparison(NamedTuple):
    layer: str
    shape: tuple[int, ...]
    our_seconds: float
    torch_seconds: float
    torch_layer: str


class TorchSyncBatchNorm(nn.SyncBatchNorm):
    """nn.SyncBatchNorm's training path on several ranks, which on one rank it would skip."""

    def forward(self, input: Tensor) -> Tensor:
        assert self.num_batches_tracked is not None
        self.num_batches_tracked.add_(1)
        state = (self.weight, self.bias, self.running_mean, self.running_var)
        output: Tensor = torch_sync_batch_norm().apply(
            input, *state, self.eps, self.momentum, dist.group.WORLD, dist.get_world_size()
        )
        return output


def dtype_for(device: torch.device) -> torch.dtype:
    return torch.bfloat16 if device.type == "cuda" else torch.float32


def exchange_seconds(device: torch.device, group: dist.ProcessGroup | None = None) -> float:
    """One all-reduce of a batch norm's message: two sums a channel, the count and the tag."""
    message = torch.zeros(message_length(CHANNELS), dtype=torch.float64, device=device)
    return _seconds(lambda: dist.all_reduce(message, group=group), device)


def peer_exchange_seconds(device: torch.device, group: dist.ProcessGroup) -> float:
    message = torch.zeros(message_length(CHANNELS), dtype=torch.float64, device=device)
    exchange = torch.ops.syncnorm.batch_norm_peer_exchange.default
    return _seconds(lambda: exchange(message, group.group_name, 0), device)


def batch_norm_seconds(device: torch.device, group: dist.ProcessGroup, exchange: Exchange) -> float:
    layer = SyncBatchNorm(CHANNELS, process_group=group, exchange=exchange)
    return _step_seconds(layer, GPU_IMAGES, device)


def comparisons(device: torch.device) -> Iterator[Comparison]:
    """Forward plus backward. The CPU gets smaller inputs, to be done as soon."""
    on_gpu, dtype = device.type == "cuda", dtype_for(device)
    images = GPU_IMAGES if on_gpu else (2, CHANNELS, 14, 14)
    rows = (4096, 4096) if on_gpu else (128, 1024)
    seconds = functools.partial(_step_seconds, device=device)
    ours = SyncBatchNorm(CHANNELS, exchange="collective")
    theirs, name = _torch_batch_norm(on_gpu)
    yield Comparison("SyncBatchNorm", images, seconds(ours, images), seconds(theirs, images), name)
    times = [seconds(kind(32, CHANNELS, dtype=dtype), images) for kind in (GroupNorm, nn.GroupNorm)]
    yield Comparison("GroupNorm", images, times[0], times[1], "nn.GroupNorm")
    for our_kind, their_kind in ((LayerNorm, nn.LayerNorm), (RMSNorm, nn.RMSNorm)):
        times = [seconds(kind(rows[-1], dtype=dtype), rows) for kind in (our_kind, their_kind)]
        yield Comparison(our_kind.__name__, rows, times[0], times[1], f"nn.{their_kind.__name__}")


def _step_seconds(layer: nn.Module, shape: tuple[int, ...], device: torch.device) -> float:
    input = torch.randn(shape, dtype=dtype_for(device), device=device, requires_grad=True)
    gradient, leaves = torch.randn_like(input), [input, *layer.to(device).parameters()]
    return _seconds(lambda: torch.autograd.grad(layer(input), leaves, gradient), device)


def _torch_batch_norm(on_gpu: bool) -> tuple[nn.Module, str]:
    if not on_gpu:
        return nn.BatchNorm2d(CHANNELS), "nn.BatchNorm2d, which exchanges nothing"
    if dist.get_world_size() == 1:
        return TorchSyncBatchNorm(CHANNELS), "nn.SyncBatchNorm, made to exchange on one rank"
    return nn.SyncBatchNorm(CHANNELS), "nn.SyncBatchNorm"


def _seconds(call: Callable[[], object], device: torch.device) -> float:
    """Wall clock for a call in a loop, on the slowest rank: the median of a few rounds."""
    synchronize = torch.get_device_module(device).synchronize

    def round_of(calls: int) -> float:
        synchronize(device)
        start = time.perf_counter()
        for _ in range(calls):
            call()
        synchronize(device)
        slowest = torch.tensor([time.perf_counter() - start], dtype=torch.float64, device=device)
        dist.all_reduce(slowest, dist.ReduceOp.MAX)  # so all ranks choose the same number of calls
        return slowest.item() / calls

    round_of(2)  # the first calls allocate and connect
    calls = max(1, min(_MOST_CALLS, int(_ROUND_SECONDS / round_of(2))))
    return statistics.median(round_of(calls) for _ in range(_ROUNDS))
