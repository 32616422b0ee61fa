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


def print_scaling(
    name: str,
    make_layer: Callable[[int], torch.nn.Module],
    base: tuple[int, ...],
    dims: tuple[int, ...],
    layout: torch.memory_format = torch.contiguous_format,
) -> None:
    larger = [(*base[:dim], FACTOR * base[dim], *base[dim + 1 :]) for dim in dims]
    base_time, *times = (
        microseconds(layer_step(make_layer(shape[1])), rotating_inputs(shape, layout))
        for shape in (base, *larger)
    )
    ratios = [f"{time / base_time:.2f}" for time in times]
    print_row(name, base, f"{base_time:.1f}", *ratios, *[""] * (len(AXES) - len(dims)))


def main() -> None:
    # One path at every size: a layer that is free to choose leaves the chip as it grows.
    in_stages = functools.partial(syncnorm.SyncBatchNorm, exchange="collective")
    with nccl_group_of_one():
        print_header("layer", "base shape", "µs", *AXES)
        for shape in shapes("batch_norm_scaling"):
            for name, layout in LAYOUTS.items():
                print_scaling(f"SyncBatchNorm, {name}", in_stages, shape, BATCH_NORM_DIMS, layout)
        for shape in shapes("row_norm_scaling"):
            for norm in syncnorm.LayerNorm, syncnorm.RMSNorm:
                make_layer = functools.partial(norm, dtype=torch.bfloat16)
                print_scaling(norm.__name__, make_layer, shape, ROW_NORM_DIMS)


if __name__ == "__main__":
    main()
