"""GPU time, from a CUDA graph over rotating arrays: no host time, and L2 starts cold."""

import itertools
import math
import statistics
from collections.abc import Callable

import torch
from torch import Tensor

ROTATED_BYTES = 200e6
MIN_STEPS_IN_GRAPH = 8  # so that starting the graph is a small share of its time
REPLAYS = 15

Step = Callable[[Tensor, Tensor], object]


def floor_step(x: Tensor, grad: Tensor) -> object:
    """The least traffic that any norm needs: read x, write y; read x and dy, write dx."""
    return x.detach().neg(), torch.add(x.detach(), grad)


def as_step(function: Callable[..., Tensor], parameters: list[Tensor], backward: bool) -> Step:
    """Forward is that of training: it saves what backward needs."""

    def step(x: Tensor, grad: Tensor) -> object:
        output = function(x, *parameters)
        return output.detach(), backward and torch.autograd.grad(output, [x, *parameters], grad)

    return step


def random_pair(shape: tuple[int, ...], layout: torch.memory_format) -> tuple[Tensor, Tensor]:
    """An input, and a gradient for the output."""
    x = torch.empty(shape, device="cuda", dtype=torch.bfloat16, memory_format=layout).normal_()
    return x.requires_grad_(), torch.randn_like(x)


def rotating_inputs(
    shape: tuple[int, ...], layout: torch.memory_format = torch.contiguous_format
) -> list[tuple[Tensor, Tensor]]:
    copies = max(MIN_STEPS_IN_GRAPH, math.ceil(ROTATED_BYTES / (2 * math.prod(shape))))
    return [random_pair(shape, layout) for _ in range(copies)]


def microseconds(
    step: Step, inputs: list[tuple[Tensor, Tensor]], *, replays: int = REPLAYS
) -> float:
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for x, grad in inputs[:3]:
            step(x, grad)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        results = [step(x, grad) for x, grad in inputs]  # kept, so that no two share memory

    marks = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
    for mark in marks:
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    times: list[float] = [a.elapsed_time(b) for a, b in itertools.pairwise(marks)]
    return statistics.median(times) * 1000 / len(results)
