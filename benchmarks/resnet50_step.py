"""What `memory_efficient` does to the time and peak memory of a ResNet-50 step, with leaky ReLU.

A step is the forward pass, the loss and the backward pass: bfloat16 autocast, channels_last.
"""

import functools
from typing import Any

import torch
import torchvision
from torch import nn

import syncnorm
from harness import nccl_group_of_one, print_header, print_row, shapes
from step_timing import ROUNDS, SharedMemory, TrainingStep, wall_milliseconds

# The options of syncnorm.convert, or None for the model as it is.
CONTENDERS: dict[str, dict[str, Any] | None] = {"nn.BatchNorm2d": None} | {
    f"memory_efficient {exchange}": {"exchange": exchange, "fuse": True, "memory_efficient": True}
    for exchange in ("collective", "peer")
}


def new_model(conversion: dict[str, Any] | None) -> nn.Module:
    with torch.device("cuda"):
        model: nn.Module = torchvision.models.resnet50().to(memory_format=torch.channels_last)
    for block in [module for module in model.modules() if hasattr(module, "relu")]:
        block.relu = nn.LeakyReLU(0.01, inplace=True)
    return model if conversion is None else syncnorm.convert(model, **conversion)


def measure(shape: tuple[int, ...]) -> list[str]:
    images = torch.randn(shape, device="cuda").contiguous(memory_format=torch.channels_last)
    labels = torch.randint(1000, shape[:1], device="cuda")
    loss = functools.partial(nn.functional.cross_entropy, target=labels)
    memory = SharedMemory()
    steps = {
        name: TrainingStep(memory.add(name, functools.partial(new_model, each)), (images,), loss)
        for name, each in CONTENDERS.items()
    }
    return [
        f"{milliseconds:.1f} ms, {memory.peak_mebibytes(name, steps[name]):,.1f} MiB"
        for name, milliseconds in wall_milliseconds(steps, ROUNDS).items()
    ]


def main() -> None:
    with nccl_group_of_one("torchvision"):
        print_header("input", *CONTENDERS, table="leaky_relu")
        for shape in shapes("resnet50"):
            print_row(shape, *measure(shape))


if __name__ == "__main__":
    main()
