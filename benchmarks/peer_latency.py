"""What the peer protocol adds to a small layer's forward pass, with ranks as concurrent streams.

The packets go through this GPU's L2, so a link between GPUs would add its own latency.
"""

import os
import statistics
import time

import torch
from torch import nn

import syncnorm
from harness import gpu_run, print_header, print_row
from stream_ranks import StreamRank, stream_ranks

CHANNELS = (64, 256, 1024)
RANKS = (1, 2, 4, 8)
LAYERS_IN_GRAPH = 500
ROUNDS = 9


def captured_chain(rank: StreamRank, channels: int) -> tuple[torch.cuda.CUDAGraph, object]:
    """The graph, and what must live as long."""
    layer = syncnorm.SyncBatchNorm(channels, process_group=rank.group, exchange="peer").cuda()
    x = torch.randn(32, channels, device="cuda", dtype=torch.bfloat16)

    @torch.no_grad()
    def step(model: nn.Module) -> object:
        return model(x)

    rank.warm_up(layer, step)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=rank.stream):
        for _ in range(LAYERS_IN_GRAPH):
            step(layer)
    return graph, (layer, x)


def microseconds(size: int, channels: int) -> float:
    ranks = stream_ranks(size, timeout_seconds=2)
    chains = [captured_chain(rank, channels) for rank in ranks]
    rounds = []
    for _ in range(ROUNDS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for rank, (graph, _) in zip(ranks, chains, strict=True):
            with torch.cuda.stream(rank.stream):
                graph.replay()
        torch.cuda.synchronize()
        rounds.append((time.perf_counter() - start) * 1e6 / LAYERS_IN_GRAPH)
    for rank in ranks:  # raises if an exchange has failed
        captured_chain(rank, channels)
    return statistics.median(rounds)


def main() -> None:
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "32"  # or streams may share a hardware queue
    with gpu_run():
        print_header("channels", *(f"{size} rank{'s' * (size > 1)}, µs" for size in RANKS))
        for channels in CHANNELS:
            print_row(channels, *(f"{microseconds(size, channels):.1f}" for size in RANKS))


if __name__ == "__main__":
    main()
