"""GPU time, forward plus backward, at one size and at ten times that along each axis."""

import functools
from collections.abc import Callable

import torch

import syncnorm
from batch_norm_kernels import LAYOUTS, layer_step
from graph_timing import microseconds, rotating_inputs
from harness import nccl_group_of_one, print_header, print_row, shapes

FACTOR = 10
AXES = ("batch or rows", "channels or width", "plane")
BATCH_NORM_DIMS, ROW_NORM_DIMS = (0, 1, 3), (0, 1)

Shape = tuple[int, ...]


def time_layer(
    make_layer: Callable[[int], torch.nn.Module], layout: torch.memory_format, shape: Shape
) -> float:
    return microseconds(layer_step(make_layer(shape[1])), rotating_inputs(shape, layout))


def print_scaling(
    name: str, measure: Callable[[Shape], float], base: Shape, dims: tuple[int, ...]
) -> None:
    base_time = measure(base)
    larger = [(*base[:dim], FACTOR * base[dim], *base[dim + 1 :]) for dim in dims]
    ratios = [f"{measure(shape) / base_time:.2f}" for shape in larger]
    print_row(name, base, f"{base_time:.1f}", *ratios, *[""] * (len(AXES) - len(dims)))


def measure_layers() -> None:
    print_header("layer", "base shape", "µs", *AXES)
    # One path at every size: a layer that is free to choose leaves the chip as it grows.
    in_stages = functools.partial(syncnorm.SyncBatchNorm, exchange="collective")
    for shape in shapes("batch_norm_scaling"):
        for name, layout in LAYOUTS.items():
            measure = functools.partial(time_layer, in_stages, layout)
            print_scaling(f"SyncBatchNorm, {name}", measure, shape, BATCH_NORM_DIMS)
    for shape in shapes("row_norm_scaling"):
        for norm in syncnorm.LayerNorm, syncnorm.RMSNorm:
            make_layer = functools.partial(norm, dtype=torch.bfloat16)
            measure = functools.partial(time_layer, make_layer, torch.contiguous_format)
            print_scaling(norm.__name__, measure, shape, ROW_NORM_DIMS)


def main() -> None:
    with nccl_group_of_one():
        measure_layers()


if __name__ == "__main__":
    main()
