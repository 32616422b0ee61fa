"""GPU time of one batch norm layer, forward plus backward, as a multiple of the memory floor.

Each contender is captured in a CUDA graph that runs over rotating inputs and outputs, so host time
is left out and L2 starts cold.
"""

import argparse
import itertools
import math
import statistics
from collections.abc import Callable

import torch
from torch import Tensor, nn

import syncnorm
from harness import TorchSyncBatchNorm, nccl_group_of_one, print_header, print_row, shapes

ROTATED_BYTES = 200e6
MIN_STEPS_IN_GRAPH = 8  # so that starting the graph is a small share of its time
REPLAYS = 15
LAYOUTS = {"contiguous": torch.contiguous_format, "channels_last": torch.channels_last}

Step = Callable[[Tensor, Tensor], object]


def floor_step(x: Tensor, grad: Tensor) -> object:
    """The least traffic that any norm needs: read x, write y; read x and dy, write dx."""
    return x.detach().neg(), torch.add(x.detach(), grad)


def layer_step(layer: nn.Module, compiled: bool = False) -> Step:
    parameters = list(layer.cuda().parameters())
    forward = torch.compile(layer, dynamic=False) if compiled else layer

    def step(x: Tensor, grad: Tensor) -> object:
        output = forward(x)
        return output.detach(), torch.autograd.grad(output, [x, *parameters], grad)

    return step


def contenders(channels: int, with_compile: bool) -> dict[str, Step]:
    steps = {
        "floor": floor_step,
        "syncnorm": layer_step(syncnorm.SyncBatchNorm(channels, exchange="collective")),
        "nn.SyncBatchNorm": layer_step(TorchSyncBatchNorm(channels)),
        "nn.BatchNorm2d": layer_step(nn.BatchNorm2d(channels)),
    }
    if with_compile:
        torch.compiler.reset()
        steps["compiled nn.BatchNorm2d"] = layer_step(nn.BatchNorm2d(channels), compiled=True)
    return steps


def rotating_inputs(
    shape: tuple[int, ...], layout: torch.memory_format
) -> list[tuple[Tensor, Tensor]]:
    def random() -> Tensor:
        return torch.empty(
            shape, device="cuda", dtype=torch.bfloat16, memory_format=layout
        ).normal_()

    copies = max(MIN_STEPS_IN_GRAPH, math.ceil(ROTATED_BYTES / (2 * math.prod(shape))))
    return [(random().requires_grad_(), random()) for _ in range(copies)]


def microseconds(step: Step, inputs: list[tuple[Tensor, Tensor]]) -> float:
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for x, grad in inputs[:3]:
            step(x, grad)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        results = [step(x, grad) for x, grad in inputs]  # kept, so that no two share memory

    marks = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS + 1)]
    for mark in marks:
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    replays: list[float] = [a.elapsed_time(b) for a, b in itertools.pairwise(marks)]
    return statistics.median(replays) * 1000 / len(results)


def measure_section(section: str, with_compile: bool) -> None:
    multiples: dict[str, list[float]] = {}
    for shape, (layout_name, layout) in itertools.product(shapes(section), LAYOUTS.items()):
        inputs = rotating_inputs(shape, layout)
        steps = contenders(shape[1], with_compile)
        times = {name: microseconds(step, inputs) for name, step in steps.items()}
        floor = times.pop("floor")
        if not multiples:
            print_header("shape", "layout", "floor, µs", *times)
        for name, time in times.items():
            multiples.setdefault(name, []).append(time / floor)
        cells = (f"{time:.1f} ({time / floor:.2f})" for time in times.values())
        print_row(shape, layout_name, f"{floor:.1f}", *cells)
    means = (f"**{statistics.geometric_mean(values):.2f}**" for values in multiples.values())
    print_row("geometric mean", "", "", *means)
    print()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile (slow)")
    arguments = parser.parse_args()
    with nccl_group_of_one():
        measure_section("batch_norm", with_compile=not arguments.no_compile)
        measure_section("batch_norm_awkward", with_compile=False)


if __name__ == "__main__":
    main()
